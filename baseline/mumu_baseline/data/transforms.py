"""Augmentations. Each changes a sample's image and its labels in place, with randomness from `rng` alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from mumu_baseline.config import TrainConfig
from mumu_baseline.runs import digest_of
from mumu_baseline.runtime.english import words
from mumu_baseline.runtime.images import Box, flip_box
from mumu_scoring.common.degradations import DEGRADATION_TAGS, degrade
from mumu_scoring.rules import Rules

GOOD_QUALITY = "quality_good"
# An object of which a crop shows less is ignored, like a crowd.
_MIN_VISIBLE = 0.4


class LabelledBox(NamedTuple):
    name: str
    box: Box
    """In unit coordinates of the upright image."""
    crowd: bool = False
    certainty: float = 1.0
    """The score to learn for it. Less than 1 where its teacher was in doubt."""
    weight: float = 1.0


class Degradation(NamedTuple):
    tag: str
    seed: int

    def __call__(self, image: Image.Image) -> Image.Image:
        return degrade(image, self.tag, np.random.default_rng(self.seed))


@dataclass
class Sample:
    path: Path
    image_id: str
    task: str | None
    """What it was drawn for."""
    tags: np.ndarray
    """For each tag: 1 if present, 0 if absent, -1 if nobody checked, or a teacher's confidence."""
    tag_weights: np.ndarray
    image: Image.Image | None = None
    """Upright and RGB. None where cached features stand for it."""
    captions: Sequence[str] = ()
    caption_weight: float = 1.0
    objects: list[LabelledBox] | None = None
    """None if the image has no box labels."""
    exhaustive: frozenset[str] = frozenset()
    """The categories that were looked for, and of which every object has a box."""
    searched: frozenset[str] = frozenset()
    """The categories that a teacher looked for. It misses some objects."""
    degradation: Degradation | None = None


Transform = Callable[[Sample, np.random.Generator], None]


class RandomDegradation:
    """Gives an image that was drawn for tags a quality fault, unless it is known to have one."""

    def __init__(self, rules: Rules, train: TrainConfig) -> None:
        self.tags = [tag for tag in DEGRADATION_TAGS if tag in rules.tags["quality"] and train.degrade_share]
        self.probability = train.degrade_share
        self.variants = train.cached_degradations if train.uses_feature_cache else None
        self._labels = np.array([label for _, label in rules.tag_labels])
        self._is_quality = np.array([namespace == "quality" for namespace, _ in rules.tag_labels])

    def __call__(self, sample: Sample, rng: np.random.Generator) -> None:
        has_fault = (sample.tags[self._is_quality & (self._labels != GOOD_QUALITY)] >= 0.5).any()
        if sample.task != "tags" or has_fault or not self.tags or rng.random() >= self.probability:
            return
        if self.variants:
            rng = np.random.default_rng(int(digest_of(sample.image_id, int(rng.integers(self.variants))), 16))
        sample.degradation = Degradation(self.tags[rng.integers(len(self.tags))], int(rng.integers(2**32)))
        self.set_quality(sample, sample.degradation.tag)
        if sample.image is not None:
            sample.image = sample.degradation(sample.image)

    def set_quality(self, sample: Sample, tag: str) -> None:
        sample.tags[self._is_quality] = self._labels[self._is_quality] == tag
        sample.tag_weights[self._is_quality] = 1


@dataclass(frozen=True)
class RandomCrop:
    """Crops half of the images that were drawn for detection, down to `min_scale` of each side."""

    min_scale: float

    def __call__(self, sample: Sample, rng: np.random.Generator) -> None:
        if sample.task != "detect" or sample.image is None or rng.random() < 0.5:
            return
        full = np.array(sample.image.size)
        scale = np.clip(rng.uniform(self.min_scale, 1) * rng.uniform(0.87, 1.15, 2), 0, 1)
        size = np.ceil(scale * full).astype(int)
        low = rng.integers(full - size + 1)
        sample.image = sample.image.crop((low[0], low[1], low[0] + size[0], low[1] + size[1]))
        # A part of the image may not show what its tags and captions say.
        sample.tags[:], sample.captions = -1, ()
        if sample.objects:
            cropped = (_crop_box(item, low / full, size / full) for item in sample.objects)
            sample.objects = [item for item in cropped if item]


def _crop_box(item: LabelledBox, low: np.ndarray, size: np.ndarray) -> LabelledBox | None:
    corners = (np.reshape(item.box, (2, 2)) - low) / size
    inside = corners.clip(0, 1)
    visible, whole = (np.prod(box[1] - box[0]) for box in (inside, corners))
    x1, y1, x2, y2 = inside.ravel().tolist()
    is_ignored = item.crowd or bool(visible < _MIN_VISIBLE * whole)
    return item._replace(box=(x1, y1, x2, y2), crowd=is_ignored) if visible else None


def random_flip(sample: Sample, rng: np.random.Generator) -> None:
    """Flips half of the images, unless a caption says left or right."""
    is_sided = any({"left", "right"}.intersection(words(caption)) for caption in sample.captions)
    if sample.image is not None and not is_sided and rng.random() < 0.5:
        sample.image = ImageOps.mirror(sample.image)
        if sample.objects:
            sample.objects = [item._replace(box=flip_box(item.box)) for item in sample.objects]


def build_transforms(degradation: RandomDegradation, train: TrainConfig) -> list[Transform]:
    transforms: list[Transform] = [degradation]
    # Cropped and flipped copies would multiply the cache.
    if not train.uses_feature_cache:
        if train.smallest_crop < 1:
            transforms.append(RandomCrop(train.smallest_crop))
        if train.flip:
            transforms.append(random_flip)
    return transforms
