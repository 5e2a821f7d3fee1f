"""Train all tasks on real photos, pack, and score the test photos. A repeated call resumes.

    python -m benchmarks.open_vocabulary --out DIR [--config mobile] [--set KEY=VALUE]

--data holds images/, novel_categories.txt, and instances_NAME.json and captions_NAME.json for train,
validation and test. Degraded copies label quality. --scenes has a folder of photos for each scene.
"""

import argparse
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from mumu import cli
from mumu.console import say, show_notices
from mumu_baseline.config import TrainConfig
from mumu_baseline.runtime.images import load_image
from mumu_scoring.common.degradations import DEGRADATION_TAGS, degrade
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.outputs import FolderKind, write_output
from mumu_scoring.split import Record, Split, load_split, write_split_files

_SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"
# For each split: the share of its photos that get a degraded copy, and its tenths of the scene photos.
_SHARES = {"train": (0.2, range(7)), "validation": (0.6, [7]), "test": (0.3, [8, 9])}
_NOVEL_FILE = "novel_categories.txt"
_SPLIT = FolderKind("benchmark split")


def _imported(out: Path, *arguments: object) -> Split:
    if not out.is_dir():
        cli.run(["data", "import", *map(str, arguments), "--out", str(out)])
    return load_split(out)


def _in_place(split: Split, record: Record) -> Record:
    return msgspec.structs.replace(record, image=str(split.image_path(record).resolve()))


def _with_copies(photos: list[Record], share: float, folder: Path) -> Iterator[Record]:
    """A photo that gets a copy counts as good. The quality of the others is not checked."""
    rng = np.random.default_rng(0)
    chosen = rng.permutation(len(photos))[: round(share * len(photos))].tolist()
    faults = {row: DEGRADATION_TAGS[place % len(DEGRADATION_TAGS)] for place, row in enumerate(chosen)}
    for row, photo in enumerate(photos):
        if fault := faults.get(row):
            photo.tags = (photo.tags or {}) | {"quality": ["quality_good"]}
            name, copy = f"{photo.image_id}~{fault}", degrade(load_image(photo.image)[0], fault, rng)
            copy.save(folder / f"{name}.jpg", quality=95)
            yield Record(name, f"{name}.jpg", *copy.size, tags={"quality": [fault]}, source="copies")
        yield photo


def make_split(name: str, arguments: argparse.Namespace) -> Split:
    data, folder = arguments.data, arguments.out / "data"
    if (folder / name).is_dir():
        return load_split(folder / name)
    files = ["--instances", data / f"instances_{name}.json", "--captions", data / f"captions_{name}.json"]
    marks = ["--novel", data / _NOVEL_FILE] * (name != "train")
    coco = _imported(folder / f"coco-{name}", "coco", "--images", data / "images", *files, *marks)
    scenes = _imported(folder / "scenes", "folders", "--images", arguments.scenes)
    photos = [_in_place(coco, record) for record in coco.records()]
    for photo in photos:
        photo.tags = photo.unchecked_tags = None
    share, tenths = _SHARES[name]
    scene_photos = [
        _in_place(scenes, record) for row, record in enumerate(scenes.records()) if row % 10 in tenths
    ]
    with write_output(folder / name, _SPLIT) as scratch:
        records = [*_with_copies(photos, share, scratch), *scene_photos]
        write_split_files(scratch, coco.categories, records, coco.info)
    return load_split(folder / name)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--config", default="smolvlm-256m")
    parser.add_argument("--data", type=Path, default=_SHARED / "coco_open_vocabulary")
    parser.add_argument("--scenes", type=Path, default=_SHARED / "scene_folders")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as in `mumu train`")
    parser.add_argument("--skip", default="", metavar="spice,clipscore")
    return parser.parse_args()


def _run_timed(command: str, *arguments: object) -> None:
    start = sum(os.times()[:4])
    cli.run([command, *map(str, arguments)])
    say(f"{command}: {(sum(os.times()[:4]) - start) / 60:.1f} CPU minutes in this call.")


def main() -> None:
    arguments = parse_arguments()
    show_notices()
    training, validation, test = (make_split(name, arguments).folder for name in _SHARES)
    run, submission, report = (arguments.out / name for name in ("run", "submission", "report"))
    # The training split has its own degraded copies.
    undegraded = "train.degrade_share=0", f"train.cached_degradations={TrainConfig().cached_degradations}"
    config = "--config", arguments.config, *(f"--set={change}" for change in (*undegraded, *arguments.set))
    _run_timed("train", *config, "--data", training, "--validation", validation, "--out", run)
    predictions = submission / "predictions.json"
    if not predictions.is_file() or predictions.stat().st_mtime < (run / "run.json").stat().st_mtime:
        _run_timed("pack", "--run", run, "--images", test, "--out", submission)
    _run_timed("evaluate", predictions, "--data", test, "--out", report, "--skip", arguments.skip)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    say(f"This call: {sum(os.times()[:4]) / 60:.1f} CPU minutes, {memory:.1f} GB of memory.")


if __name__ == "__main__":
    try:
        main()
    except MumuError as error:
        raise SystemExit(f"Error: {error}") from None
