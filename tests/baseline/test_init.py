"""`mumu train --init`."""

import shutil

import pytest
import torch

from mumu_baseline import export_package, load, load_answerer, train
from mumu_baseline.checkpoint import open_checkpoint
from mumu_scoring.common.errors import MumuError
from mumu_scoring.rules import load_rules, rules_with
from mumu_scoring.split import Category, LabelledObject, Record
from tests.baseline.helpers import (
    UNVALIDATED,
    best_weights,
    largest_difference,
    quick_config,
    save_tiny_encoder,
    write_split,
)

pytestmark = pytest.mark.slow

STILL = ("train.steps=1", "train.learning_rate=1e-12", "train.head_learning_rate=1e-12", UNVALIDATED)


def test_a_moved_checkpoint_carries_all_over_to_other_categories_and_tags(
    quick_run, train_split, tmp_path, log
):
    image = str(next((train_split / "images").iterdir()))
    data = [
        write_split(
            tmp_path / name,
            [Category(name)],
            [Record("1", image, 64, 64, objects=[LabelledObject(name, (1, 1, 30, 30))])],
        )
        for name in ("moon", "sun")
    ]
    rules = rules_with({"tags": {"quality": ["new", *reversed(load_rules().tags["quality"])]}}, "rules")
    moved = shutil.copytree(quick_run.folder / "model", tmp_path / "moved")
    run = train(quick_config(*STILL), data, tmp_path / "run", init=moved, rules=rules)
    assert log.messages[0].startswith("Running on ") and log.messages[0].endswith(" in float32.")
    assert run.splits == data and "images/s" in log.text and "is not validated" in log.text
    before, after = best_weights(quick_run.folder), best_weights(run.folder)
    old, new = (open_checkpoint(folder).settings for folder in (moved, run.folder))
    assert new.box_head.classes[:2] == ("moon", "sun") and set(old.box_head.classes) < set(
        new.box_head.classes
    )
    tables = before.pop("box_head/class_embeddings"), after.pop("box_head/class_embeddings")
    assert torch.allclose(
        tables[0][-1], tables[1][new.box_head.classes.index(old.box_head.classes[-1])], atol=1e-6
    )
    for part in ("classify.1.weight", "classify.1.bias", "classify_statistics.weight"):
        name = f"tag_head/{part}"
        after[name] = torch.cat([after[name][1:11].flip(0), after[name][11:]])
    # These include the heads' calibration, although the images are others.
    assert largest_difference(before, after) < 1e-6 and before["box_head/input_mean"].any()
    assert new.thresholds == old.thresholds


def test_it_keeps_what_can_no_longer_learn_and_the_tokenizer_and_lists_its_stages(
    demo, train_split, tmp_path
):
    model, other = str(save_tiny_encoder(tmp_path / "vit", "vit")), demo.split("validation").folder
    small = ("model.decoder={vocabulary: 300, width: 32, layers: 1}", "heads.box=null")
    changes = ("train.steps=3", "train.lora.rank=2", "train.learning_rate=0.05", UNVALIDATED)
    first = train(quick_config(*small, *changes, model=model), train_split, tmp_path / "first")
    expected, untrained = (load_answerer(first.folder, adapted=flag).model for flag in (True, False))
    assert largest_difference(*(m.network.vision.state_dict() for m in (expected, untrained))) > 1e-3

    shutil.rmtree(model)
    frozen = quick_config(*small, *STILL, "train.lora.rank=2", "train.freeze_image_encoder=true", model=model)
    second = train(frozen, other, tmp_path / "second", init=first.folder)
    shutil.rmtree(first.folder)
    assert train(frozen, other, second.folder, init=first.folder) == second
    third = train(frozen, train_split, tmp_path / "third", init=second.folder)
    loaded = load(third.folder).model
    assert largest_difference(expected.state_dict(), loaded.state_dict()) < 1e-6
    assert loaded.tokens.tokenizer.get_vocab() == expected.tokens.tokenizer.get_vocab()

    package = export_package(third.folder, tmp_path / "package")
    readme = (package / "README.md").read_text()
    assert "\n1. 3 steps of 4 images, with one LoRA of rank 2" in readme
    assert all(f"\n{number}. 1 steps of 4 images, without LoRA." in readme for number in (2, 3))
    for path in (*package.rglob("*.*"), *(third.folder / "model").rglob("*.*")):
        assert str(tmp_path).encode() not in path.read_bytes(), path


def test_what_it_cannot_keep_is_refused_and_a_longer_run_points_to_it(quick_run, train_split, tmp_path):
    for change in ("model.tag_width=64", "heads.box.width=64"):
        with pytest.raises(MumuError, match=f"another {change.partition('=')[0]}"):
            train(quick_config(change), train_split, tmp_path / "new", init=quick_run.folder)
    assert not (tmp_path / "new").exists()
    copy = shutil.copytree(quick_run.folder, tmp_path / "copy")
    with pytest.raises(MumuError, match=r"(?s)differs in: steps.*mumu train --init"):
        train(quick_config("train.steps=80"), train_split, copy)
