"""`mumu export`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from mumu.commands.baseline import Categories, Changes, Only, predict_changes
from mumu.console import say, show_progress


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, a checkpoint or a submission ZIP.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")] = Path("outputs/export"),
    int8: Annotated[bool, typer.Option("--int8", help="Store and multiply in 8 bits.")] = False,
    web: Annotated[bool, typer.Option("--web", help="Add a page that runs the model in a browser.")] = False,
    images: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Images to calibrate and check on. A run's training data by default."
        ),
    ] = None,
    categories: Categories = None,
    only: Only = None,
    changes: Changes = None,
) -> None:
    """Write a model as ONNX graphs, with an inference.py that needs no torch."""
    options = predict_changes(changes, categories, only)
    from mumu_baseline import export_onnx

    with show_progress() as progress:
        exported = export_onnx(
            run, out, int8=int8, web=web, images=images, changes=options, progress=progress
        )
    folder = shlex.quote(str(out))
    say(f"Wrote {out}, with a model of {exported.model_bytes / 1e6:,.1f} MB.")
    say(exported.report())
    say(f"Run it: python {shlex.quote(str(out / 'inference.py'))} PHOTO")
    say(f"Pack it: mumu pack --run {folder} --images FOLDER --zip")
    if web:
        say(f"See it: python -m http.server --bind 127.0.0.1 --directory {folder}")


def register(app: typer.Typer) -> None:
    app.command()(export)
