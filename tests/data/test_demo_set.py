import json

import numpy as np
import pytest
from PIL import Image, ImageFilter

from mumu_data import ensure_demo, load_challenge, make_demo
from mumu_data.drawing import COLOURS
from mumu_scoring.common.degradations import DEGRADATION_TAGS, degrade
from mumu_scoring.common.errors import MumuError
from tests.data.helpers import RULES, contents, picture, records


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return make_demo(tmp_path_factory.mktemp("demo") / "set", train_images=40, eval_images=10)


def test_same_seed_gives_the_same_bytes(demo, tmp_path):
    assert contents(make_demo(tmp_path / "a", train_images=40, eval_images=10).folder) == contents(
        demo.folder
    )
    assert records(
        make_demo(tmp_path / "b", seed=1, train_images=40, eval_images=1).folder / "train"
    ) != records(demo.folder / "train")


def test_boxes_hold_what_their_labels_say(demo):
    train = demo.split("train")
    clean = [record for record in train.records(RULES) if record.tags["quality"] == ["quality_good"]]
    assert len(clean) > 10 and demo.generated and train.info.generated
    for record in clean:
        for found in record.objects:
            x1, y1, x2, y2 = found.bbox_xyxy
            centre = Image.open(train.image_path(record)).getpixel(((x1 + x2) // 2, (y1 + y2) // 2))
            assert np.abs(np.subtract(centre, COLOURS[found.label.split()[0]])).max() < 20
            assert all(found.label in caption.lower() for caption in record.captions)


def test_novel_names_occur_in_their_own_split_only(demo):
    texts = {
        folder.name: "".join(path.read_text() for path in folder.glob("*.json*"))
        for folder in demo.folder.glob("*/")
    }
    for name in ("validation", "public_test", "private_test"):
        novel = {category.name for category in demo.split(name).categories if category.novel}
        assert novel and novel <= {o.label for r in demo.split(name).records() for o in r.objects}
        assert [other for other, text in texts.items() if any(label in text for label in novel)] == [name]


def test_an_existing_demo_is_reused_and_a_real_challenge_is_not_replaced(demo, tmp_path):
    assert ensure_demo(demo.folder).info.images["train"] == 40
    (tmp_path / "challenge.json").write_text(json.dumps({"format_version": 1}))
    with pytest.raises(MumuError, match="real challenge"):
        make_demo(tmp_path)
    with pytest.raises(MumuError, match="Only the organizer"):
        load_challenge(tmp_path).split("private_test")
    (tmp_path / "challenge.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(MumuError, match="Upgrade"):
        load_challenge(tmp_path)


def test_every_fault_of_the_rules_can_be_made():
    assert {*DEGRADATION_TAGS, "quality_good"} == set(RULES.tags["quality"])


def detail(image):
    return np.abs(np.asarray(image, float) - np.asarray(image.filter(ImageFilter.BoxBlur(1)), float)).mean()


@pytest.mark.parametrize(
    ("tag", "measure", "low", "high"),
    [
        ("blur", detail, 0, 0.8),
        ("motion_blur", detail, 0, 0.9),
        ("noise", detail, 3, 99),
        ("compression_artifacts", detail, 1.2, 99),
        ("high_contrast", np.std, 1.4, 9),
        ("low_contrast", np.std, 0, 0.55),
        ("overexposure", np.mean, 1.5, 9),
        ("underexposure", np.mean, 0, 0.65),
        ("low_light", np.mean, 0, 0.6),
    ],
)
def test_a_degradation_changes_what_its_tag_names(tag, measure, low, high):
    image = picture(0, (128, 96))
    if "blur" in tag:  # It needs edges to blur.
        image = image.resize((16, 12)).resize(image.size, Image.Resampling.NEAREST)
    degraded = degrade(image, tag, np.random.default_rng(0))
    assert low < measure(degraded) / measure(image) < high
    assert degraded.tobytes() == degrade(image, tag, np.random.default_rng(0)).tobytes()
    for mode, size in (("1", (1, 1)), ("P", (3, 40)), ("RGBA", (9, 2)), ("I;16", (5, 5)), ("CMYK", (8, 8))):
        result = degrade(Image.new(mode, size), tag, np.random.default_rng(0))
        assert (result.mode, result.size) == ("RGB", size)
