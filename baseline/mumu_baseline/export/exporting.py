"""From a run to a folder of ONNX graphs that has been checked against it."""

import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from mumu_baseline.assembly import Assembly, load_trained
from mumu_baseline.config import changed_options
from mumu_baseline.export import web as page
from mumu_baseline.export.checking import Agreement, check_mobile_usability, compare_with_run
from mumu_baseline.export.code import write_code
from mumu_baseline.export.graphs import Graphs, check_exportable
from mumu_baseline.export.layers import Int8Layers, float_layers
from mumu_baseline.export.tracing import Swaps
from mumu_baseline.export.web_runtime import web_runtime_archive
from mumu_baseline.export.weights import write_graphs
from mumu_baseline.runs import Run, load_run
from mumu_baseline.runtime.images import UnreadableImageError
from mumu_baseline.runtime.loop import predict_paths
from mumu_baseline.runtime.onnx import GRAPHS_FILE
from mumu_baseline.runtime.onnx.backbone import TOKENIZER_FILE
from mumu_baseline.runtime.pipeline import Pipeline
from mumu_baseline.runtime.settings import SETTINGS_FILE
from mumu_baseline.submission.exporting import MODEL_FOLDER, describe_run, write_readme, write_training_config
from mumu_baseline.submission.sources import EXPORT_FILE, ExportInfo
from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.images import find_images
from mumu_scoring.common.outputs import FolderKind, write_output
from mumu_scoring.common.progress import Progress, no_progress

logger = logging.getLogger(__name__)

EXPORT_FOLDER = FolderKind("export")
USABILITY_FILE = "mobile_usability.txt"
_CHECKED_IMAGES = 10
_CALIBRATION_IMAGES = 16


@dataclass(frozen=True)
class Exported:
    path: Path
    model_bytes: int
    agreement: Agreement
    usability: dict[str, dict[str, str]]
    """For each graph and accelerator, whether ONNX Runtime expects it to run well there: YES, MAYBE or NO."""

    def report(self) -> str:
        found = self.agreement
        lines = [
            f"It agrees with the run on {found.whole} of {found.images} images: "
            f"tags on {found.tags}, captions on {found.captions}, and every box on {found.boxes}. "
            f"The answers overlap by {found.similarity:.1%}.",
            f"Should it run well on a phone's accelerator? ONNX Runtime says (see {USABILITY_FILE}):",
        ]
        for graph, verdicts in self.usability.items():
            lines.append(
                f"  {graph}: " + ", ".join(f"{name} {said.lower()}" for name, said in verdicts.items())
            )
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
    """Write a package that needs no torch. `changes` apply to the config's `predict` section.

    `images` is a folder or a split to calibrate and check on, in place of the run's training data.
    """
    run = load_run(run_folder)
    options = changed_options(run.config.predict, changes or {})
    if "precision" in (changes or {}):
        raise MumuError(
            "An export has float32 weights, or 8-bit ones with --int8. Leave out predict.precision."
        )
    sources = [Path(images)] if images else [split for split in run.splits if split.is_dir()]
    with write_output(out_folder, EXPORT_FOLDER, [run.folder, *sources]) as folder:
        checked, calibration = _choose_images(run, sources)
        if not run.info.finished:
            logger.warning("%s is not finished. Exporting its best step so far.", run.folder)
        assembly = load_trained(
            run, msgspec.structs.replace(options, precision="int8" if int8 else "float32")
        )
        check_exportable(assembly.model, assembly.settings)
        pipeline = Pipeline(assembly.model, assembly.settings)
        if web:
            page.check_fits_page(pipeline)
            page.write_page(pipeline, web_runtime_archive(), folder)
        expected = predict_all(pipeline, checked, "Predicting with the run", progress)
        swaps = _calibrated(pipeline, calibration, progress) if int8 else float_layers(assembly.model)
        model = folder / MODEL_FOLDER
        _write_model(assembly, swaps, model, progress)
        write_code(folder)
        write_training_config(folder, run, options)
        info = ExportInfo(rules=run.info.plan.rules, description=describe_run(run))
        write_json(folder / EXPORT_FILE, msgspec.to_builtins(info))
        write_readme(folder, info.description, None)
        progress("Checking", 0, 2)
        agreement = compare_with_run(folder, checked, expected, run.rules.reproduction.box_iou)
        progress("Checking", 1, 2)
        graphs = sorted(model.glob("*.onnx"))
        usability = check_mobile_usability(graphs, folder / USABILITY_FILE)
        progress("Checking", 2, 2)
        size = sum(path.stat().st_size for path in model.iterdir())
    if not int8 and agreement.whole < run.rules.reproduction.agreeing_images * agreement.images:
        logger.warning("The export differs from the run more than float32 explains. Compare their scores.")
    return Exported(Path(out_folder), size, agreement, usability)


def _choose_images(run: Run, sources: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Images to check on, and others to calibrate on, as far as there are enough."""
    if not sources:
        lack = f"its data is no longer in {run.info.data}" if run.info.data else "it has no training data"
        raise MumuError(f"Exporting {run.folder} needs a few images, and {lack}. Name some with --images.")
    paths = [path for source in sources for path in find_images(source).values()]
    chosen = random.Random(0).sample(paths, min(len(paths), _CHECKED_IMAGES + _CALIBRATION_IMAGES))
    return chosen[:_CHECKED_IMAGES], chosen[-_CALIBRATION_IMAGES:]


def predict_all(
    pipeline: Pipeline, images: Sequence[Path], stage: str, progress: Progress
) -> list[dict[str, Any]]:
    results = []
    try:
        for outcome in predict_paths(pipeline, images):
            results.append(outcome.result)
            progress(stage, len(results), len(images))
    except UnreadableImageError as error:
        raise MumuError(str(error)) from error
    return results


def _calibrated(pipeline: Pipeline, images: Sequence[Path], progress: Progress) -> Swaps:
    layers = Int8Layers(pipeline.model)
    with layers.calibrating():
        predict_all(pipeline, images, "Calibrating", progress)
    return layers.swaps()


def _write_model(assembly: Assembly, swaps: Swaps, folder: Path, progress: Progress) -> None:
    graphs = Graphs(assembly.model, assembly.settings, swaps)

    def traced() -> Iterator[Any]:
        progress("Tracing", 0, len(graphs))
        for done, graph in enumerate(graphs, start=1):
            yield graph
            progress("Tracing", done, len(graphs))

    folder.mkdir()
    write_graphs(traced(), folder)
    write_json(folder / GRAPHS_FILE, graphs.description())
    write_json(folder / SETTINGS_FILE, msgspec.to_builtins(assembly.settings))
    assembly.model.backbone.tokens.tokenizer.backend_tokenizer.save(str(folder / TOKENIZER_FILE))
