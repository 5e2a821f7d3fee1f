"""Has a run learned anything? Its scores beside those of answers that need no learning."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import mumu_scoring
from mumu_baseline.checkpoint import open_checkpoint
from mumu_baseline.loading import LoadedModel, labelled_input, load_checkpoint, load_untrained
from mumu_baseline.runtime.images import UnreadableImageError
from mumu_baseline.runtime.postprocessing import FALLBACK_CAPTION
from mumu_scoring.captions.cider import cider_scores
from mumu_scoring.captions.store import read_reference_captions, read_tokens
from mumu_scoring.common.errors import MumuError
from mumu_scoring.metrics.matching import as_xywh
from mumu_scoring.metrics.overlaps import pairwise_iou
from mumu_scoring.predictions import Detection, Prediction, Tags
from mumu_scoring.reference.stored import CAPTIONS_FOLDER, SKIPPABLE, Reference
from mumu_scoring.rules import Rules
from mumu_scoring.split import Record, Split, load_split
from mumu_scoring.text_rules import normalize_label, shorten_caption

_CANDIDATE_BOXES = 1000
_CANDIDATE_CAPTIONS = 40
_SEARCHED_IMAGES = 500


def compare_with_trivial(
    run_folder: Path | str, split_folder: Path | str, reference: Reference | None = None
) -> dict[str, dict[str, float]]:
    """Scores on a labelled split, under the keys `trained`, `untrained` and `constant`.

    Without a `reference` of that split, one without SPICE and CLIPScore is made, and `cider` stands for C.
    """
    checkpoint, split = open_checkpoint(run_folder), load_split(split_folder)
    with TemporaryDirectory(prefix="mumu-comparison-") as temporary:
        reference = reference or mumu_scoring.prepare_reference(
            split.folder, Path(temporary) / "reference", rules=checkpoint.rules, skip=SKIPPABLE
        )
        answers = {
            "trained": predict_split(load_checkpoint(checkpoint), split),
            "untrained": predict_split(LoadedModel(load_untrained(checkpoint).for_inference()), split),
            "constant": best_constant(list(split.records()), reference),
        }
        return {
            name: mumu_scoring.score_predictions(predictions, reference, skip=reference.skipped).scores
            for name, predictions in answers.items()
        }


def predict_split(model: LoadedModel, split: Split) -> list[Prediction]:
    """Only what each image's labels can score is predicted."""
    inputs = {record.image_id: labelled_input(split, record, model.predictor) for record in split.records()}
    predictions = []
    for result in model.predictions(inputs):
        if isinstance(result, UnreadableImageError):
            raise MumuError(str(result)) from result
        predictions.append(result)
    return predictions


def best_constant(records: Sequence[Record], reference: Reference) -> list[Prediction]:
    """One answer for all images, chosen with their labels in view.

    Saying every tag is best for Macro-F1. The boxes and the caption are the best that a search finds.
    """
    tags = Tags(**{namespace: list(labels) for namespace, labels in reference.rules.tags.items()})
    boxes, caption = _typical_boxes(records, reference.rules), _typical_caption(reference)
    return [Prediction(record.image_id, tags, boxes, caption) for record in records]


def blind_answers(records: Sequence[Record], reference: Reference) -> list[Prediction]:
    """As `best_constant`, but every other image gets the boxes that were chosen on the rest.

    Otherwise, on a small split, the constant answer would hold each rare object's own box.
    """
    answers = best_constant(records, reference)
    for half in (0, 1):
        boxes = _typical_boxes(records[1 - half :: 2], reference.rules)
        for answer in answers[half::2]:
            answer.detections = boxes
    return answers


def constant_scores(records: Sequence[Record], reference: Reference) -> dict[str, float]:
    scores = mumu_scoring.score_predictions(
        blind_answers(records, reference), reference, skip=SKIPPABLE
    ).scores
    return {name: score for name, score in scores.items() if name != "captioning"}


def _typical_boxes(records: Sequence[Record], rules: Rules) -> list[Detection]:
    """The true boxes themselves, ranked by how well they fit the others of their category."""
    objects = [item for record in records for item in record.objects or () if not item.crowd]
    del objects[_CANDIDATE_BOXES:]
    boxes = as_xywh(np.reshape([item.bbox_xyxy for item in objects], (-1, 4)))
    labels = np.array([item.label for item in objects], str)
    fits = (np.maximum(pairwise_iou(boxes, boxes) - 0.5, 0) * (labels[:, None] == labels)).sum(axis=1)
    ranked = sorted(zip(fits.tolist(), objects, strict=True), key=lambda pair: -pair[0])
    del ranked[rules.limits.detections_per_image :]
    return [Detection(normalize_label(item.label), fit / (1 + fit), item.bbox_xyxy) for fit, item in ranked]


def _typical_caption(reference: Reference) -> str:
    """Of the reference captions whose pairs of words are the most common, the one with the best CIDEr."""
    if not (count := len(reference.truth.captioned_rows)):
        return FALLBACK_CAPTION
    folder, limits = reference.folder / CAPTIONS_FOLDER, reference.rules.limits
    sample = slice(None, None, -(-count // _SEARCHED_IMAGES))
    texts, tokens = read_reference_captions(folder)[sample], read_tokens(folder)[sample]
    captions = [pair for image in zip(texts, tokens, strict=True) for pair in zip(*image, strict=True)]
    counts = Counter(pair for _, words in captions for pair in pairwise(words.split()))
    commonness, tokens_of = {}, {}
    for text, words in captions:
        text, pairs = " ".join(text.split()), list(pairwise(words.split()))
        fits = shorten_caption(text, limits.caption_tokens, limits.caption_characters) == text
        if pairs and fits and text.isascii() and text.isprintable() and any(map(str.isalpha, text)):
            commonness[text], tokens_of[text] = sum(counts[pair] for pair in pairs) / len(pairs), words
    return max(
        sorted(commonness, key=lambda text: -commonness[text])[:_CANDIDATE_CAPTIONS],
        key=lambda text: cider_scores([tokens_of[text]] * len(tokens), range(len(tokens)), tokens).mean(),
        default=FALLBACK_CAPTION,
    )
