"""Why detection scored what it did. It tells labels, so a hidden reference has none."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mumu_scoring.metrics.detection import RECALL_POINTS, precision_curve
from mumu_scoring.metrics.errors import find_errors
from mumu_scoring.metrics.matching import IOU_THRESHOLDS, UNKNOWN, label_categories
from mumu_scoring.metrics.overlaps import SIZES, Overlaps, bit_of, find_overlaps
from mumu_scoring.metrics.totals import POINTS
from mumu_scoring.reference.stored import Reference
from mumu_scoring.submission.columns import Submission

_MAX_LISTED = 50
_CURVES_AT = (0, 5)  # IoU 0.5 and 0.75
_COARSE_STEP = 5


@dataclass(frozen=True)
class SizeScore:
    size: str
    objects: int
    ap: float
    ap50: float


@dataclass(frozen=True)
class Curve:
    group: str
    iou: float
    precision: list[float]
    """At recalls from 0 to 1 in steps of 0.01, as a mean over the group's categories."""


@dataclass(frozen=True)
class Confusion:
    category: str
    label: str
    objects: int


@dataclass(frozen=True)
class UnknownLabel:
    label: str
    boxes: int
    objects: int
    """Those that it lies on, and that no box with the right label found."""


@dataclass(frozen=True)
class Diagnosis:
    errors: dict[str, float]
    error_counts: dict[str, int]
    sizes: list[SizeScore]
    curves: list[Curve]
    category_curves: dict[str, list[float]]
    """At IoU 0.5, in steps of 0.05 of recall."""
    confusions: list[Confusion]
    unknown_labels: list[UnknownLabel]


def diagnose(submission: Submission, reference: Reference) -> Diagnosis | None:
    if reference.hidden:
        return None
    overlaps, categories = find_overlaps(submission, reference), reference.categories
    if not overlaps.wanted_bits.any():
        return None
    errors, ranks = find_errors(overlaps, len(categories)), overlaps.by_category(len(categories))
    sizes = []
    curves: dict[int, np.ndarray] = {}
    for size in SIZES:
        objects = overlaps.object_counts(bit_of(size, 0), len(categories))
        if present := np.flatnonzero(objects).tolist():
            own = {number: _curves(overlaps, ranks[number], size, objects[number]) for number in present}
            ap = POINTS * np.mean(list(own.values()), axis=(0, 2))
            sizes.append(SizeScore(size, int(objects.sum()), float(ap.mean()), float(ap[0])))
            curves = own if size == "all" else curves
    true = overlaps.object_categories[overlaps.nearest[1, errors.confused]].tolist()
    labels = overlaps.labels[errors.confused].tolist()
    named = label_categories(submission.labels, categories)
    said = [submission.labels[n] if named[n] == UNKNOWN else categories[named[n]].name for n in labels]
    pairs = Counter(zip((categories[number].name for number in true), said, strict=True))
    return Diagnosis(
        errors.gains,
        errors.counts,
        sizes,
        list(_group_curves(curves, reference)),
        {categories[number].name: own[0, ::_COARSE_STEP].round(3).tolist() for number, own in curves.items()},
        [Confusion(*pair, count) for pair, count in pairs.most_common(_MAX_LISTED)],
        _unknown_labels(submission, named, labels),
    )


def _curves(overlaps: Overlaps, ranks: np.ndarray, size: str, objects: int) -> np.ndarray:
    """(IoU thresholds, recall points)"""
    places = np.flatnonzero(overlaps.hit_bits[ranks])
    hit_bits, false_bits = (
        overlaps.hit_bits[ranks[places]],
        overlaps.false_bits[ranks[: places.max(initial=0)]],
    )
    bits = (bit_of(size, threshold) for threshold in range(len(IOU_THRESHOLDS)))
    sides = ((places[hit_bits & bit > 0], np.flatnonzero(false_bits & bit > 0)) for bit in bits)
    return np.stack([precision_curve(hits, false, objects, RECALL_POINTS) for hits, false in sides])


def _group_curves(curves: dict[int, np.ndarray], reference: Reference) -> Iterator[Curve]:
    for group, novel in (("base", False), ("novel", True)):
        if own := [each for number, each in curves.items() if reference.categories[number].novel == novel]:
            for at in _CURVES_AT:
                precision = np.mean(own, axis=0)[at].round(4).tolist()
                yield Curve(group, round(float(IOU_THRESHOLDS[at]), 2), precision)


def _unknown_labels(submission: Submission, named: np.ndarray, confused: list[int]) -> list[UnknownLabel]:
    """Those that cost the most objects come first."""
    boxes, objects = (
        np.bincount(numbers, minlength=len(named))
        for numbers in (submission.label_numbers, np.array(confused, int))
    )
    order = np.lexsort((-boxes, -objects))
    return [
        UnknownLabel(submission.labels[number], int(boxes[number]), int(objects[number]))
        for number in order[named[order] == UNKNOWN][:_MAX_LISTED].tolist()
    ]
