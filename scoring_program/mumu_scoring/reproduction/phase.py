"""Scoring the bundle's reproduction phase, from the record that the ingestion program left in `res`.

The upload's code can write that record, so the verdict is advisory. The reference alone decides which images
are scored: a score on images of the upload's choice would tell their labels.
"""

import logging
import math
import time
from pathlib import Path

import msgspec

from mumu_scoring.common.atomic import write_json, write_text
from mumu_scoring.common.codabench_worker import REPRODUCTION_MARKER
from mumu_scoring.common.errors import MumuError, OrganizerError, SubmissionError
from mumu_scoring.common.textfiles import convert_stored, read_json
from mumu_scoring.predictions import ModelInfo, Prediction, Tags
from mumu_scoring.reference.stored import Reference
from mumu_scoring.report.files import DETAILS_FILE, PAGE_FILE, RESULT_FORMAT, SCORES_FILE, write_failure
from mumu_scoring.reproduction.judge import Judgement, judge, without_rerun
from mumu_scoring.reproduction.page import render_verdict
from mumu_scoring.reproduction.reading import DamagedRerun, Rerun, read_rerun
from mumu_scoring.reproduction.verdict import Verdict, review, write_verdict
from mumu_scoring.scoring import Result, score_validated
from mumu_scoring.submission.columns import collect
from mumu_scoring.submission.validation import validate_submission

log = logging.getLogger(__name__)
log.setLevel(logging.INFO)  # The job's log is the first thing that a finalist sees.

RERUN_FOLDER = "mumu_rerun"
_SETTINGS_FORMAT = 1
_REPRODUCED = {"pass": 1.0, "review": 0.5, "fail": 0.0}
_NO_CAPTION = "unanswered"


class _Settings(msgspec.Struct):
    image_ids: list[str] | None = None


def score_reproduction_phase(
    res: Path, reference: Reference, output: Path, upload: Path | None = None, time_limit_s: float = math.inf
) -> None:
    """Write scores.json with every score of the rerun and `reproduced`, or raise."""
    image_ids, upload, deadline = _phase_images(reference), upload or res, time.monotonic() + time_limit_s
    validation = validate_submission(upload, image_ids=reference.image_ids, rules=reference.rules)
    if not validation.ok:
        write_failure(output, validation.faults, validation.warnings)
    submission = validation.accepted()
    assert submission.model_info is not None
    try:
        rerun = read_rerun(_record_folder(res, upload), reference.rules, image_ids)
    except DamagedRerun as error:
        message = f"{error} The ingestion program's log says how the rerun ended."
        raise _refusal(without_rerun(review("record_damaged", message)), output) from error
    judgement = judge(rerun, submission, reference.rules, reference, scored_ids=image_ids, deadline=deadline)
    # A failed upload is free, so only what owes nothing to the labels may fail it.
    if not len(rerun.answers):
        raise _refusal(judgement, output)
    result = _score_rerun(
        rerun, image_ids, reference, _best_known(judgement.verdict, submission.model_info), deadline
    )
    scores = result.rounded | {"reproduced": _REPRODUCED[judgement.verdict.verdict]}
    _write_judgement(judgement, output, scores)
    details = {
        "format_version": RESULT_FORMAT,
        "scores": scores,
        "signature": result.signature,
        "notes": result.notes,
    }
    write_json(output / DETAILS_FILE, details)
    write_json(output / SCORES_FILE, scores)
    reasons = (f"\n- {reason.code}: {reason.message}" for reason in judgement.verdict.reasons)
    log.info("Advisory verdict: %s%s", judgement.verdict.verdict, "".join(reasons))


def _record_folder(res: Path, upload: Path) -> Path:
    """The ingestion's own record. If the upload brings one too, the ingestion's has a name that it cannot."""
    folders = list(res.glob(f"{RERUN_FOLDER}*"))
    written = [folder for folder in folders if not (upload / folder.name).exists()] or folders
    if len(written) > 1:
        raise DamagedRerun(f"The upload holds an entry named {RERUN_FOLDER}, as the record is. Remove it.")
    return written[0] if written else res / RERUN_FOLDER


def _phase_images(reference: Reference) -> list[str]:
    path = reference.folder / REPRODUCTION_MARKER
    try:
        settings = convert_stored(read_json(path), _Settings, _SETTINGS_FORMAT, path)
    except MumuError as error:
        raise OrganizerError(str(error)) from error
    image_ids = sorted(set(reference.image_ids if settings.image_ids is None else settings.image_ids))
    if not image_ids or not set(image_ids) <= set(reference.image_ids):
        raise OrganizerError(f"{path.name} must name images of the reference. Build the bundle again.")
    return image_ids


def _best_known(verdict: Verdict, declared: ModelInfo) -> ModelInfo:
    figures = msgspec.structs.asdict(declared)
    known = {name: getattr(verdict.measured, name) or value for name, value in figures.items()}
    # Where only an estimate is known, a lower declared figure gains nothing. Codabench stores ten digits.
    return ModelInfo(
        **{name: min(max(known[name], getattr(verdict.estimated, name) or 0), 1e9) for name in known}
    )


def _score_rerun(
    rerun: Rerun, image_ids: list[str], reference: Reference, figures: ModelInfo, deadline: float
) -> Result:
    predictions = (
        rerun.answers[image_id]
        if image_id in rerun.answers
        else Prediction(image_id, Tags([], [], []), [], _NO_CAPTION)
        for image_id in image_ids
    )
    result = score_validated(collect(predictions, figures), reference, deadline=deadline)
    if "final" not in result.scores:
        raise OrganizerError("The phase's images give no final score. Build the bundle with a larger sample.")
    return result


def _write_judgement(judgement: Judgement, output: Path, scores: dict[str, float] | None = None) -> None:
    verdict = msgspec.structs.replace(judgement.verdict, advisory=True)
    write_text(output / PAGE_FILE, render_verdict(Judgement(verdict), "this upload", scores=scores))
    write_verdict(verdict, output)


def _refusal(judgement: Judgement, output: Path) -> SubmissionError:
    _write_judgement(judgement, output)
    reasons = "\n".join(reason.message for reason in judgement.verdict.reasons)
    return SubmissionError(f"The rerun gave no predictions to score.\n{reasons}")
