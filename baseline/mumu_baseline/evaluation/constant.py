"""Has a run learned anything? Its scores beside those of answers that need no learning."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import mumu_scoring
from mumu_baseline.evaluation.splits import predict_split
from mumu_baseline.runs import load_run
from mumu_baseline.runtime.boxes import iou
from mumu_baseline.runtime.text.captions import FALLBACK_CAPTION
from mumu_scoring import Detection, Prediction, Reference, Rules, Tags
from mumu_scoring.reference.stored import SKIPPABLE
from mumu_scoring.split import Record, load_split
from mumu_scoring.text_rules import caption_tokens, normalize_label, shorten_caption

_CANDIDATE_BOXES = 1000
_CANDIDATE_CAPTIONS = 40


def compare_with_trivial(
    run_folder: Path | str, split_folder: Path | str, reference: Reference | None = None
) -> dict[str, dict[str, float]]:
    """Scores on a labelled split, under the keys `trained`, `untrained` and `constant`.

    Without a `reference` of that split, one without SPICE and CLIPScore is made, and `cider` stands for C.
    """
    run, split = load_run(run_folder), load_split(split_folder)
    with TemporaryDirectory(prefix="mumu-comparison-") as temporary:
        reference = reference or mumu_scoring.prepare_reference(
            split.folder, Path(temporary) / "reference", rules=run.rules, skip=SKIPPABLE
        )
        answers = {
            "trained": predict_split(run, split, [run.config.predict])[0],
            "untrained": predict_split(run, split, [run.config.predict], adapted=False)[0],
            "constant": best_constant(list(split.records()), reference),
        }
        return {
            name: mumu_scoring.score_predictions(predictions, reference, skip=reference.skipped).scores
            for name, predictions in answers.items()
        }


def best_constant(records: Sequence[Record], reference: Reference) -> list[Prediction]:
    """One answer for all images, chosen with their labels in view.

    Saying every tag is best for Macro-F1. The boxes and the caption are the best that a search finds.
    """
    rules = reference.rules
    tags = Tags(**{namespace: list(labels) for namespace, labels in rules.tags.items()})

    def everywhere(caption: str, detections: list[Detection]) -> list[Prediction]:
        return [Prediction(record.image_id, tags, detections, caption) for record in records]

    def cider(caption: str) -> float:
        result = mumu_scoring.score_predictions(everywhere(caption, []), reference, skip=SKIPPABLE)
        return result.scores.get("cider", 0.0)

    return everywhere(max(_typical_captions(records, rules), key=cider), _typical_boxes(records, rules))


def _typical_boxes(records: Sequence[Record], rules: Rules) -> list[Detection]:
    """The true boxes themselves, ranked by how well they fit the others of their category."""
    objects = [item for record in records for item in record.objects or () if not item.crowd][
        :_CANDIDATE_BOXES
    ]
    fits = [
        sum(
            max(0.0, iou(item.bbox_xyxy, other.bbox_xyxy) - 0.5)
            for other in objects
            if other.label == item.label
        )
        for item in objects
    ]
    ranked = sorted(zip(fits, objects, strict=True), key=lambda pair: -pair[0])[
        : rules.limits.detections_per_image
    ]
    return [Detection(normalize_label(item.label), fit / (1 + fit), item.bbox_xyxy) for fit, item in ranked]


def _typical_captions(records: Sequence[Record], rules: Rules) -> list[str]:
    """The reference captions whose pairs of words are the most common."""
    limits = rules.limits
    texts = (caption for record in records for caption in record.captions or ())
    captions = [shorten_caption(text, limits.caption_tokens, limits.caption_characters) for text in texts]
    pairs = {text: list(pairwise(caption_tokens(text))) for text in captions}
    counts = Counter(pair for caption in captions for pair in pairs[caption])
    usable = [caption for caption in pairs if pairs[caption] and caption.isascii()]
    usable.sort(key=lambda caption: -sum(counts[pair] for pair in pairs[caption]) / len(pairs[caption]))
    return [*usable[:_CANDIDATE_CAPTIONS], FALLBACK_CAPTION]
