"""A model as a torch package and as ONNX exports: speed, the share of the score kept, size and memory.

    python -m benchmarks.mobile MODEL --split SPLIT [--images N] [--calibration DIR | --exports DIR ...]

Each package has a process with one thread. They take turns on each photo, so that the machine's load
affects all alike. Times are CPU times.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import print_table
from mumu_baseline import export_onnx, export_package
from mumu_baseline.loading import as_prediction
from mumu_scoring import prepare_reference, score_predictions
from mumu_scoring.common.images import find_images
from mumu_scoring.reference.stored import Reference
from mumu_scoring.rules import rules_with

_CIDER_ONLY = {"captioning": {"weights": {"cider": 1, "spice": 0, "clipscore": 0}}}
_TASKS = {"tagging": "A, tagging", "detection": "B, detection", "captioning": "C, by CIDEr alone"}
_PREDICT = """
import json, sys, time
from inference import UnifiedPredictor
predictor = UnifiedPredictor("model")
for path in sys.stdin:
    result = predictor.predict(json.loads(path))
    peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
    print(json.dumps([result, time.process_time(), int(peak.split()[1]) * 1024]), flush=True)
"""


class Answer(NamedTuple):
    result: dict[str, Any]
    clock_s: float
    peak_bytes: int


def _take_turns(packages: Sequence[Path], photos: Sequence[Path]) -> list[list[Answer]]:
    command = [sys.executable, "-B", "-c", _PREDICT]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    one_core = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

    def ask(process: Any, photo: Path) -> Answer:
        print(json.dumps(str(photo.resolve())), file=process.stdin, flush=True)
        return Answer(*json.loads(process.stdout.readline()))

    with ExitStack() as stack:
        processes = [
            stack.enter_context(subprocess.Popen(command, cwd=package, env=one_core, **pipes))
            for package in packages
        ]
        rounds = [[ask(process, photo) for process in processes] for photo in photos]
    return list(map(list, zip(*rounds, strict=True)))


def _column(
    package: Path, answers: list[Answer], ids: Sequence[str], reference: Reference
) -> dict[str, float]:
    scores = score_predictions(map(as_prediction, ids, (a.result for a in answers)), reference).scores
    tasks, clocks = [task for task in _TASKS if task in scores], [answer.clock_s for answer in answers]
    return {
        **{_TASKS[task]: scores[task] for task in tasks},
        "Score, before E": sum(getattr(reference.rules.weights, task) * scores[task] for task in tasks),
        "A photo (median), ms": 1000 * statistics.median(map(float.__sub__, clocks[1:], clocks)),
        "Size of model/, MB": sum(path.stat().st_size for path in (package / "model").rglob("*.*")) / 1e6,
        "Start to the first answer, s": clocks[0],
        "Peak memory, MB": answers[-1].peak_bytes / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="a run, a checkpoint, a submission, or starter")
    parser.add_argument("--split", type=Path, required=True)
    parser.add_argument("--images", type=int, help="how many to sample, by default all")
    parser.add_argument("--calibration", type=Path, help="images for int8, by default a run's training data")
    parser.add_argument("--exports", type=Path, nargs="+", help="measure these, and export nothing")
    arguments = parser.parse_args()
    paths = list(find_images(arguments.split).items())
    images = dict(random.Random(0).sample(paths, min(arguments.images or len(paths), len(paths))))
    with tempfile.TemporaryDirectory(prefix="mumu-mobile-") as scratch:
        out = Path(scratch)
        reference = prepare_reference(arguments.split, out / "reference", rules=rules_with(_CIDER_ONLY))
        exports = arguments.exports or [
            export_onnx(arguments.model, out / name, int8=name == "int8", images=arguments.calibration).path
            for name in ("float32", "int8")
        ]
        packages = [export_package(arguments.model, out / "torch"), *exports]
        answers = _take_turns(packages, list(images.values()))
        columns = [_column(*pair, list(images), reference) for pair in zip(packages, answers, strict=True)]
    rows = {row: [float(column[row]) for column in columns] for row in columns[0]}
    times, scores = rows["A photo (median), ms"], rows["Score, before E"]
    rows["Times as fast as torch"] = [times[0] / time for time in times]
    if scores[0]:
        rows["Score kept, %"] = [100 * score / scores[0] for score in scores]
    header = f"{len(images)} images", *(package.name for package in packages)
    print_table(header, [(row, *values) for row, values in rows.items()])


if __name__ == "__main__":
    main()
