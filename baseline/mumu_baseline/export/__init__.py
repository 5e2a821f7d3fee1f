"""From a checkpoint to a package of ONNX graphs that needs no torch, and that is checked against it."""

import json
import logging
import random
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from onnxruntime.tools.mobile_helpers import usability_checker

from mumu_baseline.checkpoint import Checkpoint, open_checkpoint
from mumu_baseline.export.graphs import write_onnx_model
from mumu_baseline.export.quantization import Int8Quantizer
from mumu_baseline.export.web import check_web_support, web_runtime_archive, write_page
from mumu_baseline.loading import LoadedModel, as_prediction, load_torch_model, report_untrained_tasks
from mumu_baseline.packing import write_package_files
from mumu_baseline.runs import MODEL_FOLDER
from mumu_baseline.runtime.images import UnreadableImageError
from mumu_baseline.runtime.predictor import ImageInput
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.images import find_images
from mumu_scoring.common.outputs import FolderKind, write_output
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.predictions import Prediction
from mumu_scoring.reproduction.similarity import compare_predictions

logger = logging.getLogger(__name__)

EXPORT_FOLDER = FolderKind("export")
USABILITY_FILE = "mobile_usability.txt"
_CHECKED_IMAGES, _CALIBRATION_IMAGES = 10, 16
_USABILITY_VERDICT = re.compile(r"Model should perform well with (.+) as is: (\w+)")


class Agreement(NamedTuple):
    """On how many images the export answers as the torch model does, by the rule of `mumu reproduce`."""

    images: int
    whole: int
    tags: int
    boxes: int
    captions: int
    similarity: float
    """The mean overlap of tags, boxes and captions' words, from 0 to 1."""


@dataclass(frozen=True)
class Exported:
    path: Path
    model_bytes: int
    agreement: Agreement
    usability: dict[str, dict[str, str]]
    """For each graph and accelerator, whether ONNX Runtime expects it to run well there: YES, MAYBE or NO."""

    def report(self) -> str:
        images, whole, tags, boxes, captions, similarity = self.agreement
        lines = [
            f"It agrees with the torch model on {whole} of {images} images: tags on {tags}, "
            f"captions on {captions}, and every box on {boxes}. The answers overlap by {similarity:.1%}.",
            f"Should it run well on a phone's accelerator? ONNX Runtime says (see {USABILITY_FILE}):",
        ]
        for graph, verdicts in self.usability.items():
            lines.append(f"  {graph}: " + ", ".join(f"{name} {verdicts[name].lower()}" for name in verdicts))
        return "\n".join(lines)


def export_onnx(
    run_folder: Path | str,
    out_folder: Path | str,
    *,
    int8: bool = False,
    web: bool = False,
    images: Path | str | None = None,
    changes: dict[str, Any] | None = None,
    progress: Progress = no_progress,
) -> Exported:
    """Export a run, a checkpoint or a submission. `changes` apply to the config's `predict` section.

    `images` is a folder or a split to calibrate and check on, by default a run's training data.
    """
    checkpoint, changes = open_checkpoint(run_folder), changes or {}
    if checkpoint.is_onnx:
        raise MumuError(f"{checkpoint.path} is an ONNX export already. Name its run or its torch submission.")
    if "precision" in changes:
        raise MumuError(
            "An export has float32 weights, or 8-bit ones with --int8. Leave out predict.precision."
        )
    sources, rules = _image_sources(checkpoint, images), checkpoint.rules.reproduction
    with write_output(out_folder, EXPORT_FOLDER, [checkpoint.path, *sources]) as folder:
        paths = [path for source in sources for path in find_images(source).values()]
        paths = random.Random(0).sample(paths, min(len(paths), _CHECKED_IMAGES + _CALIBRATION_IMAGES))
        checked = paths[:_CHECKED_IMAGES]
        # Not `for_inference`, whose faster layers cannot be traced.
        model = load_torch_model(checkpoint, changes | {"precision": "int8" if int8 else "float32"})
        loaded = LoadedModel(model.requires_grad_(False).eval())
        # The tags' prior takes small differences of large similarities.
        # A caption decoder from scratch is too small for rounding to save time.
        small = (weight for module in model.new_modules() for weight in module.parameters())
        quantizer = Int8Quantizer(model, exact=[*model.tag_head.buffers(), *small])
        report_untrained_tasks(model.settings, checkpoint.path)
        if web:
            check_web_support(model)
        web_runtime = web_runtime_archive() if web else None
        expected = _predict(loaded, checked, "Predicting with torch", progress)
        if int8:
            with quantizer.calibrating():
                _predict(loaded, paths[-_CALIBRATION_IMAGES:], "Calibrating", progress)
        write_onnx_model(model, quantizer.overrides() if int8 else {}, folder / MODEL_FOLDER, progress)
        write_package_files(folder, model.settings, checkpoint.provenance, onnx=True)
        if web_runtime:
            write_page(model, web_runtime, folder)
        progress("Checking", 0, 1)
        agreement = _compare(folder, checked, expected, rules.box_iou)
        usability = _check_usability(folder)
        progress("Checking", 1, 1)
        size = sum(path.stat().st_size for path in (folder / MODEL_FOLDER).iterdir())
    if not int8 and agreement.whole < rules.agreeing_images * agreement.images:
        logger.warning("The export differs from torch more than float32 explains. Compare their scores.")
    return Exported(Path(out_folder), size, agreement, usability)


def _image_sources(checkpoint: Checkpoint, images: Path | str | None) -> list[Path]:
    splits = checkpoint.run.splits if checkpoint.run else []
    if sources := [Path(images)] if images else [split for split in splits if split.is_dir()]:
        return sources
    reason = f"its data is no longer in {splits[0]}" if splits else "it names no training data"
    raise MumuError(f"Exporting {checkpoint.path} needs a few images, and {reason}. Name some with --images.")


def _predict(model: LoadedModel, paths: Sequence[Path], stage: str, progress: Progress) -> list[Prediction]:
    predictions = []
    for prediction in model.predictions({str(path): ImageInput(path) for path in paths}):
        if isinstance(prediction, UnreadableImageError):
            raise MumuError(str(prediction)) from prediction
        predictions.append(prediction)
        progress(stage, len(predictions), len(paths))
    return predictions


def _compare(package: Path, paths: Sequence[Path], expected: list[Prediction], box_iou: float) -> Agreement:
    """Run inference.py as its users will, in a process of its own."""
    command = [sys.executable, "-B", str(package / "inference.py"), *map(str, paths)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2][:500] or f"It ended with status {done.returncode}."
        raise MumuError(f"The exported model does not run, so it was not written. {cause}")
    actual = (as_prediction("", json.loads(line)) for line in done.stdout.splitlines())
    matches = [compare_predictions(*pair, box_iou) for pair in zip(expected, actual, strict=True)]
    parts = "agrees", "tags", "boxes", "captions", "similarity"
    whole, tags, boxes, captions, similarity = (sum(getattr(m, part) for m in matches) for part in parts)
    return Agreement(len(paths), whole, tags, boxes, captions, similarity / len(paths))


def _check_usability(package: Path) -> dict[str, dict[str, str]]:
    """For each graph, whether it should run well on NNAPI and on CoreML. The reasons go into a file."""
    verdicts = {}
    with (package / USABILITY_FILE).open("w+", encoding="utf-8") as file:
        report = logging.Logger("mobile usability", logging.INFO)
        report.addHandler(logging.StreamHandler(file))
        # That line holds the graph's absolute path.
        report.addFilter(lambda record: not record.getMessage().endswith("for usability with ORT Mobile."))
        for graph in sorted((package / MODEL_FOLDER).glob("*.onnx")):
            start = file.tell()
            report.info("# %s", graph.name)
            usability_checker.analyze_model(graph, logger=report)
            file.seek(start)
            verdicts[graph.name] = dict(_USABILITY_VERDICT.findall(file.read()))
    return verdicts
