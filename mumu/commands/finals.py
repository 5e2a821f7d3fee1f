"""`mumu finals`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from mumu.commands.options import AsJson
from mumu.commands.rank import DEFAULT_RANKING, Baselines, IncludeUnfinished, say_ranking
from mumu.commands.reproduce import ImageTimeout, LoadTimeout, NoSandbox, TeamPython
from mumu.console import note, show_progress
from mumu_ingestion.defaults import IMAGE_SECONDS, LOAD_SECONDS


def register(app: typer.Typer) -> None:
    app.command()(finals)


def finals(
    pulled: Annotated[Path, typer.Argument(metavar="PULLED", help="What `mumu codabench pull` wrote.")],
    challenge: Annotated[
        Path, typer.Option(metavar="DIR", help="The challenge that the bundle was built from.")
    ],
    out: Annotated[
        Path,
        typer.Option(metavar="DIR", help="For the ranking and the verdicts. Secret. A run resumes here."),
    ] = DEFAULT_RANKING,
    teams: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The registration list, if not teams.csv or teams.xlsx."),
    ] = None,
    jury: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The jury's file, if not jury.yaml in --out.")
    ] = None,
    appeal: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Rerun this upload a second time. Repeatable.")
    ] = None,
    baseline: Baselines = None,
    settings: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Replaces the settings that the bundle recorded.")
    ] = None,
    rules: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Replaces the rules that the bundle recorded.")
    ] = None,
    include_unfinished: IncludeUnfinished = False,
    python: TeamPython = None,
    no_sandbox: NoSandbox = False,
    sample: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Run N images. The jury must waive the others.")
    ] = None,
    image_timeout: ImageTimeout = IMAGE_SECONDS,
    load_timeout: LoadTimeout = LOAD_SECONDS,
    as_json: AsJson = False,
) -> None:
    """Rank a closed phase, and rerun and audit every contender.

    It ends when only the jury's questions are left. Run it again after a decision, an appeal, a corrected
    label or a kill: it does only what is new.
    """
    from mumu.bundle.settings import load_settings
    from mumu.finals.running import JURY_FILE, FinalsOptions, run_finals
    from mumu.ranking.registration import default_registration
    from mumu.reproduce import Options
    from mumu_scoring import load_rules

    options = FinalsOptions(
        teams=teams or default_registration(),
        jury=jury,
        settings=load_settings(settings) if settings else None,
        rules=load_rules(rules) if rules else None,
        baselines=baseline or (),
        include_unfinished=include_unfinished,
        appeals=appeal or (),
        reproduction=Options(
            python=python,
            sandbox=not no_sandbox,
            sample=sample,
            image_timeout=image_timeout,
            load_timeout=load_timeout,
        ),
    )
    try:
        with show_progress() as progress:
            ranking, questions = run_finals(pulled, challenge, out, options, progress)
    except KeyboardInterrupt:
        note("Stopped. The same command resumes.")
        raise
    say_ranking(ranking, out, as_json)
    jury = jury or out / JURY_FILE
    if not options.teams:
        note("There is no teams.csv or teams.xlsx here. Name the registration list with --teams.")
    if any(honour.provisional for honour in ranking.honours):
        step = f"Fill in {jury}" if questions == jury else f"Copy the entries of {questions} into {jury}"
        note(f"The jury has questions to answer. {step}, and run this command again.")
    else:
        note(f"Every prize is decided. Publish the results with: mumu publish {shlex.quote(str(out))}")
