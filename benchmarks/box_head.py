"""The recall of a run's proposals, and its time for a photo against generating boxes.

python -m benchmarks.box_head RUN SPLIT
"""

import argparse
import time
from pathlib import Path
from unittest.mock import patch

import msgspec
import numpy as np
import torch
from torchvision.ops import box_iou

from benchmarks.measure import print_table
from mumu_baseline.assembly import load_trained
from mumu_baseline.feature_cache import FeatureCache
from mumu_baseline.runs import Run, load_run
from mumu_baseline.runtime.generation import requests
from mumu_baseline.runtime.images import open_upright, to_pixels
from mumu_baseline.runtime.loop import ImageInput, predict_images
from mumu_baseline.runtime.model import best_device
from mumu_baseline.runtime.pipeline import Pipeline
from mumu_scoring.split import Record, Split, load_split

_PROPOSALS = 100
_IOU_THRESHOLDS = torch.linspace(0.5, 0.95, 10)
_TIMED_PHOTOS = 8


def _pipeline(run: Run) -> Pipeline:
    assembly = load_trained(run)
    return Pipeline(assembly.model.for_inference("float32", best_device()), assembly.settings)


def _photos(split: Split) -> list[Record]:
    return [record for record in split.records() if record.objects]


@torch.no_grad()
def print_recall(run: Run, split: Split) -> None:
    """Whatever their names, over IoU 0.5 to 0.95, and as a mean over the objects."""
    pipeline = _pipeline(run)
    model, architecture = pipeline.model, pipeline.settings.architecture
    head, cache = model.heads["box"], FeatureCache.of(run, architecture, "float32")
    novel = {category.name for category in split.categories if category.novel}
    recalls: dict[tuple[str, bool], list[float]] = {}
    for record in _photos(split):
        path = split.image_path(record)
        if stored := cache and cache.read(path, None, with_grid=True):
            features, geometry = stored
        else:
            image, geometry = open_upright(path)
            (features,) = model.encode(to_pixels(image, architecture)[None])
            features = cache.write(path, None, features, geometry) if cache else features
        scan = head.scan(features.grid.to(model.backbone.device))
        proposals = head.proposals(scan, _PROPOSALS)[0]
        objects = [item for item in record.objects if not item.crowd]
        truth = torch.tensor([geometry.to_unit(item.bbox_xyxy) for item in objects]).view(-1, 4)
        for stage, boxes in (("proposed", proposals), ("refined", head.refined(scan, proposals)[0])):
            found = box_iou(truth, boxes[0].cpu()).amax(dim=1, keepdim=True) >= _IOU_THRESHOLDS
            for item, share in zip(objects, found.float().mean(dim=1).tolist(), strict=True):
                recalls.setdefault((stage, item.label in novel), []).append(100 * share)
    rows = [
        [stage, *(float(np.mean(recalls.get((stage, kind), np.nan))) for kind in (False, True))]
        for stage in ("proposed", "refined")
    ]
    print_table([f"Average recall of {_PROPOSALS} boxes", "Base", "Novel"], rows)


def print_time(run: Run, split: Split) -> None:
    """One photo at a time, as in inference.py. A model that cannot write boxes has no such peer.

    A model that has not learned to write boxes does not know when to stop. So both of its box prompts, plain
    detection and grounding, are held to the mean length of the true answers.
    """
    head, photos = _pipeline(run), _photos(split)
    tokens, ways = head.model.backbone.tokens, {"head": {}}
    if tokens.bins:
        answers = []
        for record in photos:
            labels = [item.label for item in record.objects if not item.crowd]
            groups = [(label, [(0, 0, 1, 1)] * labels.count(label)) for label in set(labels)]
            answers.append(len(tokens.encode_boxes(groups)))
        ways["generated"] = {"box_tokens": round(np.mean(answers)), "stop_probability": 1.0}
    seconds, written, decode = dict.fromkeys(ways, 0.0), dict.fromkeys(ways, 0), requests.decode_greedily

    def counted(*given: object) -> list:
        answers = decode(*given)
        written[way] += sum(len(answer.written) for answer in answers)
        return answers

    for record in photos[:_TIMED_PHOTOS]:
        for way, changes in ways.items():
            options = msgspec.structs.replace(head.options, boxes=way, **changes)
            pipeline = Pipeline(head.model, msgspec.structs.replace(head.settings, predict=options))
            with patch.object(requests, "decode_greedily", counted):
                start = time.process_time()
                list(predict_images([pipeline], [ImageInput(split.image_path(record))]))
                seconds[way] += time.process_time() - start
    count = len(photos[:_TIMED_PHOTOS])
    rows = [[way, seconds[way] / count, round(written[way] / count)] for way in ways]
    print_table(["Boxes", "Seconds of CPU for a photo", "Tokens written"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=load_run)
    parser.add_argument("split", type=lambda folder: load_split(Path(folder)))
    arguments = parser.parse_args()
    print_recall(arguments.run, arguments.split)
    print_time(arguments.run, arguments.split)
