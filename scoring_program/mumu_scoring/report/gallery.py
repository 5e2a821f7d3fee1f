"""The images on which a submission did best and worst in each task, for a local report."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from mumu_scoring.captions import read_reference_captions
from mumu_scoring.common.errors import MumuError
from mumu_scoring.html import thumbnail_uri
from mumu_scoring.metrics.per_image import PerImageStats
from mumu_scoring.metrics.tagging import predicted_tags
from mumu_scoring.predictions import Box, Detection, Prediction
from mumu_scoring.reference.stored import CAPTIONS_FOLDER, Reference
from mumu_scoring.scoring import Result
from mumu_scoring.submission.columns import Submission

_IMAGES_SHOWN = 3
_BOXES_SHOWN = 8
# Models differ too much in their scores for one fixed threshold.
_SHARE_OF_BEST_SCORE = 1 / 3
_SAME_LOCATION = 0.05  # Of the diagonal.

LabelledBox = tuple[str, list[float]]


@dataclass(frozen=True)
class Example:
    image_id: str
    name: str
    value: float
    uri: str | None
    size: list[int]
    boxes: list[LabelledBox]
    true_boxes: list[LabelledBox]
    tags: list[tuple[str, bool]]
    """Those that were given and checked, and whether each is right."""
    unchecked_tags: list[str]
    missed_tags: list[str]
    caption: str
    true_captions: list[str]


@dataclass(frozen=True)
class GallerySection:
    title: str
    measure: str
    examples: list[Example]


def check_gallery_images(reference: Reference, images: Mapping[str, Path]) -> None:
    if reference.hidden:
        raise MumuError("--images would draw the labels of a hidden reference. Leave it out.")
    if images.keys().isdisjoint(reference.image_ids):
        raise MumuError(
            f'--images holds none of the reference\'s images, such as "{reference.image_ids[0]}".'
        )


def gallery(
    result: Result,
    submission: Submission,
    reference: Reference,
    images: Mapping[str, Path],
    file_names: Mapping[str, str] | None = None,
) -> list[GallerySection]:
    check_gallery_images(reference, images)
    maker = ExampleMaker(reference, images, file_names)
    positions = {image_id: position for position, image_id in enumerate(submission.image_ids)}

    def example(row: int, value: float) -> Example:
        return maker.example(row, value, submission.prediction(positions[reference.image_ids[row]]))

    sections = []
    for task, (measure, values) in image_measures(result.evidence, reference).items():
        rows = [row for row in np.argsort(values, kind="stable").tolist() if not np.isnan(values[row])]
        rows = [row for row in rows if reference.image_ids[row] in images]
        best = rows[::-1][: min(_IMAGES_SHOWN, (len(rows) + 1) // 2)]
        worst = rows[: min(_IMAGES_SHOWN, len(rows) // 2)]
        for end, chosen in (("best", best), ("worst", worst)):
            if chosen:
                examples = [example(row, float(values[row])) for row in chosen]
                sections.append(GallerySection(f"{task}: {end}", measure, examples))
    return sections


def image_measures(stats: PerImageStats, reference: Reference) -> dict[str, tuple[str, np.ndarray]]:
    """For each task, the name of a measure and its value on each image, NaN without labels."""
    return {
        "Tagging": ("F1 of its checked tags", _tag_f1(stats, reference)),
        "Detection": ("share of its objects found at IoU 0.5", _recall(stats, reference)),
        "Captioning": ("CIDEr-D", stats.captions.get("cider", np.empty(0))),
    }


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.full(len(whole), np.nan), where=whole > 0)


def _tag_f1(stats: PerImageStats, reference: Reference) -> np.ndarray:
    true, given = reference.truth.tags == 1, stats.tags & (reference.truth.tags >= 0)
    return _share(2 * (true & given).sum(axis=1), true.sum(axis=1) + given.sum(axis=1))


def _recall(stats: PerImageStats, reference: Reference) -> np.ndarray:
    truth, matches, count = reference.truth, stats.matches, len(reference.image_ids)
    found = np.bincount(matches.rows[matches.hit_bits & 1 == 1], minlength=count)
    return _share(found, np.bincount(truth.object_rows[~truth.object_is_crowd], minlength=count))


@dataclass(frozen=True)
class ExampleMaker:
    reference: Reference
    images: Mapping[str, Path]
    file_names: Mapping[str, str] | None = None
    """By image id, what the user called the files that a cut renamed."""

    @cached_property
    def _true_captions(self) -> dict[int, list[str]]:
        rows = self.reference.truth.captioned_rows.tolist()
        texts = read_reference_captions(self.reference.folder / CAPTIONS_FOLDER) if rows else []
        return dict(zip(rows, texts, strict=True))

    def example(self, row: int, value: float, prediction: Prediction) -> Example:
        truth, rules = self.reference.truth, self.reference.rules
        (given,) = predicted_tags([prediction.tags], np.zeros(1, int), 1, rules)
        tags = list(
            zip((label for _, label in rules.tag_labels), given, truth.tags[row].tolist(), strict=True)
        )
        own = truth.object_rows == row
        names = (self.reference.categories[number].name for number in truth.object_categories[own])
        path = self.images[prediction.image_id]
        return Example(
            image_id=prediction.image_id,
            name=(self.file_names or {}).get(prediction.image_id, path.name),
            value=value,
            uri=thumbnail_uri(path),
            size=truth.sizes[row].tolist(),
            boxes=[
                (f"{d.label} {d.score:.2f}", list(d.bbox_xyxy)) for d in top_detections(prediction.detections)
            ],
            true_boxes=list(zip(names, truth.object_boxes[own].tolist(), strict=True)),
            tags=[(label, true == 1) for label, said, true in tags if said and true >= 0],
            unchecked_tags=[label for label, said, true in tags if said and true < 0],
            missed_tags=[label for label, said, true in tags if not said and true == 1],
            caption=prediction.caption,
            true_captions=self._true_captions.get(row, []),
        )


def best_per_location(detections: Iterable[Detection]) -> Iterator[Detection]:
    """Best first. An open-vocabulary model gives one box many labels, of which this keeps one."""
    places: list[Box] = []
    for detection in sorted(detections, key=lambda d: -d.score):
        x1, y1, x2, y2 = box = detection.bbox_xyxy
        if all(math.dist(box, place) > _SAME_LOCATION * math.hypot(x2 - x1, y2 - y1) for place in places):
            places.append(box)
            yield detection


def top_detections(detections: Sequence[Detection], min_score: float | None = None) -> list[Detection]:
    """The detections worth showing, best first: those from `min_score` up, or else the few near the best."""
    if min_score is not None:
        return sorted((d for d in detections if d.score >= min_score), key=lambda d: -d.score)
    ranked = list(islice(best_per_location(detections), _BOXES_SHOWN))
    return [d for d in ranked if d.score >= _SHARE_OF_BEST_SCORE * ranked[0].score]
