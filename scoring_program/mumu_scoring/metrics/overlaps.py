"""What lies under each detection, of any category. It explains task B's score, and has no part in it."""

from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import numpy as np

from mumu_scoring.metrics.matching import IOU_THRESHOLDS, UNKNOWN, as_xywh, label_categories
from mumu_scoring.reference.stored import Reference
from mumu_scoring.submission.columns import Submission

SIZES = {"all": (0, np.inf), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
"""COCO's ranges of area, in square pixels."""

_STEPS = len(IOU_THRESHOLDS)
_SIZE_BITS = np.array([(2**_STEPS - 1) << _STEPS * place for place in range(len(SIZES))])


def bit_of(size: str, threshold: int) -> int:
    """The bit that stands for a size and the number of an IoU threshold."""
    return 1 << _STEPS * list(SIZES).index(size) + threshold


@dataclass(frozen=True)
class Overlaps:
    """The detections on images with boxes, by falling confidence. An object is its index in the truth."""

    labels: np.ndarray
    categories: np.ndarray
    hit_bits: np.ndarray
    false_bits: np.ndarray
    """A detection that is neither a hit nor false is ignored."""
    nearest: np.ndarray
    """(2, detections): the object that it overlaps most, of its own category and of another."""
    ious: np.ndarray
    """(2, detections): by how much."""
    object_categories: np.ndarray
    wanted_bits: np.ndarray
    """For each object, where it counts. Crowds never do, nor objects of images without a prediction."""
    found_bits: np.ndarray

    def by_category(self, count: int) -> list[np.ndarray]:
        """The positions of each category's detections, ascending."""
        order = np.argsort(self.categories, kind="stable")
        return np.split(order, np.searchsorted(self.categories[order], np.arange(count + 1)))[1:-1]

    def object_counts(self, bit: int, count: int) -> np.ndarray:
        return np.bincount(self.object_categories[self.wanted_bits & bit > 0], minlength=count)


def pairwise_iou(boxes: np.ndarray, objects: np.ndarray, is_crowd: np.ndarray | bool = False) -> np.ndarray:
    """(boxes, objects), both as x, y, width, height. With a crowd, it is the share of the box inside."""
    x, y, width, height = boxes.T[:, :, None]
    across = np.minimum(x + width, objects[:, 0] + objects[:, 2]) - np.maximum(x, objects[:, 0])
    down = np.minimum(y + height, objects[:, 1] + objects[:, 3]) - np.maximum(y, objects[:, 1])
    shared, areas = np.maximum(across, 0) * np.maximum(down, 0), width * height
    union = np.where(is_crowd, areas, areas + objects[:, 2] * objects[:, 3] - shared)
    return np.divide(shared, union, out=np.zeros(shared.shape), where=shared > 0)


def find_overlaps(submission: Submission, reference: Reference) -> Overlaps:
    truth = reference.truth
    row_of = {image_id: row for row, image_id in enumerate(reference.image_ids)}
    image_rows = np.array([row_of[image_id] for image_id in submission.image_ids], np.int32)
    rows = np.repeat(image_rows, np.diff(submission.starts))
    named = label_categories(submission.labels, reference.categories)[submission.label_numbers]
    named = named.astype(np.min_scalar_type(-len(reference.categories) - 1))  # Short numbers sort quicker.
    nearest, ious, pairs = _scan(submission, image_rows, named, reference)

    order = np.flatnonzero(np.any(truth.checked_bits, axis=1)[rows])
    order = order[np.argsort(rows[order], kind="stable")]
    order = order[np.argsort(-submission.scores[order], kind="stable")]
    ranks = np.zeros(len(rows), np.int32)
    ranks[order] = np.arange(len(order))
    rows, named = rows[order], named[order]

    counts = np.isin(truth.object_rows, image_rows) & ~truth.object_is_crowd
    wanted_bits = _size_bits(truth.object_boxes) * counts
    hit_bits, matched_bits, found_bits = _match(
        ranks[pairs[0].astype(int)], pairs[1].astype(int), pairs[2], len(order), wanted_bits
    )
    judged = (named != UNKNOWN) & truth.is_checked(rows, named) & ~truth.is_partial(rows, named)
    false_bits = (_size_bits(submission.boxes)[order] & ~matched_bits) * judged
    return Overlaps(
        submission.label_numbers[order],
        named,
        hit_bits,
        false_bits,
        nearest[:, order],
        ious[:, order],
        truth.object_categories,
        wanted_bits,
        found_bits,
    )


def _size_bits(boxes: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        areas = np.nan_to_num((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]), posinf=0)
    bits = np.zeros(len(boxes), np.int64)
    for own, (low, high) in zip(_SIZE_BITS, SIZES.values(), strict=True):
        bits |= own * ((areas >= low) & (areas <= high))
    return bits


@np.errstate(over="ignore", invalid="ignore")
def _scan(
    submission: Submission, image_rows: np.ndarray, named: np.ndarray, reference: Reference
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The nearest objects, their IoUs, and (3, pairs): a detection, an object it could match, the IoU."""
    truth, all_objects = reference.truth, as_xywh(reference.truth.object_boxes)
    nearest, ious, pairs = np.zeros((2, len(named)), np.int32), np.zeros((2, len(named))), [np.empty((3, 0))]
    firsts, ends = (np.searchsorted(truth.object_rows, image_rows, side) for side in ("left", "right"))
    for start, stop, first, end in zip(submission.starts, submission.starts[1:], firsts, ends, strict=False):
        if start == stop or first == end:
            continue
        is_crowd = truth.object_is_crowd[first:end]
        overlaps = pairwise_iou(as_xywh(submission.boxes[start:stop]), all_objects[first:end], is_crowd)
        own = overlaps * (named[start:stop, None] == truth.object_categories[first:end])
        boxes, objects = np.nonzero(own >= IOU_THRESHOLDS[0])
        pairs.append(np.stack([start + boxes, first + objects, own[boxes, objects]]))
        both = np.stack([own, overlaps - own]) * ~is_crowd
        nearest[:, start:stop], ious[:, start:stop] = first + both.argmax(axis=2), both.max(axis=2)
    return nearest, ious, np.hstack(pairs)


def _match(
    ranks: np.ndarray, objects: np.ndarray, ious: np.ndarray, count: int, wanted_bits: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """COCO's greedy matching, for every size and threshold at once.

    Returns where each detection hits, where it matches anything, and where each object is taken.
    """
    hit_bits, matched_bits = np.zeros((2, count), np.int64)
    in_each_size = sum(bit_of(size, 0) for size in SIZES)
    reached = (2 ** np.searchsorted(IOU_THRESHOLDS, ious, "right") - 1) * in_each_size
    wanted, taken = wanted_bits.tolist(), [0] * len(wanted_bits)
    rows = np.stack([ranks, objects, reached], axis=1)[np.lexsort((-objects, -ious, ranks))]
    for rank, group in groupby(rows.tolist(), itemgetter(0)):
        choices, matched = list(group), 0
        # An object that counts goes before a nearer one that does not.
        for _, number, bits in choices:
            bits &= wanted[number] & ~taken[number] & ~matched
            taken[number] |= bits
            matched |= bits
        hit_bits[rank] = matched
        for _, number, bits in choices:
            bits &= ~taken[number] & ~matched
            taken[number] |= bits if wanted[number] else 0  # A crowd takes any number of detections.
            matched |= bits
        matched_bits[rank] = matched
    return hit_bits, matched_bits, np.array(taken, np.int64)
