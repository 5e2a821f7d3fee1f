"""`mumu data`: import source data sets, cut a challenge, generate the demo set, and look at a split."""

from pathlib import Path
from typing import Annotated

import typer

from mumu.console import say, show_progress


def demo(
    out: Annotated[Path, typer.Option(help="The folder to write.")] = Path("outputs/demo-data"),
    seed: int = 0,
    train_images: int = 2000,
    eval_images: Annotated[int, typer.Option(help="Images in validation and in each test.")] = 60,
) -> None:
    """Generate the demo set: a small challenge of drawn scenes."""
    from mumu_data.demo import make_demo

    with show_progress() as progress:
        make_demo(out, seed=seed, train_images=train_images, eval_images=eval_images, progress=progress)
    say(f"Wrote the generated demo set to {out}.")


def register(app: typer.Typer) -> None:
    data = typer.Typer(no_args_is_help=True, help="Import data sets, cut a challenge and look at a split.")
    data.command()(demo)
    app.add_typer(data, name="data")
