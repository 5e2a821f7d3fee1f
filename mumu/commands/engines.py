"""`mumu setup`: install the caption metrics' engines."""

from pathlib import Path
from typing import Annotated

import typer

from mumu.commands.options import skipped_metrics
from mumu.console import say
from mumu_scoring.common.errors import MumuError

_TITLES = {"java": "CIDEr", "spice": "SPICE", "clipscore": "CLIPScore"}
_OPTIONAL = ("spice", "clipscore")


def register(app: typer.Typer) -> None:
    app.command()(setup)


def setup(
    corenlp: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Take CoreNLP 3.6.0's two jars from this folder, and do not download them."
        ),
    ] = None,
    rules: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A rules file that names another image-text model.")
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="spice,clipscore", help="Engines to leave out.")
    ] = None,
) -> None:
    """Download and check what the caption metrics need, so that scoring works offline."""
    from mumu_scoring.captions import install_engines
    from mumu_scoring.common.project_files import cache_folder
    from mumu_scoring.common.textfiles import did_you_mean
    from mumu_scoring.rules import load_rules

    skipped = set(skipped_metrics(skip))
    for name in sorted(skipped.difference(_OPTIONAL)):
        raise MumuError(
            f'--skip takes {" and ".join(_OPTIONAL)}, not "{name}".{did_you_mean(name, _OPTIONAL)}'
        )
    if corenlp and "spice" in skipped:
        raise MumuError("--corenlp is for SPICE, which --skip leaves out. Drop one of them.")

    chosen = load_rules(rules)
    skipped.update(() if corenlp else chosen.unweighted_metrics)
    outcomes = install_engines(chosen.captioning, skipped, corenlp=corenlp)
    for name, outcome in outcomes.items():
        say(f"{_TITLES[name]}: {'not ready' if isinstance(outcome, MumuError) else f'ready ({outcome})'}")
    say(f"Cache: {cache_folder()}")
    if faults := [str(outcome) for outcome in outcomes.values() if isinstance(outcome, MumuError)]:
        raise MumuError("\n".join(faults))
