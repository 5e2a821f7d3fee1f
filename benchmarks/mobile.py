"""One run in torch, ONNX and ONNX int8: score, size, time and memory. A repeated call goes on where it was.

    python -m benchmarks.mobile RUN --split SPLIT --out DIR [--skip spice,clipscore]

The metrics that --skip names get the weight 0. Times are CPU times of a process on one core.
"""

import argparse
import json
import os
import statistics
import sys
from pathlib import Path

import msgspec

import mumu_scoring
from benchmarks.measure import measure_process, print_table
from mumu.console import show_notices, show_progress
from mumu_baseline import export_onnx, export_package
from mumu_baseline.assembly import load_trained
from mumu_baseline.evaluation.labelled import as_prediction
from mumu_baseline.export.exporting import predict_all
from mumu_baseline.runs import load_run
from mumu_baseline.runtime.pipeline import Pipeline
from mumu_baseline.runtime.predictor import Predictor
from mumu_ingestion import profile_package
from mumu_scoring import Prediction, Rules
from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.images import find_images
from mumu_scoring.common.progress import Progress
from mumu_scoring.reproduction.similarity import compare_predictions
from mumu_scoring.rules import load_rules, rules_with

_FORMS = {"torch": "torch", "onnx": "ONNX", "int8": "ONNX int8"}
_TIMED_PHOTOS = 11
_TIMING = """
import json, sys, time
sys.path.insert(0, sys.argv[1])
from inference import UnifiedPredictor
predictor, marks = UnifiedPredictor(sys.argv[1] + "/model"), []
for path in sys.argv[2:]:
    predictor.predict(path)
    marks.append(time.process_time())
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([marks, int(peak.split()[1]) * 1024]))
"""


def _export(run: Path, package: Path, progress: Progress) -> None:
    if package.name == "torch":
        export_package(run, package)
    else:
        print(export_onnx(run, package, int8=package.name == "int8", progress=progress).report())


def _predict(run: Path, package: Path, images: dict[str, Path], progress: Progress) -> list[Prediction]:
    if package.name == "torch":
        # From the run itself, as its package rounds the weights to float16.
        assembly = load_trained(load_run(run))
        pipeline = Pipeline(assembly.model, assembly.settings)
    else:
        pipeline = Predictor(package / "model").pipeline
    results = predict_all(pipeline, list(images.values()), f"Predicting with {package.name}", progress)
    return list(map(as_prediction, images, results))


def _costs(package: Path, photos: list[Path]) -> dict[str, float]:
    command = [sys.executable, "-B", "-c", _TIMING, package, *photos]
    marks, peak = json.loads(measure_process(command, {"OMP_NUM_THREADS": "1"}).stdout)
    profile = profile_package(package, photos[:1])
    return {
        "Parameters, M": profile.parameters_m,
        "GFLOPs at 224 pixels": profile.gflops_224,
        "Size of model/, MB": sum(path.stat().st_size for path in (package / "model").rglob("*.*")) / 1e6,
        "A photo, ms": 1000 * statistics.median(map(float.__sub__, marks[1:], marks)),
        "Start to the first answer, s": marks[0],
        "Peak memory, MB": peak / 1e6,
    }


def _rules(skip: list[str]) -> Rules:
    shares = msgspec.structs.asdict(load_rules().captioning.weights) | dict.fromkeys(skip, 0.0)
    return rules_with({"captioning": {"weights": {k: v / sum(shares.values()) for k, v in shares.items()}}})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path)
    parser.add_argument("--split", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--skip", default="", metavar="spice,clipscore")
    arguments = parser.parse_args()
    show_notices()
    out, images = arguments.out, find_images(arguments.split)
    rules, predictions = _rules(list(filter(None, arguments.skip.split(",")))), {}
    with show_progress() as progress:
        reference = mumu_scoring.prepare_reference(arguments.split, out / "reference", rules=rules)
        for form in _FORMS:
            package, stored = out / form, out / f"{form}.json"
            if not package.is_dir():
                _export(arguments.run, package, progress)
            if not stored.is_file():
                write_json(stored, msgspec.to_builtins(_predict(arguments.run, package, images, progress)))
            predictions[form] = msgspec.json.decode(stored.read_bytes(), type=list[Prediction])

    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    columns, weights = [], msgspec.structs.asdict(rules.weights)
    for form, own in predictions.items():
        scores = mumu_scoring.score_predictions(own, reference).scores
        pairs = zip(own, predictions["torch"], strict=True)
        alike = [compare_predictions(*pair, rules.reproduction.box_iou) for pair in pairs]
        columns.append(
            {"Final score before E": sum(share * scores[task] for task, share in weights.items())}
            | {task.capitalize(): scores[task] for task in weights}
            | {"Images that agree with torch, %": 100 * statistics.mean(each.agrees for each in alike)}
            | _costs(out / form, list(images.values())[:_TIMED_PHOTOS])
        )
    print(f"{len(images)} images")
    print_table(
        ("", *_FORMS.values(), "int8 of torch"),
        [
            (
                name,
                *(float(each[name]) for each in columns),
                f"{columns[2][name] / value:.1%}" if value else "",
            )
            for name, value in columns[0].items()
        ],
    )


if __name__ == "__main__":
    main()
