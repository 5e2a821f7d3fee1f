"""Task B, second step: COCO's average precision from matched detections."""

import numpy as np

from mumu_scoring.metrics.matching import IOU_THRESHOLDS, Matches
from mumu_scoring.reference.truth import GroundTruth

RECALL_POINTS = np.linspace(0, 1, 101)


def average_precisions(
    matches: Matches, truth: GroundTruth, category_count: int, weights: np.ndarray
) -> np.ndarray:
    """(categories, IoU thresholds, samples). A category without objects is NaN."""
    samples = weights.shape[1]
    object_counts = np.zeros((category_count, samples), np.int32)
    real = ~truth.object_is_crowd
    np.add.at(object_counts, truth.object_categories[real], weights[truth.object_rows[real]].astype(np.int32))
    precisions = np.zeros((category_count, len(IOU_THRESHOLDS), samples))
    starts = np.searchsorted(matches.categories, np.arange(category_count + 1))
    for category in np.unique(matches.categories[matches.hit_bits > 0]).tolist():
        own = slice(starts[category], starts[category + 1])
        precisions[category] = _category_precisions(
            matches.hit_bits[own],
            matches.ignored_bits[own],
            weights[matches.rows[own]],
            object_counts[category],
        )
    return np.where(object_counts[:, None] > 0, precisions, np.nan)


def _category_precisions(
    hit_bits: np.ndarray, ignored_bits: np.ndarray, counts: np.ndarray, object_counts: np.ndarray
) -> np.ndarray:
    """`counts` is (ranked detections, samples). Precision peaks only at hits, so only those are visited."""
    notable = np.flatnonzero(hit_bits | ignored_bits)
    # The detections from after one notable detection up to the next, summed, then accumulated.
    run_starts = np.concatenate([[0], notable[:-1] + 1])
    ranked_so_far = np.add.reduceat(counts[: notable[-1] + 1], run_starts, dtype=np.int32).cumsum(
        0, dtype=np.int32
    )
    counts, hit_bits, ignored_bits = counts[notable], hit_bits[notable], ignored_bits[notable]
    precisions = np.zeros((len(IOU_THRESHOLDS), counts.shape[1]))
    for threshold in range(len(IOU_THRESHOLDS)):
        hits = np.flatnonzero(hit_bits >> threshold & 1)
        if not len(hits):
            continue
        judged = ranked_so_far[hits]
        ignored = np.flatnonzero(ignored_bits >> threshold & 1)
        if len(ignored):
            earlier = np.searchsorted(ignored, hits)
            judged[earlier > 0] -= counts[ignored].cumsum(0, dtype=np.int32)[earlier[earlier > 0] - 1]
        precisions[threshold] = _area(counts[hits].cumsum(0, dtype=np.int32), judged, object_counts)
    return precisions


def _area(found: np.ndarray, judged: np.ndarray, object_counts: np.ndarray) -> np.ndarray:
    """The mean, over the recall points, of the best precision at that recall or beyond."""
    precision = found / np.maximum(judged, 1)
    best_from_here = np.maximum.accumulate(precision[::-1], axis=0)[::-1]
    recall = found / np.maximum(object_counts, 1)
    nearest_point = np.rint(recall * (len(RECALL_POINTS) - 1)).astype(np.int32)
    points_reached = nearest_point + (RECALL_POINTS[nearest_point] <= recall)
    newly_reached = np.diff(points_reached, axis=0, prepend=0)
    return (best_from_here * newly_reached).sum(axis=0) / len(RECALL_POINTS)
