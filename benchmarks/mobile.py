"""One run as a torch package, in ONNX and in ONNX int8: scores, size, time and memory.

    python -m benchmarks.mobile RUN --split SPLIT [--images 60]

Each package predicts the same sample of the split, in a process on one core. Times are CPU times.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import measure_process, print_table
from mumu_baseline import export_onnx, export_package
from mumu_baseline.loading import as_prediction
from mumu_scoring import prepare_reference, score_predictions
from mumu_scoring.common.images import find_images
from mumu_scoring.reference.stored import Reference
from mumu_scoring.rules import rules_with

_CIDER_ONLY = {"captioning": {"weights": {"cider": 1, "spice": 0, "clipscore": 0}}}
_PREDICT = """
import json, sys, time
sys.path.insert(0, sys.argv[1])
from inference import UnifiedPredictor
predictor, results, times = UnifiedPredictor(sys.argv[1] + "/model"), [], []
for path in sys.argv[2:]:
    results.append(predictor.predict(path))
    times.append(time.process_time())
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([results, times, int(peak.split()[1]) * 1024]))
"""


def _measure(package: Path, images: dict[str, Path], reference: Reference) -> dict[str, float]:
    command = [sys.executable, "-B", "-c", _PREDICT, package, *images.values()]
    one_core = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    results, times, peak = json.loads(measure_process(command, one_core).stdout)
    scores = score_predictions(map(as_prediction, images, results), reference).scores
    return {
        "A, tagging": scores["tagging"],
        "B, detection": scores["detection"],
        "C, by CIDEr alone": scores["captioning"],
        "Size of model/, MB": sum(path.stat().st_size for path in (package / "model").rglob("*.*")) / 1e6,
        "A photo (median), ms": 1000 * statistics.median(map(float.__sub__, times[1:], times)),
        "Start to the first answer, s": times[0],
        "Peak memory, MB": peak / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--split", type=Path, required=True)
    parser.add_argument("--images", type=int, default=60)
    arguments = parser.parse_args()
    paths = list(find_images(arguments.split).items())
    images = dict(random.Random(0).sample(paths, min(arguments.images, len(paths))))
    with tempfile.TemporaryDirectory(prefix="mumu-mobile-") as scratch:
        out = Path(scratch)
        reference = prepare_reference(arguments.split, out / "reference", rules=rules_with(_CIDER_ONLY))
        columns = {"torch": _measure(export_package(arguments.run, out / "torch"), images, reference)}
        for name, int8 in (("ONNX", False), ("ONNX int8", True)):
            exported = export_onnx(arguments.run, out / "onnx", int8=int8)
            print(f"{name}: {exported.report()}")
            columns[name] = _measure(exported.path, images, reference)
    rows = [(row, *(float(column[row]) for column in columns.values())) for row in columns["torch"]]
    print_table((f"{len(images)} images", *columns), rows)


if __name__ == "__main__":
    main()
