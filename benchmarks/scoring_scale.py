"""`mumu score` at the private test's size, against a tenth of it in the same run."""

import argparse
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.measure import Measurement, measure_process, print_table
from benchmarks.workload import Workload
from mumu_scoring import Rules, load_rules, prepare_reference
from mumu_scoring.captions import clipscore
from mumu_scoring.rules import rules_with

MUMU = (sys.executable, "-m", "mumu")


def random_clip_rules(folder: Path) -> Rules:
    """ViT-B/32 with seeded random weights, which takes as long as with OpenAI's."""
    import open_clip
    import torch

    torch.manual_seed(0)
    torch.save(open_clip.create_model(load_rules().captioning.clip.model).state_dict(), folder / "clip.pt")
    return rules_with({"captioning": {"clip": {"pretrained": str(folder / "clip.pt")}}})


def score(folder: Path, workload: Workload, rules: Rules | None) -> tuple[float, Measurement]:
    """Without `rules`, SPICE and CLIPScore are skipped."""
    embed = clipscore.image_embeddings

    def embed_each_file_once(images: Any, *arguments: Any) -> np.ndarray:
        distinct = {image.path: image for image in images}
        embeddings = dict(zip(distinct, embed(list(distinct.values()), *arguments), strict=True))
        return np.stack([embeddings[image.path] for image in images])

    split = workload.write_split(folder / "split")
    with mock.patch.object(clipscore, "image_embeddings", embed_each_file_once):
        prepare_reference(
            split, folder / "reference", rules=rules, skip=() if rules else ("spice", "clipscore")
        )
    predictions = workload.write_submission(folder / "predictions.json")
    command = [*MUMU, "score", predictions, "--reference", folder / "reference", "--out", folder / "out"]
    return predictions.stat().st_size / 2**30, measure_process(command)


def validate_large_zip(folder: Path, weights_mb: int) -> Measurement:
    predictions = Workload(100, 100, 365).write_submission(folder / "small.json")
    with zipfile.ZipFile(folder / "large.zip", "w") as archive:
        archive.write(predictions, "predictions.json")
        for name in ("model/config.yaml", "inference.py", "requirements.txt", "README.md"):
            archive.writestr(name, "")
        with archive.open("model/weights.safetensors", "w", force_zip64=True) as weights:
            weights.writelines(bytes(2**20) for _ in range(weights_mb))
    return measure_process([*MUMU, "validate", folder / "large.zip"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=30_000)
    parser.add_argument("--all-metrics", action="store_true", help="one run with SPICE and CLIPScore too")
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rules = random_clip_rules(folder) if arguments.all_metrics else None
        for images in [arguments.images] if rules else [arguments.images // 10, arguments.images]:
            workload = Workload(images, 300, 1203, captioned_every=3, distinct_references=500)
            size, run = score(folder / str(images), workload, rules)
            rows.append((f"score {images:,} x 300", size, run.wall_s, run.cpu_s, run.peak_gb))
        if not rules:
            run = validate_large_zip(folder, 2048)
            rows.append(("validate a ZIP", 2.0, run.wall_s, run.cpu_s, run.peak_gb))
    print_table(("Work", "Input GB", "Wall s", "CPU s", "Peak GB"), rows)
    if not rules:
        print(f"10x the images took {rows[1][2] / rows[0][2]:.1f}x the time. Targets: 12x, and 4 GB.")


if __name__ == "__main__":
    main()
