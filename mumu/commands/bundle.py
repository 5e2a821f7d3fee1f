"""`mumu bundle`, and its subcommands `check`, `try` and `downloads`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from mumu.commands.options import AsJson, RulesFile
from mumu.console import note, say, say_json, say_table, show_progress
from mumu_scoring.common.errors import MumuError

BundleFile = Annotated[Path, typer.Argument(metavar="FILE", help="The bundle.")]
ChallengeOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="What `mumu data split` wrote. The default is the generated demo set."),
]
SettingsOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Dates, contact, image name, caps and hosting.")
]


def build(
    context: typer.Context,
    challenge: ChallengeOption = None,
    rules: RulesFile = None,
    settings: SettingsOption = None,
    references: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Where the phases' references are kept. [default: outputs/references]"
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The ZIP to write. [default: outputs/bundle.zip]")
    ] = None,
    tracks: Annotated[bool, typer.Option("--tracks", help="Build the QA tracks' companion bundle.")] = False,
    answers: Annotated[
        Path | None, typer.Option(metavar="DIR", help="With --tracks: your copy of the right answers.")
    ] = None,
) -> None:
    """Build the ZIP to upload to Codabench. The same input gives the same bytes."""
    if context.invoked_subcommand:
        if any((challenge, rules, settings, references, out, tracks, answers)):
            raise MumuError(f"Options go after `{context.invoked_subcommand}`, not before it.")
        return
    from mumu.bundle import build_bundle, load_settings
    from mumu_scoring.rules import load_rules

    if tracks:
        from mumu.bundle.tracks import build_tracks_bundle

        if challenge or rules or references:
            raise MumuError("--challenge, --rules and --references have no meaning with --tracks.")
        out = out or Path("outputs/tracks-bundle.zip")
        build_tracks_bundle(out, answers=answers, settings=load_settings(settings))
    elif answers:
        raise MumuError("--answers needs --tracks.")
    else:
        out = out or Path("outputs/bundle.zip")
        with show_progress() as progress:
            build_bundle(
                out,
                challenge=challenge,
                rules=load_rules(rules),
                settings=load_settings(settings),
                references=references,
                progress=progress,
            )
    say(f"Wrote {out} ({out.stat().st_size / 1e6:.1f} MB). `mumu codabench upload` sends it to Codabench.")


def check(bundle: BundleFile, as_json: AsJson = False) -> None:
    """Apply Codabench's rules for bundles. Exits 1 if it breaks one."""
    from mumu.bundle import check_bundle

    result = check_bundle(bundle)
    if as_json:
        say_json({"ok": result.ok, **dataclasses.asdict(result)})
    else:
        for warning in result.warnings:
            note(f"Warning: {warning}")
        verdict = "follows Codabench's rules for bundles." if result.ok else "breaks Codabench's rules:"
        say("\n  ".join((f"{bundle} {verdict}", *result.faults)))
    raise typer.Exit(0 if result.ok else 1)


def try_upload(
    bundle: BundleFile,
    submission: Annotated[Path, typer.Argument(metavar="SUB", help="The upload: a ZIP, or its folder.")],
    phase: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as private_test. The default is the first.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the scores, the report and the logs here.")
    ] = None,
    python: Annotated[
        Path | None, typer.Option(metavar="EXE", help="The Python of an environment from worker/setup.sh.")
    ] = None,
    no_sandbox: Annotated[
        bool, typer.Option("--no-sandbox", help="Run without bubblewrap, even the upload's own code.")
    ] = False,
    reworked_worker: Annotated[
        bool, typer.Option("--reworked-worker", help="Lay the jobs out as the worker does since May 2026.")
    ] = False,
) -> None:
    """Run a phase on an upload as Codabench's worker would. Exits 1 if the upload is rejected."""
    from mumu.bundle import try_bundle

    trial = try_bundle(
        bundle,
        submission,
        phase=phase,
        out=out,
        python=python,
        no_sandbox=no_sandbox,
        reworked_worker=reworked_worker,
    )
    isolation = "bubblewrap, with read-only files and no network" if trial.sandboxed else "none"
    say(f"Phase: {trial.phase}. Isolation: {isolation}.")
    for job in trial.jobs:
        say(f"\n{job.name}: {job.command}\n{job.log.rstrip()}")
    if trial.failure:
        say(f"\nFailed. {trial.failure}")
    else:
        say("\nFinished. scores.json holds:")
        say_table(("Key", "Value"), trial.scores.items())
    if out:
        say(f"The outputs are in {out}.")
    raise typer.Exit(trial.exit_status)


def downloads(
    challenge: ChallengeOption = None,
    settings: SettingsOption = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")] = Path(
        "outputs/downloads"
    ),
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A split, or reproduction. Can be repeated.")
    ] = None,
) -> None:
    """Write each split's download as a ZIP of its own, to host elsewhere or to upload as a data set."""
    from mumu.bundle import load_settings, write_downloads

    with show_progress() as progress:
        written = write_downloads(
            out, challenge=challenge, settings=load_settings(settings), only=only or (), progress=progress
        )
    say_table(("File", "MB"), [(path, f"{path.stat().st_size / 1e6:.1f}") for path in written])


def register(app: typer.Typer) -> None:
    group = typer.Typer(rich_markup_mode=None)
    group.callback(invoke_without_command=True)(build)
    group.command("check")(check)
    group.command("try")(try_upload)
    group.command("downloads")(downloads)
    app.add_typer(group, name="bundle")
