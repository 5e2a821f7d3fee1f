"""Predicting a folder of images with a package, in several processes, and going on after a kill."""

import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import torch
from accelerate.utils import gather_object

from mumu_baseline.features import file_stamp
from mumu_baseline.processes import join_processes, on_main
from mumu_baseline.runtime.images import Frame, UnreadableImageError, open_upright, to_pixels
from mumu_baseline.runtime.model import load_model
from mumu_baseline.runtime.pipeline import Pipeline
from mumu_baseline.runtime.settings import SETTINGS_FILE, Architecture, read_settings
from mumu_baseline.subjects import as_prediction
from mumu_scoring.common.progress import Progress
from mumu_scoring.predictions import Prediction

logger = logging.getLogger(__name__)

_READING_THREADS = 4
_Loaded = tuple[torch.Tensor, Frame] | UnreadableImageError


class _Line(msgspec.Struct):
    stamp: tuple[str, int, int]
    prediction: Prediction


def read_finished(journal: Path, images: Mapping[str, Path]) -> dict[str, Prediction]:
    """The predictions so far, without those of images that have changed since."""
    finished = {}
    for part in sorted(journal.glob("*.jsonl")):
        with part.open("rb") as file:
            for text in file:
                try:
                    line = msgspec.json.decode(text, type=_Line)
                except msgspec.DecodeError:
                    continue  # A kill cut this line short.
                image_id = line.prediction.image_id
                if image_id in images and line.stamp == file_stamp(images[image_id]):
                    finished[image_id] = line.prediction
    return finished


def _load(path: Path, architecture: Architecture) -> _Loaded:
    try:
        image, frame = open_upright(path)
    except UnreadableImageError as error:
        return error
    return to_pixels(image, architecture), frame


def _batches(
    ids: Sequence[str], images: Mapping[str, Path], size: int, architecture: Architecture
) -> Iterator[dict[str, _Loaded]]:
    """Read the next batch while the model works on this one."""
    with ThreadPoolExecutor(_READING_THREADS) as pool:
        ahead = None
        for start in range(0, len(ids) + size, size):
            reading = {
                name: pool.submit(_load, images[name], architecture) for name in ids[start : start + size]
            }
            if ahead:
                yield {name: future.result() for name, future in ahead.items()}
            ahead = reading


def predict_images(
    model_folder: Path, images: Mapping[str, Path], journal: Path, progress: Progress
) -> dict[str, str]:
    """Add the missing predictions to the `journal` folder. Returns why each unreadable image has none."""
    processes = join_processes()
    journal.mkdir(parents=True, exist_ok=True)
    finished = on_main(lambda: set(read_finished(journal, images)))
    if finished:
        logger.info("Resuming: %d of %d images are predicted already.", len(finished), len(images))
    own = [name for name in images if name not in finished][
        processes.process_index :: processes.num_processes
    ]
    problems: dict[str, str] = {}
    if own:
        settings = read_settings(model_folder / SETTINGS_FILE)
        device = torch.device("cpu") if settings.predict.precision == "int8" else processes.device
        pipeline, done = Pipeline(load_model(model_folder, settings, device), settings), 0
        with (journal / f"{secrets.token_hex(8)}.jsonl").open("wb") as file:
            for batch in _batches(own, images, settings.predict.batch_size, settings.architecture):
                for prediction in _predict_batch(pipeline, batch, problems):
                    file.write(
                        msgspec.json.encode(_Line(file_stamp(images[prediction.image_id]), prediction))
                        + b"\n"
                    )
                file.flush()
                done += len(batch)
                progress(
                    "Predicting",
                    min(len(images), len(finished) + done * processes.num_processes),
                    len(images),
                )
    return dict(sorted(gather_object(list(problems.items()))))


def _predict_batch(
    pipeline: Pipeline, batch: dict[str, _Loaded], problems: dict[str, str]
) -> list[Prediction]:
    readable = {}
    for name, loaded in batch.items():
        if isinstance(loaded, UnreadableImageError):
            problems[name] = str(loaded)
            logger.warning("%s", loaded)
        else:
            readable[name] = loaded
    if not readable:
        return []
    pixels, frames = zip(*readable.values(), strict=True)
    results = pipeline.predict(pipeline.subjects(torch.stack(pixels), frames))
    return [as_prediction(name, result) for name, result in zip(readable, results, strict=True)]
