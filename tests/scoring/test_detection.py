import json
import sys
import types
from collections import defaultdict

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mumu_scoring import score_submission
from mumu_scoring.metrics import matching
from tests.scoring.samples import box, document, make_reference, prediction, record, write_json

ENGINES = pytest.mark.parametrize("engine", ["fast", "reference"])
HIT = (0, 0, 10, 10)
MISS = (50, 50, 60, 60)


def score(folder, categories, records, predictions, engine="fast"):
    reference = make_reference(folder, categories, records)
    return score_submission(write_json(folder / "p.json", document(predictions)), reference, engine=engine)


def score_coco(folder, truth, detections, engine):
    """Score COCO- or LVIS-format input."""
    names = {category["id"]: f"kind {category['id']}" for category in truth["categories"]}
    objects, given = defaultdict(list), defaultdict(list)
    for items, by_image in ((truth["annotations"], objects), (detections, given)):
        for item in items:
            x, y, width, height = item["bbox"]
            more = {"score": item["score"]} if "score" in item else {"crowd": bool(item.get("iscrowd"))}
            by_image[item["image_id"]].append(
                box(names[item["category_id"]], x, y, x + width, y + height, **more)
            )
    lists = {"absent": "neg_category_ids", "partial": "not_exhaustive_category_ids"}
    records = [
        record(
            f"{image['id']:012d}",
            objects=objects[image["id"]],
            **{ours: [names[number] for number in image[key]] for ours, key in lists.items() if key in image},
        )
        for image in truth["images"]
    ]
    predictions = [
        prediction(f"{image['id']:012d}", given[image["id"]]) for image in reversed(truth["images"])
    ]
    result = score(folder, [{"name": name} for name in names.values()], records, predictions, engine)
    return result.scores["detection"] / 100


@ENGINES
def test_the_coco_demo(tmp_path, shared_data, engine):
    folder = shared_data / "coco_detection_eval"
    truth = json.loads((folder / "instances_val2014_100.json").read_text())
    detections = json.loads((folder / "instances_val2014_fakebbox100_results.json").read_text())
    assert score_coco(tmp_path, truth, detections, engine) == pytest.approx(0.5045806987, abs=1e-10)


@ENGINES
@pytest.mark.parametrize("seed", range(8))
def test_equal_to_pycocotools_with_crowds_and_ties(tmp_path, monkeypatch, seed, engine):
    monkeypatch.setattr(matching, "_CELLS_AT_ONCE", 7)
    generator = np.random.default_rng(seed)

    def item(image):
        # A coarse grid makes equal overlaps, and overlaps exactly at a threshold.
        bbox = [*generator.integers(3, size=2).tolist(), *generator.integers(0, 11, size=2).tolist()]
        return {"image_id": image, "category_id": int(generator.integers(4)), "bbox": bbox, "area": 1}

    objects = [item(image) for image in range(12) for _ in range(generator.integers(9))]
    truth = {
        "images": [{"id": image} for image in range(12)],
        "categories": [{"id": category} for category in range(5)],
        "annotations": [
            {**o, "id": n + 1, "iscrowd": int(generator.random() < 0.15)} for n, o in enumerate(objects)
        ],
    }
    counts = [300, *generator.integers(60, size=11)]
    detections = [
        {**item(image), "score": int(generator.integers(6)) / 5}
        for image in range(12)
        for _ in range(counts[image])
    ]
    ours = score_coco(tmp_path, truth, detections, engine)
    coco = COCO(str(write_json(tmp_path / "truth.json", truth)))
    evaluation = COCOeval(coco, coco.loadRes(detections), "bbox")
    evaluation.params.maxDets = [1, 10, 300]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, -1]
    assert 0 < ours == pytest.approx(precision[precision >= 0].mean(), abs=1e-12)


def test_equal_to_the_lvis_api(tmp_path, shared_data, monkeypatch):
    # lvis imports OpenCV only to draw, and predates NumPy 1.24.
    monkeypatch.setitem(sys.modules, "cv2", types.ModuleType("cv2"))
    monkeypatch.setattr(np, "float", float, raising=False)
    import lvis

    path = shared_data / "lvis_eval" / "lvis_val_100.json"
    truth = json.loads(path.read_text())
    generator = np.random.default_rng(0)
    detections = []
    for image in truth["images"]:
        own = [item for item in truth["annotations"] if item["image_id"] == image["id"]]
        for item in (own * 3)[:300]:
            others = [*image["neg_category_ids"], int(generator.integers(1, 1231))]
            category = item["category_id"] if generator.random() < 0.7 else int(generator.choice(others))
            bbox = (item["bbox"] + generator.uniform(-0.15, 0.15, 4) * (item["bbox"][2:] * 2)).tolist()
            confidence = round(generator.random(), 2)
            detections.append(
                {"image_id": image["id"], "category_id": category, "bbox": bbox, "score": confidence}
            )
    ours = [score_coco(tmp_path / engine, truth, detections, engine) for engine in ("fast", "reference")]
    evaluation = lvis.LVISEval(str(path), detections, "bbox")
    evaluation.params.area_rng, evaluation.params.area_rng_lbl = evaluation.params.area_rng[:1], ["all"]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = evaluation.eval["precision"]
    assert ours == pytest.approx([precision[precision >= 0].mean()] * 2, abs=1e-12)


@ENGINES
@pytest.mark.parametrize(
    ("labels", "false_alarm", "expected"),
    [
        ({"objects": []}, MISS, 50),
        ({"objects": [], "absent": ["dog"]}, MISS, 50),
        ({"objects": [], "covers": "pets"}, MISS, 50),
        ({"objects": [], "covers": "wild"}, MISS, 100),
        ({"objects": [], "absent": []}, MISS, 100),
        ({"objects": None}, MISS, 100),
        ({"objects": [], "partial": ["dog"]}, MISS, 100),
        ({"objects": [box("dog", 0, 0, 99, 99, crowd=True)]}, MISS, 100),
        ({"objects": [box("dog", 0, 0, 99, 99, crowd=True)]}, (5, 5, 5, 5), 50),
        ({"objects": [box("dog", 0, 0, 99, 99, crowd=True)]}, (0, 0, 1e-200, 1e-200), 50),
        ({"objects": []}, (0, 0, 1e9, 1e9), 50),
        ({"objects": [box("dog", 0, 0, 99, 99, crowd=True)]}, (-1e308, -1e308, 1e308, 1e308), 50),
    ],
)
def test_when_a_false_alarm_counts(tmp_path, engine, labels, false_alarm, expected):
    categories = [{"name": "dog", "sets": ["pets"]}, {"name": "fox", "sets": ["wild"]}]
    records = [record("a", objects=[box("dog", *HIT)]), record("b", **labels)]
    predictions = [
        prediction("a", [box("dog", *HIT, score=0.5)]),
        prediction("b", [box("dog", *false_alarm, score=1)]),
    ]
    assert score(tmp_path, categories, records, predictions, engine).scores["detection"] == pytest.approx(
        expected
    )


@ENGINES
def test_ties_follow_code_points_and_not_the_file(tmp_path, engine):
    records = [record("10", objects=[box("dog", *HIT)]), record("9", objects=[])]
    predictions = [prediction(image_id, [box("dog", *HIT, score=0.5)]) for image_id in ("9", "10")]
    assert score(tmp_path, [{"name": "dog"}], records, predictions, engine).scores[
        "detection"
    ] == pytest.approx(100)


@ENGINES
@pytest.mark.parametrize(
    ("given", "expected"),
    [(["ｐｕｐｐｙ"], (25, 50, 0)), (["sea_lion", "puppy", "unicorn"], (75, 50, 100)), ([], (0, 0, 0))],
)
def test_base_and_novel_weigh_the_same(tmp_path, engine, given, expected):
    categories = [
        {"name": "dog", "synonyms": ["puppy"]},
        {"name": "cat"},
        {"name": "Sea  Lion", "novel": True},
    ]
    records = [record("a", objects=[box(category["name"], *HIT) for category in categories])]
    predictions = [prediction("a", [box(label, *HIT, score=1) for label in given])]
    scores = score(tmp_path, [*categories, {"name": "unused"}], records, predictions, engine).scores
    assert (scores["detection"], scores["map_base"], scores["map_novel"]) == pytest.approx(expected)


def test_a_group_without_objects_shows_zero_and_is_named(tmp_path):
    records = [record("a", objects=[box("dog", *HIT)])]
    result = score(tmp_path, [{"name": "dog"}], records, [prediction("a", [box("dog", *HIT, score=1)])])
    assert (result.rounded["detection"], result.rounded["map_novel"]) == (100, 0)
    assert any("No novel category" in note for note in result.notes)
