"""mumu rank."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from mumu.commands.options import AsJson, ReferenceFolder
from mumu.console import note, say, say_json, say_table, show_progress
from mumu.ranking.results import Ranking


def register(app: typer.Typer) -> None:
    app.command()(rank)


def rank(
    submissions: Annotated[
        list[Path], typer.Argument(metavar="SUB...", help="Submissions, or folders of ZIPs.")
    ],
    reference: ReferenceFolder,
    teams: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The registration list: CSV or xlsx.")
    ] = None,
    verdicts: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Holds outputs of `mumu reproduce`.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the JSON, CSV and page.")] = Path(
        "outputs/ranking"
    ),
    cache: Annotated[Path, typer.Option(metavar="DIR", help="Keeps scores. Secret.")] = Path(
        "outputs/rank-cache"
    ),
    resamples: Annotated[int, typer.Option(min=20, help="Draws of the bootstrap.")] = 1000,
    seed: Annotated[int, typer.Option(min=0, help="Seed of the bootstrap.")] = 0,
    efficiency_floor: Annotated[
        float, typer.Option(min=0, max=1, help="Share of the best score before E that Best Efficiency needs.")
    ] = 0.75,
    include_unfinished: Annotated[
        bool, typer.Option("--include-unfinished", help="Also rank uploads that did not finish on Codabench.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Score submissions on this machine and rank them, with intervals, checks and prizes."""
    from mumu.ranking.rank import RankingOptions, rank_submissions
    from mumu.ranking.writing import PAGE_FILE, write_ranking
    from mumu_scoring import load_reference

    options = RankingOptions(cache, teams, verdicts, resamples, seed, efficiency_floor, include_unfinished)
    with show_progress() as progress:
        ranking = rank_submissions(submissions, load_reference(reference), options, progress)
    write_ranking(ranking, out)
    if as_json:
        say_json(msgspec.to_builtins(ranking))
    else:
        _say_standings(ranking)
        _say_outcome(ranking)
    note(f"The page is {out / PAGE_FILE}, with ranking.json and ranking.csv beside it.")


def _say_standings(ranking: Ranking) -> None:
    parts = {"A": "tagging", "B": "detection", "C": "captioning", "E": "efficiency"}
    presets = [f"Rank by {preset}" for preset in ranking.ranking[0].rank_by_preset]
    rows = []
    for row in ranking.ranking:
        final = f"{row.scores['final']:.4f}", "{:.2f} to {:.2f}".format(*row.intervals["final"])
        figures = (f"{row.scores[name]:.4g}" if name in row.scores else "" for name in parts.values())
        lead = ("within noise" if row.lead.within_noise else "clear") if row.lead else ""
        rows.append(
            (row.rank, row.team, *final, *figures, lead, row.verdict or "none", *row.rank_by_preset.values())
        )
    say_table(("Rank", "Team", "Final", "95% interval", *parts, "Lead", "Rerun", *presets), rows)


def _say_outcome(ranking: Ranking) -> None:
    say()
    for prize in ranking.prizes:
        say(f"Prize {prize.place}, {prize.amount:,.0f} {prize.currency}: {prize.team}")
        for question in prize.open_questions:
            say(f"  Open: {question}")
    for award in ranking.awards:
        say(f"{award.name}. {award.rule}")
        for candidate in award.candidates:
            say(f"  {candidate.team}: {candidate.evidence}")
    for row in ranking.ranking[len(ranking.prizes) :]:
        for flag in row.flags:
            say(f"Flag on {row.team}: {flag}")
    for left in ranking.left_out:
        say(f"Left out: {left.submission} of {left.team}. {left.reason}")
    for text in ranking.notes:
        say(f"Note: {text}")
