"""Predicting with whatever a user names: a checkpoint, another team's package, or stored predictions."""

import logging
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mumu_baseline.checkpoint import Checkpoint, has_own_code, is_own_package, model_path, open_checkpoint
from mumu_baseline.config import flattened
from mumu_baseline.drawing import draw_prediction
from mumu_baseline.loading import load_checkpoint
from mumu_baseline.runs import MODEL_FOLDER, PROVENANCE_FILE, RUN_FILE
from mumu_baseline.runtime.images import UnreadableImageError
from mumu_baseline.runtime.predictor import ImageInput
from mumu_ingestion.errors import PredictorError, RunError
from mumu_ingestion.predicting import predict_package
from mumu_scoring.common.errors import MumuError, SubmissionError, listed
from mumu_scoring.common.images import find_images, list_images
from mumu_scoring.common.outputs import FolderKind, write_output
from mumu_scoring.predictions import Prediction
from mumu_scoring.rules import Rules, load_rules
from mumu_scoring.split import ANNOTATIONS_FILE
from mumu_scoring.submission.findings import Findings
from mumu_scoring.submission.package import PREDICTIONS_FILE, unpack
from mumu_scoring.submission.predicting import checked_image
from mumu_scoring.submission.shapes import salvage_prediction
from mumu_scoring.submission.validation import read_submission

logger = logging.getLogger(__name__)

DRAWINGS = FolderKind("drawings")
Predictions = Generator[Prediction | UnreadableImageError, None, None]


@dataclass(frozen=True)
class Model:
    path: Path
    changes: dict[str, Any]
    """To the `predict` section of its config."""
    checkpoint: Checkpoint | None
    """None unless MUMU's own code runs the weights."""
    sandbox: bool

    @property
    def is_predictions_file(self) -> bool:
        return self.path.is_file() and self.path.suffix.lower() == ".json"

    def predict(self, images: Mapping[str, Path], rules: Rules | None = None) -> Predictions:
        """For each image id in turn, its prediction, or why it cannot be read."""
        if self.checkpoint:
            inputs = {image_id: ImageInput(path) for image_id, path in images.items()}
            yield from load_checkpoint(self.checkpoint, self.changes).predictions(inputs)
        elif self.is_predictions_file:
            yield from self._read_predictions(images, rules)
        else:
            yield from self._run_package(images)

    @contextmanager
    def unpacked(self) -> Iterator[Path]:
        with TemporaryDirectory(prefix="mumu-package-") as scratch:
            if self.path.is_file():
                unpack(self.path, Path(scratch), load_rules())
            folder = Path(scratch) if self.path.is_file() else self.path
            if not (folder / "inference.py").is_file():
                raise SubmissionError(
                    f"{self.path} has no inference.py at its root. `mumu validate` says more."
                )
            yield folder

    def _read_predictions(self, images: Mapping[str, Path], rules: Rules | None) -> Predictions:
        submission = read_submission(self.path, rules=rules)
        positions = {image_id: position for position, image_id in enumerate(submission.image_ids)}
        if missing := [image_id for image_id in images if image_id not in positions]:
            raise SubmissionError(
                f'{self.path} lacks {len(missing):,} of the images, such as "{missing[0]}".'
            )
        yield from (submission.prediction(positions[image_id]) for image_id in images)

    def _run_package(self, images: Mapping[str, Path]) -> Predictions:
        where = "in the sandbox" if self.sandbox else "with your files and the network"
        logger.info("Running the package's own code, inference.py of %s, %s.", self.path, where)
        queue: list[Path] = []  # The package gets an image only once that is known to be readable.
        with (
            self.unpacked() as folder,
            closing(predict_package(folder, iter(queue.pop, None), sandbox=self.sandbox)) as answers,
        ):
            for image_id, path in images.items():
                try:
                    queue.append(checked_image(path).absolute())
                    answer = next(answers)
                except PredictorError as error:
                    raise SubmissionError(f"{self.path}: {error}") from error
                except RunError as error:
                    raise MumuError(str(error)) from error
                except MumuError as error:
                    yield UnreadableImageError(str(error))
                else:
                    yield self._parse_answer(answer, image_id, path)

    def _parse_answer(self, answer: Any, image_id: str, path: Path) -> Prediction:
        if isinstance(answer, PredictorError):
            raise SubmissionError(f"The predictor in {self.path} failed on {path}: {answer}")
        findings = Findings()
        answer = answer | {"image_id": image_id} if isinstance(answer, dict) else answer
        prediction, _ = salvage_prediction(answer, f"predict() on {path}", findings)
        if findings.faults:
            raise SubmissionError("\n".join([f"In {self.path}:", *map(str, findings.faults.values())]))
        return prediction


def as_config_keys(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Under the dotted keys that --set takes."""
    keys = flattened({"predict": changes})
    return {key.replace("predict.image_size", "model.image_size"): value for key, value in keys.items()}


def open_model(path: Path | str, changes: dict[str, Any] | None = None, *, sandbox: bool = True) -> Model:
    path, changes = model_path(path), changes or {}
    suffix = path.suffix.lower() if path.is_file() else None
    if suffix == ".zip" or (path / "inference.py").is_file():
        is_checkpoint = has_own_code(path)
        if changes and not is_checkpoint and (is_checkpoint := is_own_package(path)):
            logger.info("For these changes, MUMU's code runs the weights of %s in place of its own.", path)
    else:
        markers = RUN_FILE, PROVENANCE_FILE, f"{MODEL_FOLDER}/{PROVENANCE_FILE}"
        # What is no path may be the name of a checkpoint.
        is_checkpoint = not path.exists() or any((path / marker).is_file() for marker in markers)
        if not is_checkpoint and suffix != ".json":
            raise MumuError(
                f"{path} is no model. Name a run (with {RUN_FILE}), a submission's folder "
                f"(with inference.py), its ZIP, or a {PREDICTIONS_FILE}."
            )
    if changes and not is_checkpoint:
        raise MumuError(f"--set and --categories change a run, or a package made of one. {path} is neither.")
    return Model(path, changes, open_checkpoint(path) if is_checkpoint else None, sandbox)


def predict(
    model: Path | str,
    images: Path | str | Iterable[Path | str],
    *,
    changes: dict[str, Any] | None = None,
    draw: Path | str | None = None,
    min_score: float | None = None,
    each: Callable[[Path, Prediction], None] = lambda path, prediction: None,
    sandbox: bool = True,
) -> dict[Path, Prediction]:
    """Predict image files, and the images in folders, with a run, a submission folder or a ZIP.

    A package's code runs in the sandbox, unless it is the baseline's. `changes` are laid over the config's
    `predict` section. The folder `draw` gets each image with its boxes from `min_score` up, and `each` gets
    each prediction as it is made. An unreadable image is an error, after the others are done.
    """
    sources = [Path(path) for path in ([images] if isinstance(images, Path | str) else images)]
    opened, predictions, unreadable = open_model(model, changes, sandbox=sandbox), {}, []
    with write_output(draw, DRAWINGS, [model, *sources]) if draw else nullcontext() as folder:
        paths = _images_by_id(sources)
        if draw:  # An earlier call may have drawn into a folder of images.
            paths = {name: p for name, p in paths.items() if Path(draw).resolve() not in p.resolve().parents}
        with closing(opened.predict(paths)) as results:
            for path, result in zip(paths.values(), results, strict=True):
                if isinstance(result, UnreadableImageError):
                    logger.warning("%s", result)
                    unreadable.append(path)
                    continue
                predictions[path] = result
                each(path, result)
                if folder is not None:
                    drawing = draw_prediction(path, result, min_score=min_score)
                    drawing.save(folder / f"{result.image_id}.jpg", quality=90)
    if unreadable:
        raise MumuError(f"{len(unreadable)} of {len(paths)} images cannot be read: {listed(unreadable)}.")
    return predictions


def _images_by_id(sources: Iterable[Path]) -> dict[str, Path]:
    """An id is the name without its suffix, which is numbered if several images have it."""
    paths: list[Path] = []
    for source in sources:
        if not source.exists():
            raise MumuError(f"There is no image or folder at {source}.")
        if (source / ANNOTATIONS_FILE).is_file():
            paths += find_images(source).values()
        else:
            paths += list_images(source) if source.is_dir() else [source]
    images: dict[str, Path] = {}
    uses: Counter[str] = Counter()
    for path in dict.fromkeys(paths):
        image_id = path.stem
        while uses[image_id.casefold()]:
            uses[path.stem.casefold()] += 1
            image_id = f"{path.stem}-{uses[path.stem.casefold()]}"
        images[image_id], uses[image_id.casefold()] = path, 1
    return images
