"""The ranking as JSON, CSV and a page."""

from pathlib import Path

import msgspec

from mumu.ranking.results import Ranking
from mumu_data.tables import table_writer
from mumu_scoring.common.atomic import atomic_file, write_json, write_text
from mumu_scoring.html import render_page
from mumu_scoring.metrics.totals import SCORE_NAMES

PAGE_FILE = "ranking.html"


def write_ranking(ranking: Ranking, folder: Path) -> None:
    page = render_page(Path(__file__).with_name(PAGE_FILE), result=ranking, names=SCORE_NAMES)
    write_text(folder / PAGE_FILE, page)
    _write_csv(ranking, folder / "ranking.csv")
    write_json(folder / "ranking.json", msgspec.to_builtins(ranking))


def _write_csv(ranking: Ranking, path: Path) -> None:
    first = ranking.ranking[0]
    header = ["rank", "team", "submission", *first.scores, "final_low", "final_high"]
    header += [*(f"rank_with_{preset}" for preset in first.rank_by_preset), "measured", "verdict", "flags"]
    with atomic_file(path) as scratch, table_writer(scratch, header) as write_row:
        for row in ranking.ranking:
            figures = [*row.scores.values(), *row.intervals["final"], *row.rank_by_preset.values()]
            checks = " ".join(row.measured), row.verdict or "", " ".join(row.flags)
            write_row(row.rank, row.team, row.submission, *figures, *checks)
