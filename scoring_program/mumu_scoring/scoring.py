"""Scoring predictions against a reference."""

import math
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Literal

import numpy as np

from mumu_scoring.captions import CaptionScores, score_captions
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.files import value_digest
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.metrics.audit import audited_f1, audited_precisions
from mumu_scoring.metrics.detection import average_precisions
from mumu_scoring.metrics.matching import match_detections
from mumu_scoring.metrics.per_image import PerImageStats
from mumu_scoring.metrics.tagging import predicted_tags
from mumu_scoring.metrics.totals import add_up, score_names
from mumu_scoring.predictions import ModelInfo, Prediction
from mumu_scoring.reference.stored import CAPTIONS_FOLDER, Reference, checked_skip
from mumu_scoring.submission.checks import check_contents
from mumu_scoring.submission.columns import Submission, collect
from mumu_scoring.submission.findings import Findings, Rejected
from mumu_scoring.submission.identifiers import check_image_ids
from mumu_scoring.submission.validation import read_submission
from mumu_scoring.version import __version__

Engine = Literal["fast", "reference"]
DECIMALS = 4

_LIBRARIES = {"fast": ("numpy", "hotcoco"), "reference": ("scikit-learn", "pycocotools")}
EMPTY_GROUP_NOTES = {
    name: f"No {group} category has an object, so {name} shows 0 and B is the other group's mAP."
    for name, group in (("map_base", "base"), ("map_novel", "novel"))
}
NO_FINAL_NOTE = "There is no final score, because a part of it is missing."


@dataclass(frozen=True)
class Result:
    """`scores`, `rounded`, `signature` and `notes` are public. The arrays tell a reference's labels."""

    scores: dict[str, float]
    """As in scores.json, but unrounded. What was skipped is absent, as is all that depends on it."""
    signature: dict[str, str]
    notes: list[str]
    model_info: ModelInfo | None
    evidence: PerImageStats = field(repr=False)
    f1: np.ndarray = field(repr=False)  # (tag labels,)
    precisions: np.ndarray = field(repr=False)  # (categories, IoU thresholds)

    @property
    def rounded(self) -> dict[str, float]:
        """The content of scores.json."""
        return {name: round(score, DECIMALS) for name, score in self.scores.items()}

    @property
    def names(self) -> dict[str, str]:
        """The title of each score. That of A says how many tags it covers."""
        return score_names(int(np.isfinite(self.f1).sum()), len(self.f1))


def score_submission(
    path: Path | str, reference: Reference, *, skip: Collection[str] = (), engine: Engine = "fast"
) -> Result:
    """Validate and score a ZIP, a folder or a bare predictions.json. A rejection is a SubmissionError."""
    submission = read_submission(path, image_ids=reference.image_ids, rules=reference.rules)
    return score_validated(submission, reference, skip=skip, engine=engine)


def score_predictions(
    predictions: Iterable[Prediction],
    reference: Reference,
    *,
    model_info: ModelInfo | None = None,
    skip: Collection[str] = (),
) -> Result:
    """Score just the images given, which may be any of the reference's. `final` needs `model_info`."""
    submission = collect(predictions, model_info)
    findings = Findings()
    known = set(reference.image_ids).intersection(submission.image_ids)
    check_image_ids(dict(enumerate(submission.image_ids)), known, findings)
    check_contents(submission, reference.rules, findings)
    if findings.faults:
        raise Rejected(list(findings.faults.values()))
    return score_validated(submission, reference, skip=skip)


def score_validated(
    submission: Submission,
    reference: Reference,
    *,
    skip: Collection[str] = (),
    engine: Engine = "fast",
    deadline: float | None = None,
    progress: Progress = no_progress,
) -> Result:
    if engine not in _LIBRARIES:
        raise MumuError(f"The engine is one of {', '.join(_LIBRARIES)}, not {engine!r}.")
    skipped = checked_skip([*skip, *reference.skipped])
    truth, image_count = reference.truth, len(reference.image_ids)
    row_of = {image_id: row for row, image_id in enumerate(reference.image_ids)}
    rows = np.array([row_of[image_id] for image_id in submission.image_ids], np.int64)
    scored = np.isin(np.arange(image_count), rows)
    weights = scored[:, None].astype(np.uint8)
    # Counts of captioned images would tell which images of a hidden reference belong to which task.
    progress = no_progress if reference.hidden else progress
    with ThreadPoolExecutor(1) as pool:
        captions = pool.submit(
            _score_captions, submission, rows, reference, skipped, engine, deadline, progress
        )
        tags = predicted_tags(submission.tags, rows, image_count, reference.rules)
        evidence = PerImageStats(
            scored, tags, match_detections(submission, rows, reference.categories, truth), {}
        )
        if engine == "fast":
            f1 = evidence.f1(reference, weights)[:, 0]
            precisions = average_precisions(evidence.matches, truth, len(reference.categories), scored)
        caption_scores = captions.result()
    if engine == "reference":
        f1 = audited_f1(tags[scored], truth.tags[scored])
        precisions = audited_precisions(submission, rows, reference.categories, truth)
    captioned = truth.captioned_rows[scored[truth.captioned_rows]]
    for metric, values in caption_scores.per_image.items():
        evidence.captions[metric] = np.full(image_count, np.nan)
        evidence.captions[metric][captioned] = values
    totals = sample_scores(
        f1[:, None], precisions[..., None], evidence, reference, submission.model_info, weights
    )
    scores, notes = _settle({name: float(values[0]) for name, values in totals.items()}, skipped)
    notes = [*reference.notes, *notes, *caption_scores.warnings]
    signature = _signature(reference, engine, caption_scores.engines)
    return Result(scores, signature, notes, submission.model_info, evidence, f1, precisions)


def sample_scores(
    f1: np.ndarray,
    precisions: np.ndarray,
    evidence: PerImageStats,
    reference: Reference,
    model_info: ModelInfo | None,
    weights: np.ndarray,
) -> dict[str, np.ndarray]:
    is_novel = np.array([category.novel for category in reference.categories], bool)
    return add_up(f1, precisions, is_novel, evidence.caption_means(weights), model_info, reference.rules)


def _score_captions(
    submission: Submission,
    rows: np.ndarray,
    reference: Reference,
    skip: Collection[str],
    engine: Engine,
    deadline: float | None,
    progress: Progress,
) -> CaptionScores:
    by_row = dict(zip(rows.tolist(), submission.captions, strict=True))
    captioned = enumerate(reference.truth.captioned_rows.tolist())
    candidates = {number: by_row[row] for number, row in captioned if row in by_row}
    if not candidates:
        return CaptionScores()
    folder, rules = reference.folder / CAPTIONS_FOLDER, reference.rules.captioning
    return score_captions(
        candidates, folder, rules, skip=skip, engine=engine, deadline=deadline, progress=progress
    )


def skipped_note(skipped: Collection[str]) -> str:
    return f"Skipped on request, or for a weight of 0: {', '.join(skipped)}."


def _settle(totals: dict[str, float], skipped: Collection[str]) -> tuple[dict[str, float], list[str]]:
    """Drop the scores without a value, and say why each has none."""
    notes = []
    for name, note in EMPTY_GROUP_NOTES.items():
        if math.isnan(totals[name]) and not math.isnan(totals["detection"]):
            totals[name] = 0.0
            notes.append(note)
    scores = {name: value for name, value in totals.items() if not math.isnan(value)}
    for task, witness in (("tagging", "tagging"), ("detection", "detection"), ("captioning", "cider")):
        if witness not in scores:
            notes.append(f"The reference has no labels that can score {task}, so that task is skipped.")
    if skipped and "cider" in scores:
        notes.append(skipped_note(skipped))
    if "final" in totals and "final" not in scores:
        notes.append(NO_FINAL_NOTE)
    return scores, notes


def _signature(reference: Reference, engine: Engine, caption_engines: dict[str, str]) -> dict[str, str]:
    tagging, detection = (f"{library} {metadata.version(library)}" for library in _LIBRARIES[engine])
    rules_digest = value_digest(reference.rules)
    return {
        "mumu": __version__,
        "rules": f"sha256 {rules_digest[:16]}, efficiency preset {reference.rules.efficiency.preset}",
        "reference": f"sha256 {reference.digest}",
        "tags": f"{reference.scored_tag_count} of {len(reference.rules.tag_labels)} are scored",
        "engine": engine,
        "tagging": tagging,
        "detection": detection,
        **caption_engines,
    }
