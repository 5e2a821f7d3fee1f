"""Labels can be read, in drawn images and in reports."""

import json
from itertools import combinations

import numpy as np
import pytest
from PIL import Image, ImageFont

from mumu_baseline import evaluate, predict
from mumu_baseline.drawing import _font_for, _fonts, draw_prediction
from mumu_scoring.html.box_labels import Rectangle, place_labels, shortened
from mumu_scoring.predictions import Detection, ModelInfo, Prediction, Tags, write_predictions
from mumu_scoring.report.gallery import top_detections
from mumu_scoring.split import Category, LabelledObject, Record, write_split_files


def test_a_box_with_many_labels_is_shown_once():
    boxes = [Detection("girl", 0.4, (1, 0, 100, 101)), Detection("person", 0.6, (0, 0, 100, 100))]
    boxes += [Detection("coat", 0.3, (0, 20, 100, 100)), Detection("hat", 0.1, (0, 0, 9, 9))]
    assert [box.label for box in top_detections(boxes)] == ["person", "coat"]
    assert [box.label for box in top_detections(boxes, 0.3)] == ["person", "girl", "coat"]


def test_labels_move_and_are_then_left_out():
    places = place_labels([(50, 50, 90, 90)] * 5, [40] * 5, 8, (200, 200))
    assert [place and place.top for place in places] == [40, 90, 50, 80, None]
    assert place_labels([(190, -5, 260, 9)], [40], 8, (200, 200)) == [(160, 0, 200, 10)]
    assert place_labels([(0, 0, 9, 9)], [201], 8, (200, 200)) == [None]
    crowd = [(x, y, x + 9, y + 9) for x in range(0, 200, 50) for y in range(0, 200, 10)]
    assert sum(map(bool, place_labels(crowd, [50] * len(crowd), 8, (200, 200)))) == 20
    assert shortened("a\nlong " * 20 + "0.55") == "a long a long a long a l… 0.55"


def test_no_border_is_drawn_over_a_label():
    best, crossing = Detection("cat", 0.9, (300, 300, 600, 600)), Detection("dog", 0.8, (330, 99, 900, 900))

    def label_pixels(*detections):
        prediction = Prediction("", Tags([], [], []), list(detections), "A cat.")
        return np.array(draw_prediction(Image.new("RGB", (960, 960)), prediction))[265:298, 302:400]

    assert label_pixels(best).any() and (label_pixels(best) == label_pixels(best, crossing)).all()


def test_letters_are_drawn_in_a_font_that_has_them(need, log):
    need(len(_fonts(30)) > 1, "no system font is installed")

    def drawn(label):
        prediction = Prediction("", Tags([], [], []), [Detection(label, 0.5, (9, 9, 50, 50))], label)
        return draw_prediction(Image.new("RGB", (99, 99)), prediction).tobytes()

    assert drawn("café") != drawn("cafè") and not log.text


def test_letters_that_no_font_has_are_named(shared_data, tmp_path, monkeypatch, log):
    monkeypatch.setattr("mumu_baseline.drawing._fonts", lambda size: [ImageFont.load_default(size)])
    monkeypatch.setattr("mumu_baseline.drawing._font_for", _font_for.__wrapped__)
    case = shared_data / "ordinary_files" / "draw-non-ascii"
    predict(case / "predictions.json", case / "images", draw=tmp_path / "drawn")
    assert "No font was found" in log.text and "é" in log.text and (tmp_path / "drawn/a.jpg").is_file()


@pytest.mark.slow
def test_the_labels_of_a_crowded_photo_are_legible_in_reports(shared_data, tmp_path, open_page):
    coco = json.loads((shared_data / "coco_sample/instances.json").read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    boxes = [(names[a["category_id"]], *a["bbox"]) for a in coco["annotations"] if a["image_id"] == 139]
    objects = [LabelledObject(name, (x, y, x + w, y + h)) for name, x, y, w, h in boxes]
    record = Record(
        "139", str(shared_data / "coco_sample/images/000000000139.jpg"), 640, 426, objects=objects
    )
    (split := tmp_path / "split").mkdir()
    write_split_files(split, list(map(Category, names.values())), [record])
    models = [tmp_path / "all.json", tmp_path / "half.json"]
    for step, path in enumerate(models, start=1):
        detections = [Detection(o.label, 0.9 - n / 50, o.bbox_xyxy) for n, o in enumerate(objects[::step])]
        write_predictions(
            path, ModelInfo(1, 1, 1), [Prediction("139", Tags([], [], []), detections, "A room.")]
        )
    evaluation = evaluate(models, split, tmp_path / "out", skip=["spice", "clipscore"])
    bounds = "e => { const r = e.getBoundingClientRect(); return [r.left, r.top, r.right, r.bottom] }"
    for name, width in ((evaluation.page, 390), (evaluation.page, 1280), (evaluation.models[0].page, 1280)):
        picture = open_page(tmp_path / "out" / name, width).locator(".gallery svg").first
        frame = Rectangle(*picture.evaluate(bounds))
        labels = [Rectangle(*label.evaluate(bounds)) for label in picture.locator("path").all()]
        inner = [Rectangle(a + 0.1, b + 0.1, c - 0.1, d - 0.1) for a, b, c, d in labels]
        assert len(inner) >= 6 and not any(a.overlaps(b) for a, b in combinations(inner, 2))
        assert all(frame.left <= r.left and frame.top <= r.top for r in inner)
        assert all(r.right <= frame.right and r.bottom <= frame.bottom for r in inner)
        assert picture.locator("text").first.bounding_box()["height"] >= 11
        assert not picture.locator("path ~ rect").count()
