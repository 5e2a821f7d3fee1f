"""One scoring run from a submission to its output folder, as `mumu score` and Codabench's score.py do it."""

import logging
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from mumu_scoring.common.errors import MumuError, OrganizerError, SubmissionError, explain_fault
from mumu_scoring.common.images import find_images
from mumu_scoring.common.outputs import claim_output
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.metrics.matching import UNKNOWN, label_categories
from mumu_scoring.reference.stored import Reference, checked_skip, load_reference
from mumu_scoring.report.files import RESULTS, clear_results, write_failure, write_result
from mumu_scoring.report.gallery import check_gallery_images, gallery
from mumu_scoring.scoring import Engine, Result, score_validated
from mumu_scoring.submission.columns import Submission
from mumu_scoring.submission.findings import quoted
from mumu_scoring.submission.validation import validate_submission

logger = logging.getLogger(__name__)


def run_scoring(
    submission_path: Path,
    reference_folder: Path,
    out: Path,
    *,
    skip: Collection[str] = (),
    engine: Engine = "fast",
    image_folder: Path | None = None,
    file_names: Mapping[str, str] | None = None,
    model: str | None = None,
    time_limit_s: float | None = None,
    needs_final: bool = False,
    progress: Progress = no_progress,
) -> Result:
    """Validate, score and write the results. A failure leaves a page that explains it, and no scores.json."""
    deadline = None if time_limit_s is None else time.monotonic() + time_limit_s
    inputs = submission_path, reference_folder, image_folder
    with claim_output(out, RESULTS, inputs), organizer_faults(out):
        clear_results(out)
        checked_skip(skip)
        reference = load_reference(reference_folder)
        if needs_final:
            check_gives_final(reference)
        images = find_images(image_folder) if image_folder else {}
        if images:
            check_gallery_images(reference, images)
        validation = validate_submission(
            submission_path, image_ids=reference.image_ids, rules=reference.rules
        )
        submission = validation.submission
        if submission is None:
            with suppress(OSError):
                write_failure(out, validation.faults, validation.warnings)
            raise SubmissionError(f"The submission was rejected.\n\n{validation.report()}")
        for warning in validation.warnings:
            logger.warning("%s", warning)
        result = score_validated(
            submission, reference, skip=skip, engine=engine, deadline=deadline, progress=progress
        )
        if not reference.hidden and "detection" in result.scores:
            result = replace(result, notes=result.notes + _unknown_labels(submission, reference))
        sections = gallery(result, submission, reference, images, file_names) if images else ()
        write_result(
            result, reference, out, validation.warnings, sections, submission=submission, model=model
        )
        return result


def check_gives_final(reference: Reference) -> None:
    if reference.gaps:
        reasons = "; ".join(reference.gaps)
        raise OrganizerError(
            f"The reference cannot give a final score: {reasons}. A missing score would rank first."
        )


@contextmanager
def organizer_faults(out: Path) -> Iterator[None]:
    """Turn whatever is not the submission's fault into an OrganizerError, and put it on the page."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MumuError) and not isinstance(error, OrganizerError):
            raise
        message = explain_fault(error)
        with suppress(OSError):
            clear_results(out)
            write_failure(out, failure=message)
        raise OrganizerError(message) from None


def _unknown_labels(submission: Submission, reference: Reference) -> list[str]:
    counts = np.bincount(submission.label_numbers, minlength=len(submission.labels))
    counts[label_categories(submission.labels, reference.categories) != UNKNOWN] = 0
    if not counts.any():
        return []
    commonest = [
        quoted(submission.labels[number])
        for number in np.argsort(-counts, kind="stable")[:5]
        if counts[number]
    ]
    share = f"{counts.sum():,} of {len(submission.scores):,} boxes"
    return [f"{share} name no category of this split and were ignored. Commonest: {', '.join(commonest)}."]
