"""SPICE against the stock jar with a cold cache, on COCO val2014 captions.

python -m benchmarks.spice [--images 200] [--candidate-words 22 30] [--no-stock]
"""

import argparse
import json
import random
import sys
import tempfile
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.measure import Measurement, measure_process, print_table
from mumu_scoring.captions import CaptionedImage, prepare_captions, ptb, score_captions, spice
from mumu_scoring.captions.audit import stock_tokens
from mumu_scoring.captions.jars import spice_jars
from mumu_scoring.captions.watch import Watch
from mumu_scoring.rules import load_rules

SKIP = ("clipscore",)
# What the stock wrapper passes, and the modules that its cache needs opened on Java 17.
STOCK_FLAGS = ("-subset", "-silent")
OPENED = ("lang", "math", "net", "text", "util", "util.concurrent")


def coco_captions() -> list[list[str]]:
    """The captions of each val2014 image (COCO Consortium, CC BY 4.0), which SPICE's jar happens to hold."""
    jar = next(path for path in spice_jars() if path.name.startswith("spice"))
    with zipfile.ZipFile(jar) as archive:
        annotations = json.loads(archive.read("coco/annotations/captions_val2014.json"))["annotations"]
    by_image = defaultdict(list)
    for annotation in annotations:
        by_image[annotation["image_id"]].append(" ".join(annotation["caption"].split()))
    return list(by_image.values())


def make_input(images: int, words: tuple[int, int], references: int) -> list[tuple[str, list[str]]]:
    """Distinct candidates of the wanted lengths, each with references from its own image and the next."""
    groups = coco_captions()
    random.Random(0).shuffle(groups)
    items: dict[str, list[str]] = {}
    for group, following in zip(groups[::2], groups[1::2], strict=False):
        fitting = [caption for caption in group if words[0] <= len(caption.split()) <= words[1]]
        # COCO has few long captions, so two are joined where none is long enough.
        joined = f"{group[0].rstrip('.')} and {group[1].lower()}"
        if fitting or words[0] <= len(joined.split()) <= words[1]:
            candidate = fitting[0] if fitting else joined
            items[candidate] = [caption for caption in group + following if caption != candidate][:references]
    if len(items) < images:
        sys.exit(f"Only {len(items):,} candidates have {words[0]} to {words[1]} words.")
    return list(items.items())[:images]


def run_stage(stage: str, folder: Path) -> None:
    items = json.loads((folder / "input.json").read_text())
    rules = load_rules().captioning
    if stage == "prepare":
        images = [CaptionedImage(str(row), folder, references) for row, (_, references) in enumerate(items)]
        prepare_captions(images, folder / "reference", rules, skip=SKIP)
    else:
        candidates = {row: candidate for row, (candidate, _) in enumerate(items)}
        scores = score_captions(candidates, folder / "reference", rules, skip=SKIP)
        print(json.dumps(scores.per_image["spice"].tolist()))


def run_stock(items: list[tuple[str, list[str]]], folder: Path) -> tuple[Measurement, list[float]]:
    """The stock wrapper's call. Tokenizing, which ours includes, is not counted against it."""
    candidates, references = stock_tokens([item[0] for item in items], [item[1] for item in items], Watch())
    pairs = enumerate(zip(candidates, references, strict=True))
    source, result, cache = folder / "stock.json", folder / "stock_scores.json", folder / "cache"
    source.write_text(
        json.dumps([{"image_id": row, "test": test, "refs": refs} for row, (test, refs) in pairs])
    )
    cache.mkdir()
    java, *arguments = spice.driver_command(Watch(), stock=True)
    opens = [f"--add-opens=java.base/java.{package}=ALL-UNNAMED" for package in OPENED]
    command = [java, "-Xmx8G", *opens, *arguments, result, source, "-cache", cache, *STOCK_FLAGS]
    measured = measure_process(command)
    return measured, [item["scores"]["All"]["f"] for item in json.loads(result.read_text())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--references", type=int, default=5, help="for each image")
    parser.add_argument("--candidate-words", type=int, nargs=2, default=(1, 30), metavar=("LEAST", "MOST"))
    parser.add_argument("--no-stock", action="store_true", help="time MUMU alone")
    parser.add_argument("--stage", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.stage:
        return run_stage(options.stage[0], Path(options.stage[1]))

    spice.install(Watch())
    ptb.tokenize(["Compile before the clock starts."], Watch())
    items = make_input(options.images, options.candidate_words, options.references)
    print(
        f"{len(items):,} distinct candidates of {np.mean([len(item[0].split()) for item in items]):.1f} words"
    )
    with tempfile.TemporaryDirectory() as name:
        Path(name, "input.json").write_text(json.dumps(items))
        prepare, score = (
            measure_process([sys.executable, "-m", "benchmarks.spice", "--stage", stage, name])
            for stage in ("prepare", "score")
        )
        stock, expected = (None, []) if options.no_stock else run_stock(items, Path(name))
    both = Measurement(
        prepare.wall_s + score.wall_s, prepare.cpu_s + score.cpu_s, max(prepare.peak_gb, score.peak_gb), ""
    )
    print_comparison({"prepare": prepare, "score": score, "prepare + score": both}, stock)
    if stock:
        equal = np.isclose(json.loads(score.stdout), expected, rtol=0, atol=1e-12)
        print(f"{equal.sum():,} of {len(equal):,} scores equal the stock jar's")
        # The stock jar's own scores vary a little from run to run.
        if equal.mean() < 0.99:
            sys.exit("The scores disagree.")
    return None


def print_comparison(ours: dict[str, Measurement], stock: Measurement | None) -> None:
    rows = [
        [name, run.wall_s, run.cpu_s, run.peak_gb]
        + ([stock.wall_s / run.wall_s, stock.cpu_s / run.cpu_s] if stock else ["", ""])
        for name, run in (({"stock": stock} if stock else {}) | ours).items()
    ]
    print_table(["Run", "Wall s", "CPU s", "Peak GB", "Ratio, wall", "Ratio, CPU"], rows)


if __name__ == "__main__":
    main()
