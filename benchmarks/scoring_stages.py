"""The two sides of `benchmarks.scoring`. Each prints its scores and what every stage took, as JSON."""

import json
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

_stages: dict[str, tuple[float, float]] = {}


@contextmanager
def _stage(name: str) -> Iterator[None]:
    start = time.perf_counter()
    with redirect_stdout(None):
        yield
    _stages[name] = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def ours(folder: Path) -> dict[str, float]:
    """Our stages one after another. `mumu score` overlaps them, and is timed as a whole besides."""
    import numpy as np

    from mumu_scoring import load_reference, read_submission
    from mumu_scoring.captions import score_captions
    from mumu_scoring.metrics import detection, matching, tagging

    reference = load_reference(folder / "reference")
    truth, rows = reference.truth, np.arange(len(reference.image_ids))
    weights = np.ones((len(rows), 1), np.uint8)
    with _stage("validation"):
        submission = read_submission(folder / "predictions.json", image_ids=reference.image_ids)
    with _stage("A"):
        tagging.f1_by_label(
            tagging.predicted_tags(submission.tags, rows, len(rows), reference.rules), truth.tags, weights
        )
    with _stage("B"):
        matches = matching.match_detections(submission, rows, reference.categories, truth)
        detection.average_precisions(matches, truth, len(reference.categories), np.ones(len(rows), bool))
    with _stage("CIDEr"):
        candidates = dict(enumerate(submission.captions))
        score_captions(
            candidates, reference.folder / "captions", reference.rules.captioning, skip=reference.skipped
        )
    return {}


def usual(folder: Path) -> dict[str, float]:
    """json, jsonschema, scikit-learn, pycocotools and pycocoevalcap, called as their manuals do."""
    import jsonschema
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer
    from sklearn.metrics import f1_score
    from sklearn.preprocessing import MultiLabelBinarizer

    records = [json.loads(line) for line in (folder / "split" / "annotations.jsonl").read_text().splitlines()]
    categories = json.loads((folder / "split" / "categories.json").read_text())
    with _stage("validation"):
        content = json.loads((folder / "predictions.json").read_text())
        jsonschema.validate(content, json.loads((folder / "schema.json").read_text()))
    predictions = content["predictions"]
    with _stage("A"):
        true_tags, given_tags = (
            [[f"{name}:{tag}" for name, tags in row["tags"].items() for tag in tags] for row in rows]
            for rows in (records, predictions)
        )
        binarizer = MultiLabelBinarizer().fit(true_tags)
        tagging = f1_score(binarizer.transform(true_tags), binarizer.transform(given_tags), average="macro")
    with _stage("B"):
        detection = _usual_map(records, predictions, categories)
    with _stage("CIDEr"):
        references = {n: [{"caption": text} for text in row["captions"]] for n, row in enumerate(records)}
        candidates = {n: [{"caption": row["caption"]}] for n, row in enumerate(predictions)}
        cider, _ = Cider().compute_score(
            PTBTokenizer().tokenize(references), PTBTokenizer().tokenize(candidates)
        )
    return {"tagging": 100 * tagging, "detection": 100 * detection, "cider": 100 * cider}


def _usual_map(records: list[Any], predictions: list[Any], categories: list[Any]) -> float:
    import numpy as np
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    numbers = {category["name"]: number for number, category in enumerate(categories)}

    def annotations(rows: list[Any], key: str) -> Iterator[dict[str, Any]]:
        for image, row in enumerate(rows):
            for item in row[key]:
                x1, y1, x2, y2 = item["bbox_xyxy"]
                box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
                extra = {"score": item.get("score"), "iscrowd": item.get("crowd", False)}
                yield {"image_id": image, "category_id": numbers[item["label"]], **box, **extra}

    truth = COCO()
    truth.dataset = {
        "images": [{"id": image} for image in range(len(records))],
        "categories": [{"id": number} for number in numbers.values()],
        "annotations": [{"id": n, **item} for n, item in enumerate(annotations(records, "objects"), start=1)],
    }
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(list(annotations(predictions, "detections"))), "bbox")
    evaluation.params.maxDets = [1, 10, 300]
    evaluation.evaluate()
    evaluation.accumulate()
    by_category = evaluation.eval["precision"][:, :, :, 0, -1].mean(axis=(0, 1))
    novel = np.array([category.get("novel", False) for category in categories])
    return float(np.mean([by_category[group & (by_category >= 0)].mean() for group in (novel, ~novel)]))


if __name__ == "__main__":
    scores = {"ours": ours, "usual": usual}[sys.argv[1]](Path(sys.argv[2]))
    print(json.dumps({"scores": scores, "stages": _stages}))
