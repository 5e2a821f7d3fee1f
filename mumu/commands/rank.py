"""`mumu rank` and `mumu publish`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from mumu.commands.options import AsJson, ReferenceFolder
from mumu.console import note, say, say_json, say_table, show_progress

if TYPE_CHECKING:
    from mumu.ranking.results import Ranking


Baselines = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH", help="A public model, which is no copy: a ZIP, folder or file. Repeatable."),
]
IncludeUnfinished = Annotated[
    bool, typer.Option("--include-unfinished", help="Also rank uploads that did not finish on Codabench.")
]
DEFAULT_RANKING = Path("outputs/ranking")


def register(app: typer.Typer) -> None:
    app.command()(rank)
    app.command()(publish)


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
    jury: Annotated[Path | None, typer.Option(metavar="FILE", help="The jury's decisions.")] = None,
    settings: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The bundle's settings, for the title, deadline and caps."),
    ] = None,
    phase: Annotated[str, typer.Option(metavar="NAME", help="The phase in --settings.")] = "private_test",
    baseline: Baselines = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the JSON, CSV and page.")] = DEFAULT_RANKING,
    cache: Annotated[Path, typer.Option(metavar="DIR", help="Keeps scores. Secret.")] = Path(
        "outputs/rank-cache"
    ),
    resamples: Annotated[int, typer.Option(min=20, help="Draws of the bootstrap.")] = 1000,
    seed: Annotated[int, typer.Option(min=0, help="Seed of the bootstrap.")] = 0,
    efficiency_floor: Annotated[
        float | None, typer.Option(min=0, max=1, help="Replaces the rules' prizes.efficiency_floor.")
    ] = None,
    include_unfinished: IncludeUnfinished = False,
    as_json: AsJson = False,
) -> None:
    """Score submissions on this machine and rank them.

    It gives intervals, findings and prizes, and runs no model.
    """
    from mumu.bundle.settings import load_settings
    from mumu.ranking.jury_forms import TEMPLATE_FILE, check_template, write_template
    from mumu.ranking.rank import RankingOptions, rank_submissions
    from mumu.ranking.writing import RANKING, write_ranking
    from mumu_scoring import load_reference
    from mumu_scoring.common.outputs import claim_output

    options = RankingOptions(
        cache=cache,
        teams=teams,
        verdicts=verdicts,
        resamples=resamples,
        seed=seed,
        efficiency_floor=efficiency_floor,
        include_unfinished=include_unfinished,
        jury=jury,
        settings=load_settings(settings) if settings else None,
        phase=phase,
        baselines=baseline or (),
    )
    inputs = [*submissions, reference, teams, verdicts, jury, settings, *options.baselines]
    check_template(out)
    with claim_output(out, RANKING, inputs) as output, show_progress() as progress:
        ranking = rank_submissions(submissions, load_reference(reference), options, progress)
        ranking = write_ranking(ranking, output.path)
        write_template(ranking, output.path)
    say_ranking(ranking, out, as_json)
    if any(honour.provisional for honour in ranking.honours):
        note(f"The open questions are in {out / TEMPLATE_FILE}. Answer them in a file for --jury.")


def publish(
    ranking: Annotated[
        Path, typer.Argument(metavar="RANKING", help="The --out of `mumu finals` or `rank`.")
    ] = DEFAULT_RANKING,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the site and the reports.")] = Path(
        "outputs/results"
    ),
    draft: Annotated[
        bool, typer.Option("--draft", help="Mark it as a draft. Prizes may be provisional.")
    ] = False,
) -> None:
    """Write the public results, and a private report for each team."""
    from mumu.ranking.publishing import PUBLIC_FOLDER, TEAMS_FOLDER, publish_ranking

    publish_ranking(ranking, out, draft=draft)
    kind = "draft" if draft else "final"
    say(f"Wrote the {kind} results. Put {out / PUBLIC_FOLDER} on the web, and nothing else.")
    say(f"Send each team its own report from {out / TEAMS_FOLDER}.")


def say_ranking(ranking: "Ranking", out: Path, as_json: bool) -> None:
    from mumu.ranking.writing import PAGE_FILE

    if as_json:
        say_json(msgspec.to_builtins(ranking))
    else:
        _say_standings(ranking)
        _say_outcome(ranking)
    note(f"The page is {out / PAGE_FILE}, with ranking.json and ranking.csv beside it.")


def _say_standings(ranking: "Ranking") -> None:
    parts = {"A": "tagging", "B": "detection", "C": "captioning", "E": "efficiency"}
    presets = [f"Rank by {preset}" for preset in ranking.ranking[0].rank_by_preset]
    rows = []
    for row in ranking.ranking:
        final = f"{row.scores['final']:.4f}", "{:.2f} to {:.2f}".format(*row.intervals["final"])
        figures = (f"{row.scores[name]:.4g}" if name in row.scores else "" for name in parts.values())
        lead = ("within noise" if row.lead.within_noise else "clear") if row.lead else ""
        lead = f"tie: {row.lead.tie_break}" if row.lead and row.lead.tie_break else lead
        rerun = (row.verdict or "none") + (", {:,} of {:,}".format(*row.coverage) if row.coverage else "")
        rows.append((row.rank, row.team, *final, *figures, lead, rerun, *row.rank_by_preset.values()))
    say_table(("Rank", "Team", "Final", "95% interval", *parts, "Lead", "Rerun", *presets), rows)
    say(f"Tags in A: {ranking.signature['tags']}.")


def _say_outcome(ranking: "Ranking") -> None:
    say()
    money = {prize.name: f", {prize.amount:,.10g} {prize.currency}" for prize in ranking.prizes}
    for honour in ranking.honours:
        holder = (honour.team or "nobody") + " (provisional)" * honour.provisional
        say(f"{honour.name}{money.get(honour.name, '')}: {holder}")
        others = [f"It goes to {other.team or 'nobody'} if {other.condition}." for other in honour.otherwise]
        for line in (*(f"Open: {question}" for question in honour.open_questions), *others, *honour.remarks):
            say(f"  {line}")
        for candidate in getattr(honour, "candidates", ()):
            say(f"  Candidate {candidate.team}: {candidate.evidence}")
    for row in ranking.ranking[len(ranking.prizes) :]:
        for flag in row.flags:
            say(f"Flag on {row.team}: {flag}")
    for left in ranking.left_out:
        say(f"Left out: {left.submission} of {left.team}. {left.reason}")
    for change in ranking.changes:
        say(f"Changed: {change.what}. {' '.join(change.why)}")
    for text in ranking.notes:
        say(f"Note: {text}")
