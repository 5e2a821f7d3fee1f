"""`mumu train` and `mumu pack`."""

import logging
import os
import secrets
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mumu.commands.options import RulesFile
from mumu.console import note, say, show_progress
from mumu_scoring.common.errors import MumuError, require

if TYPE_CHECKING:
    from mumu_baseline.config import Config
    from mumu_data import Challenge
    from mumu_scoring.split import Category

Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the config, such as predict.beams=3."),
]
ConfigName = Annotated[
    str | None,
    typer.Option(
        help="florence2-base (default), owlvit, mobile, smolvlm-256m, florence2-tiny, zero-shot or a file."
    ),
]
Categories = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Further categories to look for: a categories.json or a list of names."
    ),
]
Only = Annotated[Path | None, typer.Option(metavar="FILE", help="Look for these categories alone.")]
AllowUnreadable = Annotated[
    bool, typer.Option("--allow-unreadable", help="Give an unreadable image an empty prediction.")
]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default the GPU, if there is one.")]
ModelName = Annotated[str | None, typer.Option(help="A model's name on the hub, or its folder.")]

# With no arguments, a pretrained model only shows that everything works: drawn shapes teach it nothing.
_TRIAL = {"train": {"steps": 10, "batch_size": 2, "accumulation": 1, "validation_images": 8}}


def _is_main() -> bool:
    """Under `accelerate launch`, only the first process speaks."""
    return os.environ.get("RANK", "0") == "0"


def _tell(text: str) -> None:
    if _is_main():
        note(text)


def start(device: str | None = None) -> Any:
    """Check the extra, choose the device, and return the module that coordinates processes."""
    if not _is_main():
        logging.getLogger("mumu_baseline").setLevel(logging.WARNING)
    devices = require("mumu_baseline.devices", "baseline")
    if device:
        devices.select_device(device)
    require("mumu_baseline.building", "baseline")
    return devices


def _demo() -> "Challenge":
    from mumu_data import ensure_demo, load_challenge

    return load_challenge(start().on_main(lambda: ensure_demo().folder))


def listed_categories(categories: Path | None, only: Path | None) -> "tuple[Category, ...]":
    from mumu_scoring.category_lists import read_category_list

    if categories and only:
        raise MumuError("--categories adds categories, and --only replaces them all. Leave one out.")
    return read_category_list(listed) if (listed := categories or only) else ()


def predict_changes(
    changes: list[str] | None, categories: Path | None, only: Path | None = None
) -> dict[str, Any]:
    """--set, --categories and --only, as changes to the `predict` section."""
    from mumu_baseline.config import parse_changes

    by_key = parse_changes(changes or ())
    options = by_key.pop("predict", {})
    model = by_key.pop("model", {})
    if by_key or not isinstance(options, dict) or not isinstance(model, dict) or set(model) - {"image_size"}:
        raise MumuError(
            "After training, --set can only change keys of predict, such as predict.flip=true, "
            "and model.image_size."
        )
    options |= model
    if listed := listed_categories(categories, only):
        options["categories"] = [{"name": c.name, "synonyms": c.synonyms} for c in listed]
        options["only_listed"] = bool(only)
    return options


def _config_without_arguments(changes: dict[str, Any]) -> "Config":
    from mumu_baseline.building import BaseModelUnavailableError, create_model, find_base_model
    from mumu_baseline.config import DEFAULT_CONFIG, TINY_CONFIG, layered, load_config
    from mumu_scoring.rules import load_rules

    config = load_config(DEFAULT_CONFIG, changes=layered(_TRIAL, changes))
    try:
        create_model(config, load_rules(), find_base_model(config))
    except BaseModelUnavailableError as error:
        if "model" in changes:
            raise
        _tell(f"{error.cause}\nUsing {TINY_CONFIG} instead, which needs no download.")
        return load_config(TINY_CONFIG, changes=changes)
    _tell(f"No --config given: using {DEFAULT_CONFIG}, for a trial of {config.train.steps} steps.")
    return config


def _path(stored: str | None) -> Path | None:
    return Path(stored) if stored else None


def train(
    config: ConfigName = None,
    model: ModelName = None,
    data: Annotated[
        list[Path] | None,
        typer.Option(help="A training split. Repeat it for several. The demo set by default."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The run's folder. A new one in outputs/runs by default.")
    ] = None,
    validation: Annotated[
        Path | None, typer.Option(help="A split to validate on. By default, training images are held out.")
    ] = None,
    epochs: Annotated[float | None, typer.Option(help="Sets train.epochs.", min=0)] = None,
    batch_size: Annotated[
        int | None, typer.Option(help="Sets train.batch_size, for each process.", min=1)
    ] = None,
    lr: Annotated[
        float | None,
        typer.Option(help="Sets train.learning_rate, or head_learning_rate if only new layers learn."),
    ] = None,
    device: Device = None,
    changes: Changes = None,
    rules: RulesFile = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume the run in --out, or the latest unfinished one.")
    ] = False,
    init: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="Start from this run or ZIP, by default with its config and data."),
    ] = None,
    teacher: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="First let this run or ZIP add the labels that the splits lack."),
    ] = None,
) -> None:
    """Train one model for tagging, detection and captioning."""
    from mumu_baseline.checkpoint import latest_run, load_run, open_checkpoint
    from mumu_baseline.config import DEFAULT_CONFIG, changed, layered, load_config, parse_changes
    from mumu_baseline.runs import OUTPUTS, Run
    from mumu_scoring.rules import load_rules

    flags = {
        key: value for key, value in (("epochs", epochs), ("batch_size", batch_size)) if value is not None
    }
    changes_by_key, chosen_rules = layered(parse_changes(changes or ()), {"train": flags}), load_rules(rules)
    if resume and (config or model or rules or init):
        raise MumuError("--resume takes --config, --model, --rules and --init from the run. Leave them out.")
    if init and model and not config:
        raise MumuError("--init takes the model from that run. Leave out --model.")
    if resume or init:
        earlier = open_checkpoint(init) if init else load_run(out) if out else latest_run(finished=False)
        if config:
            chosen = load_config(config, model=model, changes=changes_by_key)
        elif earlier.config:
            chosen = changed(earlier.config, changes_by_key)
        else:
            raise MumuError(f"{init} does not hold its config. Name it with --config.")
        chosen_rules = chosen_rules if rules else earlier.rules
        run = earlier if isinstance(earlier, Run) else earlier.run
        if run and (resume or not data):
            validation = validation or _path(run.info.validation)
            teacher, data = teacher or _path(run.info.teacher), data or run.splits
            if resume:
                out, init = run.folder, _path(run.info.init)
        elif not data:
            raise MumuError(f"{init} does not say where its data is. Name a split with --data.")
    elif config or model or data or teacher:
        chosen = load_config(config or DEFAULT_CONFIG, model=model, changes=changes_by_key)
    else:
        start(device)
        chosen, device = _config_without_arguments(changes_by_key), None
    processes = start(device)
    if lr is not None:
        from mumu_baseline.building import learning_rate_key

        family = open_checkpoint(init).settings.architecture.family if init and init.exists() else None
        chosen = changed(chosen, {"train": {learning_rate_key(chosen, family): lr}}, "--lr")
    if not data and chosen.train.steps != 0:
        data = [_demo().split("train").folder]
        _tell(f"No --data given: using the generated demo set in {data[0]}.")
    if out is None:
        name = f"{Path(chosen.name).name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        out = OUTPUTS / "runs" / processes.on_main(lambda: name)
    import mumu_baseline

    with show_progress() as progress:

        def report(stage: str, done: int, total: int) -> None:
            # In a log, the lines with the losses say this already.
            if stage != "Training" or sys.stderr.isatty():
                progress(stage, done, total)

        run = mumu_baseline.train(
            chosen,
            data,
            out,
            validation=validation,
            init=init,
            teacher=teacher,
            rules=chosen_rules,
            progress=report,
        )
    if _is_main():
        best = run.info.best
        say(f"The run is in {run.folder}" + (f", with the weights of step {best.step}." if best else "."))
        say(f"Look:   mumu predict {run.folder} PHOTO --draw drawn")
        say(f"Score:  mumu evaluate {run.folder} --data SPLIT --out report")
        say(f"Submit: mumu pack --run {run.folder} --images FOLDER --zip")


def pack(
    run: Annotated[
        Path | None, typer.Option(help="A run, its export or a ZIP. The latest run by default.")
    ] = None,
    images: Annotated[
        Path | None, typer.Option(help="A folder of images, or a split. The demo set by default.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="By default outputs/submission, or the same with .zip.")
    ] = None,
    as_zip: Annotated[bool, typer.Option("--zip", help="Write a ZIP to upload instead of a folder.")] = False,
    categories: Categories = None,
    only: Only = None,
    changes: Changes = None,
    allow_unreadable: AllowUnreadable = False,
    device: Device = None,
) -> None:
    """Predict, measure the model, pack a submission and validate it."""
    from mumu_baseline.checkpoint import latest_run
    from mumu_baseline.runs import OUTPUTS

    options = predict_changes(changes, categories, only)
    chosen = run or latest_run().folder
    if run is None:
        _tell(f"No --run given: using the latest run, {chosen}.")
    start(device)
    if images is None:
        images = _demo().split("validation").folder
        _tell(f"No --images given: using the generated demo set in {images}.")
    out = out or OUTPUTS / ("submission.zip" if as_zip else "submission")
    import mumu_baseline

    with show_progress() as progress:
        packed = mumu_baseline.pack(
            chosen,
            images,
            out,
            as_zip=as_zip or out.suffix.lower() == ".zip",
            changes=options,
            allow_unreadable=allow_unreadable,
            progress=progress,
        )
    if _is_main():
        profile = packed.profile
        say(packed.report)
        say(
            f"Measured on {profile.device}: {profile.parameters_m:.2f} M parameters, "
            f"{profile.gflops_224:.2f} GFLOPs at 224 pixels, {profile.peak_memory_gb:.2f} GB peak memory."
        )
        say(f"Wrote {packed.path}, with predictions for {packed.images:,} images.")


def register(app: typer.Typer) -> None:
    app.command()(train)
    app.command()(pack)
