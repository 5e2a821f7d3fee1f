"""`mumu predict` and `mumu evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mumu.commands.baseline import AllowUnreadable, Categories, Changes, Device, Only, predict_changes, start
from mumu.commands.options import AsJson, RulesFile, Skip, skipped_metrics
from mumu.commands.reproduce import NoSandbox
from mumu.console import note, say, say_json, say_table, show_progress

if TYPE_CHECKING:
    from mumu_baseline.evaluation.comparison import Evaluation
    from mumu_scoring.predictions import Prediction

_MODEL_HELP = "A run, or a submission as a folder or a ZIP. Another team's code runs in a sandbox."

_MAX_CONFIG_ROWS = 10
_ERROR_NAMES = {"both": "loose boxes with a wrong class", "missed": "missed objects"}


def predict(
    model: Annotated[Path, typer.Argument(metavar="RUN_OR_SUB", help=_MODEL_HELP)],
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Image files, or folders.")],
    categories: Categories = None,
    only: Only = None,
    changes: Changes = None,
    as_json: AsJson = False,
    draw: Annotated[Path | None, typer.Option(metavar="DIR", help="Draw each prediction here.")] = None,
    min_score: Annotated[
        float | None,
        typer.Option(
            min=0, max=1, help="Show the boxes from this confidence up, instead of those near the best."
        ),
    ] = None,
    device: Device = None,
    no_sandbox: NoSandbox = False,
) -> None:
    """Print or draw what a model finds in images."""
    import msgspec

    import mumu_baseline

    rows = []

    def show(path: Path, prediction: "Prediction") -> None:
        if as_json:
            prediction = msgspec.structs.replace(
                prediction, detections=[d for d in prediction.detections if d.score >= (min_score or 0)]
            )
            rows.append({"image": str(path), **msgspec.to_builtins(prediction)})
        else:
            _say_prediction(path, prediction, min_score)

    options = predict_changes(changes, categories, only)
    if device:
        start(device)
    try:
        predictions = mumu_baseline.predict(
            model, images, changes=options, draw=draw, min_score=min_score, each=show, sandbox=not no_sandbox
        )
    finally:
        if rows:
            say_json(rows)
    if draw:
        note(f"Drew {len(predictions):,} image{'s' * (len(predictions) != 1)} in {draw}.")


def _say_prediction(path: Path, prediction: "Prediction", min_score: float | None) -> None:
    from mumu_baseline.drawing import tag_line
    from mumu_scoring.report.gallery import top_detections

    shown = top_detections(prediction.detections, min_score)
    width = max((len(detection.label) for detection in shown), default=0)
    lines = [f"{d.score:.2f}  {d.label:<{width}}  {' '.join(f'{x:.0f}' for x in d.bbox_xyxy)}" for d in shown]
    if hidden := len(prediction.detections) - len(shown):
        lines.append(f"and {hidden} more with lower confidence (see --min-score)")
    say(f"{path}\n  Caption: {prediction.caption}\n  Tags:    {tag_line(prediction)}")
    say("  Boxes:   " + ("\n           ".join(lines) or "none"))


def evaluate(
    models: Annotated[
        list[Path],
        typer.Argument(metavar="RUN_OR_SUB...", help=f"{_MODEL_HELP} Each is compared with the first."),
    ],
    data: Annotated[Path, typer.Option(metavar="SPLIT", help="The labelled images to score on.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the scores and the pages go.")],
    skip: Skip = None,
    categories: Categories = None,
    only: Only = None,
    changes: Changes = None,
    versus: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Compare the first model with itself under this change."),
    ] = None,
    rules: RulesFile = None,
    allow_unreadable: AllowUnreadable = False,
    as_json: AsJson = False,
    device: Device = None,
    no_sandbox: NoSandbox = False,
) -> None:
    """Predict and score in one step, and compare several models. A stopped call resumes."""
    import msgspec

    import mumu_baseline
    from mumu_data.splitting.organizer_files import file_names
    from mumu_scoring.rules import load_rules
    from mumu_scoring.split import load_split

    if device:
        start(device)
    with show_progress() as progress:
        evaluation = mumu_baseline.evaluate(
            models,
            data,
            out,
            skip=skipped_metrics(skip),
            changes=predict_changes(changes, categories, only),
            versus=[predict_changes([change], None) for change in versus or ()],
            rules=load_rules(rules) if rules else None,
            allow_unreadable=allow_unreadable,
            sandbox=not no_sandbox,
            file_names=file_names(load_split(data)),
            progress=progress,
        )
    for model in evaluation.models:
        for warning in model.warnings:
            note(f"Warning: {model.name}: {warning}")
    if as_json:
        say_json(msgspec.to_builtins(evaluation))
    else:
        _say_evaluation(evaluation)
        say(f"The report is {out / evaluation.page}.")


def _say_evaluation(evaluation: "Evaluation") -> None:
    from mumu_baseline.evaluation.comparison import config_rows, score_rows

    first, *others = names = [model.name for model in evaluation.models]
    table = []
    for row in score_rows(evaluation):
        scores = (
            f"{value} ({ends})" if ends else value
            for value, ends in zip(row.values, row.intervals, strict=True)
        )
        gaps = (gap.describe() if gap else "" for gap in row.differences[1:])
        table.append([row.title, *scores, *gaps, row.constant])
    say(f"On {evaluation.images:,} images of {evaluation.data}, with 95% intervals:")
    header = ["", *names, *(f"{name} - {first}" for name in others)]
    if evaluation.constant:
        header.append("Constant answer")
    say_table(header, [row[: len(header)] for row in table])
    if config := config_rows(evaluation):
        say()
        say_table(["Config", *names], config[:_MAX_CONFIG_ROWS])
        if len(config) > _MAX_CONFIG_ROWS:
            say(f" The report has all {len(config)} keys that differ.")
    say()
    for model in evaluation.models:
        sentences = list(model.notes)
        kind, gain = max(model.errors.items(), key=lambda pair: pair[1], default=("", 0))
        if round(gain, 1):
            errors = _ERROR_NAMES.get(kind, f"{kind} errors")
            sentences.insert(0, f"Fixing {errors} would add {gain:.1f} AP50.")
        if sentences:
            say(f"{model.name}: {' '.join(sentences)}")
    for text in evaluation.notes:
        say(f"Note: {text}")


def register(app: typer.Typer) -> None:
    app.command()(predict)
    app.command()(evaluate)
