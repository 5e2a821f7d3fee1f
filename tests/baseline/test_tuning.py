"""`mumu tune`, on splits whose best settings are known."""

import json
import shutil

import msgspec
import pytest

from mumu import cli
from mumu_baseline import evaluate, export_package, load, tune
from mumu_baseline.checkpoint import open_checkpoint
from mumu_baseline.profiling import count_costs, declared_figures
from mumu_baseline.runtime.models import UnifiedModel
from mumu_scoring import MumuError
from mumu_scoring.split import Category, LabelledObject
from tests.baseline.helpers import NO_BOXES, changed_split

pytestmark = pytest.mark.slow
SKIP = ("spice", "clipscore")
IMAGES = 24


def scores(model, split, out):
    return evaluate(model, split, out, skip=SKIP, with_costs=False).models[0]


def chosen(tuning):
    return {trial.key: trial.value for trial in tuning.trials if trial.chosen and trial.gain}


def test_the_size_that_made_the_labels_wins_with_one_pass_for_each(mobile_run, demo, tmp_path, monkeypatch):
    train = demo.split("train")
    photos = [train.image_path(record) for record in train.records()][:IMAGES]
    answers = load(mobile_run.folder, changes={"image_size": 96}).predict(photos)
    objects = [[LabelledObject(box.label, box.bbox_xyxy) for box in a.detections[:3]] for a in answers]
    names = sorted({each.label for found in objects for each in found})
    labels = [NO_BOXES | {"objects": found, "tags": None, "captions": None} for found in objects]
    split = changed_split(train, tmp_path / "split", list(map(Category, names)), labels)
    sizes, real, out = [], UnifiedModel.encode, tmp_path / "tuned"

    def encode(model, pixels):
        sizes.extend([pixels.shape[-1]] * len(pixels))
        return real(model, pixels)

    def stop(stage, done, total):
        if (stage, done) == ("Predicting at 96 pixels", 16):
            raise KeyboardInterrupt

    monkeypatch.setattr(UnifiedModel, "encode", encode)
    monkeypatch.setattr("mumu_baseline.tuning.scoring.CandidateScorer._seconds", lambda *_: 1.0)
    with pytest.raises(KeyboardInterrupt):
        tune(mobile_run.folder, split, out, skip=SKIP, progress=stop)
    tuning = tune(mobile_run.folder, split, out, skip=SKIP)
    assert [sizes.count(size) for size in (96, 128, 160)] == [IMAGES] * 3
    assert chosen(tuning)["model.image_size"] == "96" and "predict.beams" not in chosen(tuning)
    assert open_checkpoint(out).run and open_checkpoint(out).settings.architecture.image_size == 96
    before, after = (scores(model, split, tmp_path / "report") for model in (mobile_run.folder, out))
    assert tuning.before["detection"] == pytest.approx(before.scores["detection"])
    assert tuning.after["detection"] == pytest.approx(after.scores["detection"])
    assert "tuned on this split" in after.warnings[-1]


def test_bad_thresholds_are_refitted_and_those_without_labels_stay(mobile_run, demo, tmp_path):
    model = shutil.copytree(mobile_run.folder / "model", tmp_path / "model")
    settings = open_checkpoint(model).settings
    settings = msgspec.structs.replace(settings, thresholds=dict.fromkeys(settings.thresholds, 0.999))
    (model / "config.yaml").write_bytes(msgspec.yaml.encode(settings))
    train = demo.split("train")
    scenes = [{"scene": record.tags["scene"]} for record in train.records()][:IMAGES]
    labels = [NO_BOXES | {"tags": tags, "captions": None} for tags in scenes]
    split = changed_split(train, tmp_path / "split", [], labels)
    tuning = tune(model, split, tmp_path / "tuned", sizes=[], skip=SKIP)
    assert chosen(tuning) == {"tag thresholds": "refitted"} and tuning.before["tagging"] == 0
    package = export_package(tmp_path / "tuned", tmp_path / "package")
    moved = {tag for tag, value in open_checkpoint(package).settings.thresholds.items() if value != 0.999}
    assert moved == {f"scene:{label}" for tags in scenes for label in tags["scene"]}
    assert scores(tmp_path / "tuned", split, tmp_path / "report").scores["tagging"] > 0


def test_on_ten_images_a_zip_keeps_its_settings(packed, demo, tmp_path, capsys, java):
    split, out = demo.split("validation").folder, tmp_path / "tuned"
    cli.run(
        ["tune", str(packed.path), f"--data={split}", f"--out={out}", "--size=96", "--skip=spice,clipscore"]
    )
    shown = capsys.readouterr().out
    assert "Nothing gains clearly" in shown and "Fewer than 20 images" in shown
    assert open_checkpoint(out).settings == open_checkpoint(packed.path).settings
    (theirs,) = evaluate(packed.path, split, tmp_path / "report", skip=SKIP).models
    ours = json.loads((out / "tuning.json").read_text())
    for name in ("tagging", "detection", "cider"):
        assert ours["before"][name] == pytest.approx(theirs.scores[name])
    assert ours["efficiency"] == pytest.approx(theirs.scores["efficiency"])


def test_costs_counted_in_place_are_those_that_pack_measures(quick_run, mobile_run, packed):
    other = load(mobile_run.folder)
    ours, theirs = count_costs(load(quick_run.folder).model), declared_figures(packed.profile)
    assert (ours.parameters_m, ours.gflops_224) == (theirs.parameters_m, theirs.gflops_224)
    assert count_costs(other.model) != ours


def test_training_and_secret_splits_and_impossible_sizes_are_refused(mobile_run, demo, tmp_path):
    for split, sizes, message in (
        ("train", None, "was trained on"),
        ("private_test", None, "secret test split"),
        ("validation", [101], "must be a multiple of"),
    ):
        with pytest.raises(MumuError, match=message):
            tune(mobile_run.folder, demo.split(split).folder, tmp_path / "out", sizes=sizes, skip=SKIP)
    assert not list(tmp_path.iterdir())
