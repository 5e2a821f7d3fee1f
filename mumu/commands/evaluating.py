"""`mumu predict` and `mumu evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mumu.commands.baseline import AllowUnreadable, Categories, Changes, predict_changes
from mumu.commands.options import AsJson, RulesFile, Skip, skipped_metrics
from mumu.console import note, say, say_json, say_table, show_progress

if TYPE_CHECKING:
    from mumu_baseline.evaluation.comparison import Difference, Evaluation
    from mumu_scoring import Prediction

_MODEL_HELP = "A run, or a submission as a folder or a ZIP. A submission's own code runs."


def predict(
    model: Annotated[Path, typer.Argument(metavar="RUN_OR_SUB", help=_MODEL_HELP)],
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Image files, or folders.")],
    categories: Categories = None,
    changes: Changes = None,
    as_json: AsJson = False,
    draw: Annotated[Path | None, typer.Option(metavar="DIR", help="Draw each prediction here.")] = None,
    min_score: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="Show the boxes from this score up, instead of those near the best."),
    ] = None,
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

    options = predict_changes(changes, categories)
    try:
        found = mumu_baseline.predict(
            model, images, changes=options, draw=draw, min_score=min_score, each=show
        )
    finally:
        if rows:
            say_json(rows)
    if draw:
        note(f"Drew {len(found):,} image{'s' * (len(found) != 1)} in {draw}.")


def _say_prediction(path: Path, prediction: "Prediction", min_score: float | None) -> None:
    from mumu_baseline.drawing import tag_line
    from mumu_scoring.report.gallery import surest

    shown = surest(prediction.detections, min_score)
    width = max((len(found.label) for found in shown), default=0)
    lines = [f"{d.score:.2f}  {d.label:<{width}}  {' '.join(f'{x:.0f}' for x in d.bbox_xyxy)}" for d in shown]
    if hidden := len(prediction.detections) - len(shown):
        lines.append(f"{hidden} less sure {'are' if hidden > 1 else 'is'} not shown: see --min-score")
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
    changes: Changes = None,
    rules: RulesFile = None,
    allow_unreadable: AllowUnreadable = False,
    as_json: AsJson = False,
) -> None:
    """Predict and score in one step, and compare several models. A stopped call resumes."""
    import msgspec

    import mumu_baseline
    from mumu_scoring.rules import load_rules

    with show_progress() as progress:
        evaluation = mumu_baseline.evaluate(
            models,
            data,
            out,
            skip=skipped_metrics(skip),
            changes=predict_changes(changes, categories),
            rules=load_rules(rules) if rules else None,
            allow_unreadable=allow_unreadable,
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


def _gap(gap: "Difference | None") -> str:
    if gap is None:
        return ""
    reading = "within noise" if gap.within_noise else "clear"
    return f"{gap.value:+.1f} ({gap.low:+.1f} to {gap.high:+.1f}) {reading}"


def _say_evaluation(evaluation: "Evaluation") -> None:
    from mumu_baseline.evaluation.comparison import config_rows, score_rows

    first, *others = names = [model.name for model in evaluation.models]
    table = []
    for row in score_rows(evaluation):
        scores = (
            f"{value} ({ends})" if ends else value
            for value, ends in zip(row.values, row.intervals, strict=True)
        )
        table.append([row.title, *scores, *map(_gap, row.differences[1:]), row.constant])
    say(f"On {evaluation.images:,} images of {evaluation.data}, with 95% intervals:")
    say_table(["", *names, *(f"{name} - {first}" for name in others), "Constant answer"], table)
    if evaluation.config_differences:
        say()
        say_table(["Config", *names], config_rows(evaluation))
    say()
    for model in evaluation.models:
        errors = sorted(model.errors.items(), key=lambda pair: -pair[1])
        gains = ", ".join(f"{kind} {gain:.1f}" for kind, gain in errors)
        say(" ".join([f"{model.name}:", *[f"AP50 to gain by mending {gains}."] * bool(gains), *model.notes]))
    for text in evaluation.notes:
        say(f"Note: {text}")


def register(app: typer.Typer) -> None:
    app.command()(predict)
    app.command()(evaluate)
