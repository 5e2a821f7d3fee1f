"""`mumu train`, `mumu pack` and `mumu ablate`."""

import logging
import os
import secrets
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mumu.commands.options import RulesFile, Skip, skipped_metrics
from mumu.console import note, say, show_progress
from mumu_scoring.common.errors import MumuError, require

if TYPE_CHECKING:
    from mumu_baseline.config import Config
    from mumu_data import Challenge

Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the config, such as predict.beams=3."),
]
ConfigName = Annotated[
    str | None,
    typer.Option(
        help="florence2-base (the default), florence2-tiny, mobile, smolvlm-256m, zero-shot or a YAML file."
    ),
]
Categories = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Further categories to look for: a categories.json or a list of names."
    ),
]
AllowUnreadable = Annotated[
    bool, typer.Option("--allow-unreadable", help="Give an unreadable image an empty prediction.")
]
ModelName = Annotated[str | None, typer.Option(help="A model's name on the hub, or its folder.")]

# With no arguments, a pretrained model only shows that everything works: drawn shapes teach it nothing.
_TRIAL = {"train": {"steps": 10, "batch_size": 2, "accumulation": 1, "validation_images": 8}}


def _is_main() -> bool:
    """Under `accelerate launch`, only the first process speaks."""
    return os.environ.get("RANK", "0") == "0"


def _tell(text: str) -> None:
    if _is_main():
        note(text)


def _start() -> Any:
    """Check that the extra is installed, and return the module that coordinates processes."""
    if not _is_main():
        logging.getLogger("mumu_baseline").setLevel(logging.WARNING)
    require("mumu_baseline.assembly", "baseline")
    return require("mumu_baseline.processes", "baseline")


def _demo() -> "Challenge":
    from mumu_data import ensure_demo, load_challenge

    return load_challenge(_start().on_main(lambda: ensure_demo().folder))


def predict_changes(changes: list[str] | None, categories: Path | None) -> dict[str, Any]:
    """--set and --categories, as changes to the `predict` section."""
    from mumu_baseline.config import parse_changes
    from mumu_scoring.category_lists import read_category_list

    by_key = parse_changes(changes or ())
    options = by_key.pop("predict", {})
    if by_key or not isinstance(options, dict):
        raise MumuError("After training, --set can only change keys of predict, such as predict.flip=true.")
    if categories is not None:
        options["categories"] = [
            {"name": c.name, "synonyms": c.synonyms} for c in read_category_list(categories)
        ]
    return options


def _config_without_arguments(changes: dict[str, Any]) -> "Config":
    from mumu_baseline.config import DEFAULT_CONFIG, TINY_CONFIG, layered, load_config
    from mumu_baseline.families.checkpoints import ModelUnavailableError, locate
    from mumu_baseline.families.loading import load_base

    config = load_config(DEFAULT_CONFIG, changes=layered(_TRIAL, changes))
    try:
        load_base(locate(config.model), config.model)
    except ModelUnavailableError as error:
        if "model" in changes:
            raise
        _tell(f"{error.cause}\nUsing {TINY_CONFIG} instead, which needs no download.")
        return load_config(TINY_CONFIG, changes=changes)
    _tell(f"No --config given: using {DEFAULT_CONFIG}, for a trial of {config.train.steps} steps.")
    return config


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
    changes: Changes = None,
    rules: RulesFile = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out, or with the latest unfinished one.")
    ] = False,
    init: Annotated[
        Path | None,
        typer.Option(
            metavar="RUN", help="Start from all that this run learned, by default with its config and data."
        ),
    ] = None,
    teacher: Annotated[
        Path | None,
        typer.Option(
            metavar="RUN", help="Let this run label the training images that lack boxes or captions."
        ),
    ] = None,
) -> None:
    """Train one model for tagging, detection and captioning."""
    from mumu_baseline.config import DEFAULT_CONFIG, changed, load_config, parse_changes
    from mumu_baseline.runs import OUTPUTS, latest_run, load_run
    from mumu_scoring.rules import load_rules

    changes_by_key, chosen_rules = parse_changes(changes or ()), load_rules(rules)
    if resume and (config or model or rules or init):
        raise MumuError("--resume takes --config, --model, --rules and --init from the run. Leave them out.")
    if init and model and not config:
        raise MumuError("--init takes the model from that run. Leave out --model.")
    if resume or init:
        earlier = load_run(folder) if (folder := init or out) else latest_run(finished=False)
        if config:
            chosen = load_config(config, model=model, changes=changes_by_key)
        else:
            chosen = changed(earlier.config, changes_by_key).completed()
        chosen_rules = chosen_rules if rules else earlier.rules
        if earlier.info.validation and (resume or not data):
            validation = validation or Path(earlier.info.validation)
        if earlier.info.teacher and (resume or not data):
            teacher = teacher or Path(earlier.info.teacher)
        data = data or earlier.splits
        if resume:
            out, init = earlier.folder, Path(earlier.info.init) if earlier.info.init else None
    elif config or model or data or teacher:
        chosen = load_config(config or DEFAULT_CONFIG, model=model, changes=changes_by_key)
    else:
        _start()
        chosen = _config_without_arguments(changes_by_key)
    processes = _start()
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
    run: Annotated[Path | None, typer.Option(help="A run, or its export. The latest run by default.")] = None,
    images: Annotated[
        Path | None, typer.Option(help="A folder of images, or a split. The demo set by default.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="By default outputs/submission, or the same with .zip.")
    ] = None,
    as_zip: Annotated[bool, typer.Option("--zip", help="Write a ZIP to upload instead of a folder.")] = False,
    categories: Categories = None,
    changes: Changes = None,
    allow_unreadable: AllowUnreadable = False,
) -> None:
    """Predict, measure the model, pack a submission and validate it."""
    from mumu_baseline.runs import OUTPUTS, latest_run

    options = predict_changes(changes, categories)
    chosen = run or latest_run().folder
    if run is None:
        _tell(f"No --run given: using the latest run, {chosen}.")
    _start()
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


def ablate(
    images: Annotated[Path | None, typer.Option(help="The images of a data set in COCO's format.")] = None,
    instances: Annotated[Path | None, typer.Option(help="Its JSON file of boxes.")] = None,
    captions: Annotated[Path | None, typer.Option(help="Its JSON file of captions.")] = None,
    challenge: Annotated[Path | None, typer.Option(help="A challenge to use instead of COCO files.")] = None,
    config: ConfigName = None,
    model: ModelName = None,
    out: Annotated[Path, typer.Option(help="The folder to work in.")] = Path("outputs/ablation"),
    mechanisms: Annotated[str, typer.Option(help="all, none, or names such as flip,int8.")] = "all",
    changes: Changes = None,
    rules: RulesFile = None,
    skip: Skip = None,
) -> None:
    """Train, pack and score on held-out images, and measure what each mechanism adds."""
    from mumu.ablation.mechanisms import choose_mechanisms
    from mumu_baseline.config import DEFAULT_CONFIG, load_config, parse_changes
    from mumu_data import load_challenge
    from mumu_scoring.reference.stored import checked_skip
    from mumu_scoring.rules import load_rules

    if (images is None) == (challenge is None) or (challenge and (instances or captions)):
        raise MumuError("Name the data: either --images with --instances and --captions, or --challenge.")
    chosen = load_config(config or DEFAULT_CONFIG, model=model, changes=parse_changes(changes or ()))
    wanted, chosen_rules = choose_mechanisms(chosen, mechanisms), load_rules(rules)
    skipped = checked_skip(skipped_metrics(skip))
    if _start().join_processes().num_processes > 1:
        raise MumuError("`mumu ablate` runs in one process. Start it without a launcher.")
    from mumu.ablation.data import CocoFolder, make_challenge
    from mumu.ablation.study import RESULTS_FILE, Study

    with show_progress() as progress, Study.claim(out, [images, instances, captions, challenge, rules]):
        if images is not None:
            data = make_challenge(CocoFolder(images, instances, captions), out, chosen_rules, progress)
        elif challenge is not None:
            data = load_challenge(challenge)
        training, validation, test = map(data.split, ("train", "validation", "public_test"))
        study = Study(chosen, training, validation, test, chosen_rules, skipped, out, progress)
        say(study.write(study.run(wanted)))
    say(f"Wrote {out / RESULTS_FILE}, and the submission with its scores beside it.")


def register(app: typer.Typer) -> None:
    app.command()(train)
    app.command()(pack)
    app.command()(ablate)
