"""The `mumu` command."""

import importlib
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from mumu.console import note, say, show_notices, tolerate_any_text
from mumu_scoring.common.errors import NOT_TO_BLAME, MumuError, OrganizerError, explain_fault, machine_fault
from mumu_scoring.version import __version__

# Each command's module, in the order of --help. Only the called one is imported, so that it starts at once.
_SECTIONS = {
    "Commands for participants": {
        "label": "label",
        "train": "baseline",
        "predict": "evaluating",
        "evaluate": "evaluating",
        "tune": "tune",
        "ablate": "ablate",
        "profile": "reproduce",
        "pack": "baseline",
        "export": "export",
    },
    "Commands for organizers": {
        "bundle": "bundle",
        "codabench": "codabench",
        "finals": "finals",
        "publish": "rank",
        "rank": "rank",
        "reproduce": "reproduce",
    },
    "Commands for both": {
        "demo": "demo",
        "doctor": "doctor",
        "setup": "engines",
        "data": "data",
        "validate": "scoring",
        "prepare": "scoring",
        "score": "scoring",
        "qa": "qa",
    },
}
_MODULES = {command: module for section in _SECTIONS.values() for command, module in section.items()}


class _CommandsByUser(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        name_width = max(map(len, _MODULES))
        summary_width = formatter.width - name_width - 6
        for title, names in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [
                        (name.ljust(name_width), self.commands[name].get_short_help_str(summary_width))
                        for name in names
                    ]
                )


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"mumu {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Tools for the Mobile Unified Multimodal Understanding Challenge."""


def _build_app(command: str | None) -> typer.Typer:
    app = typer.Typer(
        cls=_CommandsByUser,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_root)
    for module in [_MODULES[command]] if command in _MODULES else dict.fromkeys(_MODULES.values()):
        importlib.import_module(f"mumu.commands.{module}").register(app)
    return app


def run(arguments: Sequence[str]) -> None:
    """Run one command as a step of another. It raises where `main` would exit with a fault."""
    if status := _build_app(arguments[0])(list(arguments), prog_name="mumu", standalone_mode=False):
        raise typer.Exit(status)


def _fail(error: BaseException) -> NoReturn:
    if not (isinstance(error, MumuError | OSError) or machine_fault(error)):
        note("".join(traceback.format_exception(error)))
    # The libraries for models raise OSError with a sentence of their own.
    note(f"Error: {error if isinstance(error, OSError) and not error.strerror else explain_fault(error)}")
    if isinstance(error, OrganizerError):
        note(NOT_TO_BLAME)
    sys.exit(error.exit_status if isinstance(error, MumuError) else MumuError.exit_status)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit: 0 for success, 1 for a failed submission or verdict, 2 for any other fault."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    tolerate_any_text()
    show_notices()
    try:
        _build_app(arguments[0] if arguments else None)(arguments, prog_name="mumu")
    except SystemExit as stop:
        # Typer exits with 1 on a closed pipe and on any EOFError.
        if stop.code == 1 and not isinstance(stop.__context__, typer.Exit):
            _fail(getattr(stop.__context__, "__cause__", None) or stop.__context__ or stop)
        raise
    except Exception as error:
        _fail(error)
    sys.exit(0)
