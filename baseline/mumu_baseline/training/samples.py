"""From a drawn image to its pixels, its labels and each task's targets."""

from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image

from mumu_baseline.config import TrainConfig
from mumu_baseline.feature_cache import FeatureCache
from mumu_baseline.runs import digest_of
from mumu_baseline.runtime.images import (
    Box,
    ImageGeometry,
    UnreadableImageError,
    mirrored,
    open_upright,
    to_pixels,
)
from mumu_baseline.runtime.settings import Settings
from mumu_baseline.runtime.text.english import words
from mumu_baseline.tasks.base import LabelledBox, Sample, Task
from mumu_baseline.training.index import SplitIndex, tag_targets
from mumu_baseline.training.mixing import SampleKey
from mumu_scoring.common.degradations import DEGRADATION_TAGS, degrade
from mumu_scoring.rules import Rules
from mumu_scoring.split import Record

GOOD_QUALITY = "quality_good"
# An object of which a crop shows less is neither taught nor called background.
_LEAST_VISIBLE = 0.4
_WHOLE: Box = (0, 0, 1, 1)


def degradable_tags(rules: Rules, train: TrainConfig) -> list[str]:
    return [tag for tag in DEGRADATION_TAGS if tag in rules.tags["quality"] and train.degrade_share]


def assumes_good_quality(index: SplitIndex, rules: Rules, train: TrainConfig) -> bool:
    """A split without any quality label can still teach the faults, if its images are taken to have none."""
    is_quality = [namespace == "quality" for namespace, _ in rules.tag_labels]
    return bool(degradable_tags(rules, train)) and not index.tag_counts[1, is_quality].any()


class Labeller:
    """Which fault a drawn image gets, and which labels it then has."""

    def __init__(
        self,
        index: SplitIndex,
        rules: Rules,
        train: TrainConfig,
        names: frozenset[str],
        *,
        cached: bool = False,
    ) -> None:
        self.index, self.rules, self.train, self._cached = index, rules, train, cached
        self._faults = degradable_tags(rules, train)
        self._assumes_good = assumes_good_quality(index, rules, train)
        self._quality = np.array([namespace == "quality" for namespace, _ in rules.tag_labels])
        self._tag_labels = np.array([label for _, label in rules.tag_labels])
        # Novel categories are missing here, so they are neither taught nor called absent.
        self._names = names

    def fault(self, record: Record, rng: np.random.Generator) -> tuple[str, int] | None:
        """A degradation and its seed, for an image that is not known to have a fault already."""
        known = set((record.tags or {}).get("quality") or ()) - {GOOD_QUALITY}
        if known or not self._faults or rng.random() >= self.train.degrade_share:
            return None
        if self._cached:
            copy = int(rng.integers(self.train.cached_degradations))
            rng = np.random.default_rng(int(digest_of(record.image_id, copy), 16))
        return self._faults[rng.integers(len(self._faults))], int(rng.integers(2**32))

    def tags(self, record: Record, fault: tuple[str, int] | None) -> np.ndarray:
        targets = tag_targets(record, self.rules)
        if fault or self._assumes_good:
            targets[self._quality] = self._tag_labels[self._quality] == (fault[0] if fault else GOOD_QUALITY)
        return targets

    def add_labels(self, sample: Sample, record: Record, crop: Box = _WHOLE, flip: bool = False) -> None:
        if crop != _WHOLE:
            # A part of the image may not show what its tags and captions say.
            sample.tags[:] = -1
        elif self.train.tasks.caption:
            sample.captions = record.captions or ()
        if record.objects is None or not self.train.tasks.detect:
            return
        geometry = ImageGeometry(record.width, record.height, sample.geometry.orientation)
        known = (item for item in record.objects if item.label in self._names)
        objects = [LabelledBox(item.label, geometry.to_unit(item.bbox_xyxy), item.crowd) for item in known]
        if crop != _WHOLE:
            objects = [item for each in objects if (item := _cropped(each, crop))]
        sample.objects = [item._replace(box=mirrored(item.box)) for item in objects] if flip else objects
        sample.exhaustive = (self.index.split.checked_categories(record) & self._names).difference(
            record.partial or ()
        )


class Samples(torch.utils.data.Dataset[Sample]):
    """A data set whose keys are SampleKeys."""

    def __init__(
        self,
        index: SplitIndex,
        rules: Rules,
        train: TrainConfig,
        settings: Settings,
        tasks: Mapping[str, Task],
        cache: FeatureCache | None = None,
        *,
        with_grid: bool = False,
    ) -> None:
        self.index, self.train, self.settings, self.cache = index, train, settings, cache
        self.tasks, self._with_grid = tasks, with_grid
        names = frozenset(category.name for category in settings.trained_categories)
        self._labeller = Labeller(index, rules, train, names, cached=cache is not None)

    def __getitem__(self, key: SampleKey) -> Sample:
        record = self.index.record(key.row)
        rng = np.random.default_rng([3, *key.seed])
        fault = self._labeller.fault(record, rng) if key.task == "tags" else None
        # A mirrored copy would double the cache, and it would turn a caption's left into right.
        sided = any({"left", "right"}.intersection(words(caption)) for caption in record.captions or ())
        flip = rng.random() < 0.5 and self.train.flip and self.cache is None and not sided
        crop = self._crop(rng) if key.task == "detect" and self.cache is None else _WHOLE
        sample = Sample(self._labeller.tags(record, fault), step=key.seed[1], variant=fault)
        sample.path = self.index.split.image_path(record)
        sample.keeps_grid = (
            self._with_grid and not fault and (record.objects is not None or bool(record.captions))
        )
        try:
            self._load_image(sample, fault, crop, flip)
        except UnreadableImageError as error:
            size = self.settings.architecture.image_size
            blank = torch.zeros(3, size, size, dtype=torch.uint8)
            sample = Sample(np.full_like(sample.tags, -1), blank, problem=str(error))
        if key.task != "tags" and not sample.problem:
            self._labeller.add_labels(sample, record, crop, flip)
        sample.targets = {name: task.targets(sample, rng) for name, task in self.tasks.items()}
        return sample

    def _crop(self, rng: np.random.Generator) -> Box:
        if self.train.smallest_crop == 1 or rng.random() < 0.5:
            return _WHOLE
        size = np.clip(rng.uniform(self.train.smallest_crop, 1) * rng.uniform(0.87, 1.15, 2), 0, 1)
        low = rng.uniform(0, 1 - size)
        return low[0], low[1], low[0] + size[0], low[1] + size[1]

    def _load_image(self, sample: Sample, fault: tuple[str, int] | None, crop: Box, flip: bool) -> None:
        if self.cache and (cached := self.cache.read(sample.path, fault, with_grid=sample.keeps_grid)):
            sample.features, sample.geometry = cached
            return
        # A fault or a crop needs all the pixels.
        size = None if fault or crop != _WHOLE else self.settings.architecture.image_size
        image, sample.geometry = open_upright(sample.path, size)
        if fault:
            image = degrade(image, fault[0], np.random.default_rng(fault[1]))
        pixels = torch.from_numpy(to_pixels(image, self.settings.architecture, _in_pixels(crop, image)))
        sample.pixels = pixels.flip(-1) if flip else pixels


def _in_pixels(box: Box, image: Image.Image) -> Box:
    return box[0] * image.width, box[1] * image.height, box[2] * image.width, box[3] * image.height


def _cropped(item: LabelledBox, crop: Box) -> LabelledBox | None:
    low, size = np.array(crop[:2]), np.subtract(crop[2:], crop[:2])
    corners = (np.reshape(item.box, (2, 2)) - low) / size
    inside = corners.clip(0, 1)
    shown, whole = (np.prod(each[1] - each[0]) for each in (inside, corners))
    x1, y1, x2, y2 = inside.ravel().tolist()
    return (
        LabelledBox(item.name, (x1, y1, x2, y2), item.crowd or shown < _LEAST_VISIBLE * whole)
        if shown
        else None
    )
