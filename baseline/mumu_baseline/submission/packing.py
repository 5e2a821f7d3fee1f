"""From a run and a folder of images to a submission that has been measured and validated."""

import gc
import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import mumu_scoring
from mumu_baseline.evaluation.labelled import as_prediction
from mumu_baseline.processes import join_processes, on_main
from mumu_baseline.runs import digest_of
from mumu_baseline.runtime.pipeline import empty_result
from mumu_baseline.runtime.settings import SETTINGS_FILE, read_settings
from mumu_baseline.submission.exporting import (
    MODEL_FOLDER,
    PACKAGE_FOLDER,
    PACKAGE_MARKER,
    write_readme,
    write_requirements,
)
from mumu_baseline.submission.measuring import declared_figures, measure
from mumu_baseline.submission.predicting import predict_missing
from mumu_baseline.submission.sources import open_source
from mumu_ingestion import Profile, RunError
from mumu_scoring.common.archives import files_in, write_zip, zip_names
from mumu_scoring.common.atomic import remove, scratch_folder, swap_folder
from mumu_scoring.common.errors import MumuError, SubmissionError
from mumu_scoring.common.images import find_images
from mumu_scoring.common.outputs import FileKind, Output, claim_output
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.predictions import write_predictions
from mumu_scoring.rules import Rules
from mumu_scoring.submission.predicting import check_unreadable, finished_predictions
from mumu_scoring.version import __version__

logger = logging.getLogger(__name__)

_HEIF_SUFFIXES = (".heic", ".heif")
SUBMISSION_ZIP = FileKind("submission", lambda path: PACKAGE_MARKER in zip_names(path))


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
    """Predict, measure, pack and validate a run, or the folder that `export_onnx` made of one.

    `changes` are laid over the config's `predict` section. A stopped call goes on where it was. With
    `allow_unreadable`, such an image gets an empty prediction.
    """
    source, out, found = open_source(Path(run_folder), changes or {}), Path(out), find_images(Path(images))
    if not source.finished:
        logger.warning("%s is not finished. Packing its best step so far.", source.folder)
    progress = progress if join_processes().is_main_process else no_progress
    kind = SUBMISSION_ZIP if as_zip else PACKAGE_FOLDER
    output = Output(out.resolve(), kind)
    work = output.work_folder / digest_of(source.digest, __version__)
    package, journal = work / "package", work / "predictions"

    def start() -> None:
        stack.enter_context(claim_output(out, kind, [source.folder, images]))
        if not package.is_dir():
            with scratch_folder(package) as scratch:
                source.write(scratch)
                swap_folder(scratch, package)

    def finish() -> Packed:
        profile = _measure(package, [path for name, path in found.items() if name not in unreadable])
        write_readme(package, source.description, profile)
        if any(path.suffix.lower() in _HEIF_SUFFIXES for path in found.values()):
            write_requirements(package, ["pillow-heif"])
        _write_predictions(package, journal, found, profile)
        return Packed(out, len(found), profile, _publish(package, output, source.rules, list(found)))

    with ExitStack() as stack:
        on_main(start)
        unreadable = predict_missing(package / MODEL_FOLDER, found, journal, progress)
        check_unreadable(unreadable, len(found), allow_unreadable)
        gc.collect()
        torch.cuda.empty_cache()
        return on_main(finish)


def _measure(package: Path, images: list[Path]) -> Profile:
    try:
        return measure(package, images)
    except RunError as error:
        raise MumuError(f"The package could not be measured. Its predictions are kept. {error}") from error


def _write_predictions(package: Path, journal: Path, images: dict[str, Path], profile: Profile) -> None:
    finished = {each.image_id: each for each in finished_predictions(journal, images)}
    nothing = empty_result(read_settings(package / MODEL_FOLDER / SETTINGS_FILE))
    predictions = (finished.get(name) or as_prediction(name, nothing) for name in images)
    write_predictions(package / "predictions.json", declared_figures(profile), predictions)


def _publish(package: Path, output: Output, rules: Rules, image_ids: list[str]) -> str:
    def validate(path: Path) -> str:
        validation = mumu_scoring.validate_submission(path, image_ids=image_ids, rules=rules)
        if not validation.ok:
            raise SubmissionError(
                f"The submission would be rejected, so it was not written.\n{validation.report()}"
            )
        return validation.report()

    for compiled in list(package.rglob("__pycache__")):
        remove(compiled)
    if output.kind is PACKAGE_FOLDER:
        report = validate(package)
        output.publish(package)
        return report
    with output.replacing() as scratch:
        write_zip(scratch, files_in(package))
        return validate(scratch)
