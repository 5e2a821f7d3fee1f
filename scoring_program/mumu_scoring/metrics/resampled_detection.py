"""`average_precisions` for a thousand resamples at once, compiled, in memory that no upload can inflate."""

import numba
import numpy as np

from mumu_scoring.metrics.detection import RECALL_POINTS
from mumu_scoring.metrics.matching import IOU_THRESHOLDS, Matches
from mumu_scoring.reference.truth import GroundTruth

_THRESHOLDS, _STEPS = len(IOU_THRESHOLDS), len(RECALL_POINTS) - 1


def resampled_precisions(
    matches: Matches, truth: GroundTruth, category_count: int, weights: np.ndarray
) -> np.ndarray:
    """(categories, IoU thresholds, samples). A category without objects is NaN."""
    precisions = np.full((category_count, _THRESHOLDS, weights.shape[1]), np.nan)
    starts = np.searchsorted(matches.categories, np.arange(category_count + 1))
    real = ~truth.object_is_crowd
    object_rows, object_categories = truth.object_rows[real], truth.object_categories[real]
    for category in np.unique(object_categories).tolist():
        objects = weights[object_rows[object_categories == category]].sum(axis=0, dtype=np.int32)
        own = slice(starts[category], starts[category + 1])
        sums = _sum_precisions(
            matches.rows[own], matches.hit_bits[own], matches.ignored_bits[own], weights, objects
        )
        precisions[category] = np.where(objects > 0, sums / len(RECALL_POINTS), np.nan)
    return precisions


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _sum_precisions(
    rows: np.ndarray, hit_bits: np.ndarray, ignored_bits: np.ndarray, weights: np.ndarray, objects: np.ndarray
) -> np.ndarray:
    """The sum, over the recall points, of the best precision at that recall or beyond.

    The first pass counts up to the last hit. The second walks back, and takes each detection off the counts.
    """
    end, samples = len(rows), len(objects)
    while end and not hit_bits[end - 1]:
        end -= 1
    ranked = np.zeros(samples, np.int32)
    found, ignored = np.zeros((_THRESHOLDS, samples), np.int32), np.zeros((_THRESHOLDS, samples), np.int32)
    best, sums = np.zeros((_THRESHOLDS, samples)), np.zeros((_THRESHOLDS, samples))
    for step in range(2 * end):
        detection, sign = (step, 1) if step < end else (2 * end - 1 - step, -1)
        weight = weights[rows[detection]]
        for threshold in range(_THRESHOLDS):
            if hit_bits[detection] >> threshold & 1:
                if sign < 0:
                    for sample in range(samples):
                        hits = found[threshold, sample]
                        precision = hits / max(ranked[sample] - ignored[threshold, sample], 1)
                        gain = max(precision - best[threshold, sample], 0.0)
                        best[threshold, sample] += gain
                        # The gain holds for every recall point up to here. Rounding is as in RECALL_POINTS.
                        recall = hits / max(objects[sample], 1)
                        nearest = np.rint(recall * _STEPS)
                        sums[threshold, sample] += gain * (nearest + (nearest * (1 / _STEPS) <= recall))
                for sample in range(samples):
                    found[threshold, sample] += sign * weight[sample]
            elif ignored_bits[detection] >> threshold & 1:
                for sample in range(samples):
                    ignored[threshold, sample] += sign * weight[sample]
        for sample in range(samples):
            ranked[sample] += sign * weight[sample]
    return sums
