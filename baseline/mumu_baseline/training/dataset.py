"""The baseline's data set and sampler, for a training loop of your own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mumu_baseline.config import TrainConfig, changed
from mumu_baseline.runtime.images import UnreadableImageError, open_upright
from mumu_baseline.tasks.base import Sample
from mumu_baseline.tasks.tags import positive_weights
from mumu_baseline.training.index import index_split, tag_targets
from mumu_baseline.training.mixing import SampleKey, Schedule, make_pools
from mumu_baseline.training.samples import Labeller, assumes_good_quality
from mumu_scoring.common.degradations import degrade
from mumu_scoring.common.errors import MumuError
from mumu_scoring.rules import Rules, load_rules


@dataclass(frozen=True)
class LabelledImage:
    path: Path
    image: Image.Image
    """Upright and RGB."""
    tags: Tensor
    """For each of the data set's `tag_names`: 1 if present, 0 if absent, and -1 if nobody checked."""
    boxes: Tensor
    """[objects, 4]: x1, y1, x2, y2 in pixels of `image`."""
    labels: Tensor
    """[objects]: places among the data set's `categories`."""
    crowds: Tensor
    exhaustive: Tensor
    """[categories]: true where every object of that category has a box. Only those can be negatives."""
    captions: Sequence[str]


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
        self.categories = [category.name for category in index.split.categories if not category.novel]
        self.tag_names = [f"{namespace}:{label}" for namespace, label in rules.tag_labels]
        self.namespace_sizes = [len(rules.tags[name]) for name in dict(rules.tag_labels)]
        self.positive_weights = positive_weights(index.tag_counts, train.rare_tag_power)
        self._labeller = Labeller(index, rules, train, frozenset(self.categories))
        self._positions = {name: position for position, name in enumerate(self.categories)}

    def __len__(self) -> int:
        return len(self._labeller.index)

    def __getitem__(self, key: int | SampleKey) -> Any:
        labeller = self._labeller
        row, task, seed = key if isinstance(key, SampleKey) else (range(len(self))[key], None, ())
        record = labeller.index.record(row)
        fault = labeller.fault(record, np.random.default_rng([3, *seed])) if task == "tags" else None
        sample = Sample(labeller.tags(record, fault) if task else tag_targets(record, labeller.rules))
        try:
            image, sample.geometry = open_upright(path := labeller.index.split.image_path(record))
        except UnreadableImageError as error:
            raise MumuError(str(error)) from error
        if task != "tags":
            labeller.add_labels(sample, record)
        objects = sample.objects or []
        item = LabelledImage(
            path,
            degrade(image, fault[0], np.random.default_rng(fault[1])) if fault else image,
            torch.from_numpy(sample.tags),
            torch.tensor([each.box for each in objects]).reshape(-1, 4) * torch.tensor(image.size * 2),
            torch.tensor([self._positions[each.name] for each in objects], dtype=torch.long),
            torch.tensor([each.crowd for each in objects], dtype=torch.bool),
            torch.tensor([name in sample.exhaustive for name in self.categories], dtype=torch.bool),
            sample.captions,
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
        index, rules = dataset._labeller.index, dataset._labeller.rules
        keys = {"batch_size": batch_size, "tasks": dict(tasks or {}), "sources": dict(sources or {})}
        train = changed(dataset._labeller.train, keys | {"seed": seed}, "TaskSampler")
        tag_any_image = assumes_good_quality(index, rules, train)
        pools = make_pools(index, np.zeros(0, int), train, tag_any_image=tag_any_image)
        self._schedule = Schedule(pools, train, range(first_step, steps), rank, world_size)

    def __len__(self) -> int:
        return len(self._schedule)

    def __iter__(self) -> Iterator[list[SampleKey]]:
        return iter(self._schedule)
