"""`mumu_baseline.load`."""

import shutil

import numpy as np
import pytest
from PIL import Image

import mumu_baseline
from mumu_scoring import MumuError, read_submission
from mumu_scoring.common.images import find_images

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def images(demo):
    return find_images(demo.split("validation").folder)


def test_paths_pillow_images_and_arrays_give_the_same_result(quick_run, images):
    model, path = mumu_baseline.load(str(quick_run.folder)), next(iter(images.values()))
    result = model.predict(path)
    assert result.detections and result.caption
    for source in (str(path), Image.open(path), np.array(Image.open(path))):
        other = model.predict(source)
        assert (other.tags, other.detections, other.caption) == (
            result.tags,
            result.detections,
            result.caption,
        )
        assert other.plot() == result.plot() != result.plot(min_score=1)
    assert [other.caption for other in model.predict([path, Image.open(path)])] == [result.caption] * 2

    thresholds = model.model.settings.thresholds
    assert result.tag_probabilities.keys() == thresholds.keys()
    scenes = {tag for tag, p in result.tag_probabilities.items() if p >= thresholds[tag] and "scene:" in tag}
    assert scenes == {f"scene:{label}" for label in result.tags.scene if f"scene:{label}" in thresholds}
    for source, message in ((np.zeros((3, 9, 9), np.float32), "must be uint8"), ("gone.jpg", r"gone\.jpg")):
        with pytest.raises(MumuError, match=message):
            model.predict(source)


def test_a_zip_gives_its_own_predictions(packed, images):
    results = mumu_baseline.load(packed.path).predict(list(images.values()))
    for result, submitted in zip(results, read_submission(packed.path).predictions(), strict=True):
        assert (result.tags, result.detections, result.caption) == (
            submitted.tags,
            submitted.detections,
            submitted.caption,
        )


def test_a_configs_name_gives_its_untrained_model_and_says_so(images, log):
    result = mumu_baseline.load("florence2-tiny").predict(next(iter(images.values())))
    assert (result.detections, result.caption, result.tag_probabilities) == ([], "An image.", {})
    assert log.text.count("was never trained to") == 3
    with pytest.raises(MumuError, match="has no box head"):
        mumu_baseline.load("florence2-tiny", changes={"boxes": "head"})


@pytest.mark.parametrize(
    "file", ["model.safetensors", "box_head.safetensors", "config.yaml", "tokenizer.json"]
)
def test_a_damaged_checkpoint_is_a_clear_error(quick_run, tmp_path, file):
    folder = shutil.copytree(quick_run.folder / "model", tmp_path / "damaged")
    (folder / file).write_bytes((folder / file).read_bytes()[:100])
    with pytest.raises(MumuError, match="damaged"):
        mumu_baseline.load(folder)


def test_what_is_no_model_is_named(tmp_path):
    (tmp_path / "text.zip").write_text("no archive")
    for path in (tmp_path, tmp_path / "nowhere", tmp_path / "text.zip"):
        with pytest.raises(MumuError, match=path.name):
            mumu_baseline.load(path)
