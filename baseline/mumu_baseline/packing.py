"""From a run and a folder of images to a submission that has been measured and validated."""

import gc
import logging
import math
import shutil
import zipfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

import mumu_scoring
from mumu_baseline.config import changed
from mumu_baseline.exporting import MODEL_FOLDER, PACKAGE_MARKER, write_package, write_readme
from mumu_baseline.features import file_stamp
from mumu_baseline.predicting import predict_images, read_finished
from mumu_baseline.processes import join_processes, on_main
from mumu_baseline.runs import BEST_FILE, Run, digest_of, load_run
from mumu_baseline.runtime.pipeline import empty_result
from mumu_baseline.runtime.settings import SETTINGS_FILE, Options, read_settings
from mumu_baseline.subjects import as_prediction
from mumu_ingestion import Profile, RunError, profile_package
from mumu_scoring.common.atomic import atomic_file, check_replaceable, publish_folder
from mumu_scoring.common.errors import MumuError, SubmissionError
from mumu_scoring.common.images import find_images
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.predictions import ModelInfo, write_predictions
from mumu_scoring.version import __version__

logger = logging.getLogger(__name__)

_PROFILED_IMAGES = 3
_NAMED_PROBLEMS = 10


@dataclass(frozen=True)
class Packed:
    path: Path
    images: int
    profile: Profile
    report: str
    """What the validator says."""


def pack(
    run_folder: Path | str,
    images: Path | str,
    out: Path | str,
    *,
    as_zip: bool = True,
    changes: dict[str, Any] | None = None,
    allow_unreadable: bool = False,
    progress: Progress = no_progress,
) -> Packed:
    """Predict, measure, pack and validate. `changes` are laid over the config's `predict` section.

    A stopped call goes on where it was. With `allow_unreadable`, such an image gets an empty prediction.
    """
    run, out, found = load_run(run_folder), Path(out), find_images(Path(images))
    options = changed(run.config.predict, changes or {}, "The predict options")
    _check_out(out, as_zip)
    if not run.info.finished:
        logger.warning("%s is not finished. Packing its best step so far.", run.folder)
    progress = progress if join_processes().is_main_process else no_progress
    workplace = out.resolve().with_name(f".{out.resolve().name}.packing")
    work = workplace / digest_of(file_stamp(run.folder / BEST_FILE), options, __version__)
    package, journal = work / "package", work / "predictions"
    with ExitStack() as stack:
        on_main(lambda: _start(run, options, package, stack))
        problems = predict_images(package / MODEL_FOLDER, found, journal, progress)
        _check_problems(problems, len(found), allow_unreadable)
        gc.collect()
        torch.cuda.empty_cache()
        readable = [path for name, path in found.items() if name not in problems]

        def finish() -> Packed:
            profile = _measure(package, readable)
            write_readme(package, run, profile)
            _write_predictions(package, journal, found, profile)
            report = _publish(package, out, as_zip, run, list(found))
            shutil.rmtree(workplace, ignore_errors=True)
            return Packed(out, len(found), profile, report)

        return on_main(finish)


def _check_out(out: Path, as_zip: bool) -> None:
    if not as_zip:
        check_replaceable(out, PACKAGE_MARKER)
    elif out.is_dir():
        raise MumuError(f"{out} is a folder. Name the ZIP to write, such as {out / 'submission.zip'}.")
    elif out.exists() and not _is_own_zip(out):
        raise MumuError(f"{out} already exists and is no submission of this baseline. Name another file.")


def _is_own_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return PACKAGE_MARKER in archive.namelist()
    except zipfile.BadZipFile:
        return path.stat().st_size == 0


def _start(run: Run, options: Options, package: Path, stack: ExitStack) -> None:
    workplace = package.parents[1]
    workplace.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(FileLock(workplace / "lock", timeout=0))
    except Timeout:
        raise MumuError(
            "Another process is packing to the same place. Wait for it, or name another."
        ) from None
    if not package.is_dir():
        write_package(run, options, package)


def _check_problems(problems: dict[str, str], total: int, allowed: bool) -> None:
    if not problems:
        return
    if allowed and len(problems) < total:
        logger.warning("%d unreadable images get an empty prediction.", len(problems))
        return
    named = "".join(f"\n  {problem}" for problem in list(problems.values())[:_NAMED_PROBLEMS])
    advice = "Replace them and run the same command again. The other predictions are kept."
    if len(problems) < total:
        advice += " Or pass --allow-unreadable to give them an empty prediction."
    raise MumuError(f"{len(problems)} of {total} images cannot be read:{named}\n{advice}")


def _measure(package: Path, images: list[Path]) -> Profile:
    logger.info("Measuring parameters, GFLOPs and peak memory.")
    # Decoding the largest image takes the most memory, and the size of its file is a cheap guess at that.
    chosen = [*images[: _PROFILED_IMAGES - 1], max(images, key=lambda path: path.stat().st_size)]
    try:
        return profile_package(package, list(dict.fromkeys(chosen)))
    except RunError as error:
        raise MumuError(f"The package could not be measured. Its predictions are kept. {error}") from error


def _write_predictions(package: Path, journal: Path, images: dict[str, Path], profile: Profile) -> None:
    finished = read_finished(journal, images)
    nothing = empty_result(read_settings(package / MODEL_FOLDER / SETTINGS_FILE))
    # Rounding up never understates.
    figures = profile.parameters_m, profile.gflops_224, profile.peak_memory_gb
    info = ModelInfo(*(math.ceil(value * 1000) / 1000 for value in figures))
    predictions = (finished.get(name) or as_prediction(name, nothing) for name in images)
    write_predictions(package / "predictions.json", info, predictions)


def _publish(package: Path, out: Path, as_zip: bool, run: Run, image_ids: list[str]) -> str:
    def validate(path: Path) -> str:
        validation = mumu_scoring.validate_submission(path, image_ids=image_ids, rules=run.rules)
        if not validation.ok:
            raise SubmissionError(
                f"The submission would be rejected, so it was not written.\n{validation.report()}"
            )
        return validation.report()

    for compiled in list(package.rglob("__pycache__")):
        shutil.rmtree(compiled)
    if not as_zip:
        report = validate(package)
        publish_folder(package, out.resolve(), PACKAGE_MARKER)
        return report
    with atomic_file(out) as scratch:
        with zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            for path in sorted(path for path in package.rglob("*") if path.is_file()):
                # Weights hardly shrink, and deflating them takes longer than uploading the difference.
                method = zipfile.ZIP_STORED if path.suffix == ".safetensors" else None
                archive.write(path, path.relative_to(package).as_posix(), method)
        return validate(scratch)
