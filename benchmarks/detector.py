"""All three tasks of a model on OWL-ViT, beside transformers' own class finding boxes alone.

    python -m benchmarks.detector PHOTOS [--model starter] [--images 10]

The peer has its text embeddings already, looks for the same classes, and keeps the best 300 boxes.
"""

import argparse
import time
from pathlib import Path
from statistics import median

import torch
from PIL import Image
from transformers import AutoProcessor, OwlViTForObjectDetection

from benchmarks.measure import print_table
from mumu_baseline import load
from mumu_scoring.common.images import find_images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", default="starter")
    parser.add_argument("--images", type=int, default=10)
    arguments = parser.parse_args()
    ours = load(arguments.model, device="cpu")
    name, queries = ours.model.settings.base_model, ours.model.box_head.class_embeddings[None]
    peer, processor = OwlViTForObjectDetection.from_pretrained(name), AutoProcessor.from_pretrained(name)

    @torch.no_grad()
    def boxes_alone(path: Path) -> object:
        pixels = processor(images=Image.open(path).convert("RGB"), return_tensors="pt")["pixel_values"]
        grid = peer.image_embedder(pixels)[0]
        scores, classes = peer.class_predictor(grid.flatten(1, 2), queries)[0][0].max(dim=1)
        best = scores.topk(300).indices
        return peer.box_predictor(grid.flatten(1, 2), grid)[0, best].tolist(), classes[best].tolist()

    times: dict[str, list[float]] = {"transformers, boxes": [], "MUMU, all tasks": []}
    for path in list(find_images(arguments.photos).values())[: arguments.images + 1]:
        for seconds, run in zip(times.values(), (boxes_alone, ours.predict), strict=True):
            start = time.process_time()
            run(path)
            seconds.append(time.process_time() - start)
    theirs, mine = (median(seconds[1:]) for seconds in times.values())  # The first photo warms up.
    print_table(["CPU seconds a photo", *times, "Speed"], [["median", theirs, mine, theirs / mine]])


if __name__ == "__main__":
    main()
