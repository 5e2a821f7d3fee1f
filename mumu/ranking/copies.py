"""Finding uploads of different teams that have the same weights, or nearly the same predictions."""

import hashlib
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from mumu_ingestion.weight_headers import STORED_SUFFIXES
from mumu_scoring import MumuError, Reference, Rules, Submission, SubmissionError, read_submission
from mumu_scoring.common.files import file_digest
from mumu_scoring.metrics.matching import label_categories
from mumu_scoring.submission.findings import Findings
from mumu_scoring.submission.package import PREDICTIONS_FILE, open_package
from mumu_scoring.text_rules import caption_tokens

_NEARLY_ALL = 0.9
_IMAGES, _FIRST_IMAGES = 256, 32
# The best few boxes of one upload are looked for among more of the other's, in case scores were shuffled.
_BOXES_SOUGHT, _BOXES_KEPT = 5, 20
_EDGE_PIXELS, _EDGE_SHARE = 1.0, 0.02
# Two models that give every image the same few answers are no copies of each other.
_FEWEST_DISTINCT = 20
# Files such as training_args.bin have a weights file's suffix, and are the same for many teams.
_LEAST_SHARE_OF_WEIGHTS = 0.01


class Sketch(NamedTuple):
    """An upload's answers on a sample of the images, in about 100 KB."""

    captions: np.ndarray  # (images,): a hash of the words
    categories: np.ndarray  # (images, boxes)
    boxes: np.ndarray  # (images, boxes, 4): the best first, and then NaN


def sketch_predictions(submission: Submission, reference: Reference) -> Sketch:
    # The reference's hash chooses the images, so that a team cannot change just those.
    generator = np.random.default_rng(int(reference.digest, 16))
    position_of = {image_id: position for position, image_id in enumerate(submission.image_ids)}
    rows = generator.permutation(len(reference.image_ids))[:_IMAGES].tolist()
    positions = [position_of[reference.image_ids[row]] for row in rows]
    named = label_categories(submission.labels, reference.categories)
    categories = np.zeros((len(rows), _BOXES_KEPT), np.int32)
    boxes = np.full((len(rows), _BOXES_KEPT, 4), np.nan, np.float32)
    for row, position in enumerate(positions):
        start, end = submission.starts[position : position + 2]
        best = start + np.argsort(-submission.scores[start:end], kind="stable")[:_BOXES_KEPT]
        categories[row, : len(best)] = named[submission.label_numbers[best]]
        boxes[row, : len(best)] = submission.boxes[best].clip(-1e9, 1e9)
    words = (" ".join(caption_tokens(submission.captions[position])) for position in positions)
    return Sketch(np.array([zlib.crc32(text.encode()) for text in words]), categories, boxes)


def shared_answers(one: Sketch, other: Sketch) -> dict[str, float]:
    """The shares of the boxes and of the captions that are the same, where there are enough to tell."""
    same = one.captions == other.captions
    shares = {"captions": float(same.mean())} if len(set(one.captions[same])) >= _FEWEST_DISTINCT else {}
    for sought, kept in ((one, other), (other, one)):
        _, found = found_boxes(sought, kept, _FIRST_IMAGES)
        if found.sum() < len(found) / 4:  # Most pairs end here, which keeps a hundred teams quick.
            continue
        boxes, found = found_boxes(sought, kept, _IMAGES)
        if len(np.unique(boxes[found], axis=0)) >= _FEWEST_DISTINCT:
            shares["boxes"] = max(shares.get("boxes", 0), float(found.mean()))
    return shares


def copied_parts(one: Sketch, other: Sketch) -> dict[str, float]:
    return {part: share for part, share in shared_answers(one, other).items() if share >= _NEARLY_ALL}


def found_boxes(sought: Sketch, kept: Sketch, images: int) -> tuple[np.ndarray, np.ndarray]:
    """The best boxes of `sought`, and whether `kept` has each."""
    rows, places = np.nonzero(~np.isnan(sought.boxes[:images, :_BOXES_SOUGHT, 0]))
    boxes = sought.boxes[rows, places]
    slack = np.maximum(np.tile(boxes[:, 2:] - boxes[:, :2], 2) * _EDGE_SHARE, _EDGE_PIXELS)
    is_near = (np.abs(kept.boxes[rows] - boxes[:, None]) <= slack[:, None]).all(axis=2)
    return boxes, (is_near & (kept.categories[rows] == sought.categories[rows, places, None])).any(axis=1)


def weight_files(path: Path, rules: Rules) -> dict[str, int]:
    """The size of each weights file in a submission or a folder, by its SHA-256."""
    sizes = {}
    with open_package(path, rules.upload, Findings()) as package:
        for name in package.files:
            if PurePosixPath(name).suffix.lower() in STORED_SUFFIXES:
                digest = hashlib.sha256()
                for chunk in package.chunks(name):
                    digest.update(chunk)
                sizes[digest.hexdigest()] = package.size(name)
    return sizes


def public_weights(paths: Iterable[Path], rules: Rules) -> set[str]:
    """The hashes of the weights in these submissions, folders and weights files."""
    digests: set[str] = set()
    for path in paths:
        try:
            if path.is_dir():  # A model in the hub's cache consists of links, which no submission may hold.
                files = (file for file in path.rglob("*") if file.suffix.lower() in STORED_SUFFIXES)
                found = set(map(file_digest, filter(Path.is_file, files)))
            elif path.suffix.lower() in STORED_SUFFIXES:
                found = {file_digest(path)}
            else:
                found = set(weight_files(path, rules))
        except SubmissionError as error:
            raise MumuError(f"The baseline {path} cannot be read: {error}") from error
        if not found:
            raise MumuError(f"The baseline {path} holds no weights. Name its ZIP, folder or weights file.")
        digests |= found
    return digests


def public_answers(paths: Iterable[Path], reference: Reference) -> list[Sketch]:
    """The predictions of those baselines that are submissions for the reference's images."""
    sketches = []
    for path in paths:
        if path.suffix.lower() == ".zip" or (path / PREDICTIONS_FILE).is_file():
            with suppress(SubmissionError):
                submission = read_submission(path, image_ids=reference.image_ids, rules=reference.rules)
                sketches.append(sketch_predictions(submission, reference))
    return sketches


def own_weights(sizes: dict[str, int], public: set[str]) -> set[str]:
    own = {digest: size for digest, size in sizes.items() if digest not in public}
    return {digest for digest, size in own.items() if size > _LEAST_SHARE_OF_WEIGHTS * sum(own.values())}
