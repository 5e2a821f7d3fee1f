"""Paired differences between two sets of scores on the same images, and whether they are more than noise."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from mumu_scoring.metrics.bootstrap import gap_interval
from mumu_scoring.predictions import ModelInfo
from mumu_scoring.reference.stored import Reference
from mumu_scoring.scoring import DECIMALS

COST_NAMES = ("efficiency", *ModelInfo.__struct_fields__)
# On fewer images a bootstrap's interval is far too narrow. On one it has no width at all.
_MIN_IMAGES = 20


class Scores(NamedTuple):
    values: dict[str, float]
    samples: Mapping[str, np.ndarray]
    """On bootstrap samples of the images, which are the same for all that are compared."""


class Difference(msgspec.Struct, frozen=True):
    value: float
    low: float
    high: float
    within_noise: bool

    @property
    def reading(self) -> str:
        if not self.within_noise:
            return "clear"
        return "within noise" if self.low <= 0 <= self.high else "too few images"

    def describe(self, digits: int = 1) -> str:
        value, low, high = (f"{x:+z.{digits}f}" for x in (self.value, self.low, self.high))
        return f"{value} ({low} to {high}) {self.reading}"


def paired_differences(ours: Scores, theirs: Scores, reference: Reference) -> dict[str, Difference]:
    names = [name for name in ours.values if name in theirs.values and name not in COST_NAMES]
    gaps = {name: ours.values[name] - theirs.values[name] for name in names}
    thin, differences = _thinly_labelled(reference), {}
    if any(gaps.get(name) for name in thin & {"tagging", "detection", "cider", "spice", "clipscore"}):
        thin.add("final")
    for name, gap in gaps.items():
        ends = gap_interval(gap, ours.samples[name] - theirs.samples[name])
        low, high = (round(end, DECIMALS) for end in ends)
        differences[name] = Difference(gap, low, high, name in thin or low <= 0 <= high)
    return differences


def too_few_notes(reference: Reference) -> Iterator[str]:
    thin = _thinly_labelled(reference)
    tasks = {"tagging": "tags", "detection": "boxes", "map_novel": "novel objects", "cider": "captions"}
    if labels := " or ".join(label for name, label in tasks.items() if name in thin):
        yield f"Fewer than {_MIN_IMAGES} images have {labels}, so no difference in those counts as clear."


def _thinly_labelled(reference: Reference) -> set[str]:
    truth = reference.truth
    is_novel = np.array([category.novel for category in reference.categories], bool)[truth.object_categories]
    rows, is_novel = truth.object_rows[~truth.object_is_crowd], is_novel[~truth.object_is_crowd]
    images = {
        "tagging": (truth.tags >= 0).any(axis=1).sum(),
        "detection": len(set(rows)),
        "map_base": len(set(rows[~is_novel])),
        "map_novel": len(set(rows[is_novel])),
        **dict.fromkeys(("captioning", "cider", "spice", "clipscore"), len(truth.captioned_rows)),
    }
    return {name for name, count in images.items() if 0 < count < _MIN_IMAGES}
