"""The images on which a submission did best and worst in each task, for a local report."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mumu_scoring.captions import read_reference_captions
from mumu_scoring.common.errors import MumuError
from mumu_scoring.html import thumbnail_uri
from mumu_scoring.predictions import Prediction
from mumu_scoring.reference.stored import CAPTIONS_FOLDER, Reference
from mumu_scoring.rules import NAMESPACES
from mumu_scoring.scoring import Result
from mumu_scoring.submission.columns import Submission

_IMAGES_SHOWN = 3
_BOXES_SHOWN = 15

LabelledBox = tuple[str, list[float]]


@dataclass(frozen=True)
class Example:
    image_id: str
    value: float
    uri: str | None
    size: list[int]
    boxes: list[LabelledBox]
    true_boxes: list[LabelledBox]
    tags: list[str]
    true_tags: list[str] | None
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
    result: Result, submission: Submission, reference: Reference, images: Mapping[str, Path]
) -> list[GallerySection]:
    check_gallery_images(reference, images)
    example = _example_maker(submission, reference, images)
    measures = {
        "Tagging": ("F1 of its tags", _tag_f1(result, reference)),
        "Detection": ("share of its objects found at IoU 0.5", _recall(result, reference)),
        "Captioning": ("CIDEr-D", result.evidence.captions.get("cider", np.empty(0))),
    }
    sections = []
    for task, (measure, values) in measures.items():
        rows = [row for row in np.argsort(values, kind="stable").tolist() if not np.isnan(values[row])]
        rows = [row for row in rows if reference.image_ids[row] in images]
        best = rows[::-1][: min(_IMAGES_SHOWN, (len(rows) + 1) // 2)]
        worst = rows[: min(_IMAGES_SHOWN, len(rows) // 2)]
        for end, chosen in (("best", best), ("worst", worst)):
            if chosen:
                sections.append(
                    GallerySection(
                        f"{task}: {end}", measure, [example(row, float(values[row])) for row in chosen]
                    )
                )
    return sections


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.full(len(whole), np.nan), where=whole > 0)


def _tag_f1(result: Result, reference: Reference) -> np.ndarray:
    true, given = reference.truth.tags == 1, result.evidence.tags & (reference.truth.tags >= 0)
    return _share(2 * (true & given).sum(axis=1), true.sum(axis=1) + given.sum(axis=1))


def _recall(result: Result, reference: Reference) -> np.ndarray:
    truth, matches, count = reference.truth, result.evidence.matches, len(reference.image_ids)
    found = np.bincount(matches.rows[matches.hit_bits & 1 == 1], minlength=count)
    return _share(found, np.bincount(truth.object_rows[~truth.object_is_crowd], minlength=count))


def _example_maker(
    submission: Submission, reference: Reference, images: Mapping[str, Path]
) -> Callable[[int, float], Example]:
    truth = reference.truth
    positions = {image_id: position for position, image_id in enumerate(submission.image_ids)}
    texts = read_reference_captions(reference.folder / CAPTIONS_FOLDER) if len(truth.captioned_rows) else []
    true_captions = dict(zip(truth.captioned_rows.tolist(), texts, strict=True))

    def example(row: int, value: float) -> Example:
        image_id = reference.image_ids[row]
        prediction = submission.prediction(positions[image_id])
        true_tags = [reference.rules.tag_labels[column][1] for column in np.flatnonzero(truth.tags[row] == 1)]
        return Example(
            image_id=image_id,
            value=value,
            uri=thumbnail_uri(images[image_id]),
            size=truth.sizes[row].tolist(),
            boxes=_surest_boxes(prediction),
            true_boxes=[
                (
                    reference.categories[truth.object_categories[number]].name,
                    truth.object_boxes[number].tolist(),
                )
                for number in np.flatnonzero(truth.object_rows == row)
            ],
            tags=[label for namespace in NAMESPACES for label in getattr(prediction.tags, namespace)],
            true_tags=true_tags if (truth.tags[row] >= 0).any() else None,
            caption=prediction.caption,
            true_captions=true_captions.get(row, []),
        )

    return example


def _surest_boxes(prediction: Prediction) -> list[LabelledBox]:
    surest = sorted(prediction.detections, key=lambda detection: -detection.score)[:_BOXES_SHOWN]
    return [(f"{detection.label} {detection.score:.2f}", list(detection.bbox_xyxy)) for detection in surest]
