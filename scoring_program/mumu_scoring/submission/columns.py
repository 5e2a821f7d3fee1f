"""A submission in memory. Its millions of boxes are arrays, not objects."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count

import numpy as np

from mumu_scoring.predictions import Detection, ModelInfo, Prediction, Tags
from mumu_scoring.submission.findings import Unreadable

# Each different label costs time and memory that a box does not.
MAX_LABELS = 2_000_000


@dataclass(frozen=True)
class Submission:
    """Predictions in the order of the file."""

    model_info: ModelInfo | None
    image_ids: list[str]
    tags: list[Tags]
    captions: list[str]
    labels: list[str]
    """The distinct detection labels."""
    starts: np.ndarray
    """Image i has the detections from starts[i] up to starts[i + 1]."""
    label_numbers: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray

    def prediction(self, position: int) -> Prediction:
        span = slice(self.starts[position], self.starts[position + 1])
        rows = zip(
            self.label_numbers[span].tolist(),
            self.scores[span].tolist(),
            self.boxes[span].tolist(),
            strict=True,
        )
        detections = [Detection(self.labels[number], score, tuple(box)) for number, score, box in rows]
        return Prediction(self.image_ids[position], self.tags[position], detections, self.captions[position])

    def predictions(self) -> Iterator[Prediction]:
        return map(self.prediction, range(len(self.image_ids)))


def collect(predictions: Iterable[Prediction], model_info: ModelInfo | None = None) -> Submission:
    image_ids, tags, captions, starts = [], [], [], [0]
    numbers: defaultdict[str, int] = defaultdict(count().__next__)
    label_numbers, scores, boxes = array("i"), array("d"), array("d")
    for prediction in predictions:
        image_ids.append(prediction.image_id)
        tags.append(prediction.tags)
        captions.append(prediction.caption)
        detections = prediction.detections
        label_numbers.fromlist([numbers[detection.label] for detection in detections])
        if len(numbers) > MAX_LABELS:
            example = f"The detections have over {MAX_LABELS:,} different labels."
            raise Unreadable("too_many_labels", example, "Name each object by its kind, in a word or two.")
        scores.fromlist([detection.score for detection in detections])
        boxes.fromlist(list(chain.from_iterable([detection.bbox_xyxy for detection in detections])))
        starts.append(len(scores))
    columns = (
        np.array(starts),
        np.asarray(label_numbers),
        np.asarray(scores),
        np.asarray(boxes).reshape(-1, 4),
    )
    return Submission(model_info, image_ids, tags, captions, list(numbers), *columns)
