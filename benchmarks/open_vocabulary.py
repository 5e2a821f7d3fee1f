"""Train all tasks on real photos, pack, and score the test photos. A repeated call resumes.

    python -m benchmarks.open_vocabulary --out DIR [--config owlvit] [--set KEY=VALUE]

--data holds images/, novel_categories.txt, and instances_NAME.json and captions_NAME.json for train,
validation and test. Degraded copies label quality. --tags has validation/ and test/, with a folder of photos
for each tag. The run `run` learns from none of those. `with-scenes` goes on with most of validation's scenes
and events. A base model that was not pretrained to detect also learns from `mumu label --boxes`.
"""

import argparse
import os
import resource
from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from operator import not_
from pathlib import Path
from zipfile import ZipFile

import msgspec
import numpy as np

from mumu import cli
from mumu.console import say, show_notices
from mumu_baseline.building import find_base_model, model_class
from mumu_baseline.checkpoint import load_run
from mumu_baseline.config import TrainConfig, load_config, parse_changes
from mumu_baseline.runtime.images import load_image
from mumu_baseline.starter import STARTER, store_starter
from mumu_scoring.common.degradations import DEGRADATION_TAGS, degrade
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.outputs import FolderKind, write_output
from mumu_scoring.split import Record, Split, load_split, write_split_files

_SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"
# The share of each split's photos that get a degraded copy.
_COPIED = {"train": 0.2, "validation": 0.4, "test": 0.16}
_GOOD_TEST_PHOTOS = 8
_SCENE_TRAINING = (
    "train.steps=300",
    "train.tasks.detect=0",
    "train.tasks.caption=0",
    "train.captions_per_image=1",
)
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


def _coco(name: str, arguments: argparse.Namespace) -> Split:
    data = arguments.data
    files = ["--instances", data / f"instances_{name}.json", "--captions", data / f"captions_{name}.json"]
    marks = ["--novel", data / _NOVEL_FILE] * (name != "train")
    return _imported(
        arguments.out / "data" / f"coco-{name}", "coco", "--images", data / "images", *files, *marks
    )


def _needs_teacher(arguments: argparse.Namespace) -> bool:
    base = find_base_model(load_config(arguments.config, changes=parse_changes(arguments.set)))
    family = base and model_class(base)
    return family is not None and not family.is_detector and "detect" not in family.pretrained_tasks


def make_splits(arguments: argparse.Namespace) -> dict[str, Path]:
    folder = arguments.out / "data"
    coco = {name: _coco(name, arguments) for name in _COPIED}
    if _needs_teacher(arguments):
        if not (labelled := folder / "labelled-train").is_dir():
            _run_timed("label", coco["train"].folder, "--boxes", "--out", labelled)
        coco["train"] = load_split(labelled)
    tags = {
        name: _imported(folder / f"tags-{name}", "folders", "--images", arguments.tags / name)
        for name in ("validation", "test")
    }
    tagged = [_in_place(tags["validation"], record) for record in tags["validation"].records()]
    # Never the quality photos: a model would learn their sources.
    is_taught = [bool(row % 4) and "quality" not in (record.tags or {}) for row, record in enumerate(tagged)]

    def photos(name: str) -> list[Record]:
        records = (_in_place(coco[name], record) for record in coco[name].records())
        return [msgspec.structs.replace(record, tags=None, unchecked_tags=None) for record in records]

    def with_copies(name: str, scratch: Path) -> list[Record]:
        return list(_with_copies(photos(name), _COPIED[name], scratch))

    def degraded(scratch: Path) -> list[Record]:
        records = [record for record in with_copies("test", scratch) if record.tags]
        good = [Record(r.image_id, r.image, r.width, r.height, tags=r.tags) for r in records if r.captions]
        return [record for record in records if not record.captions] + good[:_GOOD_TEST_PHOTOS]

    recipes: dict[str, tuple[Split, Callable[[Path], Iterable[Record]]]] = {
        "train": (coco["train"], lambda scratch: with_copies("train", scratch)),
        "validation": (coco["validation"], lambda scratch: with_copies("validation", scratch) + tagged),
        "scenes": (tags["validation"], lambda _: compress(tagged, is_taught)),
        "other-validation": (
            coco["validation"],
            lambda scratch: [*with_copies("validation", scratch), *compress(tagged, map(not_, is_taught))],
        ),
        "test": (coco["test"], lambda _: photos("test")),
        "degraded-test": (tags["test"], degraded),
    }
    for name, (like, records) in recipes.items():
        if not (folder / name).is_dir():
            with write_output(folder / name, _SPLIT) as scratch:
                write_split_files(scratch, like.categories, records(scratch), like.info)
    return {name: folder / name for name in (*recipes, "tags-test")}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--config", default="owlvit")
    parser.add_argument("--data", type=Path, default=_SHARED / "coco_open_vocabulary")
    parser.add_argument("--tags", type=Path, default=_SHARED / "tag_photos")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as in `mumu train`")
    parser.add_argument(
        "--starter", action="store_true", help="make the run MUMU's `starter`, and score that"
    )
    parser.add_argument("--skip", default="", metavar="spice,clipscore")
    return parser.parse_args()


def _run_timed(command: str, *arguments: object) -> None:
    start = sum(os.times()[:4])
    cli.run([command, *map(str, arguments)])
    say(f"{command}: {(sum(os.times()[:4]) - start) / 60:.1f} CPU minutes in this call.")


def main() -> None:
    arguments = parse_arguments()
    show_notices()
    splits, out = make_splits(arguments), arguments.out
    run, with_scenes, submission = out / "run", out / "with-scenes", out / "submission.zip"
    # The training split has its own degraded copies.
    undegraded = "train.degrade_share=0", f"train.cached_degradations={TrainConfig().cached_degradations}"
    changes = [f"--set={change}" for change in (*undegraded, *arguments.set)]
    data = "--data", splits["train"], "--validation", splits["validation"]
    _run_timed("train", "--config", arguments.config, *changes, *data, "--out", run)
    model: Path | str = run
    if arguments.starter:
        store_starter(load_run(run))
        model = STARTER
    changes = [f"--set={change}" for change in (*_SCENE_TRAINING, *arguments.set)]
    data = "--data", splits["train"], "--data", splits["scenes"], "--validation", splits["other-validation"]
    _run_timed("train", "--init", model, *changes, *data, "--out", with_scenes)
    if not submission.is_file() or submission.stat().st_mtime < (run / "run.json").stat().st_mtime:
        _run_timed("pack", "--run", model, "--images", splits["test"], "--out", submission)
    with ZipFile(submission) as archive:
        predictions = archive.extract("predictions.json", out)
    _run_timed(
        "evaluate", predictions, "--data", splits["test"], "--out", out / "report", "--skip", arguments.skip
    )
    for name, models in (("tags-test", (model, with_scenes)), ("degraded-test", (model,))):
        _run_timed("evaluate", *models, "--data", splits[name], "--out", out / f"report-{name}")
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    say(f"This call: {sum(os.times()[:4]) / 60:.1f} CPU minutes, {memory:.1f} GB of memory.")


if __name__ == "__main__":
    try:
        main()
    except MumuError as error:
        raise SystemExit(f"Error: {error}") from None
