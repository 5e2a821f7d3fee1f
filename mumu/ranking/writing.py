"""The organizer's folder: the ranking as JSON, CSV and a page, the jury's template, and earlier rankings."""

import json
import os
import shutil
import textwrap
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from mumu.ranking.entries import COST_ESTIMATED, NOT_AUDITED, NOT_RERUN, SEVERAL_RERUNS, code_of
from mumu.ranking.history import list_changes
from mumu.ranking.jury import HASH_LENGTH, read_jury
from mumu.ranking.results import RANKING_FILE, Question, Ranking, UploadRow, read_ranking
from mumu.ranking.scatter import place_points
from mumu_scoring import MumuError
from mumu_scoring.common.atomic import atomic_file, write_json, write_text
from mumu_scoring.common.outputs import SharedFolderKind, json_has
from mumu_scoring.common.tables import csv_writer
from mumu_scoring.html import render_page
from mumu_scoring.metrics.totals import SCORE_NAMES

PAGE_FILE = "ranking.html"
TABLE_FILE = "ranking.csv"
TEMPLATE_FILE = "jury-template.yaml"
_EARLIER = "earlier-[0-9][0-9][0-9]"

RANKING = SharedFolderKind(
    "ranking",
    lambda folder: json_has(folder / RANKING_FILE, "ranking", "prizes", "signature"),
    members=(RANKING_FILE, PAGE_FILE, TABLE_FILE, TEMPLATE_FILE, f"{_EARLIER}.json", f"{_EARLIER}.html"),
)

_INSTRUCTIONS = """\
# The open questions. `mumu rank` writes this file anew, so copy an entry to the end of the jury's own file.
# Fill in its decision, its reason and its date (2027-03-01). The reason is published.
#   settle      closes the question, and the upload stays
#   accept      the same; it also brings back an upload that was left out or disqualified
#   disqualify  takes out the upload, or the whole team if you remove the `upload` line
#   correct     sets `figures`, such as {gflops_224: 0.716}
#   choose      names the `rerun` that counts
#   award       gives the `award` to a team's upload; `withhold` gives it to nobody
"""


def render(template: str, ranking: Ranking, **values: Any) -> str:
    path = Path(__file__).with_name("templates") / template
    return render_page(path, result=ranking, names=SCORE_NAMES, place_points=place_points, **values)


def check_template(folder: Path) -> None:
    """Refuse to write over decisions that someone typed into the template."""
    path = folder / TEMPLATE_FILE
    try:
        is_blank = not path.exists() or not read_jury(path)
    except MumuError:
        is_blank = False
    if not is_blank:
        raise MumuError(f"{path} was filled in, and would be replaced. Move it, and name it with --jury.")


def write_ranking(ranking: Ranking, folder: Path) -> Ranking:
    """Date the ranking and write it. A different one that is there is kept, and compared with it."""
    ranking = msgspec.structs.replace(ranking, date=datetime.now(UTC).replace(microsecond=0))
    if (folder / RANKING_FILE).exists():
        old = read_ranking(folder)
        if msgspec.structs.replace(ranking, date=old.date, earlier=old.earlier, changes=old.changes) == old:
            ranking = old
        else:
            ranking.earlier, ranking.changes = _keep_earlier(folder), list_changes(old, ranking)
    # First, because it marks the other files as MUMU's.
    write_json(folder / RANKING_FILE, msgspec.to_builtins(ranking))
    pages = (rerun.page for upload in ranking.uploads for rerun in upload.reruns)
    links = {
        page: quote(Path(os.path.relpath(page, folder)).as_posix()) for page in pages if Path(page).is_file()
    }
    write_text(folder / PAGE_FILE, render(PAGE_FILE, ranking, links=links))
    _write_csv(ranking, folder / TABLE_FILE)
    write_text(folder / TEMPLATE_FILE, "\n".join([_INSTRUCTIONS, *_template_entries(ranking)]))
    return ranking


def _keep_earlier(folder: Path) -> str:
    number = 1 + max((int(path.stem[-3:]) for path in folder.glob(f"{_EARLIER}.*")), default=0)
    name = f"earlier-{number:03}"
    for path in filter(Path.exists, (folder / RANKING_FILE, folder / PAGE_FILE)):
        with atomic_file(path.with_stem(name)) as scratch:
            shutil.copyfile(path, scratch)
    return name


def _write_csv(ranking: Ranking, path: Path) -> None:
    first = ranking.ranking[0]
    header = ["rank", "team", "submission", *first.scores, "final_low", "final_high"]
    header += [*(f"rank_with_{preset}" for preset in first.rank_by_preset), "measured", "verdict", "flags"]
    with (
        atomic_file(path) as scratch,
        csv_writer(scratch, [*header, "affiliation", "uploaded", "rerun_images"]) as write,
    ):
        for row in ranking.ranking:
            figures = [*row.scores.values(), *row.intervals["final"], *row.rank_by_preset.values()]
            checks = " ".join(row.measured), row.verdict or "", " ".join(row.flags)
            more = row.affiliation, row.uploaded.isoformat() if row.uploaded else "", (row.coverage or [0])[0]
            write(row.rank, row.team, row.submission, *figures, *checks, *more)


def _template_entries(ranking: Ranking) -> Iterator[str]:
    """What holds up a prize comes first. A rerun that no prize needs is no question."""
    for upload in sorted(ranking.uploads, key=lambda upload: not upload.holds_up):
        for question in upload.questions:
            is_needed = upload.holds_up or code_of(question.id) not in (NOT_RERUN, NOT_AUDITED)
            can_appeal = question.excludes and not question.is_answered and upload.outcome == "left out"
            if (question.is_open and is_needed) or can_appeal:
                yield _question_entry(upload, question)
    for award in (one for one in ranking.awards if one.provisional and not one.team):
        hashes = {row.team: row.sha256[:HASH_LENGTH] for row in ranking.ranking}
        lines = [f"{one.team}, upload {hashes[one.team]}: {one.evidence}" for one in award.candidates]
        yield _entry([f"{award.name}. {award.rule}", *lines], award=award.name, team="", upload="")


def _question_entry(upload: UploadRow, question: Question) -> str:
    weight = f"It holds up {', '.join(upload.holds_up)}." if upload.holds_up else "No prize depends on it."
    needs = {SEVERAL_RERUNS: {"rerun": ""}, COST_ESTIMATED: {"figures": {}}}.get(code_of(question.id), {})
    heading = f"Upload {upload.submission} ({upload.outcome}). {weight}"
    subject = {"team": upload.team, "upload": upload.sha256[:HASH_LENGTH], "questions": [question.id]}
    return _entry([heading, question.text], **subject, **needs)  # type: ignore[arg-type]


def _entry(comments: list[str], **values: object) -> str:
    def printable(text: str, spell: Any) -> str:
        return "".join(letter if letter.isprintable() else spell(ord(letter)) for letter in text)

    # A team chooses some of this text, and must not be able to start a line of its own.
    lines = [f"# {line}" for text in comments for line in textwrap.wrap(printable(text, lambda _: " "), 108)]
    for number, (key, value) in enumerate({**values, "decision": "", "reason": "", "date": ""}.items()):
        quoted = printable(json.dumps(value, ensure_ascii=False), "\\U{:08x}".format)
        lines.append(f"{'  ' if number else '- '}{key}: {quoted}")
    return "\n".join(lines) + "\n"
