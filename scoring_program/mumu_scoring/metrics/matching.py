"""Task B, first step: which detections count, and which object each one finds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from mumu_scoring.reference.truth import GroundTruth
from mumu_scoring.split import Category
from mumu_scoring.submission.columns import Submission
from mumu_scoring.text_rules import label_lookup, normalize_label

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
UNKNOWN = -1

_THRESHOLD_BITS = 1 << np.arange(len(IOU_THRESHOLDS), dtype=np.uint16)
# hotcoco returns dozens of lists for each cell. Small batches die young, which spares the garbage collector.
_CELLS_AT_ONCE = 100


@dataclass(frozen=True)
class Matches:
    """The detections that count, by category and then in rank order. Bit t stands for IoU threshold t."""

    categories: np.ndarray
    rows: np.ndarray
    hit_bits: np.ndarray
    ignored_bits: np.ndarray


def label_categories(labels: Sequence[str], categories: Sequence[Category]) -> np.ndarray:
    """The category that each label names, or UNKNOWN."""
    lookup = label_lookup((category.name, category.synonyms) for category in categories)
    return np.array([lookup.get(normalize_label(label), UNKNOWN) for label in labels], np.int32)


def as_xywh(boxes: np.ndarray) -> np.ndarray:
    """COCO's form. A box whose area is 0 or overflows becomes empty: a NaN overlap would match anything."""
    with np.errstate(over="ignore", invalid="ignore"):
        sizes = boxes[:, 2:] - boxes[:, :2]
        areas = sizes[:, 0] * sizes[:, 1]
    return np.where((np.isfinite(areas) & (areas > 0))[:, None], np.hstack([boxes[:, :2], sizes]), 0.0)


def match_detections(
    submission: Submission, image_rows: np.ndarray, categories: Sequence[Category], truth: GroundTruth
) -> Matches:
    """`image_rows` gives the reference's row for each image of the submission."""
    rows = np.repeat(image_rows.astype(np.int32), np.diff(submission.starts))
    named = label_categories(submission.labels, categories)[submission.label_numbers]
    has_objects = np.zeros(len(categories) + 1, bool)  # UNKNOWN indexes the spare last entry.
    has_objects[truth.object_categories[~truth.object_is_crowd]] = True
    counted = np.flatnonzero(has_objects[named])
    counted = counted[truth.is_checked(rows[counted], named[counted])]
    # Stable sorts: equal scores keep the order of the image ids, then their order within the image.
    counted = counted[np.argsort(rows[counted], kind="stable")]
    counted = counted[np.argsort(named[counted].astype(np.min_scalar_type(len(categories))), kind="stable")]
    for own in np.split(counted, np.flatnonzero(np.diff(named[counted])) + 1):
        own[:] = own[np.argsort(-submission.scores[own], kind="stable")]
    rows, named = rows[counted], named[counted]

    # A cell is one category in one image. Only in cells with objects is there anything to match.
    cells = rows.astype(np.int64) * len(categories) + named
    object_cells = truth.object_rows * len(categories) + truth.object_categories
    contested = np.flatnonzero(np.isin(cells, object_cells))
    matched_bits, ignored_bits = np.zeros((2, len(counted)), np.uint16)
    matched_bits[contested], ignored_bits[contested] = _match_cells(
        cells[contested], submission.boxes[counted[contested]], object_cells, truth
    )
    hit_bits = matched_bits & ~ignored_bits
    partial = truth.is_partial(rows, named)
    ignored_bits[partial] = ~hit_bits[partial] & _THRESHOLD_BITS.sum(dtype=np.uint16)
    return Matches(named, rows, hit_bits, ignored_bits)


def _match_cells(
    cells: np.ndarray, boxes: np.ndarray, object_cells: np.ndarray, truth: GroundTruth
) -> np.ndarray:
    """Matched and crowd bits of ranked detections."""
    bits = np.zeros((2, len(cells)), np.uint16)
    by_cell, objects_by_cell = np.argsort(cells, kind="stable"), np.argsort(object_cells, kind="stable")
    sorted_cells, sorted_object_cells = cells[by_cell], object_cells[objects_by_cell]
    distinct = np.unique(cells)
    for start in range(0, len(distinct), _CELLS_AT_ONCE):
        batch = distinct[start : start + _CELLS_AT_ONCE]
        span = [batch[0], batch[-1] + 1]
        own = by_cell[slice(*np.searchsorted(sorted_cells, span))]
        objects = objects_by_cell[slice(*np.searchsorted(sorted_object_cells, span))]
        objects = objects[np.isin(object_cells[objects], batch)]
        bits[:, own] = _hotcoco_matches(
            np.searchsorted(batch, cells[own]) + 1,
            as_xywh(boxes[own]),
            np.searchsorted(batch, object_cells[objects]) + 1,
            as_xywh(truth.object_boxes[objects]),
            truth.object_is_crowd[objects],
        )
    return bits


def _hotcoco_matches(
    cells: np.ndarray,
    boxes: np.ndarray,
    object_cells: np.ndarray,
    object_boxes: np.ndarray,
    is_crowd: np.ndarray,
) -> np.ndarray:
    """Match with hotcoco, with each (image, category) cell as one image. Input is by cell, then by rank."""
    import hotcoco

    images = [{"id": cell} for cell in range(1, int(cells[-1]) + 1)]
    objects = hotcoco.COCO.from_arrays(
        images,
        [{"id": 1, "name": "any"}],
        object_cells,
        np.ones_like(object_cells),
        object_boxes,
        iscrowd=is_crowd,
    )
    falling_scores = np.linspace(1, 0, len(cells))
    detections = objects.load_res(np.column_stack([cells, boxes, falling_scores, np.ones(len(cells))]))
    evaluation = hotcoco.COCOeval(objects, detections, "bbox")
    settings = evaluation.params
    settings.iou_thrs = IOU_THRESHOLDS.tolist()
    settings.area_rng, settings.area_rng_lbl, settings.max_dets = [[0, np.inf]], ["all"], [len(cells)]
    evaluation.params = settings
    evaluation.evaluate()
    results = [result for result in evaluation.eval_imgs if result]
    numbers = np.array([number for result in results for number in result["dtIds"]]) - 1
    bits = np.zeros((2, len(cells)), np.uint16)
    for kind, key in enumerate(("dtMatched", "dtIgnore")):
        by_threshold = zip(*(result[key] for result in results), strict=True)
        flags = bytes(chain.from_iterable(chain.from_iterable(by_threshold)))
        bits[kind, numbers] = _THRESHOLD_BITS @ np.frombuffer(flags, np.uint8).reshape(-1, len(numbers))
    return bits
