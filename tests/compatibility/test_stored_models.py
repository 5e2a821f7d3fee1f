"""Runs, packages and exports of the releases predict what they did. README.md describes the samples."""

import json
import shutil
import zipfile
from pathlib import Path

import msgspec
import pytest

from mumu.cli import run as run_command
from mumu_baseline import export_package, load, train
from mumu_baseline.checkpoint import has_own_code, load_run, open_checkpoint
from mumu_baseline.config import changed
from mumu_scoring import read_submission
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.common.images import find_images


@pytest.fixture
def stored(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).parent / "v1", tmp_path / "v1")
    for path in folder.glob("*_run/run.json"):
        path.write_text(path.read_text().replace("/tmp/sample", str(folder)))
    monkeypatch.chdir(folder)
    monkeypatch.setenv("MUMU_CACHE", str(tmp_path / "cache"))
    return folder


def assert_predicts(model, expected):
    images = find_images(Path("split"))
    results = load(model).predict([images[answer["image_id"]] for answer in expected])
    for result, answer in zip(results, expected, strict=True):
        assert (msgspec.to_builtins(result.tags), result.caption) == (answer["tags"], answer["caption"])
        # Another processor rounds otherwise, and may swap boxes of nearly equal scores.
        ours = sorted((box.label, *box.bbox_xyxy, 100 * box.score) for box in result.detections)
        theirs = sorted((box["label"], *box["bbox_xyxy"], 100 * box["score"]) for box in answer["detections"])
        assert ours == [pytest.approx(box, abs=0.02) for box in theirs]
    assert len(results) == 4


def packed_answers(path):
    return msgspec.to_builtins(list(read_submission(Path(path)).predictions()))


@pytest.mark.parametrize("name", ["box_run", "lora_run", "mobile_run"])
def test_a_run_predicts_what_it_did_and_stays_as_it_is(stored, name):
    before = fingerprint(stored / name)
    assert_predicts(name, json.loads(Path(f"predictions/{name}.json").read_text()))
    assert fingerprint(stored / name) == before


@pytest.mark.parametrize(
    ("run", "package"), [("run", "submission.zip"), ("box_run", "box.zip"), ("mobile_run", "mobile.zip")]
)
def test_a_package_predicts_what_it_did_and_so_does_its_run_packed_again(stored, run, package):
    assert has_own_code(Path(package))
    assert_predicts(package, packed_answers(package))
    assert_predicts(export_package(run, "again"), packed_answers(package))


def test_an_export_predicts_what_its_run_did_and_can_be_packed(stored):
    zipfile.ZipFile("export.zip").extractall("export")
    assert has_own_code(Path("export"))
    expected = json.loads(Path("predictions/mobile_run.json").read_text())
    assert_predicts("export", expected)
    assert_predicts(export_package("export", "again"), expected)


def test_a_package_with_edited_code_is_not_taken_for_a_released_one(stored):
    zipfile.ZipFile("box.zip").extractall("box")
    assert has_own_code(Path("box"))
    with Path("box/unified_runtime/pipeline.py").open("a") as file:
        file.write("_NEVER = 0\n")
    assert not has_own_code(Path("box"))


def test_a_stopped_run_resumes_with_its_optimizer_and_its_history(stored, java):
    import torch

    before = torch.load("stopped_run/checkpoint.pt", weights_only=True)
    run_command(["train", "--resume", "--out", "stopped_run"])
    losses = json.loads(Path("stopped_run/history.json").read_text())["losses"]
    assert (len(losses), losses[:4]) == (8, json.loads(before["history"])["losses"])
    assert load_run("stopped_run").info.finished
    assert [stage.steps for stage in open_checkpoint("stopped_run").provenance.stages] == [8]
    assert not Path("stopped_run/base").exists()


@pytest.mark.parametrize("earlier", ["mobile_run", "mobile.zip"])
def test_training_starts_from_a_run_or_its_package(stored, earlier, java):
    checkpoint = open_checkpoint(earlier)
    config = changed(checkpoint.config, {"train": {"steps": 1, "head_learning_rate": 1e-9}})
    run = train(config, "demo/train", "further", init=earlier)
    before, after = (
        load(model).predict("split/images/7f31a4e9cd099768.jpg") for model in (earlier, run.folder)
    )
    assert after.caption == before.caption
    assert after.tag_probabilities == pytest.approx(before.tag_probabilities, abs=1e-4)
    assert after.detections[0].score == pytest.approx(before.detections[0].score, abs=1e-4)


def test_the_history_of_a_run_names_the_run_that_it_started_from(stored):
    stages = open_checkpoint("mobile_run").provenance.stages
    assert [(stage.steps, stage.lora_rank) for stage in stages] == [(30, 2), (10, 0)]
