"""Task B, second step: COCO's average precision from matched detections."""

import numpy as np

from mumu_scoring.metrics.matching import IOU_THRESHOLDS, Matches
from mumu_scoring.reference.truth import GroundTruth

RECALL_POINTS = np.linspace(0, 1, 101)


def average_precisions(
    matches: Matches, truth: GroundTruth, category_count: int, scored: np.ndarray
) -> np.ndarray:
    """(categories, IoU thresholds). A category without objects in the `scored` images is NaN."""
    counted = scored[truth.object_rows] & ~truth.object_is_crowd
    objects = np.bincount(truth.object_categories[counted], minlength=category_count)
    precisions = np.full((category_count, len(IOU_THRESHOLDS)), np.nan)
    starts = np.searchsorted(matches.categories, np.arange(category_count + 1))
    for category in np.flatnonzero(objects):
        own = slice(starts[category], starts[category + 1])
        hit_bits = matches.hit_bits[own]
        false_bits = ~(hit_bits | matches.ignored_bits[own])
        for threshold in range(len(IOU_THRESHOLDS)):
            hits, false = (np.flatnonzero(bits & (1 << threshold) > 0) for bits in (hit_bits, false_bits))
            curve = precision_curve(hits, false, objects[category], RECALL_POINTS)
            precisions[category, threshold] = curve.mean()
    return precisions


def precision_curve(hits: np.ndarray, false: np.ndarray, objects: int, recalls: np.ndarray) -> np.ndarray:
    """The best precision at each recall or beyond, from the ascending ranks of hits and false detections."""
    found = np.arange(1, len(hits) + 1)
    precisions = np.append(found / (found + np.searchsorted(false, hits)), 0)
    return np.maximum.accumulate(precisions[::-1])[::-1][np.searchsorted(found / max(objects, 1), recalls)]
