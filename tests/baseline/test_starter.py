"""`starter`, with its real weights."""

import json
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch

from mumu_baseline import classes, load, train
from mumu_baseline.checkpoint import model_path, open_checkpoint
from mumu_baseline.config import SIGLIP, changed
from mumu_baseline.labelling.labelling import label
from mumu_baseline.runtime.images import ImageGeometry
from mumu_baseline.runtime.postprocessing import RawOutput
from mumu_baseline.runtime.settings import Settings
from mumu_baseline.starter import SHIPPED
from mumu_baseline.training.validation import Validator
from mumu_scoring.rules import load_rules
from mumu_scoring.split import Record, Split, SplitInfo, load_split
from tests.baseline.helpers import changed_split, write_split

LIVING_ROOM = "coco_sample/images/000000000139.jpg"


def test_the_shipped_heads_are_small_and_name_no_path():
    assert sum(path.stat().st_size for path in SHIPPED.iterdir()) <= 6e6
    assert '"/' not in (SHIPPED / "training.json").read_text()


def test_a_run_of_the_users_own_keeps_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "starter/model").mkdir(parents=True)
    assert str(model_path("starter")) == "starter"


def test_the_shipped_embeddings_are_siglips_of_the_general_list(monkeypatch):
    names = classes.general_classes()
    computed = classes._encode(SIGLIP, names[::400]).float()
    monkeypatch.setattr(classes, "_encode", lambda *_: pytest.fail("run store_general_embeddings()"))
    assert (classes.embed_texts(SIGLIP, names)[::400] * computed).sum(dim=1).min() > 0.995


@pytest.mark.slow
def test_it_tags_detects_and_captions_a_photo_without_training(shared_data, mumu):
    (answer,) = json.loads(mumu("predict", "starter", shared_data / LIVING_ROOM, "--json").stdout)
    assert answer["tags"]["scene"] == ["indoor", "living_room"]
    assert {"person", "tv"} <= {box["label"] for box in answer["detections"][:10]}
    assert "living room" in answer["caption"]
    assert len(open_checkpoint("starter").settings.thresholds) == 63


@pytest.mark.slow
def test_a_training_that_forgets_loses_to_the_model_that_it_started_from(shared_data, mumu, tmp_path, log):
    sample = shared_data / "coco_sample"
    files = "--images", sample / "images", "--instances", sample / "instances.json"
    mumu("data", "import", "coco", *files, "--out", tmp_path / "coco")
    coco = load_split(tmp_path / "coco")
    data, validation = (changed_split(coco, tmp_path / str(n), coco.categories, [{}] * n) for n in (4, 3))
    ruinous = {"steps": 8, "batch_size": 4, "learning_rate": 0.1, "tasks": {"tags": 0, "caption": 0}}
    config = changed(open_checkpoint("starter").config, {"train": ruinous, "model": {"image_size": 384}})
    run = train(config, data, tmp_path / "run", validation=validation, init="starter")
    assert run.info.best.step == 0 and "No step beat the model before training" in log.text
    first, kept = (load(name).model.network.detector.state_dict() for name in ("starter", run.folder))
    torch.testing.assert_close(kept, first)
    steps = json.loads((run.folder / "history.json").read_text())["validations"]
    assert np.diff([step["scores"]["detection"] for step in steps]) < 0


@pytest.mark.slow
def test_it_teaches_by_name_and_gives_no_consensus_as_a_probability(shared_data, tmp_path):
    photos = write_split(tmp_path / "photos", [], [Record("room", str(shared_data / LIVING_ROOM), 640, 426)])
    (record,) = load_split(label(photos, tmp_path / "labelled", captions="starter").folder).records()
    assert "living room" in record.model_labels.caption.text
    assert record.model_labels.caption.confidence is None


def test_the_teachers_answers_do_not_replace_an_inherited_threshold():
    starter = msgspec.yaml.decode((SHIPPED / "config.yaml").read_bytes(), type=Settings)
    records = [Record(str(row), f"{row}.jpg", 8, 8) for row in range(4)]
    split = Split(Path("photos"), (), SplitInfo())
    index = SimpleNamespace(split=split, record=records.__getitem__)
    data = SimpleNamespace(validation=index, validation_rows=np.arange(4), learned_tags=[])
    guesses = np.tile([[1], [1], [0], [0]], len(starter.tag_names))
    teacher = SimpleNamespace(tags=starter.teacher_tags, fill_gaps=lambda *_: guesses)
    validator = Validator(data, load_rules(), None, teacher)
    validator._scores = lambda *_: ([{}], 0)
    outputs = [RawOutput(ImageGeometry(8, 8), dict.fromkeys(starter.tag_names, p)) for p in (1, 1, 0.9, 0.9)]
    assert validator._tune(starter, [None], 1, records, outputs).settings.thresholds == starter.thresholds
