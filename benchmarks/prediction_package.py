"""The figures of a Florence-2-base submission, from a full-size model with random weights.

    python -m benchmarks.prediction_package

It runs `mumu train` for two steps with the default config, then `mumu pack --zip` on one 640x480 image.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import measure_process, print_table
from benchmarks.prediction import PHRASES, random_florence
from mumu_scoring import read_submission
from mumu_scoring.split import Category, LabelledObject, Record, write_split_files


def write_model(folder: Path) -> Path:
    base = random_florence()
    base.network.half().save_pretrained(folder)
    base.processor.save_pretrained(folder)
    return folder


def write_split(folder: Path) -> Path:
    """One generated image with a tag, eight boxes of three categories, and a caption."""
    folder.mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(pixels).resize((640, 480)).save(folder / "a.jpg")
    names = PHRASES.split(", ")
    objects = [LabelledObject(names[n % 3], (10 + 40 * n, 20 + 9 * n, 300 + 40 * n, 400)) for n in range(8)]
    tags = {"quality": ["quality_good"]}
    record = Record("a", "a.jpg", 640, 480, tags=tags, objects=objects, captions=["A man, a horse."])
    write_split_files(folder, list(map(Category, names)), [record])
    return folder


def main() -> None:
    mumu = [sys.executable, "-m", "mumu"]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model, split = write_model(folder / "model"), write_split(folder / "split")
        run, packed = folder / "run", folder / "submission.zip"
        two_steps = [
            f"--set=train.{key}" for key in ("steps=2", "batch_size=1", "accumulation=1", "tasks.tags=0")
        ]
        steps = {
            "train": measure_process(
                [*mumu, "train", "--model", model, "--data", split, "--out", run, *two_steps]
            ),
            "pack": measure_process(
                [*mumu, "pack", "--run", run, "--images", split, "--out", packed, "--zip"]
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
