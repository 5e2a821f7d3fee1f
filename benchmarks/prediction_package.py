"""The figures of a Florence-2-base submission, from a full-size model with random weights.

    python -m benchmarks.prediction_package

It runs `mumu train` for one step with the default config, then `mumu pack --zip` on one 640x480 image. Random
weights never end an answer, so each runs to its limit.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import measure_process, print_table
from benchmarks.prediction import random_florence
from mumu_scoring import read_submission
from mumu_scoring.split import Category, LabelledObject, Record, write_split_files


def _write_inputs(folder: Path) -> None:
    base = random_florence()
    base.network.half().save_pretrained(folder / "model")
    base.processor.save_pretrained(folder / "model")
    (folder / "split").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(pixels).resize((640, 480)).save(folder / "split" / "a.jpg")
    objects = [LabelledObject("horse", (10, 20, 300, 400))]
    record = Record("a", "a.jpg", 640, 480, objects=objects, captions=["A horse."])
    write_split_files(folder / "split", [Category("horse")], [record])


def main() -> None:
    mumu = [sys.executable, "-m", "mumu"]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        split, run, packed = folder / "split", folder / "run", folder / "submission.zip"
        _write_inputs(folder)
        one_step = [
            f"--set=train.{key}" for key in ("steps=1", "batch_size=1", "accumulation=1", "tasks.tags=0")
        ]
        cache = {"MUMU_CACHE": str(folder / "cache")}
        steps = {
            "train": measure_process(
                [*mumu, "train", "--model", folder / "model", "--data", split, "--out", run, *one_step], cache
            ),
            "pack": measure_process(
                [*mumu, "pack", "--run", run, "--images", split, "--out", packed, "--zip"], cache
            ),
        }
        print_table(
            ("Command", "Wall s", "CPU s", "Peak GB"),
            [(n, m.wall_s, m.cpu_s, m.peak_gb) for n, m in steps.items()],
        )
        info = read_submission(packed).model_info
        figures = [
            ("Parameters, M", info.parameters_m, 240),
            ("GFLOPs at 224 pixels", info.gflops_224, 25),
            ("Peak memory, GB", info.peak_memory_gb, 2.5),
            ("ZIP, MB", packed.stat().st_size / 1e6, 600),
        ]
        print_table(("Figure", "Measured", "Target"), figures)


if __name__ == "__main__":
    main()
