"""`mumu codabench phases` and `mumu codabench pull`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mumu.console import note, say, say_table, show_progress
from mumu_scoring.common.errors import MumuError

if TYPE_CHECKING:
    from mumu.codabench import Platform

_PUBLIC_SERVER = "https://www.codabench.org"

Url = Annotated[str, typer.Option(envvar="CODABENCH_URL", help="The server's address.")]
Retries = Annotated[int, typer.Option(min=0, help="How often to repeat a request that failed.")]


@contextmanager
def _connect(url: str, retries: int) -> Iterator["Platform"]:
    from mumu.codabench import Platform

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


def phases(
    competition: Annotated[int, typer.Argument(min=1, help="The number in the competition's address.")],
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
    """Download a phase's submissions and fact sheets for `mumu rank`. A second run fetches only new ones.

    The account comes from CODABENCH_TOKEN, or from CODABENCH_USERNAME and CODABENCH_PASSWORD.
    """
    from mumu.codabench import pull_phase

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
    if pulled.failed:
        lines = [f"{number}: {reason}" for number, reason in pulled.failed.items()]
        raise MumuError("\n  ".join(("Do not rank yet. These submissions are missing:", *lines)))


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Fetch submissions from Codabench.")
    group.command()(phases)
    group.command()(pull)
    app.add_typer(group, name="codabench")
