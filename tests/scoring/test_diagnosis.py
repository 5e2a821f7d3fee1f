"""What a report says about the errors, against tidecv and pycocotools."""

import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mumu_scoring import read_submission, score_submission
from mumu_scoring.job import run_scoring
from mumu_scoring.report.diagnosis import diagnose
from mumu_scoring.report.gallery import ExampleMaker
from tests.scoring.samples import box, document, make_reference, prediction, record, write_json

TIDE_NAMES = {
    "classification": "Cls",
    "localisation": "Loc",
    "both": "Both",
    "duplicate": "Dupe",
    "background": "Bkg",
    "missed": "Miss",
}


def diagnose_coco(folder, truth, detections):
    def labelled(items, image, key, own):
        return [
            box(f"kind {each['category_id']}", x, y, x + width, y + height, **{own: each[key]})
            for each in items
            if each["image_id"] == image
            for x, y, width, height in [each["bbox"]]
        ]

    ids = [image["id"] for image in truth["images"]]
    records = [record(f"{i:09d}", objects=labelled(truth["annotations"], i, "iscrowd", "crowd")) for i in ids]
    predictions = [prediction(f"{i:09d}", labelled(detections, i, "score", "score")) for i in reversed(ids)]
    reference = make_reference(folder, [{"name": f"kind {c['id']}"} for c in truth["categories"]], records)
    path = write_json(folder / "p.json", document(predictions))
    return diagnose(read_submission(path), reference)


def generated(seed, *, ties):
    """Boxes near objects and far from them, on a grid that makes overlaps exactly at the thresholds."""
    rng = np.random.default_rng(seed)

    def item(image):
        bbox = (16 * np.concatenate([rng.integers(4, size=2), rng.integers(1, 9, size=2)])).tolist()
        bbox = bbox if ties else (bbox + rng.random(4)).tolist()
        return {"image_id": image, "category_id": int(rng.integers(4)), "bbox": bbox}

    objects = [item(image) for image in range(15) for _ in range(rng.integers(7))]
    for number, each in enumerate(objects):
        each |= {
            "id": number + 1,
            "iscrowd": bool(rng.random() < 0.1),
            "area": each["bbox"][2] * each["bbox"][3],
        }
    found = [item(image) for image in range(14) for _ in range(rng.integers(12))]
    found += [item(0) | {key: each[key] for key in ("image_id", "bbox")} for each in objects[::2] * 3]
    found = [each | {"score": int(rng.integers(6)) / 5 if ties else rng.random()} for each in found]
    images, categories = ([{"id": number} for number in range(count)] for count in (15, 4))
    return {"images": images, "categories": categories, "annotations": objects}, found


def coco_demo(shared_data):
    folder = shared_data / "coco_detection_eval"
    truth = json.loads((folder / "instances_val2014_100.json").read_text())
    found = json.loads((folder / "instances_val2014_fakebbox100_results.json").read_text())
    # tidecv counts a category without objects as 0, and orders equal scores by whether they are right.
    present = {each["category_id"] for each in truth["annotations"] if not each["iscrowd"]}
    found = [each | {"score": each["score"] * (1 - n * 1e-9)} for n, each in enumerate(found)]
    return truth, [each for each in found if each["category_id"] in present]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(6), "coco"])
def test_the_six_kinds_equal_tidecv(tmp_path, request, seed):
    import tidecv

    real = seed == "coco"
    truth, found = coco_demo(request.getfixturevalue("shared_data")) if real else generated(seed, ties=False)
    objects, detections = tidecv.Data("truth", max_dets=300), tidecv.Data("found")
    for image in truth["images"]:
        objects.add_image(image["id"], "")
    for each in truth["annotations"]:
        add = objects.add_ignore_region if each["iscrowd"] else objects.add_ground_truth
        add(each["image_id"], each["category_id"], each["bbox"])
    for each in found:
        detections.add_detection(each["image_id"], each["category_id"], each["score"], each["bbox"])
    tide = tidecv.TIDE()
    tide.evaluate(objects, detections)
    expected = tide.get_main_errors()["found"]
    assert sum(gain > 0 for gain in expected.values()) >= 4
    ours = diagnose_coco(tmp_path, truth, found).errors
    assert ours == pytest.approx({kind: expected[name] for kind, name in TIDE_NAMES.items()}, abs=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_sizes_and_curves_equal_pycocotools(tmp_path, seed):
    truth, found = generated(seed, ties=True)
    ours = diagnose_coco(tmp_path, truth, found)
    coco = COCO(str(write_json(tmp_path / "truth.json", truth)))
    evaluation = COCOeval(coco, coco.loadRes(found), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    precision = np.ma.masked_less(evaluation.eval["precision"][..., -1], 0)  # IoU, recall, category, size
    assert [each.size for each in ours.sizes] == ["all", "small", "medium", "large"]
    assert [each.ap for each in ours.sizes] == pytest.approx(100 * precision.mean(axis=(0, 1, 2)).data)
    assert [each.ap50 for each in ours.sizes] == pytest.approx(100 * precision[0].mean(axis=(0, 1)).data)
    for curve, threshold in zip(ours.curves, (0, 5), strict=True):
        assert curve.precision == pytest.approx(precision[threshold, :, :, 0].mean(axis=1).data, abs=1e-4)


def test_wrong_words_are_listed_and_cost_what_a_wrong_category_does(tmp_path):
    places = [(100 * n, 0, 100 * n + 50, 50) for n in range(4)]
    records = [
        record("a", objects=[box("dog", *place) for place in places], absent=[]),
        record("b", objects=[box("cat", *places[0])], absent=["dog"], partial=["cat"]),
        record("unlabelled"),
    ]
    said = [
        box(label, *place, score=0.5)
        for label, place in zip(("puppy", "hound", "hound", "cat"), places, strict=True)
    ]
    stray = [box("cat", *places[1], score=1), box("cat", *places[0], score=0.4)]
    predictions = [
        prediction("a", said),
        prediction("b", stray),
        prediction("unlabelled", [box("sky", *places[0], score=1)] * 3),
    ]
    reference, path = (
        make_reference(tmp_path, records=records),
        write_json(tmp_path / "p.json", document(predictions)),
    )
    run_scoring(path, reference.folder, tmp_path / "out")
    details = json.loads((tmp_path / "out/details.json").read_text())
    assert details["sizes"][0]["ap"] == pytest.approx(score_submission(path, reference).scores["detection"])
    assert details["errors"] == pytest.approx(
        dict.fromkeys(TIDE_NAMES, 0) | {"classification": 50 * 75 / 101}
    )
    assert details["confusions"] == [
        {"category": "dog", "label": "hound", "objects": 2},
        {"category": "dog", "label": "cat", "objects": 1},
    ]
    assert details["unknown_labels"] == [
        {"label": "hound", "boxes": 2, "objects": 2},
        {"label": "sky", "boxes": 3, "objects": 0},
    ]


def test_without_any_box_all_is_missed(tmp_path):
    reference = make_reference(tmp_path, records=[record("a", objects=[box("dog", 0, 0, 9, 9)])])
    run_scoring(
        write_json(tmp_path / "p.json", document([prediction("a")])), reference.folder, tmp_path / "out"
    )
    errors = json.loads((tmp_path / "out/details.json").read_text())["errors"]
    assert errors == dict.fromkeys(TIDE_NAMES, 0) | {"missed": 100}


def test_the_gallery_sets_unchecked_tags_apart(tmp_path):
    labels = {"tags": {"scene": ["beach", "coast"]}, "unchecked_tags": {"scene": ["ocean"]}}
    reference = make_reference(tmp_path, records=[record("a", **labels), record("b", tags={"scene": []})])
    said = prediction("a", quality=["blur"], scene=["beach", "farm", "ocean"])
    found = read_submission(write_json(tmp_path / "p.json", document([said]))).prediction(0)
    example = ExampleMaker(reference, {"a": tmp_path / "a.jpg"}).example(0, 0.5, found)
    assert example.tags == [("beach", True), ("farm", False)]
    assert (example.unchecked_tags, example.missed_tags) == (["blur", "ocean"], ["coast"])
