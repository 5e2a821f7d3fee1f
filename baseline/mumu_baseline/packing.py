"""From a checkpoint to a package that works offline and without MUMU, and on to a validated submission."""

import importlib.metadata
import logging
import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from accelerate.utils import gather_object

import mumu_scoring
from mumu_baseline.checkpoint import Checkpoint, open_checkpoint, package_code
from mumu_baseline.devices import distributed_state, free_memory, on_main, unusable_gpu
from mumu_baseline.loading import LoadedModel, as_prediction, load_torch_model, report_untrained_tasks
from mumu_baseline.migrate import first_release_files
from mumu_baseline.profiling import declared_figures, measure
from mumu_baseline.readme import write_readme
from mumu_baseline.runs import MODEL_FOLDER, PACKAGE_MARKER, Provenance, digest_of
from mumu_baseline.runtime.images import ImageGeometry, UnreadableImageError
from mumu_baseline.runtime.postprocessing import Postprocessor, RawOutput
from mumu_baseline.runtime.predictor import ImageInput, load_model
from mumu_baseline.runtime.settings import SETTINGS_FILE, Settings, read_settings
from mumu_ingestion.errors import RunError
from mumu_ingestion.profiling import Profile
from mumu_scoring.common.archives import files_in, write_zip, zip_names
from mumu_scoring.common.atomic import remove, scratch_folder, swap_folder, write_text
from mumu_scoring.common.codabench_worker import storage_name_problem
from mumu_scoring.common.errors import MumuError, SubmissionError
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.common.images import find_images
from mumu_scoring.common.outputs import FileKind, FolderKind, Output, claim_output, write_output
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.predictions import write_predictions
from mumu_scoring.rules import Rules
from mumu_scoring.submission.predicting import (
    check_unreadable,
    finished_predictions,
    missing_images,
    recording_predictions,
)

logger = logging.getLogger(__name__)

PACKAGE_FOLDER = FolderKind("submission", first_release_files)
SUBMISSION_ZIP = FileKind("submission", lambda path: PACKAGE_MARKER in zip_names(path))
_REQUIREMENTS = ("lemminflect", "msgspec", "numpy", "pillow", "pillow-heif", "pyyaml", "regex", "tokenizers")
_TORCH_REQUIREMENTS = ("safetensors", "torch", "transformers")


@dataclass(frozen=True)
class Packed:
    path: Path
    images: int
    profile: Profile
    report: str
    """What the validator says."""


def export_package(
    run_folder: Path | str, out_folder: Path | str, *, changes: dict[str, Any] | None = None
) -> Path:
    """Write a submission folder without predictions. `changes` apply to the config's `predict` section."""
    checkpoint = open_checkpoint(run_folder)
    with write_output(out_folder, PACKAGE_FOLDER, [checkpoint.path]) as folder:
        write_package(checkpoint, changes, folder)
    return Path(out_folder)


def write_package(checkpoint: Checkpoint, changes: dict[str, Any] | None, folder: Path) -> None:
    """Fill an empty folder: the checkpoint in half precision, or its ONNX graphs, and this MUMU's code."""
    if checkpoint.is_onnx:
        if changes:
            raise MumuError(
                f"{checkpoint.path} is an export, whose options are fixed. Give them to `mumu export`."
            )
        shutil.copytree(checkpoint.folder, folder / MODEL_FOLDER)
        write_package_files(folder, checkpoint.settings, checkpoint.provenance, onnx=True)
        return
    model = load_torch_model(checkpoint, changes)
    # float16 keeps more digits of the merged weights than bfloat16, but has less range.
    tensors = (
        tensor for tensor in model.state_dict().values() if tensor.is_floating_point() and tensor.numel()
    )
    fits = all(tensor.abs().max() <= torch.finfo(torch.float16).max for tensor in tensors)
    model.to(torch.float16 if fits else torch.bfloat16).save(folder / MODEL_FOLDER)
    write_package_files(folder, model.settings, checkpoint.provenance, requirements=model.requirements)


def write_package_files(
    folder: Path,
    settings: Settings,
    provenance: Provenance,
    *,
    onnx: bool = False,
    requirements: Iterable[str] = (),
) -> None:
    """All of a package but its weights and settings."""
    for name, source in package_code(onnx=onnx).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)
    needed = {*_REQUIREMENTS, *(("onnxruntime",) if onnx else _TORCH_REQUIREMENTS), *requirements}
    # A local version such as +cpu exists only on one index.
    pins = (f"{name}=={importlib.metadata.version(name).partition('+')[0]}\n" for name in sorted(needed))
    write_text(folder / "requirements.txt", "".join(pins))
    provenance.save(folder / MODEL_FOLDER)
    if provenance.config:
        (folder / "training.yaml").write_bytes(
            msgspec.yaml.encode(provenance.config | {"predict": settings.predict})
        )
    write_readme(folder, settings, provenance, None)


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
    """Predict, measure, pack and validate a run, an export or an earlier submission.

    `changes` are laid over the config's `predict` section. A stopped call resumes. With `allow_unreadable`,
    such an image gets an empty prediction.
    """
    checkpoint, out, paths = open_checkpoint(run_folder), Path(out), find_images(Path(images))
    if as_zip and (problem := storage_name_problem(out.name)):
        raise MumuError(problem)
    progress = progress if distributed_state().is_main_process else no_progress
    output = Output(out.resolve(), SUBMISSION_ZIP if as_zip else PACKAGE_FOLDER)
    code = list(map(fingerprint, package_code().values()))
    work = output.work_folder / digest_of(checkpoint.fingerprint, changes or {}, code)
    package, journal = work / "package", work / "predictions"

    def start() -> Settings:
        stack.enter_context(claim_output(out, output.kind, [checkpoint.path, images]))
        if not package.is_dir():
            with scratch_folder(package) as scratch:
                write_package(checkpoint, changes, scratch)
                swap_folder(scratch, package)
        report_untrained_tasks(
            settings := read_settings(package / MODEL_FOLDER / SETTINGS_FILE), checkpoint.path
        )
        return settings

    def finish() -> Packed:
        try:
            profile = measure(package, [path for name, path in paths.items() if name not in unreadable])
        except RunError as error:
            raise MumuError(
                f"The package could not be measured. Its predictions are kept. {error}"
            ) from error
        write_readme(package, settings, checkpoint.provenance, profile)
        finished = {prediction.image_id: prediction for prediction in finished_predictions(journal, paths)}
        empty = Postprocessor(settings)(RawOutput(ImageGeometry(1, 1)))
        predictions = (finished.get(name) or as_prediction(name, empty) for name in paths)
        write_predictions(package / "predictions.json", declared_figures(profile), predictions)
        return Packed(out, len(paths), profile, _publish(package, output, checkpoint.rules, list(paths)))

    with ExitStack() as stack:
        settings = on_main(start)
        unreadable = _predict_missing(package / MODEL_FOLDER, settings, paths, journal, progress)
        check_unreadable(unreadable, len(paths), allow_unreadable)
        free_memory()
        return on_main(finish)


def _predict_missing(
    folder: Path, settings: Settings, images: Mapping[str, Path], journal: Path, progress: Progress
) -> list[str]:
    """Each process adds its share of the missing predictions to the journal. Returns the unreadable ids."""
    state, unreadable = distributed_state(), []
    missing = on_main(lambda: list(missing_images(journal, images)))
    if local := missing[state.process_index :: state.num_processes]:
        if state.is_main_process and (problem := unusable_gpu()):
            logger.warning("%s", problem)
        model = LoadedModel(load_model(folder, settings, state.device))
        predictions = model.predictions({name: ImageInput(images[name]) for name in local})
        with recording_predictions(journal, images) as record:
            for done, (name, prediction) in enumerate(zip(local, predictions, strict=True), start=1):
                if isinstance(prediction, UnreadableImageError):
                    logger.warning("%s", prediction)
                    unreadable.append(name)
                else:
                    record(prediction)
                progress(
                    "Predicting", len(images) - max(0, len(missing) - done * state.num_processes), len(images)
                )
    return sorted(gather_object(unreadable))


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
