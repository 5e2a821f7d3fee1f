"""The organizer's folder: the ranking as JSON, CSV and a page, and earlier rankings."""

import os
import shutil
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from mumu.ranking.history import list_changes
from mumu.ranking.jury_forms import TEMPLATE_FILE
from mumu.ranking.results import RANKING_FILE, Ranking, read_ranking
from mumu.ranking.scatter import place_points
from mumu_scoring.common.atomic import atomic_file, write_json, write_text
from mumu_scoring.common.outputs import SharedFolderKind, json_has
from mumu_scoring.common.tables import csv_writer
from mumu_scoring.html import render_page
from mumu_scoring.metrics.totals import SCORE_NAMES

PAGE_FILE = "ranking.html"
TABLE_FILE = "ranking.csv"
UNFINISHED_FILE = ".unfinished"
"""There from the start of `mumu finals` until it has written its ranking."""
_EARLIER = "earlier-[0-9][0-9][0-9]"

RANKING = SharedFolderKind(
    "ranking",
    lambda folder: json_has(folder / RANKING_FILE, "ranking", "prizes", "signature"),
    members=(RANKING_FILE, PAGE_FILE, TABLE_FILE, TEMPLATE_FILE, f"{_EARLIER}.json", f"{_EARLIER}.html"),
)


def render(template: str, ranking: Ranking, **values: Any) -> str:
    path = Path(__file__).with_name("templates") / template
    return render_page(path, result=ranking, names=SCORE_NAMES, place_points=place_points, **values)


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
    (folder / UNFINISHED_FILE).unlink(missing_ok=True)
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
