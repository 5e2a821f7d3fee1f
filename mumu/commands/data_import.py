"""`mumu data import`: one command for each source format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mumu.console import note, say, show_progress

if TYPE_CHECKING:
    from mumu_data.importers.source import Source

Images = Annotated[Path, typer.Option(help="The folder of images, which is linked and not copied.")]
Out = Annotated[Path | None, typer.Option(help="The split to write. Default: outputs/sources/NAME")]
Name = Annotated[str | None, typer.Option(help="The source's name in the data card. Default: the format's.")]
Licence = Annotated[str | None, typer.Option("--licence", "--license", help="Its credit and terms.")]
RulesFile = Annotated[
    Path | None, typer.Option("--rules", help="The organizer's rules, for another tag vocabulary.")
]
MappingFile = Annotated[
    Path | None, typer.Option("--mapping", help="Replaces the file of `mumu data mappings`.")
]
Instances = Annotated[Path, typer.Option(help="The JSON file of boxes.")]


class Grid(StrEnum):
    STORED = "stored"
    UPRIGHT = "upright"


def say_problems(problems: Mapping[str, int], listed_in: Path) -> None:
    if problems:
        note(f"Warning: {listed_in} lists each of these.")
    for kind, count in problems.items():
        note(f"{count:>10,}  {kind}")


def coco(
    images: Images,
    instances: Annotated[Path | None, typer.Option(help="The JSON file of boxes.")] = None,
    captions: Annotated[Path | None, typer.Option(help="The JSON file of captions.")] = None,
    out: Out = None,
) -> None:
    """COCO, and any data in its format."""
    from mumu_data.importers.coco import read_coco
    from mumu_data.importers.image_folder import ImageFolder
    from mumu_data.importers.writer import write_import
    from mumu_scoring.rules import load_rules

    out = out or Path("outputs/sources/coco")
    info = write_import(
        lambda report: read_coco(report, instances=instances, captions=captions),
        ImageFolder(images),
        out,
        load_rules(),
    )
    say(info.counts)
    say_problems(info.problems, out / "problems.csv")


def build_app() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True, help="Turn a source data set into a split. Nothing is downloaded."
    )
    app.command()(coco)
    return app
