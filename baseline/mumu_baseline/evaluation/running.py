"""Predicting in this process, with a run or with the weights that were packed from one."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from mumu_baseline.assembly import load_trained
from mumu_baseline.config import Config, changed_options
from mumu_baseline.evaluation.labelled import as_prediction
from mumu_baseline.overrides import warn_of_overridden_options
from mumu_baseline.runs import TRAINING_FILE, Run
from mumu_baseline.runtime.images import UnreadableImageError
from mumu_baseline.runtime.loop import ImageInput, predict_images
from mumu_baseline.runtime.model import best_device, load_model
from mumu_baseline.runtime.pipeline import Pipeline
from mumu_baseline.runtime.settings import Settings
from mumu_baseline.submission.exporting import MODEL_FOLDER, write_package
from mumu_baseline.tasks.base import head_task
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import convert, read_yaml
from mumu_scoring.predictions import Prediction


def run_pipeline(run: Run, changes: dict[str, Any]) -> Pipeline:
    options = changed_options(run.config.predict, changes)
    assembly = load_trained(run, options)
    warn_of_overridden_options(options, run.config.predict, assembly.settings.box_source)
    model = assembly.model.for_inference(options.precision, best_device(options.precision))
    return Pipeline(model, assembly.settings)


def package_pipeline(folder: Path, settings: Settings, changes: dict[str, Any]) -> Pipeline:
    options = changed_options(before := settings.predict, changes)
    if options.boxes in ("head", "fused") and not settings.heads:
        raise MumuError(f"predict.boxes={options.boxes} needs a box head, and this package has none.")
    warn_of_overridden_options(options, before, settings.box_source)
    settings = msgspec.structs.replace(settings, predict=options)
    model = load_model(folder / MODEL_FOLDER, settings)
    for name in settings.heads if options.categories != before.categories else ():
        config = convert(read_yaml(folder / TRAINING_FILE), Config, TRAINING_FILE)
        model.heads[name].cpu()
        settings = head_task(name).adapt(config.head(name), model, settings)
        model.heads[name].eval().to(model.backbone.device)
    return Pipeline(model, settings)


def answers(pipeline: Pipeline, images: Mapping[str, Path]) -> Iterator[Prediction | str]:
    found = predict_images([pipeline], [ImageInput(path) for path in images.values()])
    for name, outcomes in zip(images, found, strict=True):
        if isinstance(outcomes, UnreadableImageError):
            yield str(outcomes)
        else:
            yield as_prediction(name, outcomes[0].result)


def package_of(run: Run, changes: dict[str, Any], folder: Path) -> Path:
    write_package(run, changed_options(run.config.predict, changes), folder)
    return folder
