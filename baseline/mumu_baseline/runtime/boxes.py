"""From written tokens to scored boxes, and merging the boxes of several answers."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .generation.tokens import Tokens
from .images import Box

_FLIP_MATCH_IOU = 0.5


class ScoredBox(NamedTuple):
    label: str
    score: float
    box: Box
    """In unit coordinates."""


def iou(first: Box, second: Box) -> float:
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    if width <= 0 or height <= 0:
        return 0.0
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    return width * height / (areas - width * height)


def parse_boxes(written: Sequence[int], probabilities: Sequence[float], tokens: Tokens) -> list[ScoredBox]:
    """Read `label<loc><loc><loc><loc>...` as Florence-2's processor does.

    Every four locations after a label are a box, and a remainder is dropped. A box's score is the probability
    of its label times the geometric mean of its coordinates' probabilities.
    """
    found = []
    label, label_probability = "", 0.0
    steps = (step for step in zip(written, probabilities, strict=True) if tokens.is_writable[step[0]])
    steps = (step for step in steps if step[0] != tokens.end)
    for are_locations, group in itertools.groupby(steps, key=lambda step: tokens.is_location(step[0])):
        run, chances = zip(*group, strict=True)
        if not are_locations:
            label, label_probability = tokens.decode(run), math.prod(chances)
        elif label:
            for start in range(0, len(run) - 3, 4):
                x1, y1, x2, y2 = tokens.unit_box(run[start : start + 4])
                score = label_probability * math.prod(chances[start : start + 4]) ** 0.25
                found.append(ScoredBox(label, score, (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))))
    return found


def suppress_overlaps(found: Iterable[ScoredBox], threshold: float) -> list[ScoredBox]:
    """Class-wise non-maximum suppression. The result is sorted by falling score."""
    kept: list[ScoredBox] = []
    boxes: dict[str, list[Box]] = {}
    for candidate in sorted(found, key=lambda item: -item.score):
        rivals = boxes.setdefault(candidate.label, [])
        if all(iou(candidate.box, rival) <= threshold for rival in rivals):
            rivals.append(candidate.box)
            kept.append(candidate)
    return kept


def average_views(first: Sequence[ScoredBox], second: Sequence[ScoredBox]) -> list[ScoredBox]:
    """Average the boxes that two views agree on. A box that only one view has keeps half its score."""
    merged = []
    unmatched = list(second)
    for own in first:
        rivals = [other for other in unmatched if other.label == own.label]
        twin = max(rivals, key=lambda other: iou(own.box, other.box), default=None)
        if twin is None or iou(own.box, twin.box) < _FLIP_MATCH_IOU:
            merged.append(own._replace(score=own.score / 2))
            continue
        unmatched.remove(twin)
        total = own.score + twin.score
        share = own.score / total if total else 0.5
        x1, y1, x2, y2 = (share * a + (1 - share) * b for a, b in zip(own.box, twin.box, strict=True))
        merged.append(ScoredBox(own.label, total / 2, (x1, y1, x2, y2)))
    merged += [other._replace(score=other.score / 2) for other in unmatched]
    return sorted(merged, key=lambda item: -item.score)
