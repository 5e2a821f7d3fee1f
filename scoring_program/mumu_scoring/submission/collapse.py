"""Warnings for predictions that are legal, but show that a model has not learned a task."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from mumu_scoring.predictions import Prediction
from mumu_scoring.submission.columns import Submission, collect
from mumu_scoring.submission.findings import Finding, quoted

# Fewer images may well show one thing.
_MIN_IMAGES = 20
_NEARLY_ALL = 0.9
_HARDLY_ANY = 0.1
_TOO_OFTEN = 0.25
_OPPOSITES = ({"overexposure", "underexposure"}, {"high_contrast", "low_contrast"})


def collapse_warnings(predictions: Submission | Iterable[Prediction]) -> list[Finding]:
    """One caption nearly everywhere, one label, hardly any boxes, or quality tags that contradict."""
    submission = predictions if isinstance(predictions, Submission) else collect(predictions)
    images, boxes = len(submission.image_ids), len(submission.scores)
    if images < _MIN_IMAGES:
        return []
    warnings = []

    def warn(kind: str, example: str, advice: str) -> None:
        warnings.append(Finding(f"collapsed_{kind}", advice, 1, [example]))

    [(caption, repeats)] = Counter(text.strip(" .").lower() for text in submission.captions).most_common(1)
    if repeats >= _NEARLY_ALL * images:
        example = f"{repeats:,} of {images:,} images have the same caption, {quoted(caption)}."
        warn("captions", example, "The captions ignore the image. Train longer, or check the model's input.")
    with_boxes = np.count_nonzero(np.diff(submission.starts))
    label_counts = np.bincount(submission.label_numbers, minlength=1)
    if with_boxes <= _HARDLY_ANY * images:
        example = f"Only {with_boxes:,} of {images:,} images have a box."
        warn("boxes", example, "Train longer, or lower the score threshold: a weak box costs little mAP.")
    elif label_counts.max() >= _NEARLY_ALL * boxes:
        label = quoted(submission.labels[label_counts.argmax()])
        example = f"{label_counts.max():,} of {boxes:,} boxes have the same label, {label}."
        warn("labels", example, "Every category counts equally in mAP. Train longer, or on more categories.")
    contradicting = [tags.quality for tags in submission.tags if contradicts_itself(tags.quality)]
    if len(contradicting) >= _TOO_OFTEN * images:
        example = f"{len(contradicting):,} of {images:,} images have quality tags that contradict each other"
        warn("tags", f"{example}, such as {quoted(contradicting[0])}.", "Raise the tags' thresholds.")
    return warnings


def contradicts_itself(quality_tags: Iterable[str]) -> bool:
    """Whether quality_good stands beside a fault, or a fault beside its opposite."""
    tags = set(quality_tags)
    return tags > {"quality_good"} or any(pair <= tags for pair in _OPPOSITES)
