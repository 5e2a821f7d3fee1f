"""From drawn images to the batches that the model trains on: pixels or cached features, and all targets."""

import logging
import math
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from mumu_baseline.data.dataset import LabelReader
from mumu_baseline.data.feature_cache import FeatureCache
from mumu_baseline.data.prompts import PromptBuilder, TextTarget
from mumu_baseline.data.sampler import BatchSampler, SampleKey
from mumu_baseline.data.transforms import Degradation, Sample, build_transforms
from mumu_baseline.devices import local_process_count
from mumu_baseline.losses import BoxTargets
from mumu_baseline.runtime.images import ImageGeometry, UnreadableImageError, flip_box, load_image, to_pixels
from mumu_baseline.runtime.models import UnifiedModel
from mumu_baseline.runtime.models.base import TextExample
from mumu_baseline.runtime.models.box_head import BoxQueries
from mumu_baseline.runtime.models.features import ImageFeatures
from mumu_scoring.common.cores import usable_cores
from mumu_scoring.split import Record

logger = logging.getLogger(__name__)

SHARED_MEMORY = Path("/dev/shm")
MAX_WORKERS = 8
_PREFETCH_FACTOR = 2
_JITTERED_BOXES = 16


@dataclass
class ImageInfo:
    path: Path
    degradation: Degradation | None = None
    geometry: ImageGeometry = ImageGeometry(1, 1)  # noqa: RUF009 (frozen)
    needs_grid: bool = False
    has_boxes: bool = False
    problem: str | None = None
    """Why it could not be read. It is then black, and teaches nothing."""


class ImageBoxes(NamedTuple):
    targets: BoxTargets
    jittered: Tensor
    flipped: bool


class Item(NamedTuple):
    image: Tensor | ImageFeatures
    info: ImageInfo
    tags: np.ndarray
    texts: Sequence[TextTarget] = ()
    boxes: ImageBoxes | None = None
    tag_weights: np.ndarray | float = 1.0


class Batch(NamedTuple):
    images: list[Tensor | ImageFeatures]
    """For each image, uint8 pixels [3, size, size], or its cached features."""
    infos: list[ImageInfo]
    tags: Tensor
    """[images, tags]"""
    examples: list[TextExample]
    example_losses: list[str]
    """For each example: caption, detect or ground."""
    box_queries: BoxQueries | None
    box_targets: BoxTargets | None
    tag_weights: Tensor
    example_weights: list[float]


class TrainingDataset(torch.utils.data.Dataset[Item]):
    """Its keys are SampleKeys. It goes to the loader's workers, so it does not keep the model."""

    def __init__(
        self,
        reader: LabelReader,
        model: UnifiedModel,
        cache: FeatureCache | None = None,
        *,
        distills: bool = False,
    ) -> None:
        self.reader, self.settings, self.cache, self._distills = reader, model.settings, cache, distills
        self._captions_need_grid = distills or model.is_detector
        self.transforms = build_transforms(reader.degradation, reader.train)
        self.prompts = PromptBuilder(model, reader.train)
        self._classes = {
            category.name: index for index, category in enumerate(self.settings.trained_categories)
        }

    def __getitem__(self, key: SampleKey) -> Item:
        record, rng = self.reader.index.record(key.row), np.random.default_rng([3, *key.seed])
        sample = self.reader.sample(record, key.task)
        info = ImageInfo(sample.path)
        try:
            image = (
                self._read_cached(sample, record, info, rng)
                if self.cache
                else self._read(sample, record, info, rng)
            )
        except UnreadableImageError as error:
            size = self.settings.architecture.image_size
            black = torch.zeros(3, size, size, dtype=torch.uint8)
            return Item(black, ImageInfo(sample.path, problem=str(error)), np.full_like(sample.tags, -1))
        if sample.searched and sample.objects is not None:
            # A run that resumes may have started before the teacher found these names.
            sample.objects = [item for item in sample.objects if item.name in self._classes]
            sample.searched = sample.searched.intersection(self._classes)
        if self.settings.architecture.pads and sample.objects:
            geometry = ImageGeometry(*sample.image.size) if sample.image else info.geometry
            sample.objects = [item._replace(box=geometry.padded(item.box)) for item in sample.objects]
        texts = () if key.seed[1] % self.reader.train.language_every else self.prompts(sample, rng)
        info.has_boxes = sample.objects is not None and bool(self.reader.categories)
        teaches_head = self.settings.box_head and (info.has_boxes or (self._distills and sample.captions))
        boxes = self._box_targets(sample, rng) if teaches_head else None
        return Item(image, info, sample.tags, texts, boxes, sample.tag_weights)

    def _read(self, sample: Sample, record: Record, info: ImageInfo, rng: np.random.Generator) -> Tensor:
        architecture = self.settings.architecture
        size = math.ceil(architecture.image_size / self.reader.train.smallest_crop)
        sample.image, info.geometry = load_image(sample.path, size)
        self.reader.add_boxes(sample, record, info.geometry.orientation)
        for transform in self.transforms:
            transform(sample, rng)
        return torch.from_numpy(to_pixels(sample.image, architecture))

    def _read_cached(
        self, sample: Sample, record: Record, info: ImageInfo, rng: np.random.Generator
    ) -> Tensor | ImageFeatures:
        assert self.cache is not None
        architecture = self.settings.architecture
        self.reader.degradation(sample, rng)
        info.degradation = sample.degradation
        # Also when it is drawn for tags, or the image would be encoded again for its boxes.
        has_caption = bool(record.captions or (record.model_labels and record.model_labels.caption))
        has_boxes = record.objects is not None or record.model_boxes is not None
        may_teach_head = has_boxes or (self._captions_need_grid and has_caption)
        info.needs_grid = bool(self.settings.box_head) and may_teach_head and not sample.degradation
        image: Tensor | ImageFeatures
        if cached := self.cache.read(
            sample.path, sample.degradation, info.needs_grid and sample.task != "tags"
        ):
            image, info.geometry = cached
        else:
            upright, info.geometry = load_image(sample.path, architecture.image_size)
            upright = sample.degradation(upright) if sample.degradation else upright
            image = torch.from_numpy(to_pixels(upright, architecture))
        self.reader.add_boxes(sample, record, info.geometry.orientation)
        return image

    def _box_targets(self, sample: Sample, rng: np.random.Generator) -> ImageBoxes:
        flipped = self.cache is not None and self.reader.train.flip and rng.random() < 0.5
        objects = [
            item for item in sample.objects or () if item.box[2] > item.box[0] and item.box[3] > item.box[1]
        ]
        # mAP is a mean over classes, so thirty people in a photo must not drown its one kite.
        counts = Counter(item.name for item in objects if not item.crowd)
        # The last row is padding, so that no tensor is empty.
        weights = np.array(
            [0 if item.crowd else item.weight * counts[item.name] ** -0.5 for item in objects] + [0]
        )
        boxes = np.array(
            [flip_box(item.box) if flipped else item.box for item in objects] + [(0, 0, 1, 1)]
        ).clip(0, 1)
        silence = self.reader.train.silence_weight * self.reader.train.model_label_weight
        exhaustive = torch.zeros(len(self._classes))
        exhaustive[[self._classes[name] for name in sample.searched]] = silence
        exhaustive[[self._classes[name] for name in sample.exhaustive]] = 1
        is_complete = bool(sample.exhaustive) and sample.exhaustive == self.reader.own_names
        targets = BoxTargets(
            torch.tensor(boxes, dtype=torch.float32),
            torch.tensor([self._classes[item.name] for item in objects] + [0]),
            torch.tensor(weights, dtype=torch.float32),
            torch.tensor([item.crowd for item in objects] + [False]),
            exhaustive,
            torch.tensor([item.certainty for item in objects] + [0.0]),
            torch.tensor([item.weight for item in objects] + [0.0]),
            torch.tensor([1.0 if is_complete else silence * bool(sample.searched)]),
        )
        count = _JITTERED_BOXES
        chosen = boxes[rng.choice(len(boxes), count, p=weights / weights.sum() if weights.any() else None)]
        noise = rng.normal(0, rng.uniform(0.03, 0.2, (count, 1)), (count, 4)).clip(-0.45, 0.45)
        jittered = (chosen + np.tile(chosen[:, 2:] - chosen[:, :2], 2) * noise).clip(0, 1)
        return ImageBoxes(targets, torch.tensor(jittered, dtype=torch.float32), flipped)


def collate(items: Sequence[Item]) -> Batch:
    texts = [(row, text) for row, item in enumerate(items) for text in item.texts]
    queries, targets = None, None
    if boxes := {row: item.boxes for row, item in enumerate(items) if item.boxes}:
        image_targets, jittered, flipped = zip(*boxes.values(), strict=True)
        columns = zip(*image_targets, strict=True)
        targets = BoxTargets(*(pad_sequence(list(column), batch_first=True) for column in columns))
        queries = BoxQueries(
            list(boxes), torch.tensor(flipped), targets.boxes, targets.weights, torch.stack(jittered)
        )
    return Batch(
        [item.image for item in items],
        [item.info for item in items],
        torch.from_numpy(np.stack([item.tags for item in items])),
        [TextExample(row, text.prompt, text.answer) for row, text in texts],
        [text.loss for _, text in texts],
        queries,
        targets,
        torch.tensor(np.stack([np.broadcast_to(i.tag_weights, i.tags.shape) for i in items])).float(),
        [text.weight for _, text in texts],
    )


def shared_memory_needed(workers: int, batch_bytes: int) -> int:
    """For the batches that wait, the one in use and the one before it."""
    return (workers * _PREFETCH_FACTOR + 2) * batch_bytes if workers else 0


def shared_memory_problem(workers: int, batch_bytes: int) -> str | None:
    needed = shared_memory_needed(workers, batch_bytes)
    # Only Linux sets it a limit of its own.
    if not SHARED_MEMORY.is_dir() or needed <= (free := shutil.disk_usage(SHARED_MEMORY).free):
        return None
    return (
        f"{workers} workers need {needed / 2**20:.0f} MB of shared memory, and {SHARED_MEMORY} has "
        f"{free / 2**20:.0f} MB. In Docker, add --shm-size={needed // 2**30 + 1}g."
    )


def load_batches(dataset: TrainingDataset, sampler: BatchSampler) -> Iterator[Batch]:
    train, architecture, on_gpu = sampler.train, dataset.settings.architecture, torch.cuda.is_available()
    # Without a GPU, workers would only take cores from the model.
    default = min(MAX_WORKERS, usable_cores() // torch.cuda.device_count()) if on_gpu else 0
    workers, image_bytes = default if train.workers is None else train.workers, 3 * architecture.image_size**2
    if dataset.cache:  # A grid of float32 with a cell for every 14 x 14 pixels, at most.
        image_bytes += 4 * sum(architecture.grid_widths) * math.ceil(architecture.image_size / 14) ** 2
    batch_bytes = local_process_count() * train.batch_size * image_bytes
    if problem := shared_memory_problem(workers, batch_bytes):
        while shared_memory_problem(workers, batch_bytes):
            workers -= 1
        logger.warning("%s Using %d instead, which is slower.", problem, workers)
    prefetch = _PREFETCH_FACTOR if workers else None
    loader = DataLoader(
        dataset,
        batch_sampler=sampler,
        num_workers=workers,
        collate_fn=collate,
        pin_memory=on_gpu,
        prefetch_factor=prefetch,
    )
    return iter(loader)
