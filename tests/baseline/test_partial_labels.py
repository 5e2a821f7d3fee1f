"""Splits that can teach only some tasks, or only some tags."""

import pytest

from mumu_baseline import load, pack, train
from mumu_baseline.training.splits import open_data
from mumu_scoring import load_rules, read_submission
from mumu_scoring.common.progress import no_progress
from tests.baseline.helpers import NO_BOXES, changed_split, logged_losses, quick_config

pytestmark = pytest.mark.slow

WITHOUT = {"tags": {"tags": None, "unchecked_tags": None}, "detect": NO_BOXES, "caption": {"captions": None}}


def only(task):
    return {field: None for other, fields in WITHOUT.items() if other != task for field in fields}


@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize("task", WITHOUT)
def test_an_untrained_task_gives_no_output_and_says_so(task, demo, tmp_path, log):
    split = demo.split("train")
    data = changed_split(split, tmp_path / "data", split.categories * (task == "detect"), [only(task)] * 10)
    run = train(quick_config("train.steps=2", "train.degrade_share=0"), data, tmp_path / "run")
    assert len(run.info.best.scores.keys() & {"tagging", "detection", "cider"}) == (task != "tags")
    log.clear()
    pack(run.folder, data, tmp_path / "out", as_zip=False)
    for other, verb in (("tags", "tag"), ("detect", "detect"), ("caption", "caption")):
        assert (f"never trained to {verb}" in log.text) == (other != task)
    predictions = list(read_submission(tmp_path / "out").predictions())
    assert any(p.detections for p in predictions) == (task == "detect")
    assert task == "caption" or {p.caption for p in predictions} == {"An image."}
    assert any(p.tags.quality or p.tags.scene or p.tags.event for p in predictions) == (task == "tags")
    assert ("never trained to detect" in (tmp_path / "out/README.md").read_text()) == (task != "detect")


def test_a_tag_without_a_checked_negative_is_neither_learned_nor_predicted(demo, tmp_path, log):
    rows = [{"tags": {"scene": ["beach"], "event": ["wedding"] * (row % 2)}} for row in range(8)]
    data = changed_split(demo.split("train"), tmp_path / "data", [], [only("tags") | row for row in rows])
    run = train(quick_config("train.steps=2"), data, tmp_path / "run")
    assert "no image is known to lack them: beach." in log.text and "tags" in logged_losses(run.folder)[0]
    result = load(run.folder).predict(next(data.glob("*.jpg")))
    assert "event:wedding" in result.tag_probabilities and "scene:beach" not in result.tag_probabilities
    assert not result.tags.scene


@pytest.mark.parametrize(("tag", "learned"), [("blur", 0), ("quality_good", 10)])
def test_only_images_without_a_fault_can_be_degraded_into_negatives(demo, tmp_path, tag, learned):
    data = changed_split(
        demo.split("train"), tmp_path / "data", [], [only("tags") | {"tags": {"quality": [tag]}}] * 4
    )
    opened = open_data(quick_config().train, [data], None, load_rules(), no_progress)
    assert len(opened.learned_tags) == learned
