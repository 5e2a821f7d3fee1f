"""CLIPScore against plain open_clip calls, with ViT-B/32.

python -m benchmarks.clipscore [--images 256] [--pretrained openai]

The weights are seeded random ones unless --pretrained names others: they take the same time. The images
are generated JPEGs of 640 x 480, and the captions are distinct ones from COCO val2014.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import Measurement, measure_process, print_table
from benchmarks.spice import make_input
from mumu_scoring.captions import clipscore
from mumu_scoring.captions.clip_models import load_model
from mumu_scoring.captions.store import CaptionedImage
from mumu_scoring.captions.watch import Watch
from mumu_scoring.rules import ClipRules, rules_with

STOCK_BATCH = 64

Work = Callable[[], list[float]]


def load_stock(rules: ClipRules, captions: list[str], folder: Path) -> Work:
    import open_clip
    import torch

    model, preprocess = open_clip.create_model_from_pretrained(rules.model, rules.pretrained)
    tokenizer = open_clip.get_tokenizer(rules.model)

    @torch.inference_mode()
    def work() -> list[float]:
        scores = []
        for start in range(0, len(captions), STOCK_BATCH):
            rows = range(len(captions))[start : start + STOCK_BATCH]
            pixels = torch.stack([preprocess(Image.open(folder / f"{row}.jpg")) for row in rows])
            images = model.eval().encode_image(pixels, normalize=True)
            texts = model.encode_text(
                tokenizer([rules.prefix + captions[row] for row in rows]), normalize=True
            )
            scores += (rules.scale * (images * texts).sum(dim=1).clamp(min=0)).tolist()
        return scores

    return work


def load_prepare(rules: ClipRules, captions: list[str], folder: Path) -> Work:
    model = load_model(rules)
    images = [CaptionedImage(str(row), folder / f"{row}.jpg", ()) for row in range(len(captions))]

    def work() -> list[float]:
        np.save(folder / "images.npy", clipscore.image_embeddings(images, model, folder / "journal", Watch()))
        return []

    return work


def load_score(rules: ClipRules, captions: list[str], folder: Path) -> Work:
    model = load_model(rules)
    print(model.engine, file=sys.stderr)
    return lambda: clipscore.clip_scores(
        captions, np.load(folder / "images.npy"), model, rules, Watch()
    ).tolist()


STAGES = {"stock": load_stock, "prepare": load_prepare, "score": load_score}


def run_stage(stage: str, folder: Path) -> None:
    given = json.loads((folder / "input.json").read_text())
    rules = rules_with({"captioning": {"clip": {"pretrained": given["pretrained"]}}}).captioning.clip
    work = STAGES[stage](rules, given["captions"], folder)
    wall, cpu = time.perf_counter(), time.process_time()
    scores = work()
    print(
        json.dumps({"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu, "scores": scores})
    )


def write_input(folder: Path, images: int, pretrained: str | None) -> None:
    generator = np.random.default_rng(0)
    for row in range(images):
        patches = Image.fromarray(generator.integers(256, size=(30, 40, 3), dtype=np.uint8))
        patches.resize((640, 480)).save(folder / f"{row}.jpg", quality=90)
    if pretrained is None:
        import open_clip
        import torch

        torch.manual_seed(0)
        pretrained = str(folder / "random.pt")
        torch.save(open_clip.create_model(rules_with({}).captioning.clip.model).state_dict(), pretrained)
    captions = [candidate for candidate, _ in make_input(images, (1, 30), 0)]
    (folder / "input.json").write_text(json.dumps({"captions": captions, "pretrained": pretrained}))


def report(runs: dict[str, Measurement]) -> None:
    inner = {stage: json.loads(run.stdout) for stage, run in runs.items()}
    rows = []
    for stage, run in runs.items():
        wall, cpu = inner[stage]["wall"], inner[stage]["cpu"]
        ratios = inner["stock"]["wall"] / wall, inner["stock"]["cpu"] / cpu, runs["stock"].cpu_s / run.cpu_s
        rows.append([stage, wall, cpu, run.cpu_s - cpu, run.peak_gb, *ratios])
    header = [
        "Run",
        "Wall s",
        "CPU s",
        "Loading, CPU s",
        "Peak GB",
        "Ratio, wall",
        "Ratio, CPU",
        "With loading",
    ]
    print_table(header, rows)
    ours, stock = np.array(inner["score"]["scores"]), np.array(inner["stock"]["scores"])
    difference = np.abs(ours - stock).max()
    print(f"Largest difference: {difference:.1e}; {np.count_nonzero(stock):,} scores are above 0")
    if difference > 1e-5:
        sys.exit("The scores disagree.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=256)
    parser.add_argument("--pretrained", help="an open_clip tag or a weights file")
    parser.add_argument("--stage", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.stage:
        return run_stage(options.stage[0], Path(options.stage[1]))
    with tempfile.TemporaryDirectory() as name:
        write_input(Path(name), options.images, options.pretrained)
        command = [sys.executable, "-m", "benchmarks.clipscore", "--stage"]
        return report({stage: measure_process([*command, stage, name]) for stage in STAGES})


if __name__ == "__main__":
    main()
