"""Comparing two uploads' predictions on a sample of images, without what the scorer ignores."""

import re
import unicodedata
import zlib
from typing import NamedTuple

import numpy as np

from mumu_scoring import Reference, Submission
from mumu_scoring.metrics.matching import as_xywh, label_categories
from mumu_scoring.metrics.per_image import PerImageStats

MIN_COPIED_SHARE = 0.9
_IMAGES, _TOP_BOXES, _FIRST_BOXES = 256, 5, 100
_EDGE_PIXELS, _EDGE_SHARE = 1.0, 0.02
# Two models that give every image the same few answers are no copies of each other.
_MIN_DISTINCT = 20
_WORD_BITS = 1024
_ARTICLES = {"a", "an", "the"}


class AnswerSketch(NamedTuple):
    letters: np.ndarray  # (images,): a hash of each caption's letters and digits
    words: np.ndarray  # (images, _WORD_BITS / 8): its set of words, as hashed bits
    stock_words: np.ndarray  # (_WORD_BITS / 8,): those that most captions have
    wrong_tags: np.ndarray  # (images,): a hash of the tags that are wrong, or 0
    cells: np.ndarray  # (boxes,): a number for the image and the category, ascending
    boxes: np.ndarray  # (boxes, 4)
    top_boxes: np.ndarray  # positions of each image's most confident boxes
    object_boxes: np.ndarray  # positions of the most confident box for each category that is in the image


def sketch_answers(submission: Submission, stats: PerImageStats, reference: Reference) -> AnswerSketch:
    # The reference's hash chooses the images, so that a team cannot change just those.
    shuffled = np.random.default_rng(int(reference.digest, 16)).permutation(len(reference.image_ids))
    position_of = {image_id: position for position, image_id in enumerate(submission.image_ids)}
    positions, truth = np.array([position_of[image_id] for image_id in reference.image_ids]), reference.truth
    tagged = shuffled[(truth.tags[shuffled] >= 0).any(axis=1)][:_IMAGES]
    boxed = shuffled[truth.checked_bits[shuffled].any(axis=1)][:_IMAGES]
    is_wrong = (stats.tags[tagged] != truth.tags[tagged]) & (truth.tags[tagged] >= 0)
    return AnswerSketch(
        *_sketch_captions([submission.captions[position] for position in positions[shuffled[:_IMAGES]]]),
        np.array([zlib.crc32(np.flatnonzero(row).tobytes()) for row in is_wrong]),
        *_sketch_boxes(submission, boxed, positions[boxed], reference),
    )


def _sketch_captions(captions: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    letters, words = [], np.zeros((len(captions), _WORD_BITS), bool)
    for row, caption in enumerate(captions):
        # This drops accents, and all that is invisible, such as a soft hyphen.
        plain = unicodedata.normalize("NFKD", caption).casefold().encode("ascii", "ignore").decode()
        tokens = re.findall("[a-z0-9]+", plain)
        letters.append(zlib.crc32("".join(tokens).encode()))
        words[row, [zlib.crc32(token.encode()) % _WORD_BITS for token in set(tokens) - _ARTICLES]] = True
    return np.array(letters), np.packbits(words, axis=1), np.packbits(words.mean(axis=0) > 0.5)


def _sketch_boxes(
    submission: Submission, rows: np.ndarray, positions: np.ndarray, reference: Reference
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    truth, category_count = reference.truth, len(reference.categories)
    spans = submission.starts[positions], submission.starts[positions + 1]
    owners, numbers = _expand(*spans)
    categories = label_categories(submission.labels, reference.categories)[submission.label_numbers[numbers]]
    is_counted = np.isin(categories, truth.object_categories[~truth.object_is_crowd])
    is_counted &= as_xywh(submission.boxes[numbers])[:, 2] > 0
    is_counted[is_counted] = truth.is_checked(rows[owners[is_counted]], categories[is_counted])
    rows, categories, numbers = rows[owners[is_counted]], categories[is_counted], numbers[is_counted]

    cells, confidences = rows.astype(np.int64) * category_count + categories, submission.scores[numbers]
    by_cell = np.lexsort((-confidences, cells))
    cells, rows, confidences = cells[by_cell], rows[by_cell], confidences[by_cell]
    boxes = submission.boxes[numbers[by_cell]].clip(-1e9, 1e9).astype(np.float32)
    top = np.lexsort((-confidences, rows))[np.arange(len(rows)) - np.searchsorted(rows, rows) < _TOP_BOXES]

    # Boxes that are padded in can displace the top ones, but not these. One that is exact is no evidence.
    object_cells = truth.object_rows * category_count + truth.object_categories
    order = np.argsort(object_cells)
    _, best = np.unique(cells, return_index=True)
    best = best[np.isin(cells[best], object_cells)]
    is_exact = _has_boxes(object_cells[order], truth.object_boxes[order], cells[best], boxes[best])
    return cells, boxes, top, best[~is_exact]


def _expand(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For every member of these ranges, the number of its range and the member."""
    sizes = ends - starts
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return owners, np.arange(len(owners)) + (ends - sizes.cumsum())[owners]


def _has_boxes(
    cells: np.ndarray, boxes: np.ndarray, sought_cells: np.ndarray, sought: np.ndarray
) -> np.ndarray:
    """Whether each sought box is nearly one of `boxes` in its cell."""
    owners, members = _expand(*(np.searchsorted(cells, sought_cells, side) for side in ("left", "right")))
    slack = np.maximum(np.tile(sought[:, 2:] - sought[:, :2], 2) * _EDGE_SHARE, _EDGE_PIXELS)
    is_near = (np.abs(boxes[members] - sought[owners]) <= slack[owners]).all(axis=1)
    return np.bincount(owners[is_near], minlength=len(sought)) > 0


def _share(is_same: np.ndarray, answers: np.ndarray) -> float:
    is_telling = is_same.sum() >= _MIN_DISTINCT and len(np.unique(answers[is_same], axis=0)) >= _MIN_DISTINCT
    return float(is_same.mean()) if is_telling else 0


def _shared_boxes(source: AnswerSketch, holder: AnswerSketch, chosen: np.ndarray, floor: float) -> float:
    def are_held(positions: np.ndarray) -> np.ndarray:
        return _has_boxes(holder.cells, holder.boxes, source.cells[positions], source.boxes[positions])

    first = are_held(chosen[:: 1 + len(chosen) // _FIRST_BOXES])
    # Most pairs end here, which keeps a hundred teams quick.
    return 0 if first.sum() < floor / 2 * len(first) else _share(are_held(chosen), source.boxes[chosen])


def shared_answers(
    first: AnswerSketch, second: AnswerSketch, min_share: float = MIN_COPIED_SHARE
) -> dict[str, float]:
    """The shares of the captions, boxes and wrong tags that are the same, where they reach `min_share`."""
    telling_words = ~(first.stock_words | second.stock_words)
    has_same_words = ~((first.words ^ second.words) & telling_words).any(axis=1)
    has_same_words &= (first.words & telling_words).any(axis=1)
    is_wrong = (first.wrong_tags != 0) | (second.wrong_tags != 0)
    shares = {
        "captions": _share((first.letters == second.letters) | has_same_words, first.letters),
        "boxes": max(
            _shared_boxes(source, holder, chosen, min_share)
            for source, holder in ((first, second), (second, first))
            for chosen in (source.top_boxes, source.object_boxes)
        ),
        "wrong tags": _share((first.wrong_tags == second.wrong_tags)[is_wrong], first.wrong_tags[is_wrong]),
    }
    return {part: share for part, share in shares.items() if share >= min_share}
