"""Reading samples from splits: for the baseline's training, and for a training loop of your own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mumu_baseline.config import TrainConfig, changed
from mumu_baseline.data.index import SplitIndex, index_split, tag_targets
from mumu_baseline.data.model_labels import certainties, model_tags, resolve_names
from mumu_baseline.data.sampler import BatchSampler, SampleKey, make_pools
from mumu_baseline.data.transforms import GOOD_QUALITY, LabelledBox, RandomDegradation, Sample
from mumu_baseline.runtime.images import ImageGeometry, UnreadableImageError, load_image
from mumu_scoring.common.errors import MumuError
from mumu_scoring.rules import Rules, load_rules
from mumu_scoring.split import Record

_MAX_POSITIVE_WEIGHT = 30


class LabelReader:
    """The labels that a split's images teach."""

    def __init__(self, index: SplitIndex, rules: Rules, train: TrainConfig) -> None:
        self.index, self.rules, self.train = index, rules, train
        self.degradation = RandomDegradation(rules, train)
        # Novel categories are missing here, so they are neither taught nor called absent.
        self.categories = [category for category in index.split.categories if not category.novel]
        self.own_names = frozenset(category.name for category in self.categories)
        self._takes_model_labels = bool(train.model_label_weight)
        found = index.split.model_categories.values() if self._takes_model_labels else ()
        self._resolved = {
            name: category
            for name, category in resolve_names(index.split.categories, found).items()
            if not category.novel
        }
        self.categories += {
            c.name: c for c in self._resolved.values() if c.name not in self.own_names
        }.values()
        self._searched = [
            frozenset(self._resolved[name].name for name in part.model_categories if name in self._resolved)
            for part in index.parts
        ]
        self._tag_counts = index.tag_counts[:2] + self._takes_model_labels * index.tag_counts[2:]
        present, checked = self._tag_counts
        is_quality = np.array([namespace == "quality" for namespace, _ in rules.tag_labels])
        is_good = np.array([label == GOOD_QUALITY for _, label in rules.tag_labels])
        tagged = index.labelled("tags", by_models_too=self._takes_model_labels)
        faults = present[is_quality & ~is_good].sum()
        if faults >= max(1, tagged.sum()) and not present[is_good].any():
            self.degradation.tags = []  # Only an image without a known fault is degraded.
        degrades = bool(self.degradation.tags and train.tasks.tags)
        self.assumes_good_quality = degrades and not checked[is_quality].any()
        """A split without quality labels can teach the faults, if its images are taken to have none."""
        synthetic = [*self.degradation.tags, *([GOOD_QUALITY] if self.assumes_good_quality else [])]
        is_synthetic = is_quality & degrades & np.isin([label for _, label in rules.tag_labels], synthetic)
        self.without_negatives = (present > 0) & (checked == present) & ~(is_quality & degrades)
        """These tags would be learned as true of every image, so they are masked."""
        self.learnable = ((present > 0) | is_synthetic) & ~self.without_negatives

    @property
    def positive_weights(self) -> Tensor:
        """Rare tags count more, as they do in Macro-F1: (absent / present) ** power, and at least 1."""
        present, checked = self._tag_counts
        weights = ((checked - present + 1) / (present + 1)) ** self.train.rare_tag_power
        return torch.tensor(weights.clip(1, _MAX_POSITIVE_WEIGHT), dtype=torch.float32)

    def sample(self, record: Record, task: str | None) -> Sample:
        """With its tags and captions. `add_boxes` follows once the image's orientation is known."""
        tags, added = tag_targets(record, self.rules), self._takes_model_labels and record.model_labels
        weights = np.ones(len(tags), np.float32)
        if added and added.tags:
            confidences, is_silent = model_tags(record, self.rules)
            weights[tags < 0] = self.train.model_label_weight
            weights[is_silent] *= self.train.silence_weight
            tags = np.where(tags < 0, confidences, tags)
        sample = Sample(self.index.split.image_path(record), record.image_id, task, tags, weights)
        if task:
            sample.tags[self.without_negatives] = -1
            if self.assumes_good_quality:
                self.degradation.set_quality(sample, GOOD_QUALITY)
        if task != "tags" and self.train.tasks.caption:
            sample.captions = record.captions or ()
            if not sample.captions and added and added.caption:
                sample.captions, sample.caption_weight = [added.caption.text], self.train.model_label_weight
        return sample

    def add_boxes(self, sample: Sample, record: Record, orientation: int) -> None:
        found = record.model_boxes if self._takes_model_labels else None
        if sample.task == "tags" or (record.objects is None and found is None) or not self.train.tasks.detect:
            return
        geometry = ImageGeometry(record.width, record.height, orientation)
        base = (item for item in record.objects or () if item.label in self.own_names)
        sample.objects = [
            LabelledBox(item.label, geometry.to_unit(item.bbox_xyxy), item.crowd) for item in base
        ]
        checked = self.index.split.checked_categories(record) & self.own_names
        sample.exhaustive = checked.difference(record.partial or ())
        if found is not None:
            sample.searched = self._searched[self.index.part_of(record)]
            for box, certainty in zip(found, certainties(found, self.train.pseudo_box_score), strict=True):
                if (category := self._resolved.get(box.label)) and category.name not in sample.exhaustive:
                    unit, weight = geometry.to_unit(box.bbox_xyxy), certainty * self.train.model_label_weight
                    sample.objects.append(LabelledBox(category.name, unit, False, certainty, weight))


@dataclass(frozen=True)
class LabelledImage:
    path: Path
    image: Image.Image
    """Upright and RGB."""
    tags: Tensor
    """For each of the data set's `tag_names`: 1, 0, -1 if nobody checked, or a teacher's confidence."""
    boxes: Tensor
    """[objects, 4]: x1, y1, x2, y2 in pixels of `image`."""
    labels: Tensor
    """[objects]: indices into the data set's `categories`."""
    crowds: Tensor
    exhaustive: Tensor
    """[categories]: true where every object of that category has a box. Only those can be negatives."""
    captions: Sequence[str]
    certainties: Tensor = field(default_factory=lambda: torch.ones(0))
    """[objects]: less than 1 where a teacher was in doubt."""


class SplitDataset(torch.utils.data.Dataset[Any]):
    """One split or several. Each item is a LabelledImage, or what `transform` makes of one.

    A number gives that image with all its labels. A key of TaskSampler gives it as it was drawn.
    """

    def __init__(
        self,
        splits: Path | str | Sequence[Path | str],
        *,
        rules: Rules | None = None,
        degrade_share: float = 0.3,
        transform: Callable[[LabelledImage], Any] | None = None,
    ) -> None:
        rules, self.transform = rules or load_rules(), transform
        index = index_split(list(map(Path, [splits] if isinstance(splits, Path | str) else splits)), rules)
        train = changed(TrainConfig(), {"degrade_share": degrade_share}, "SplitDataset")
        self.reader = LabelReader(index, rules, train)
        self.categories = [category.name for category in self.reader.categories]
        self.tag_names = [f"{namespace}:{label}" for namespace, label in rules.tag_labels]
        self.namespace_sizes = [len(rules.tags[name]) for name in dict(rules.tag_labels)]
        self.positive_weights = self.reader.positive_weights
        self._indices = {name: index for index, name in enumerate(self.categories)}

    def __len__(self) -> int:
        return len(self.reader.index)

    def __getitem__(self, key: int | SampleKey) -> Any:
        row, task, seed = key if isinstance(key, SampleKey) else (range(len(self))[key], None, ())
        record = self.reader.index.record(row)
        sample = self.reader.sample(record, task)
        try:
            sample.image, geometry = load_image(sample.path)
        except UnreadableImageError as error:
            raise MumuError(str(error)) from error
        self.reader.add_boxes(sample, record, geometry.orientation)
        self.reader.degradation(sample, np.random.default_rng([3, *seed]))
        objects = sample.objects or []
        item = LabelledImage(
            sample.path,
            sample.image,
            torch.from_numpy(sample.tags),
            torch.tensor([item.box for item in objects]).reshape(-1, 4) * torch.tensor(sample.image.size * 2),
            torch.tensor([self._indices[item.name] for item in objects], dtype=torch.long),
            torch.tensor([item.crowd for item in objects], dtype=torch.bool),
            torch.tensor([name in sample.exhaustive for name in self.categories], dtype=torch.bool),
            sample.captions,
            torch.tensor([item.certainty for item in objects]),
        )
        return self.transform(item) if self.transform else item


class TaskSampler:
    """A DataLoader's `batch_sampler`. Each step draws tasks by their shares, then sources, then images.

    All follows from `seed`, so a loop that resumes at `first_step` draws what an unbroken one would.
    """

    def __init__(
        self,
        dataset: SplitDataset,
        *,
        steps: int,
        batch_size: int,
        tasks: Mapping[str, float] | None = None,
        sources: Mapping[str, float] | None = None,
        seed: int = 0,
        first_step: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        reader = dataset.reader
        keys = {"batch_size": batch_size, "tasks": dict(tasks or {}), "sources": dict(sources or {})}
        train = changed(reader.train, keys | {"seed": seed}, "TaskSampler")
        pools = make_pools(reader.index, np.zeros(0, int), train, tag_any_image=reader.assumes_good_quality)
        self._sampler = BatchSampler(pools, train, range(first_step, steps), rank, world_size)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[list[SampleKey]]:
        return iter(self._sampler)
