"""A page that puts runs side by side. Only runs that were asked and graded alike share a table."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.outputs import FileKind, head_has, write_output
from mumu_scoring.common.textfiles import convert_stored
from mumu_scoring.html import render_page
from mumu_tracks.files.records import read_record_files
from mumu_tracks.grading.answer_sets import find_answer_sets
from mumu_tracks.grading.grader import grade
from mumu_tracks.grading.results import RESULT_FORMAT, Z_95, Result

REPORT = FileKind("QA report", lambda path: head_has(path, "<!doctype html>", "<title>MUMU QA tracks<"))


@dataclass(frozen=True)
class Difference:
    """One run's accuracy less another's, on the questions that both answered."""

    mean: float
    margin: float
    questions: int


def load_results(path: str | Path) -> list[Result]:
    """Read a saved result as it is, or grade the runs of any track in a file, a folder or an archive."""
    path = Path(path)
    if path.is_file() and path.suffix.lower() == ".json":
        records = [record for file in read_record_files(path) for record in file.records]
        if len(records) == 1 and isinstance(several := records[0].values.get("results"), list):
            saved = (values for values in several if isinstance(values, dict))
            return [convert_stored(values, Result, RESULT_FORMAT, path) for values in saved]
        if len(records) == 1 and "breakdowns" in records[0].values:
            return [convert_stored(records[0].values, Result, RESULT_FORMAT, path)]
    return [grade(found) for found in find_answer_sets(path, None)]


def paired_difference(result: Result, base: Result) -> Difference | None:
    """Both runs met the same questions, so pairing them gives a tighter interval than their own two."""
    if result is base or result.accuracy is None or base.accuracy is None:
        return None
    base_scores = {mark.id: mark.score for mark in base.marks if not mark.failed}
    gaps = [m.score - base_scores[m.id] for m in result.marks if m.id in base_scores and not m.failed]
    if len(gaps) < 2:
        return None
    # One made-up win and one loss keep the interval honest when the runs seldom differ (Bonett and Price).
    padded = [*gaps, 1.0, -1.0]
    margin = Z_95 * statistics.pstdev(padded) / math.sqrt(len(padded))
    return Difference(statistics.fmean(gaps), margin, len(gaps))


def write_report(results: Sequence[Result], out: str | Path) -> None:
    if not results:
        raise MumuError("There is no run to report.")
    sections: dict[str, list[Result]] = {}
    for result in results:
        sections.setdefault(_heading(result), []).append(result)
    page = render_page(
        Path(__file__).with_name("report.html"), sections=sections, paired_difference=paired_difference
    )
    with write_output(out, REPORT) as scratch:
        scratch.write_text(page, encoding="utf-8")


def _heading(result: Result) -> str:
    variant = result.context.variant
    unknown = result.context.track == "mmmu-pro" and not (variant.setting and variant.mode)
    words = (
        result.title,
        f"setting or mode not known: {result.source}" if unknown else None,
        f"blanks graded by {result.blanks_graded_by}"
        if result.blanks_graded_by not in (None, "match")
        else None,
        "strict extraction" if result.extraction == "strict" else None,
        "with guessing" if result.guess_seed is not None else None,
        "samples" if result.samples else None,
    )
    return ", ".join(filter(None, words))
