"""How alike two predictions for one image are."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from mumu_scoring.metrics.matching import as_xywh
from mumu_scoring.metrics.overlaps import pairwise_iou
from mumu_scoring.predictions import Detection, Prediction
from mumu_scoring.rules import NAMESPACES
from mumu_scoring.text_rules import caption_tokens, normalize_label, single_line

# Rounding to whole pixels moves an edge this far, which is enough to take a thin box below any IoU.
_ROUNDING_PIXELS = 0.5
_LOOSE_IOU = 0.5


class Similarity(NamedTuple):
    tags: bool
    boxes: bool
    captions: bool
    similarity: float
    """From 0 to 1: the mean overlap of the tags, the boxes and the captions' words."""
    confidence_shift: float = 0
    """The largest difference between the scores of two matching boxes."""

    @property
    def agrees(self) -> bool:
        return self.tags and self.boxes and self.captions


UNLIKE = Similarity(False, False, False, 0)


def tag_set(prediction: Prediction) -> frozenset[str]:
    return frozenset(f"{space}:{label}" for space in NAMESPACES for label in getattr(prediction.tags, space))


def compare_predictions(one: Prediction, other: Prediction, box_iou: float) -> Similarity:
    if (one.tags, one.caption, one.detections) == (other.tags, other.caption, other.detections):
        return Similarity(True, True, True, 1)
    tags = tag_set(one), tag_set(other)
    words = Counter(caption_tokens(one.caption)), Counter(caption_tokens(other.caption))
    matches = match_boxes(one.detections, other.detections, min(box_iou, _LOOSE_IOU))
    close = [shift for iou, shift in matches if iou >= box_iou]
    box_count = len(one.detections) + len(other.detections)
    parts = (
        (len(tags[0] & tags[1]), len(tags[0]) + len(tags[1])),
        (len(matches), box_count),
        ((words[0] & words[1]).total(), words[0].total() + words[1].total()),
    )
    # Two empty lists say nothing of how alike the rest is.
    overlaps = [2 * shared / total for shared, total in parts if total]
    return Similarity(
        tags=tags[0] == tags[1],
        boxes=2 * len(close) == box_count,
        captions=single_line(one.caption) == single_line(other.caption),
        similarity=sum(overlaps) / len(overlaps),
        confidence_shift=max(close, default=0),
    )


def match_boxes(one: list[Detection], other: list[Detection], least_iou: float) -> list[tuple[float, float]]:
    """Pair boxes of the same label, best IoU first. Gives each pair's IoU and difference in score."""
    if not one or not other:
        return []
    labels = [np.array([normalize_label(found.label) for found in side]) for side in (one, other)]
    scores = [np.array([found.score for found in side]) for side in (one, other)]
    ious = _ious(*(np.array([found.bbox_xyxy for found in side]) for side in (one, other)))
    shifts = np.abs(scores[0][:, None] - scores[1])
    rows, columns = np.nonzero((ious >= least_iou) & (labels[0][:, None] == labels[1]))
    matches, taken_rows, taken_columns = [], set(), set()
    for pair in np.lexsort((shifts[rows, columns], -ious[rows, columns])).tolist():
        row, column = int(rows[pair]), int(columns[pair])
        if row not in taken_rows and column not in taken_columns:
            taken_rows.add(row)
            taken_columns.add(column)
            matches.append((float(ious[row, column]), float(shifts[row, column])))
    return matches


def _ious(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        is_rounded = np.abs(one[:, None] - other).max(axis=-1) <= _ROUNDING_PIXELS
        return np.where(is_rounded, 1.0, pairwise_iou(as_xywh(one), as_xywh(other)))
