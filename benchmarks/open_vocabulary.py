"""Train all tasks on real photos, pack, and score the test photos. A repeated call goes on where it was.

    python -m benchmarks.open_vocabulary --out DIR [--config mobile] [--mechanisms captions,teacher]

--data holds images/, novel_categories.txt, and instances_NAME.json and captions_NAME.json for train,
validation and test. Degraded copies label quality. --scenes has a folder of photos for each scene.
"""

import argparse
import resource
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.box_head import print_recall, print_time
from benchmarks.measure import print_table
from mumu import cli
from mumu.ablation.mechanisms import choose_mechanisms
from mumu.ablation.study import Study
from mumu.console import show_notices, show_progress
from mumu.demo import demo_rules
from mumu_baseline.config import TrainConfig, load_config, parse_changes
from mumu_baseline.runs import load_run
from mumu_baseline.runtime.images import open_upright
from mumu_data.splitting.mentions import Mentions
from mumu_scoring.category_lists import read_category_list
from mumu_scoring.common.degradations import DEGRADATION_TAGS, degrade
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.outputs import FolderKind, write_output
from mumu_scoring.rules import rules_with
from mumu_scoring.split import Record, Split, load_split, write_split_files

_SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"
# For each split: the share of its photos that get a degraded copy, and its tenths of the scene photos.
_SHARES = {"train": (0.2, range(7)), "validation": (0.6, [7]), "test": (0.3, [8, 9])}
_COPY_MARK = "~"
_NOVEL_FILE = "novel_categories.txt"
_SPLIT = FolderKind("benchmark split")


def _imported(out: Path, *arguments: object) -> Split:
    if not out.is_dir():
        cli.run(["data", "import", *map(str, arguments), "--out", str(out)])
    return load_split(out)


def in_place(split: Split, record: Record) -> Record:
    return msgspec.structs.replace(record, image=str(split.image_path(record).resolve()))


def write_variant(split: Split, records: list[Record], folder: Path) -> Split:
    """A split like `split` with other records, unless an earlier call wrote it."""
    if not folder.is_dir():
        with write_output(folder, _SPLIT) as scratch:
            write_split_files(scratch, split.categories, records, split.info)
    return load_split(folder)


def _with_copies(photos: list[Record], share: float, folder: Path) -> Iterator[Record]:
    """A photo that gets a copy counts as good. The quality of the others is not checked."""
    rng = np.random.default_rng(0)
    chosen = rng.permutation(len(photos))[: round(share * len(photos))].tolist()
    faults = {row: DEGRADATION_TAGS[place % len(DEGRADATION_TAGS)] for place, row in enumerate(chosen)}
    for row, photo in enumerate(photos):
        if fault := faults.get(row):
            photo.tags = (photo.tags or {}) | {"quality": ["quality_good"]}
            name, copy = (
                f"{photo.image_id}{_COPY_MARK}{fault}",
                degrade(open_upright(photo.image)[0], fault, rng),
            )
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
    photos = [in_place(coco, record) for record in coco.records()]
    for photo in photos:
        photo.tags = photo.unchecked_tags = None
    share, tenths = _SHARES[name]
    own = [in_place(scenes, record) for row, record in enumerate(scenes.records()) if row % 10 in tenths]
    with write_output(folder / name, _SPLIT) as scratch:
        write_split_files(scratch, coco.categories, [*_with_copies(photos, share, scratch), *own], coco.info)
    return load_split(folder / name)


def print_without_novel_captions(study: Study, novel_file: Path) -> None:
    """Train the heads again, on a split that has no caption with a novel name."""
    folder, mentions = study.folder / "data" / "train-unmentioned", Mentions(read_category_list(novel_file))
    records = [in_place(study.training, record) for record in study.training.records()]
    for record in records:
        record.captions = [text for text in record.captions or () if not mentions.within(text)] or None
    scores = study.detection_after(write_variant(study.training, records, folder))
    rows = [[name, each.value, each.low, each.high] for name, each in scores.items()]
    print_table(["Without captions that mention a novel name", "Score", "From", "To"], rows)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--config", default="smolvlm-256m")
    parser.add_argument("--data", type=Path, default=_SHARED / "coco_open_vocabulary")
    parser.add_argument("--scenes", type=Path, default=_SHARED / "scene_folders")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as in `mumu train`")
    parser.add_argument("--mechanisms", default="none", help="as in `mumu ablate`")
    parser.add_argument("--skip", default="", metavar="spice,clipscore")
    parser.add_argument(
        "--drop-novel-captions",
        action="store_true",
        help="also train without captions that mention a novel name",
    )
    return parser.parse_args()


def main() -> None:
    arguments, start = parse_arguments(), time.perf_counter()
    show_notices()
    # The training split has its own degraded copies.
    undegraded = "train.degrade_share=0", f"train.cached_degradations={TrainConfig().cached_degradations}"
    config = load_config(arguments.config, changes=parse_changes([*undegraded, *arguments.set]))
    mechanisms, skip = (
        choose_mechanisms(config, arguments.mechanisms),
        tuple(filter(None, arguments.skip.split(","))),
    )
    changes, instead = ({}, []) if {"spice", "clipscore"} <= set(skip) else demo_rules()
    # The checks of the study come first: it refuses a folder that holds anything else.
    with show_progress() as progress, Study.claim(arguments.out, [arguments.data, arguments.scenes]):
        splits = [make_split(name, arguments) for name in _SHARES]
        study = Study(config, *splits, rules_with(changes), skip, arguments.out, progress, _original_of)
        print(study.write(study.run(mechanisms, untrained=False)), *instead, sep="\n")
        if "box" in config.heads:
            run = load_run(arguments.out / "run")
            print_recall(run, study.test)
            print_time(run, study.test)
            if arguments.drop_novel_captions:
                print_without_novel_captions(study, arguments.data / _NOVEL_FILE)
    usage = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    minutes, cpu = (
        (time.perf_counter() - start) / 60,
        sum(each.ru_utime + each.ru_stime for each in usage) / 60,
    )
    print(
        f"This call: {minutes:.0f} min, {cpu:.0f} min of CPU, {usage[0].ru_maxrss / 2**20:.1f} GB of memory."
    )
    print(f"The best and the worst photos are in {arguments.out / 'scores' / 'detailed_results.html'}.")


def _original_of(image_id: str) -> str:
    return image_id.partition(_COPY_MARK)[0]


if __name__ == "__main__":
    try:
        main()
    except MumuError as error:
        raise SystemExit(f"Error: {error}") from None
