"""Measuring a training run or a submission, as the organizers' rerun will."""

import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

import msgspec

import mumu_baseline
from mumu.reproduce.environment import locate_python
from mumu_ingestion import RunError
from mumu_ingestion.profiling import measure_package
from mumu_ingestion.rerun import shuffled
from mumu_ingestion.sandbox import bubblewrap_problem
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.images import find_images
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.predictions import ModelInfo
from mumu_scoring.reproduction.costs import cost_reasons, measured_figures
from mumu_scoring.reproduction.record import Measurements
from mumu_scoring.reproduction.verdict import Figures, Reason
from mumu_scoring.rules import Rules
from mumu_scoring.submission.package import PREDICTIONS_FILE, unpack
from mumu_scoring.submission.validation import validate_submission

log = logging.getLogger(__name__)

_DRAWN_SIZE = (640, 480)


@dataclass(frozen=True)
class Profiled:
    figures: Figures
    declared: ModelInfo | None
    measurements: Measurements
    reasons: list[Reason]
    """What a reproduction would hold against these measurements."""


def profile_target(
    target: Path,
    image_folder: Path | None,
    rules: Rules,
    *,
    sample: int,
    sandbox: bool = True,
    python: str | None = None,
    predictor: str | None = None,
    progress: Progress = no_progress,
) -> Profiled:
    """Measure a baseline run, a submission folder or a ZIP. Only a package's own code needs the sandbox."""
    with tempfile.TemporaryDirectory(prefix="mumu-profile-") as scratch:
        package = _as_folder(target, Path(scratch) / "unpacked", rules)
        declared = _declared(package / PREDICTIONS_FILE, rules)
        if _takes_mumus_code(target, package, sandbox):
            package, sandbox = mumu_baseline.export_package(package, Path(scratch) / "package"), False
        images = _choose_images(image_folder, sample, Path(scratch))
        interpreter = locate_python(python) if python else None
        try:
            measured = measure_package(
                package, images, sandbox=sandbox, python=interpreter, predictor=predictor, progress=progress
            )
            measurements = msgspec.convert(measured, Measurements)
        except (RunError, msgspec.ValidationError) as error:
            raise MumuError(str(error).replace(str(package), str(target))) from error
    reasons = list(cost_reasons(measurements, declared, rules))
    return Profiled(measured_figures(measurements, rules), declared, measurements, reasons)


def _as_folder(target: Path, scratch: Path, rules: Rules) -> Path:
    if target.is_file():
        unpack(target, scratch, rules)
        return scratch
    if not target.is_dir():
        raise MumuError(f"There is nothing at {target}. Name a training run, a submission folder or a ZIP.")
    return target


def _takes_mumus_code(target: Path, folder: Path, sandbox: bool) -> bool:
    """A run does. So do the baseline's weights where the code beside them, perhaps edited, cannot be run."""
    if not (folder / "inference.py").is_file():
        return target.is_dir()
    if not sandbox or bubblewrap_problem() is None:
        return False
    from mumu_baseline.checkpoint import is_own_package

    if is_baseline := is_own_package(folder):
        log.info(
            f"There is no sandbox here, so MUMU's code runs the weights of {target}. If you changed the "
            "package's code, pass --no-sandbox to measure that."
        )
    return is_baseline


def _declared(predictions: Path, rules: Rules) -> ModelInfo | None:
    submission = validate_submission(predictions, rules=rules).submission if predictions.is_file() else None
    return submission.model_info if submission else None


def _choose_images(folder: Path | None, sample: int, scratch: Path) -> list[Path]:
    if folder is not None:
        images = find_images(folder)
        return [images[image_id] for image_id in shuffled(list(images), seed=0)[:sample]]
    from PIL import Image

    log.info("Measuring on drawn patterns. Pass --images for the memory and latency on real photos.")
    paths = [scratch / f"pattern{number}.jpg" for number in range(sample)]
    for number, path in enumerate(paths):
        extents = ((-2 + (number + band) / 10, -1.2, 1, 1.2) for band in range(3))
        Image.merge("RGB", [Image.effect_mandelbrot(_DRAWN_SIZE, extent, 30) for extent in extents]).save(
            path
        )
    return paths
