import json

import pytest

from mumu_scoring import validate_submission
from mumu_scoring.submission.language import seems_foreign
from mumu_scoring.text_rules import caption_tokens
from tests.scoring.samples import box, document, package_files, prediction, write_folder, write_json


def healthy(number):
    boxes = [box(label, 0, 0, 9, 9, score=0.5) for label in ("person", f"thing {number % 3}")]
    return prediction(str(number), boxes, f"A photo of {number} dogs.", quality=["blur", "noise"])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"caption": "A man."}, ["collapsed_captions"]),
        ({"detections": []}, ["collapsed_boxes"]),
        ({"detections": [box("person", 0, 0, 9, 9, score=1)] * 2}, ["collapsed_labels"]),
        ({"tags": {"quality": ["quality_good", "blur"], "scene": [], "event": []}}, ["collapsed_tags"]),
        (
            {"tags": {"quality": ["low_contrast", "high_contrast"], "scene": [], "event": []}},
            ["collapsed_tags"],
        ),
    ],
)
def test_a_collapse_is_a_warning(tmp_path, change, expected):
    predictions = [healthy(0), *(healthy(number) | change for number in range(1, 20))]
    validation = validate_submission(write_json(tmp_path / "p.json", document(predictions)))
    assert validation.ok and [warning.kind for warning in validation.warnings] == expected


@pytest.mark.parametrize(
    "caption",
    [
        "Un chien dort.",
        "Il y a une femme assise sur un banc dans le parc.",
        "Dos perros corren por la playa.",
        "Ein Mann sitzt in einem Zug.",
        "Một người đàn ông đang đi xe đạp.",
    ],
)
def test_another_language_is_a_warning(tmp_path, caption):
    path = write_json(tmp_path / "p.json", document([prediction("a", caption=caption)]))
    validation = validate_submission(path)
    assert validation.ok and [warning.kind for warning in validation.warnings] == ["caption_language"]


def test_no_caption_of_coco_looks_foreign(shared_data):
    content = json.loads((shared_data / "coco_open_vocabulary/captions_train.json").read_bytes())
    captions = [row["caption"] for row in content["annotations"]]
    assert [caption for caption in captions if seems_foreign(caption_tokens(caption))] == []


def test_an_upload_over_a_gigabyte_is_a_warning(tmp_path):
    folder = write_folder(tmp_path, package_files())
    with (folder / "model/weights.safetensors").open("ab") as weights:
        weights.truncate(2**30 + 1)
    assert [warning.kind for warning in validate_submission(folder).warnings] == ["large_upload"]


@pytest.mark.parametrize(("word", "warned"), [("dog,", False), ("[dog]%", True), ("dog's", True)])
def test_a_caption_that_spice_would_cut_is_a_warning(tmp_path, word, warned):
    path = write_json(tmp_path / "p.json", document([prediction("a", caption=f"{word} " * 30)]))
    validation = validate_submission(path)
    assert validation.ok and [warning.kind for warning in validation.warnings] == ["caption_symbols"] * warned
