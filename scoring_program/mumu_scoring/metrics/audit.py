"""A and B once more, by scikit-learn and pycocotools, for the audit of prize winners.

It shares only the reading of labels and boxes with the fast engine.
"""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from mumu_scoring.common.errors import require
from mumu_scoring.metrics.matching import IOU_THRESHOLDS, UNKNOWN, as_xywh, label_categories
from mumu_scoring.reference.truth import UNCHECKED, GroundTruth
from mumu_scoring.split import Category
from mumu_scoring.submission.columns import Submission


def audited_f1(predicted: np.ndarray, truth: np.ndarray) -> np.ndarray:
    f1_score = require("sklearn.metrics", "audit").f1_score
    scores = np.full(truth.shape[1], np.nan)
    for column in np.flatnonzero((truth == 1).any(axis=0)):
        checked = truth[:, column] != UNCHECKED
        scores[column] = f1_score(truth[checked, column] == 1, predicted[checked, column])
    return scores


def audited_precisions(
    submission: Submission, image_rows: np.ndarray, categories: Sequence[Category], truth: GroundTruth
) -> np.ndarray:
    """(categories, IoU thresholds). One category at a time, which keeps pycocotools within memory."""
    rows = np.repeat(image_rows, np.diff(submission.starts))
    named = label_categories(submission.labels, categories)[submission.label_numbers]
    counted = named != UNKNOWN
    counted[counted] = truth.is_checked(rows[counted], named[counted])
    in_scored_images = np.isin(truth.object_rows, image_rows)
    precisions = np.full((len(categories), len(IOU_THRESHOLDS)), np.nan)
    for category in np.unique(truth.object_categories[in_scored_images & ~truth.object_is_crowd]):
        objects = in_scored_images & (truth.object_categories == category)
        own = counted & (named == category)
        partial_rows = image_rows[truth.is_partial(image_rows, np.full(len(image_rows), category))]
        precisions[category] = _pycocotools_precisions(
            _annotations(
                truth.object_rows[objects],
                truth.object_boxes[objects],
                "iscrowd",
                truth.object_is_crowd[objects],
            ),
            _annotations(rows[own], submission.boxes[own], "score", submission.scores[own]),
            set(partial_rows.tolist()),
        )
    return precisions


def _annotations(rows: np.ndarray, boxes: np.ndarray, key: str, values: np.ndarray) -> list[dict[str, Any]]:
    columns = zip(rows.tolist(), as_xywh(boxes).tolist(), values.tolist(), strict=True)
    # An area of 1 keeps every box inside pycocotools' range for all sizes, which has an upper end.
    return [
        {"id": number, "image_id": row, "category_id": 1, "bbox": box, "area": 1, key: value}
        for number, (row, box, value) in enumerate(columns, start=1)
    ]


def _pycocotools_precisions(
    objects: list[dict[str, Any]], detections: list[dict[str, Any]], partial_rows: set[int]
) -> np.ndarray:
    images = [{"id": row} for row in sorted({annotation["image_id"] for annotation in objects + detections})]

    def indexed(annotations: list[dict[str, Any]]) -> Any:
        dataset = require("pycocotools.coco", "audit").COCO()
        dataset.dataset = {"images": images, "categories": [{"id": 1}], "annotations": annotations}
        dataset.createIndex()
        return dataset

    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = require("pycocotools.cocoeval", "audit").COCOeval(
            indexed(objects), indexed(detections), "bbox"
        )
        evaluation.params.areaRng, evaluation.params.areaRngLbl = evaluation.params.areaRng[:1], ["all"]
        evaluation.params.maxDets = [len(detections) + 1]
        evaluation.evaluate()
        for result in evaluation.evalImgs:
            if result and result["image_id"] in partial_rows:
                result["dtIgnore"] = np.logical_or(result["dtIgnore"], result["dtMatches"] == 0)
        evaluation.accumulate()
    return evaluation.eval["precision"][:, :, 0, 0, 0].mean(axis=1)
