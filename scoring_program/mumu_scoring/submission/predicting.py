"""Predicting many images in batches, resumably. The baseline and the starting kit both use this."""

import logging
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from mumu_scoring.common.errors import MumuError, listed
from mumu_scoring.common.fingerprints import file_fingerprints, fingerprint
from mumu_scoring.common.images import open_image
from mumu_scoring.common.journal import append_to_journal, read_journal
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.predictions import Prediction, Tags

logger = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")

_READING_THREADS = 4


class _Line(msgspec.Struct):
    stamp: str
    prediction: Prediction


def finished_predictions(journal: Path, images: Mapping[str, Path]) -> Iterator[Prediction]:
    """The predictions in a journal folder, once each, without those of images that have changed since."""
    parts = sorted(journal.glob("*.jsonl"))
    present = {name: path for name, path in images.items() if parts and path.is_file()}
    waiting = dict(zip(present, file_fingerprints(list(present.values())), strict=True))
    for part in parts:
        for line in read_journal(part, _Line):
            name = line.prediction.image_id
            if line.stamp == waiting.get(name):
                del waiting[name]
                yield line.prediction


def missing_images(journal: Path, images: Mapping[str, Path]) -> dict[str, Path]:
    """The images that the journal has no prediction for."""
    finished = {prediction.image_id for prediction in finished_predictions(journal, images)}
    if finished:
        logger.info("Resuming: %d of %d images are predicted already.", len(finished), len(images))
    return {name: path for name, path in images.items() if name not in finished}


@contextmanager
def recording_predictions(
    journal: Path, images: Mapping[str, Path]
) -> Iterator[Callable[[Prediction], None]]:
    """Yield a function that adds a prediction to the journal folder, which several processes may share."""
    with append_to_journal(journal / f"{secrets.token_hex(8)}.jsonl") as append:
        yield lambda prediction: append(_Line(fingerprint(images[prediction.image_id]), prediction))


def predict_into(
    journal: Path,
    images: Mapping[str, Path],
    load: Callable[[Path], Loaded],
    predict: Callable[[dict[str, Loaded]], Iterable[Prediction]],
    *,
    batch_size: int,
    progress: Progress = no_progress,
) -> dict[str, str]:
    """Add a prediction for each image to the journal folder.

    `load` runs in threads, one batch ahead of `predict`. The result says why it raised MumuError, by id.
    """
    problems: dict[str, str] = {}
    names = list(images)
    with (
        ThreadPoolExecutor(_READING_THREADS) as pool,
        recording_predictions(journal, images) as record,
    ):
        ahead = {name: pool.submit(load, images[name]) for name in names[:batch_size]}
        for end in range(batch_size, len(names) + batch_size, batch_size):
            reading, batch = ahead, {}
            ahead = {name: pool.submit(load, images[name]) for name in names[end : end + batch_size]}
            for name, future in reading.items():
                try:
                    batch[name] = future.result()
                except MumuError as error:
                    problems[name] = str(error)
                    logger.warning("%s", error)
            for prediction in predict(batch) if batch else ():
                record(prediction)
            progress("Predicting", min(end, len(names)), len(names))
    return problems


def checked_image(path: Path) -> Path:
    """Tell a damaged image from a fault of the predictor that is about to read it."""
    try:
        with open_image(path) as image:
            image.load()
    except Exception as error:  # Pillow's decoders raise more than OSError.
        raise MumuError(f"Cannot read the image {path}: {error}.") from error
    return path


def empty_prediction(image_id: str) -> Prediction:
    return Prediction(image_id, Tags([], [], []), [], "Image.")


def check_unreadable(unreadable_ids: Sequence[str], total: int, allowed: bool) -> None:
    """Refuse to continue without some images, unless that is `allowed` and others could be read."""
    if not unreadable_ids:
        return
    count, some_readable = len(unreadable_ids), len(unreadable_ids) < total
    if allowed and some_readable:
        logger.warning("%d unreadable images get an empty prediction: %s.", count, listed(unreadable_ids))
        return
    advice = "Replace them and run the same command again. The other predictions are kept."
    if some_readable:
        advice += " Or pass --allow-unreadable to give them an empty prediction."
    raise MumuError(f"{count} of {total} images cannot be read: {listed(unreadable_ids)}.\n{advice}")
