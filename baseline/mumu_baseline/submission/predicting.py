"""Predicting a folder of images with a package, in several processes, and going on after a kill."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch
from accelerate.utils import gather_object

from mumu_baseline.devices import unusable_gpu
from mumu_baseline.evaluation.labelled import as_prediction
from mumu_baseline.processes import join_processes, on_main
from mumu_baseline.runtime.images import UnreadableImageError
from mumu_baseline.runtime.loop import ImageInput, predict_images
from mumu_baseline.runtime.pipeline import Pipeline
from mumu_baseline.runtime.predictor import open_model
from mumu_baseline.runtime.settings import SETTINGS_FILE, read_settings
from mumu_scoring.common.progress import Progress
from mumu_scoring.submission.predicting import missing_images, recording_predictions

logger = logging.getLogger(__name__)


def predict_missing(
    model_folder: Path, images: Mapping[str, Path], journal: Path, progress: Progress
) -> list[str]:
    """Add the missing predictions to the `journal` folder. Returns the ids of the unreadable images."""
    processes = join_processes()
    missing = on_main(lambda: list(missing_images(journal, images)))
    unreadable = []
    if own := missing[processes.process_index :: processes.num_processes]:
        if processes.is_main_process and (problem := unusable_gpu()):
            logger.warning("%s", problem)
        settings = read_settings(model_folder / SETTINGS_FILE)
        device = torch.device("cpu") if settings.predict.precision == "int8" else processes.device
        pipeline = Pipeline(open_model(model_folder, settings, device), settings)
        found = predict_images([pipeline], [ImageInput(images[name]) for name in own])
        with recording_predictions(journal, images) as record:
            for done, (name, outcomes) in enumerate(zip(own, found, strict=True), start=1):
                if isinstance(outcomes, UnreadableImageError):
                    logger.warning("%s", outcomes)
                    unreadable.append(name)
                else:
                    record(as_prediction(name, outcomes[0].result))
                progress(
                    "Predicting",
                    len(images) - max(0, len(missing) - done * processes.num_processes),
                    len(images),
                )
    return sorted(gather_object(unreadable))
