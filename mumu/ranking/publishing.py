"""The results for the public, and a private report for each team."""

import re
from pathlib import Path

import msgspec

from mumu.ranking.jury import read_jury
from mumu.ranking.results import NO_REGISTRATION, Ranking, read_ranking
from mumu.ranking.writing import UNFINISHED_FILE, render
from mumu_scoring import ModelInfo, MumuError
from mumu_scoring.common.atomic import write_text
from mumu_scoring.common.files import value_digest
from mumu_scoring.common.outputs import FolderKind, ignore_in_git, write_output
from mumu_scoring.common.tables import csv_writer

PUBLIC_FOLDER, TEAMS_FOLDER = "public", "teams"
PUBLICATION = FolderKind("publication")


def publish_ranking(source: Path, out: Path, *, draft: bool = False) -> Ranking:
    ranking = _read_current_ranking(source)
    # The first release did not say whether a team's name came from an account.
    has_accounts = not ranking.uploads or any(upload.account for upload in ranking.uploads)
    if NO_REGISTRATION in ranking.notes and has_accounts:
        raise MumuError("The teams are named after their accounts, which stay private. Rank with --teams.")
    if not draft and (held := [honour for honour in ranking.honours if honour.provisional]):
        stale = ["This ranking is from before the jury's file. Run `mumu rank` again."]
        lines = "".join(f"\n  {honour.name}: {' '.join(honour.open_questions or stale)}" for honour in held)
        raise MumuError(
            f"These are still provisional:{lines}\nAnswer them in the jury's file and run `mumu finals` "
            "again, or pass --draft."
        )
    unlisted = {upload.team for upload in ranking.uploads if upload.account and not upload.is_registered}
    decisions = [
        msgspec.structs.replace(decision, team="An unregistered account")
        if decision.team in unlisted
        else decision
        for decision in ranking.decisions
    ]
    ranked = [row.team for row in ranking.ranking]
    teams = dict.fromkeys([*ranked, *(upload.team for upload in ranking.uploads if upload.is_registered)])
    outcomes = {team: {row.outcome for row in ranking.uploads if row.team == team} for team in teams}
    unranked = {team: "disqualified" in outcomes[team] for team in teams if team not in ranked}
    with write_output(out, PUBLICATION, inputs=[source]) as folder:
        page = render("public.html", ranking, draft=draft, decisions=decisions, unranked=unranked)
        write_text(folder / PUBLIC_FOLDER / "index.html", page)
        _write_csv(ranking, folder / PUBLIC_FOLDER / "results.csv", draft)
        (folder / TEAMS_FOLDER).mkdir()
        ignore_in_git(folder / TEAMS_FOLDER)
        for team in teams:
            write_text(
                folder / TEAMS_FOLDER / report_name(team),
                render("team.html", ranking, draft=draft, team=team),
            )
    return ranking


def _read_current_ranking(source: Path) -> Ranking:
    if ((source if source.is_dir() else source.parent) / UNFINISHED_FILE).exists():
        raise MumuError(f"The last `mumu finals` in {source} did not finish. Run it again.")
    ranking = read_ranking(source)
    jury = Path(ranking.jury_file or "")
    if jury.is_file() and value_digest(read_jury(jury)) != ranking.jury_sha256:
        raise MumuError(
            f"{jury} has decisions that this ranking lacks. Run `mumu finals` or `mumu rank` again."
        )
    return ranking


def report_name(team: str) -> str:
    """Safe on any file system, and different for names that differ only in what is dropped."""
    return "-".join([*re.findall(r"[^\W_]+", team.lower()[:40]), value_digest(team)[:6]]) + ".html"


def _write_csv(ranking: Ranking, path: Path, draft: bool) -> None:
    first, costs = ranking.ranking[0], ModelInfo.__struct_fields__
    header = ["rank", "team", "affiliation", *first.scores]
    header += [f"{name}_{end}" for name in first.intervals for end in ("low", "high")]
    with csv_writer(
        path, [*header, *(f"{cost}_source" for cost in costs), "prizes", "sha256", "status"]
    ) as write:
        for row in ranking.ranking:
            figures = [*row.scores.values(), *(end for pair in row.intervals.values() for end in pair)]
            won = [
                honour.name + " (provisional)" * honour.provisional
                for honour in ranking.honours
                if honour.team == row.team
            ]
            ending = ", ".join(won), row.sha256, "draft" if draft else "final"
            write(row.rank, row.team, row.affiliation, *figures, *map(row.source_of, costs), *ending)
