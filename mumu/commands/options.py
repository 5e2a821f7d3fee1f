"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Submission = Annotated[
    Path, typer.Argument(metavar="SUB", help="A ZIP, a folder or a bare predictions.json.")
]
ReferenceFolder = Annotated[Path, typer.Option(metavar="REF", help="A folder made by `mumu prepare`.")]
RulesFile = Annotated[Path | None, typer.Option(metavar="FILE", help="YAML with the rules that you change.")]
Skip = Annotated[
    list[str] | None,
    typer.Option(metavar="spice,clipscore", help="Metrics to leave out. There is then no final score."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def skipped_metrics(skip: list[str] | None) -> list[str]:
    return [name.strip().lower() for names in skip or () for name in names.split(",") if name.strip()]
