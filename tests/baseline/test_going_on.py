"""Training on several splits, from an earlier run, and with keys that override each other."""

import logging
import shutil

import pytest
import torch

from mumu_baseline import devices, load_config, train
from mumu_baseline.assembly import load_trained, read_best
from mumu_baseline.config import changed, config_names, parse_changes
from mumu_baseline.overrides import warn_of_overridden_keys
from mumu_baseline.training.pace import Pace
from mumu_baseline.training.starting import open_data
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import no_progress
from mumu_scoring.rules import load_rules, rules_with
from mumu_scoring.split import Category, LabelledObject, Record, write_split_files
from tests.baseline.helpers import best_weights, largest_difference, quick_config, save_tiny_encoder

RULES = load_rules()
BOX = (1, 1, 30, 30)
STILL = (
    "train.steps=1",
    "train.learning_rate=1e-12",
    "train.head_learning_rate=1e-12",
    "train.validation_images=0",
)


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mumu_baseline"), "propagate", True)
    caplog.set_level(logging.INFO, "mumu_baseline")
    return caplog


def split_of(folder, categories, records):
    folder.mkdir()
    write_split_files(folder, categories, records)
    return folder


def test_joined_splits_keep_what_each_image_was_checked_for(tmp_path):
    pets = [Category("dog"), Category("couch", synonyms=("sofa",))]
    first = split_of(
        tmp_path / "pets", pets, [Record("1", "1.png", 9, 9, objects=[LabelledObject("dog", BOX)])]
    )
    rooms = [Category("Sofa", sets=("seats",)), Category("lamp"), Category("chair", sets=("seats",))]
    records = [
        Record("1", "1.png", 9, 9, objects=[LabelledObject("Sofa", BOX)]),
        Record("2", "2.png", 9, 9, objects=[], covers="seats", partial=["Sofa"]),
        Record("3", "3.png", 9, 9, objects=[], absent=["lamp"]),
        Record("4", "4.png", 9, 9, captions=["A room."]),
    ]
    second = split_of(tmp_path / "rooms", rooms, records)
    index = open_data(quick_config(), [first, second], None, RULES, no_progress).index
    rows = list(map(index.record, range(5)))
    assert [sorted(index.split.checked_categories(row)) for row in rows] == [
        ["couch", "dog"],
        ["chair", "couch", "lamp"],
        ["chair", "couch"],
        ["lamp"],
        [],
    ]
    assert (rows[1].objects[0].label, rows[2].partial, index.sources) == (
        "couch",
        ["couch"],
        ["pets", "rooms"],
    )
    assert [index.split.image_path(row) for row in rows[:2]] == [first / "1.png", second / "1.png"]
    with pytest.raises(MumuError, match="given twice"):
        open_data(quick_config(), [first, first], None, RULES, no_progress)
    with pytest.raises(MumuError, match="validation split is the training split"):
        open_data(quick_config(), [first, second], second, RULES, no_progress)


def test_a_held_out_photo_is_not_trained_on_through_another_split(tmp_path):
    folders = [
        split_of(tmp_path / name, [], [Record(str(n), "a.png", 9, 9, **labels) for n in range(40)])
        for name, labels in (("tags", {"tags": {"scene": []}}), ("captions", {"captions": ["A dog."]}))
    ]
    data = open_data(quick_config(), folders, None, RULES, no_progress)
    trained = {row % 40 for pool in data.pools for row in pool.rows.tolist()}
    assert len(data.validation_rows) == 8
    assert trained == set(range(40)) - {row % 40 for row in data.validation_rows.tolist()}


@pytest.mark.slow
def test_init_carries_everything_over_also_to_other_categories_and_tags(quick_run, demo, tmp_path, said):
    image = str(next((demo.split("train").folder / "images").iterdir()))
    moons = [Record("1", image, 64, 64, objects=[LabelledObject("moon", BOX)])]
    suns = [Record("1", image, 64, 64, objects=[LabelledObject("sun", BOX)])]
    data = [split_of(tmp_path / n, [Category(n)], own) for n, own in (("moon", moons), ("sun", suns))]
    rules = rules_with({"tags": {"quality": ["new", *reversed(RULES.tags["quality"])]}}, "rules")
    run = train(quick_config(*STILL), data, tmp_path / "run", init=quick_run.folder, rules=rules)
    assert said.messages[0].startswith("Running on the CPU") and said.messages[0].endswith(" in float32.")
    assert run.splits == data and "images/s" in said.text and "is not validated" in said.text
    before, after = best_weights(quick_run.folder), best_weights(run.folder)
    old, new = (each.info.heads["box"]["names"] for each in (quick_run, run))
    assert new[:2] == ["moon", "sun"] and set(old) < set(new)
    tables = before.pop("box_head.name_embeddings"), after.pop("box_head.name_embeddings")
    assert torch.allclose(tables[0][-1], tables[1][new.index(old[-1])], atol=1e-6)
    for part in ("classify.1.weight", "classify.1.bias", "read_statistics.weight"):
        name = f"tag_head.{part}"
        after[name] = torch.cat([after[name][1:11].flip(0), after[name][11:]])
    assert largest_difference(before, after) < 1e-6
    assert read_best(run)[1].thresholds == read_best(quick_run)[1].thresholds


@pytest.mark.slow
def test_init_keeps_what_can_no_longer_learn_and_the_tokenizer(demo, tmp_path):
    model, data = str(save_tiny_encoder(tmp_path / "vit", "vit")), demo.split("train").folder
    small = ("model.decoder={vocabulary: 300, width: 32, layers: 1}", "heads.box=null")
    changes = ("train.steps=3", "train.lora.rank=2", "train.learning_rate=0.05", "train.validation_images=0")
    first = train(quick_config(*small, *changes, model=model), data, tmp_path / "first")
    frozen = quick_config(*small, *STILL, "train.freeze_image_encoder=true", model=model)
    second = train(frozen, demo.split("validation").folder, tmp_path / "second", init=first.folder)
    expected, untrained = (load_trained(first, adapted=each) for each in (True, False))
    shutil.rmtree(first.folder)
    assert (
        train(frozen, demo.split("validation").folder, second.folder, init=first.folder, rules=RULES)
        == second
    )
    third = load_trained(train(frozen, data, tmp_path / "third", init=second.folder))
    encoders = (each.model.backbone.network.vision.state_dict() for each in (expected, untrained))
    assert largest_difference(*encoders) > 1e-3
    assert largest_difference(expected.model.state_dict(), third.model.state_dict()) < 1e-6
    assert third.processor.get_vocab() == expected.processor.get_vocab()


@pytest.mark.slow
def test_init_keeps_the_box_heads_calibration_on_other_images(demo, tmp_path):
    config = quick_config(*STILL, "train.freeze_image_encoder=true")
    first = train(config, demo.split("train").folder, tmp_path / "first")
    other = demo.split("validation").folder
    second, fresh = (
        train(config, other, tmp_path / "a", init=first.folder),
        train(config, other, tmp_path / "b"),
    )
    before, after, anew = (best_weights(run.folder) for run in (first, second, fresh))
    for name in (f"box_head.{each}" for each in ("centre", "spread", "outline_axes", "text_centre")):
        assert torch.equal(before[name], after[name]) and not torch.equal(before[name], anew[name]), name


@pytest.mark.slow
def test_what_init_cannot_keep_is_refused_and_a_longer_run_points_to_it(quick_run, demo, tmp_path):
    data = demo.split("train").folder
    for change in ("model.tag_width=64", "heads.box.width=64"):
        with pytest.raises(MumuError, match=f"another {change.partition('=')[0]}"):
            train(quick_config(change), data, tmp_path / "new", init=quick_run.folder)
    with pytest.raises(MumuError, match="cannot be a backbone"):
        (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
        train(quick_config(model=str(tmp_path)), data, tmp_path / "new")
    assert not (tmp_path / "new").exists()
    with pytest.raises(MumuError, match=r"(?s)differs in: steps.*mumu train --init"):
        train(quick_config("train.steps=80"), data, quick_run.folder)


def test_the_later_of_steps_and_epochs_wins(tmp_path, said):
    def length(name, *changes):
        train = load_config(name, changes=parse_changes(changes)).train
        return train.steps or f"{train.epochs:g} epochs"

    (tmp_path / "mine.yaml").write_text("extends: florence2-tiny\ntrain: {epochs: 3}")
    assert length("florence2-tiny", "train.epochs=50") == "50 epochs"
    assert length("florence2-tiny", "train.steps=5", "train.epochs=50", "train.steps=7") == 7
    assert length(tmp_path / "mine.yaml") == "3 epochs"
    assert changed(load_config("florence2-tiny"), {"train": {"epochs": 2}}).train.steps is None
    assert not said.messages
    assert length("florence2-tiny", "train={epochs: 2, steps: 4}") == 4
    assert said.messages == ["train.epochs is ignored, because train.steps comes after it."]
    with pytest.raises(MumuError, match="two models"):
        load_config(model="one", changes={"model": {"name": "other"}})


def test_a_key_that_another_leaves_without_effect_is_named(said):
    for name in config_names():
        warn_of_overridden_keys(load_config(name))
    assert not said.messages
    warn_of_overridden_keys(load_config("mobile", changes=parse_changes(["train.smallest_crop=0.5"])))
    assert said.messages == ["train.smallest_crop will have no effect, because train.cache_features is true."]


def test_a_gpu_that_torch_cannot_use_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(devices, "_PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert devices.unusable_gpu() is None
    (card := tmp_path / "pci" / "0000:01:00.0").mkdir(parents=True)
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    assert "Install NVIDIA's driver" in devices.unusable_gpu()
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA T4'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert "built without CUDA" in devices.unusable_gpu()


def test_progress_gives_mean_losses_speed_and_time_left(monkeypatch):
    monkeypatch.setattr("time.monotonic", iter([0, 10, 20, 30]).__next__)
    pace, losses = Pace(0, 603, 8), [{"tags": 9.0}, {"tags": 2.0, "caption": 5.0}, {"tags": 1.0}]
    lines = [pace.line(losses[:step]) for step in (1, 2, 3)]
    monkeypatch.undo()
    assert lines[0] and lines[1:] == [
        None,
        "Step 3 of 603, 0.8 images/s, 1 h 40 min left. Losses: tags 1.500, caption 5.000.",
    ]
