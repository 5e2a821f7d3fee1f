"""The scoring program's entry point: `score.py INPUT OUTPUT`, with the upload and INPUT/ref."""

import argparse
import logging
import os
import sys
from pathlib import Path

from mumu_scoring.common.atomic import write_json, write_text
from mumu_scoring.common.codabench_worker import (
    LEADERBOARD_COLUMNS,
    REPRODUCTION_MARKER,
    SEALED_IDS,
    SEALED_RULES,
    WAITING,
    upload_folder,
)
from mumu_scoring.common.errors import NOT_TO_BLAME, MumuError, OrganizerError, SubmissionError
from mumu_scoring.common.textfiles import read_text
from mumu_scoring.html import render_page
from mumu_scoring.job import check_gives_final, organizer_faults, run_scoring
from mumu_scoring.reference.stored import load_reference
from mumu_scoring.report.files import PAGE_FILE, SCORES_FILE, clear_results, summary, write_failure
from mumu_scoring.rules import load_rules
from mumu_scoring.submission.validation import validate_submission

_DEFAULT_TIME_LIMIT_S = 3600
_RECEIPT = (
    f"The organizers score this upload on their own machine. Until then, every column shows {WAITING:g}. "
    "The Evaluation page says when scores appear."
)


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Score INPUT/res against INPUT/ref, as Codabench lays them out."
    )
    parser.add_argument("input", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument(
        "--time-limit",
        type=float,
        metavar="SECONDS",
        default=os.environ.get("MUMU_TIME_LIMIT", _DEFAULT_TIME_LIMIT_S),
        help="give up after this long, since the worker can miss its own alarm (default: %(default)s)",
    )
    arguments = parser.parse_args()
    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        score_job(arguments.input, arguments.output, arguments.time_limit)
    except MumuError as error:
        blame = "" if isinstance(error, SubmissionError) else f"\n{NOT_TO_BLAME}"
        sys.stderr.write(f"{error}{blame}\n")
        return error.exit_status
    return 0


def score_job(folder: Path, output: Path, time_limit_s: float) -> None:
    upload, reference_folder = upload_folder(folder), folder / "ref"
    with organizer_faults(output):
        clear_results(output)
        if not upload.is_dir():
            raise OrganizerError(f"{upload} is missing. The worker puts the unpacked upload there.")
        if (reference_folder / SEALED_IDS).is_file():
            _validate_only(upload, reference_folder, output)
            return
        if (reference_folder / REPRODUCTION_MARKER).is_file():
            from mumu_scoring.reproduction.phase import score_reproduction_phase

            reference = load_reference(reference_folder)
            check_gives_final(reference)
            score_reproduction_phase(folder / "res", reference, output, upload, time_limit_s)
            return
    result = run_scoring(upload, reference_folder, output, time_limit_s=time_limit_s, needs_final=True)
    sys.stdout.write(summary(result) + "\n")


def _validate_only(upload: Path, sealed: Path, output: Path) -> None:
    image_ids = read_text(sealed / SEALED_IDS).removesuffix("\n").split("\n")
    validation = validate_submission(upload, image_ids=image_ids, rules=load_rules(sealed / SEALED_RULES))
    if not validation.ok:
        write_failure(output, validation.faults, validation.warnings)
        raise SubmissionError(f"The submission was rejected.\n\n{validation.report()}")
    template = Path(__file__).parent / "report" / "received.html"
    write_text(output / PAGE_FILE, render_page(template, receipt=_RECEIPT, warnings=validation.warnings))
    # The organizer can edit only the scores that exist.
    write_json(output / SCORES_FILE, dict.fromkeys(LEADERBOARD_COLUMNS, WAITING))
    sys.stdout.write(f"{validation.report()}\n{_RECEIPT}\n")
