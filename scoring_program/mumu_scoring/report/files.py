"""The files that a scoring run leaves: scores.json, details.json and detailed_results.html."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from mumu_scoring.common.atomic import write_json, write_text
from mumu_scoring.common.outputs import SharedFolderKind, head_has, json_has
from mumu_scoring.html import render_page
from mumu_scoring.reference.stored import Reference
from mumu_scoring.report.breakdown import break_down
from mumu_scoring.report.diagnosis import diagnose
from mumu_scoring.report.gallery import GallerySection
from mumu_scoring.scoring import Result
from mumu_scoring.submission.columns import Submission
from mumu_scoring.submission.findings import Finding

RESULT_FORMAT = 1
SCORES_FILE = "scores.json"
DETAILS_FILE = "details.json"
PAGE_FILE = "detailed_results.html"

_PAGE_TITLES = ("MUMU results", "The submission was rejected", "Scoring failed")
_TEMPLATES = Path(__file__).parent


def _holds_results(folder: Path) -> bool:
    """Whether MUMU wrote each result file that is there. A failed run leaves only its page."""
    tests = {
        SCORES_FILE: lambda path: json_has(path, "efficiency", "gflops_224"),
        DETAILS_FILE: lambda path: json_has(path, "format_version", "scores", "signature"),
        PAGE_FILE: lambda path: any(head_has(path, f"<title>{title}</title>") for title in _PAGE_TITLES),
    }
    return all(test(folder / name) for name, test in tests.items() if (folder / name).exists())


RESULTS = SharedFolderKind("scores", _holds_results, (SCORES_FILE, DETAILS_FILE, PAGE_FILE))


def clear_results(folder: Path) -> None:
    """Remove an earlier run's files, which a failed run must not seem to have written."""
    for name in RESULTS.members:
        (folder / name).unlink(missing_ok=True)


def write_result(
    result: Result,
    reference: Reference,
    folder: Path,
    warnings: Sequence[Finding] = (),
    sections: Sequence[GallerySection] = (),
    *,
    model: str | None = None,
    measured_on: str | None = None,
    submission: Submission | None = None,
    constant: Mapping[str, float] | None = None,
    intervals: Mapping[str, tuple[float, float]] | None = None,
) -> None:
    """`model` names what was scored. Its costs are declared, unless `measured_on` names a device.

    With the `submission`, its errors are explained. `constant` is what a constant answer scores.
    """
    # The last digits of an unrounded total could be solved for single labels.
    scores = result.rounded if reference.hidden else result.scores
    breakdown = break_down(result, reference)
    diagnosis = diagnose(submission, reference) if submission else None
    page = render_page(
        _TEMPLATES / "scored.html",
        scores=scores,
        names=result.names,
        model=model,
        measured_on=measured_on,
        rules=reference.rules,
        notes=result.notes,
        signature=result.signature,
        warnings=warnings,
        breakdown=breakdown,
        diagnosis=diagnosis,
        constant=constant or {},
        intervals=intervals or {},
        sections=sections,
    )
    write_text(folder / PAGE_FILE, page)
    details = {
        "format_version": RESULT_FORMAT,
        "scores": scores,
        "signature": result.signature,
        "notes": result.notes,
        "warnings": [asdict(warning) for warning in warnings],
        **(asdict(breakdown) if breakdown else {}),
        **(asdict(diagnosis) if diagnosis else {}),
        **({"constant": constant} if constant else {}),
        **({"intervals": intervals} if intervals else {}),
    }
    write_json(folder / DETAILS_FILE, details)
    # Last, so that its presence means that the run is whole.
    write_json(folder / SCORES_FILE, result.rounded)


def write_failure(
    folder: Path, faults: Sequence[Finding] = (), warnings: Sequence[Finding] = (), failure: str = ""
) -> None:
    """The page for a rejected submission, or for a `failure` on the organizer's side."""
    page = render_page(_TEMPLATES / "rejected.html", faults=faults, warnings=warnings, failure=failure)
    write_text(folder / PAGE_FILE, page)


def summary(result: Result) -> str:
    names = result.names
    lines = [f"{names[name]:<38}{score:>10.4f}" for name, score in result.rounded.items()]
    return "\n".join([*lines, *(f"Note: {note}" for note in result.notes)])
