"""`mumu tune`."""

from pathlib import Path
from typing import Annotated

import typer

from mumu.commands.baseline import Categories, Changes, Device, Only, predict_changes, start
from mumu.commands.options import AsJson, RulesFile, Skip, skipped_metrics
from mumu.console import say, say_json, say_table, show_progress
from mumu_scoring.common.errors import MumuError


def tune(
    model: Annotated[Path, typer.Argument(metavar="RUN", help="A run, its export or a ZIP.")],
    data: Annotated[Path, typer.Option(metavar="SPLIT", help="Labelled images that it was not trained on.")],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The folder for the tuned copy.")],
    size: Annotated[
        list[int] | None,
        typer.Option(
            min=1, help="An input size to try. Repeat it for several. By default, a quarter less and more."
        ),
    ] = None,
    skip: Skip = None,
    categories: Categories = None,
    only: Only = None,
    changes: Changes = None,
    rules: RulesFile = None,
    as_json: AsJson = False,
    device: Device = None,
) -> None:
    """Choose thresholds, NMS, beams and the input size on a validation split."""
    import msgspec

    import mumu_baseline
    from mumu_scoring.rules import load_rules

    if start(device).distributed_state().num_processes > 1:
        raise MumuError("`mumu tune` runs in one process. Start it without a launcher.")
    with show_progress() as progress:
        tuning = mumu_baseline.tune(
            model,
            data,
            out,
            sizes=size,
            skip=skipped_metrics(skip),
            changes=predict_changes(changes, categories, only),
            rules=load_rules(rules) if rules else None,
            progress=progress,
        )
    if as_json:
        say_json(msgspec.to_builtins(tuning))
        return
    say(f"On {tuning.images:,} images of {data}, with 95% intervals:")
    rows = [
        (
            "" if trial.gain else trial.key,
            trial.value,
            trial.gain.describe(digits=2) if trial.gain else "",
            "" if trial.seconds is None else f"{trial.seconds:.2f}",
            "chosen" if trial.chosen and trial.gain else "kept" if trial.chosen else "",
        )
        for trial in tuning.trials
    ]
    say_table(("Setting", "Value", "Gain in the final score", "Seconds a photo", ""), rows)
    before, after = tuning.before["final"], tuning.after["final"]
    if any(trial.chosen and trial.gain for trial in tuning.trials):
        say(f"\nThe final score rises from {before:.2f} to {after:.2f}, with E = {tuning.efficiency:.3f}.")
        say("The choices were made on these images, so expect a little less on others.")
    else:
        say(f"\nNothing gains clearly. The final score stays {before:.2f}, with E = {tuning.efficiency:.3f}.")
    for text in tuning.notes:
        say(f"Note: {text}")
    say(f"The tuned run is in {out}.\nSubmit: mumu pack --run {out} --images FOLDER --zip")


def register(app: typer.Typer) -> None:
    app.command()(tune)
