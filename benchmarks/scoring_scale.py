"""`mumu score` at the private test's size against a tenth of it, or on the worst legal uploads."""

import argparse
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.measure import Measurement, measure_process, print_table
from benchmarks.workload import Workload
from mumu_scoring import Rules, load_rules, prepare_reference
from mumu_scoring.rules import rules_with

MUMU = (sys.executable, "-m", "mumu")
PLAIN = (
    "a young man in a red shirt rides his old bike down the busy street while two small dogs run behind him "
    "and a woman waves from her open door"
)
# The slowest to parse of the legal captions that an evolutionary search tried.
SLOWEST = (
    "*behind *street *the *and $out qux+ *dogs *her *busy *young *the *her *and *dogs *busy *woman *him "
    "that/that hit's close's open's cut's as's (put) hit's down's back's that's off's"
)


def random_clip_rules(folder: Path) -> Rules:
    """ViT-B/32 with seeded random weights, which takes as long as with OpenAI's."""
    import open_clip
    import torch

    torch.manual_seed(0)
    torch.save(open_clip.create_model(load_rules().captioning.clip.model).state_dict(), folder / "clip.pt")
    return rules_with({"captioning": {"clip": {"pretrained": str(folder / "clip.pt")}}})


def score(folder: Path, workload: Workload, rules: Rules | None) -> tuple[float, Measurement]:
    """Without `rules`, SPICE and CLIPScore are skipped."""
    split = workload.write_split(folder / "split")
    prepare_reference(split, folder / "reference", rules=rules, skip=() if rules else ("spice", "clipscore"))
    predictions = workload.write_submission(folder / "predictions.json")
    command = [*MUMU, "score", predictions, "--reference", folder / "reference", "--out", folder / "out"]
    return predictions.stat().st_size / 2**30, measure_process(command)


def _one_label(prediction: dict[str, Any], row: int) -> None:
    for detection in prediction["detections"]:
        detection["label"] = "kind 0"


def _different_labels(prediction: dict[str, Any], row: int) -> None:
    """As many as are allowed on 30,000 images."""
    for number, detection in enumerate(prediction["detections"][:66]):
        detection["label"] = f"{row} {number} ".ljust(200, "é")


def _unknown_keys(prediction: dict[str, Any], row: int) -> None:
    for detection in prediction["detections"]:
        detection |= {"a": 0, "b": 0, "c": 0}


def _captions_like(caption: str) -> Callable[[dict[str, Any], int], None]:
    """A number of its own keeps each caption from being parsed only once."""
    return lambda prediction, row: prediction.update(caption=f"{row} {caption.partition(' ')[2]}"[:300])


WORST_BOXES = {
    "300 boxes of one label": _one_label,
    "different labels": _different_labels,
    "unknown keys": _unknown_keys,
}
WORST_CAPTIONS = {"30 plain words": _captions_like(PLAIN), "the slowest captions": _captions_like(SLOWEST)}


def score_worst(folder: Path, images: int, *, with_spice: bool) -> Iterator[tuple[Any, ...]]:
    """With three categories, nearly every image has objects that the boxes of one label contest."""
    workload = Workload(images, 300, 3, captioned_every=3, distinct_references=50)
    skip = ("clipscore",) if with_spice else ("spice", "clipscore")
    prepare_reference(workload.write_split(folder / "split"), folder / "reference", skip=skip)
    usual, upload = workload.write_submission(folder / "usual.json"), folder / "upload.json"
    for name, change in {"usual": None, **(WORST_CAPTIONS if with_spice else WORST_BOXES)}.items():
        with usual.open("rb") as lines, upload.open("wb") as file:
            for row, line in enumerate(lines):
                if change and 0 < row <= images:
                    change(prediction := msgspec.json.decode(line.rstrip(b",\n")), row)
                    line = msgspec.json.encode(prediction) + b"," * (row < images)
                file.write(line)
        run = measure_process(
            [*MUMU, "score", upload, "--reference", folder / "reference", "--out", folder / "out"]
        )
        yield name, upload.stat().st_size / 2**30, run.wall_s, run.cpu_s, run.peak_gb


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
    parser.add_argument("--worst", choices=("boxes", "captions"), help="the worst uploads beside a usual one")
    arguments = parser.parse_args()
    header = ("Work", "Input GB", "Wall s", "CPU s", "Peak GB")
    if arguments.worst:
        with tempfile.TemporaryDirectory() as scratch:
            with_spice = arguments.worst == "captions"
            print_table(header, score_worst(Path(scratch), arguments.images, with_spice=with_spice))
        return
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
    print_table(header, rows)
    if not rules:
        print(f"10x the images took {rows[1][2] / rows[0][2]:.1f}x the time. Targets: 12x, and 4 GB.")


if __name__ == "__main__":
    main()
