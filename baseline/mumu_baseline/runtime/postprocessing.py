"""From a model's raw output to legal tags, detections and a caption. torch and ONNX models share this."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
import regex

from .arrays import Array, namespace, to_device_of
from .english import mentions
from .generation import ScoredBox, Text
from .images import Box, ImageGeometry, flip_box
from .settings import OutputLimits, Settings
from .text_rules import LATIN_LETTER, caption_tokens, normalize_label, shorten_caption, single_line
from .vocabulary import Vocabulary, listed_names

FALLBACK_CAPTION = "An image."
_ENDS_SENTENCE = regex.compile(r"[.!?][\"'’”)]*$")
_FUSION_IOU = 0.5
# A tag that the caption names needs only this share of its threshold.
_CUED_THRESHOLD_SHARE = 0.5
_UNREACHABLE_THRESHOLD = 2.0


@dataclass
class ViewBoxes:
    """The boxes of an image, or of its flipped copy."""

    head: list[ScoredBox] = field(default_factory=list)
    generated: list[ScoredBox] = field(default_factory=list)


@dataclass
class RawOutput:
    """What the model made of one image, before thresholds, NMS and limits."""

    geometry: ImageGeometry
    tag_probabilities: dict[str, float] = field(default_factory=dict)
    views: list[ViewBoxes] = field(default_factory=list)
    captions: list[Text] = field(default_factory=list)
    """The beams, best first."""
    description: str = ""


class Postprocessor:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.options = settings, settings.predict
        self.vocabulary = Vocabulary((*settings.trained_categories, *self.options.categories))
        self._only = listed_names(settings) if self.options.only_listed else {}
        pairs = settings.contradictions if self.options.consistent_tags else ()
        rows = {tag: row for row, tag in enumerate(settings.tag_names)}
        self.conflicts = [(rows[one], rows[other]) for one, other in pairs if one in rows and other in rows]

    def __call__(self, output: RawOutput) -> dict[str, Any]:
        """The answer that `inference.py` gives."""
        views = [self._unpadded(self._boxes(view), output.geometry) for view in output.views]
        boxes = views[0] if views else []
        for flipped in views[1:]:
            boxes = fuse_boxes(boxes, [box._replace(box=flip_box(box.box)) for box in flipped])
        if self._only:
            boxes = [box._replace(label=self._only[box.label]) for box in boxes if box.label in self._only]
        texts = [caption.text for caption in output.captions[:1]] + [output.description]
        return {
            "tags": self.tags(output.tag_probabilities, " . ".join(texts)),
            "detections": self.detections(boxes, output.geometry),
            "caption": choose_caption(
                output.captions, boxes, self.options.agreement_weight, self.settings.limits
            ),
        }

    def _unpadded(self, boxes: list[ScoredBox], geometry: ImageGeometry) -> list[ScoredBox]:
        if not self.settings.architecture.pads:
            return boxes
        boxes = [box._replace(box=geometry.unpadded(box.box)) for box in boxes]
        return [box for box in boxes if box.box[0] < box.box[2] and box.box[1] < box.box[3]]

    def _boxes(self, view: ViewBoxes) -> list[ScoredBox]:
        if self.settings.box_source == "head":
            return _by_score(view.head)
        generated = self.map_labels(view.generated)
        return (
            fuse_boxes(generated, _by_score(view.head)) if self.settings.box_source == "fused" else generated
        )

    def map_labels(self, generated: Sequence[ScoredBox]) -> list[ScoredBox]:
        """Give generated boxes legal labels, then apply NMS."""
        boxes = []
        for text, score, box in generated:
            as_written = [(normalize_label(single_line(text)), 1.0)]
            for label, factor in self.vocabulary.labels(text) if self.options.map_labels else as_written:
                if label := label[: self.settings.limits.label_characters].strip().lower():
                    boxes.append(ScoredBox(label, score * factor if self.options.confidences else 1.0, box))
        return nms(boxes, self.options.nms_iou)

    def detections(self, boxes: Sequence[ScoredBox], geometry: ImageGeometry) -> list[dict[str, Any]]:
        return [
            {
                "label": label,
                "score": round(score, 6),
                "bbox_xyxy": [round(value, 2) for value in geometry.to_pixels(box)],
            }
            for label, score, box in boxes[: self.settings.limits.detections]
        ]

    def takes_cue(self, tag: str) -> bool:
        """Whether it matters to this tag that the generated text names it."""
        cues = self.options.tag_cues
        return cues == "all" or (cues == "untrained" and tag not in self.settings.thresholds)

    def threshold(self, tag: str, *, is_named: bool) -> float:
        cued = is_named and self.takes_cue(tag)
        if (threshold := self.settings.thresholds.get(tag)) is None:
            return 0.0 if cued else _UNREACHABLE_THRESHOLD
        return (threshold if self.options.tuned_thresholds else 0.5) * (_CUED_THRESHOLD_SHARE if cued else 1)

    def tags(self, probabilities: Mapping[str, float], text: str) -> dict[str, list[str]]:
        names, thresholds = self.settings.tag_names, []
        for tag in names:
            is_named = self.takes_cue(tag) and mentions(text, tag.split(":", 1)[1].replace("_", " "))
            thresholds.append(self.threshold(tag, is_named=is_named))
        values = np.array([probabilities.get(tag, 0.0) for tag in names])
        kept = set(compress(names, choose_tags(values, np.array(thresholds), self.conflicts)))
        return {
            namespace: [label for label in labels if f"{namespace}:{label}" in kept]
            for namespace, labels in self.settings.tags.items()
        }


def choose_tags(probabilities: Array, thresholds: Array, conflicts: Sequence[tuple[int, int]]) -> Array:
    """Which tags to give. Of conflicting ones, that with the largest odds ratio over its threshold stays.

    The page's graph is a trace of this.
    """
    xp, count = namespace(probabilities), len(thresholds)
    pairs = np.zeros((count, count), bool)
    for one, other in conflicts:
        pairs[one, other] = pairs[other, one] = True
    margins, rows = _odds(probabilities) / _odds(thresholds), xp.arange(count)
    is_ahead = (margins[:, None] > margins) | ((margins[:, None] == margins) & (rows[:, None] < rows))
    beats = is_ahead & to_device_of(margins, pairs)
    given = passing = probabilities >= thresholds
    for _ in conflicts:  # Each round settles one more link of a chain of conflicts.
        given = passing & ~(beats & given[:, None]).any(0)
    return given


def _odds(probability: Array) -> Array:
    return (probability + 1e-9) / (1 - probability + 1e-9)


def _by_score(boxes: Iterable[ScoredBox]) -> list[ScoredBox]:
    return sorted(boxes, key=lambda box: -box.score)


def iou(first: Box, second: Box) -> float:
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    if width <= 0 or height <= 0:
        return 0.0
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    return width * height / (areas - width * height)


def nms(boxes: Iterable[ScoredBox], threshold: float) -> list[ScoredBox]:
    """Class-wise non-maximum suppression. The result is sorted by falling score."""
    kept: list[ScoredBox] = []
    kept_by_label: dict[str, list[Box]] = {}
    for candidate in _by_score(boxes):
        others = kept_by_label.setdefault(candidate.label, [])
        if all(iou(candidate.box, other) <= threshold for other in others):
            others.append(candidate.box)
            kept.append(candidate)
    return kept


def fuse_boxes(first: Sequence[ScoredBox], second: Sequence[ScoredBox]) -> list[ScoredBox]:
    """Weighted box fusion of two lists. A box that only one of them has keeps half its score."""
    fused, unmatched = [], list(second)
    for box in first:
        same_label = [other for other in unmatched if other.label == box.label]
        match = max(same_label, key=lambda other: iou(box.box, other.box), default=None)
        if match is None or iou(box.box, match.box) < _FUSION_IOU:
            fused.append(box._replace(score=box.score / 2))
            continue
        unmatched.remove(match)
        total = box.score + match.score
        share = box.score / total if total else 0.5
        x1, y1, x2, y2 = (share * a + (1 - share) * b for a, b in zip(box.box, match.box, strict=True))
        fused.append(ScoredBox(box.label, total / 2, (x1, y1, x2, y2)))
    return _by_score(fused + [box._replace(score=box.score / 2) for box in unmatched])


def legal_caption(text: str, limits: OutputLimits, *, ended: bool = True) -> str | None:
    """Fit a text to the limits, or give None if it has no English word.

    A text that was cut off at the token limit loses its unfinished part.
    """
    text, max_tokens = single_line(text.replace("\ufffd", "")), limits.caption_tokens
    if not ended and not _ENDS_SENTENCE.search(text):
        max_tokens = max(1, min(max_tokens, len(caption_tokens(text)) - 1))
    caption = shorten_caption(text, max_tokens, limits.caption_characters)
    return caption if LATIN_LETTER.search(caption) and caption_tokens(caption) else None


def _agreement(caption: str, boxes: Sequence[ScoredBox]) -> float:
    """The share of the detected labels, weighted by confidence, that the caption names."""
    best: dict[str, float] = {}
    for box in boxes:
        best[box.label] = max(box.score, best.get(box.label, 0.0))
    total = sum(best.values())
    return sum(score for label, score in best.items() if mentions(caption, label)) / total if total else 0.0


def choose_caption(
    beams: Sequence[Text], boxes: Sequence[ScoredBox], agreement_weight: float, limits: OutputLimits
) -> str:
    legal = [(legal_caption(beam.text, limits, ended=beam.ended), beam.score) for beam in beams]
    scored = {
        caption: score + (agreement_weight * _agreement(caption, boxes) if agreement_weight else 0.0)
        for caption, score in reversed(legal)
        if caption is not None
    }
    return max(scored, key=scored.__getitem__) if scored else fallback_caption(limits)


def fallback_caption(limits: OutputLimits) -> str:
    return shorten_caption(FALLBACK_CAPTION, limits.caption_tokens, limits.caption_characters)
