"""Scores by tag, by category and by IoU. They tell labels, so a hidden reference has none."""

from dataclasses import dataclass

import numpy as np

from mumu_scoring.metrics.matching import IOU_THRESHOLDS
from mumu_scoring.metrics.totals import POINTS
from mumu_scoring.reference.stored import Reference
from mumu_scoring.scoring import Result


@dataclass(frozen=True)
class TagScore:
    namespace: str
    label: str
    positives: int
    predicted: int
    f1: float


@dataclass(frozen=True)
class CategoryScore:
    name: str
    novel: bool
    objects: int
    detections: int
    ap: float
    ap50: float


@dataclass(frozen=True)
class ThresholdScore:
    iou: float
    map_base: float | None
    map_novel: float | None


@dataclass(frozen=True)
class Breakdown:
    tags: list[TagScore]
    categories: list[CategoryScore]
    thresholds: list[ThresholdScore]


def break_down(result: Result, reference: Reference) -> Breakdown | None:
    if reference.hidden:
        return None
    return Breakdown(
        _by_tag(result, reference), _by_category(result, reference), _by_threshold(result, reference)
    )


def _by_tag(result: Result, reference: Reference) -> list[TagScore]:
    scored = result.evidence.scored
    truth = reference.truth.tags[scored]
    positives = (truth == 1).sum(axis=0).tolist()
    predicted = (result.evidence.tags[scored] & (truth >= 0)).sum(axis=0).tolist()
    return [
        TagScore(namespace, label, positives[column], predicted[column], POINTS * float(result.f1[column]))
        for column, (namespace, label) in enumerate(reference.rules.tag_labels)
        if positives[column]
    ]


def _by_category(result: Result, reference: Reference) -> list[CategoryScore]:
    truth, count = reference.truth, len(reference.categories)
    real = result.evidence.scored[truth.object_rows] & ~truth.object_is_crowd
    objects = np.bincount(truth.object_categories[real], minlength=count).tolist()
    detections = np.bincount(result.evidence.matches.categories, minlength=count).tolist()
    columns = zip(reference.categories, objects, detections, POINTS * result.precisions, strict=True)
    return [
        CategoryScore(category.name, category.novel, present, given, float(ap.mean()), float(ap[0]))
        for category, present, given, ap in columns
        if present
    ]


def _by_threshold(result: Result, reference: Reference) -> list[ThresholdScore]:
    if "detection" not in result.scores:
        return []
    is_novel = np.array([category.novel for category in reference.categories], bool)
    has_objects = ~np.isnan(result.precisions[:, 0])

    def mean(group: np.ndarray, threshold: int) -> float | None:
        values = result.precisions[group & has_objects, threshold]
        return POINTS * float(values.mean()) if len(values) else None

    return [
        ThresholdScore(round(iou, 2), mean(~is_novel, threshold), mean(is_novel, threshold))
        for threshold, iou in enumerate(IOU_THRESHOLDS.tolist())
    ]
