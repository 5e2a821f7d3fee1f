"""`mumu codabench`: upload, verify, approve, score, phases and pull."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import sleep
from typing import TYPE_CHECKING, Annotated

import typer

from mumu.console import note, say, say_table, show_progress
from mumu_scoring.common.errors import MumuError

if TYPE_CHECKING:
    from mumu.codabench.client import Platform

_PUBLIC_SERVER = "https://www.codabench.org"
_DEFAULT_CHALLENGE = Path("challenge")
_DEFAULT_BUNDLE = Path("outputs/bundle.zip")

CompetitionId = Annotated[int, typer.Argument(min=1, help="The number in the competition's address.")]
Url = Annotated[str, typer.Option(envvar="CODABENCH_URL", help="The server's address.")]
Retries = Annotated[int, typer.Option(min=0, help="How often to repeat a request that failed.")]


@contextmanager
def _connect(url: str, retries: int) -> Iterator["Platform"]:
    from mumu.codabench.client import Platform

    token, username, password = (
        os.environ.get(f"CODABENCH_{name}", "") for name in ("TOKEN", "USERNAME", "PASSWORD")
    )
    if not token and not (username and password):
        raise MumuError(
            "Set CODABENCH_TOKEN, or CODABENCH_USERNAME and CODABENCH_PASSWORD, for an organizer."
        )
    with Platform(url, token, retries=retries) as platform:
        if not token:
            platform.log_in(username, password)
        yield platform


def upload(
    bundle: Annotated[Path, typer.Argument(help="The ZIP of `mumu bundle`.")],
    competition: Annotated[
        int | None, typer.Argument(min=1, help="Update this competition instead of creating one.")
    ] = None,
    url: Url = _PUBLIC_SERVER,
    retries: Retries = 5,
) -> None:
    """Create the competition, unpublished. With an id, update its pages, dates, programs and files."""
    from mumu.codabench.uploading import create_competition, update_competition

    with _connect(url, retries) as platform:
        if competition is None:
            competition = create_competition(platform, bundle)
            say(f"Created competition {competition}: {platform.page_of(competition)}")
        else:
            replaced = update_competition(platform, competition, bundle)
            say(
                "\n  ".join(
                    (f"Updated competition {competition}. Files replaced: {len(replaced)}.", *replaced)
                )
            )
    named = "" if bundle == _DEFAULT_BUNDLE else f" --bundle {shlex.quote(str(bundle))}"
    say(f"Next: mumu codabench verify {competition}{named} --publish")


def verify(
    competition: CompetitionId,
    bundle: Annotated[Path, typer.Option(metavar="FILE", help="What you uploaded.")] = _DEFAULT_BUNDLE,
    challenge: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Whose secrets to look for. [default: challenge, or the demo set]"),
    ] = None,
    publish: Annotated[bool, typer.Option("--publish", help="Publish it, if nothing is found.")] = False,
    wait: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="For the trial uploads.")] = 1800,
    url: Url = _PUBLIC_SERVER,
    retries: Retries = 5,
) -> None:
    """Compare every file, try each phase, and list what a visitor can read. Exits 1 on a finding."""
    from mumu.codabench.uploading import publish_competition
    from mumu.codabench.verifying import verify_competition
    from mumu_data import ensure_demo, load_challenge

    with _connect(url, retries) as platform:
        is_demo = challenge is None and not _DEFAULT_CHALLENGE.exists()
        opened = ensure_demo() if is_demo else load_challenge(challenge or _DEFAULT_CHALLENGE)
        with show_progress() as progress:
            result = verify_competition(platform, competition, bundle, opened, wait_s=wait, progress=progress)
        say_table(("A visitor can read", "It holds"), result.readable)
        say()
        say_table(("Phase", "The kit's sample"), result.trials)
        say("\n  ".join((f"\n{len(result.findings) or 'No'} finding(s).", *result.findings)))
        if result.findings:
            raise typer.Exit(1)
        if publish:
            publish_competition(platform, competition)
            say(f"Published: {platform.page_of(competition)}")


def approve(
    competition: CompetitionId,
    teams: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The registration list. [default: teams.csv or .xlsx]")
    ] = None,
    url: Url = _PUBLIC_SERVER,
    retries: Retries = 5,
) -> None:
    """Approve the accounts of the registration list that have applied."""
    from mumu.codabench.teams import approve_teams
    from mumu.ranking.registration import default_registration, read_registration

    if not (teams := teams or default_registration()):
        raise MumuError("There is no teams.csv or teams.xlsx here. Name the registration list with --teams.")
    registration = read_registration(teams)
    with _connect(url, retries) as platform:
        result = approve_teams(platform, competition, registration)
    say(f"Approved: {', '.join(result.approved) or 'nobody new'}.")
    others = {
        "Waiting, but not in the list": result.unlisted,
        "In the list, but not registered on Codabench yet": result.not_applied,
        "In the list, but denied on Codabench": result.denied,
    }
    for title, names in others.items():
        if names:
            say(f"{title}: {', '.join(names)}.")


def score(
    competition: CompetitionId,
    challenge: Annotated[
        Path, typer.Option(metavar="DIR", help="The challenge that the bundle was built from.")
    ] = _DEFAULT_CHALLENGE,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For the uploads. [default: outputs/competition-ID]")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep going until you stop it.")] = False,
    interval: Annotated[float, typer.Option(min=1, metavar="SECONDS", help="Between two rounds.")] = 60,
    url: Url = _PUBLIC_SERVER,
    retries: Retries = 5,
) -> None:
    """Pull and score the new test uploads on this machine, and update the leaderboard."""
    from mumu.codabench.leaderboard import open_leaderboard

    out = out or Path(f"outputs/competition-{competition}")
    with (
        _connect(url, retries) as platform,
        open_leaderboard(platform, competition, challenge, out) as leaderboard,
    ):
        result = leaderboard.update()
        say(f"{result} The uploads are in {out}.")
        while watch:
            for failure in result.failures:
                note(f"Warning: {failure}")
            sleep(interval)
            try:
                result = leaderboard.update()
            except MumuError as error:
                result.failures = [str(error)]
    if result.failures:
        raise MumuError("\n  ".join(("Run the command again for these:", *result.failures)))


def phases(
    competition: CompetitionId,
    url: Url = _PUBLIC_SERVER,
    retries: Retries = 5,
) -> None:
    """List a competition's phases with their ids."""
    with _connect(url, retries) as platform:
        rows = [(phase.id, phase.name, phase.status or "") for phase in platform.phases(competition)]
    say_table(("Id", "Phase", "Status"), rows)


def pull(
    phase: Annotated[int, typer.Option(min=1, metavar="ID", help="From `mumu codabench phases`.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder to fill. [default: outputs/phase-ID]")
    ] = None,
    url: Url = _PUBLIC_SERVER,
    retries: Retries = 5,
) -> None:
    """Download a phase's submissions and fact sheets for `mumu rank`. A second run fetches only new ones."""
    from mumu.codabench.pulling import pull_phase

    out = out or Path(f"outputs/phase-{phase}")
    with _connect(url, retries) as platform, show_progress() as progress:
        pulled = pull_phase(platform, phase, out, progress=progress)
    owners = {upload.owner for upload in pulled.uploads}
    if len(owners) < 2:
        note("Warning: Codabench shows an account only its own submissions, unless it organizes the phase.")
    say(
        f"Phase {phase}: {len(pulled.uploads)} submission(s) from {len(owners)} account(s). "
        f"Downloaded {len(pulled.downloaded)} into {out}."
    )
    if pulled.reruns:
        say(f"{len(pulled.reruns)} more row(s) only reran one of these, and do not count again.")
    for number, record in pulled.records.items():
        if record.storage_fault:
            note(f"Warning: submission {number} by {record.owner} has no ZIP. {record.storage_fault}")
    if gone := sorted(pulled.records.keys() - {row.id for row in pulled.rows}):
        note(f"Codabench no longer lists these submissions, which still count: {', '.join(map(str, gone))}.")
    if pulled.failed:
        lines = [f"{number}: {reason}" for number, reason in pulled.failed.items()]
        raise MumuError("\n  ".join(("Do not rank yet. These submissions are missing:", *lines)))


def register(app: typer.Typer) -> None:
    account = "The account comes from CODABENCH_TOKEN, or from CODABENCH_USERNAME and CODABENCH_PASSWORD."
    group = typer.Typer(
        no_args_is_help=True, rich_markup_mode=None, help=f"Run a competition on Codabench.\n\n{account}"
    )
    for command in (upload, verify, approve, score, phases, pull):
        group.command()(command)
    app.add_typer(group, name="codabench")
