"""`mumu label`, with teachers that follow a script. test_teachers.py has the real kinds."""

import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch

from mumu_baseline import SplitDataset, label, train
from mumu_baseline.config import TrainConfig
from mumu_baseline.data.batches import TrainingDataset, collate
from mumu_baseline.data.sampler import SampleKey
from mumu_baseline.labelling.teacher import Teacher
from mumu_baseline.losses import class_loss, tag_loss
from mumu_baseline.training.distillation import CropTeacher
from mumu_baseline.training.splits import open_data
from mumu_scoring import MumuError, Prediction, Tags, prepare_reference, score_predictions
from mumu_scoring.common.progress import no_progress
from mumu_scoring.predictions import Detection
from mumu_scoring.split import (
    Category,
    LabelledObject,
    ModelBox,
    ModelBoxes,
    ModelCaption,
    ModelLabels,
    ModelTags,
    load_split,
)
from tests.baseline.helpers import UNVALIDATED, logged_losses, quick_config, tiny_florence
from tests.data.helpers import RULES, make_source, picture, records

LEFT, RIGHT, BELOW = (0, 0, 20, 20), (30, 0, 60, 20), (0, 25, 60, 45)
BOXES = [("couch", BELOW, 0.6), ("dog", LEFT, 0.5), ("wolf", LEFT, 0.4), ("cow", RIGHT, 0.3)]
BOXES += [("bull", RIGHT, 0.2), ("yak", RIGHT, 0.12), ("flea", (50, 40, 52, 42), 0.05)]
CATEGORIES = ["dog", Category("sofa", ("couch",))]
PEOPLE = {
    "objects": [LabelledObject("dog", LEFT)],
    "absent": [],
    "tags": {"scene": ["beach"]},
    "unchecked_tags": {"scene": ["farm"]},
    "captions": ["A dog."],
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MUMU_CACHE", str(tmp_path / "cache"))


class Scripted(Teacher):
    name, digest, round_size, tags = "script", "1", 2, ("scene:beach", "scene:farm", "event:wedding")

    def __init__(self, stop_at=None):
        self.asked, self.stop_at = [], stop_at

    def answers(self, questions):
        for question in questions:
            if len(self.asked) == self.stop_at:
                raise KeyboardInterrupt
            self.asked.append((Path(question.path).stem, question.tasks))
            labels = ModelLabels(
                ModelBoxes(self.name, [ModelBox(*box) for box in BOXES]),
                ModelTags(self.name, dict(zip(self.tags, (0.1, 0.9, None), strict=True))),
                ModelCaption(self.name, "A cow.", 0.5),
            )
            yield question, labels if Path(question.path).exists() else OSError(f"No {question.path}.")


def labelled(source, teacher=None, name="out", **options):
    teacher = teacher or Scripted()
    return label(source, source.parent / name, boxes=teacher, tags=teacher, captions=teacher, **options)


@pytest.fixture
def source(tmp_path):
    return make_source(tmp_path / "source", {"known": PEOPLE, "bare": {}}, CATEGORIES)


def names(record):
    return [box.label for box in record.model_boxes]


def test_gaps_are_filled_and_no_label_of_a_person_changes(source):
    teacher = Scripted()
    out = labelled(source, teacher).folder
    assert teacher.asked == [("known", ("boxes", "tags")), ("bare", ("boxes", "tags", "caption"))]
    before, after = records(source), records(out)
    assert {key: msgspec.structs.replace(r, model_labels=None) for key, r in after.items()} == before
    assert (out / "categories.json").read_bytes() == (source / "categories.json").read_bytes()
    known, bare = after["known"], after["bare"]
    # The person's dog gets no second box and no second name. A name far behind its box's best goes.
    assert names(known) == ["sofa", "cow", "bull"]
    assert names(bare) == ["sofa", "dog", "wolf", "cow", "bull"]
    assert known.model_labels.tags == ModelTags("script", {"scene:farm": 0.9, "event:wedding": None})
    assert (known.model_labels.caption, bare.model_labels.caption.text) == (None, "A cow.")
    assert load_split(out).image_path(bare).read_bytes() == (source / bare.image).read_bytes()
    assert labelled(out, teacher, "again").counts.total() == 2 and len(teacher.asked) == 2


def test_a_list_of_categories_and_a_least_score_choose_the_boxes(source):
    out = labelled(source, categories=[Category("Cattle", ("cow",)), Category("dog")], only=True).folder
    assert list(map(names, records(out).values())) == [["Cattle"], ["dog", "Cattle"]]
    assert names(records(labelled(source, min_score=0.45).folder)["bare"]) == ["sofa", "dog"]


def test_a_stopped_call_resumes_and_only_new_or_failed_photos_are_asked_again(tmp_path, log):
    source = make_source(tmp_path / "source", {name: {} for name in "abcde"})
    with pytest.raises(KeyboardInterrupt):
        labelled(source, Scripted(stop_at=3))
    assert not (tmp_path / "out").exists()
    picture("another").save(source / "images/a.jpg")
    (source / "images/e.jpg").rename(tmp_path / "e.jpg")
    result = labelled(source, teacher := Scripted())
    assert [name for name, _ in teacher.asked] == ["a", "d", "e"] and result.unanswered == 1
    assert "e.jpg. script gives it no label." in log.text and not records(result.folder)["e"].model_labels
    (tmp_path / "e.jpg").rename(source / "images/e.jpg")
    assert labelled(source, teacher := Scripted()).unanswered == 0 and len(teacher.asked) == 1
    shutil.rmtree(source / "images")
    with pytest.raises(MumuError, match="No photo could be labelled"):
        labelled(source)


def test_corrected_labels_are_not_replaced_and_a_secret_split_stays_secret(source):
    out = labelled(secret := source.rename(source.with_name("private_test"))).folder
    assert load_split(out).secret and (out / ".gitignore").is_file()
    edited = (out / "annotations.jsonl").read_text().replace("A cow.", "A calf.")
    (out / "annotations.jsonl").write_text(edited)
    with pytest.raises(MumuError, match="were edited"):
        labelled(secret)
    assert (out / "annotations.jsonl").read_text() == edited


def opened(folders, validation=None, **train):
    return open_data(TrainConfig(degrade_share=0, **train), folders, validation, RULES, no_progress)


def batch_of(data, rows):
    model = tiny_florence()
    head = type("Head", (), {})()
    model.settings = msgspec.structs.replace(
        model.settings, trained_categories=data.categories, box_head=head
    )
    dataset = TrainingDataset(data.reader, model)
    return collate([dataset[SampleKey(row, "caption", (0, 0, row))] for row in rows])


def test_training_weighs_model_labels_and_takes_silence_for_a_weak_negative(source):
    data = opened([labelled(source).folder], model_label_weight=0.5, silence_weight=0.2, flip=False)
    assert [c.name for c in data.categories] == ["dog", "sofa", "bull", "cow", "wolf"]
    batch = batch_of(data, [0, 1])
    targets = batch.box_targets
    assert targets.exhaustive.flatten().tolist() == pytest.approx([1, *[0.1] * 9])
    assert targets.certainties[0, :4].tolist() == pytest.approx([1, 1, 1, 4 / 9])
    assert targets.trust[0, :4].tolist() == pytest.approx([1, 0.5, 0.5, 2 / 9])
    assert targets.background.flatten().tolist() == pytest.approx([0.1, 0.1])
    captions = zip(batch.example_losses, batch.example_weights, strict=True)
    assert [weight for loss, weight in captions if loss == "caption"] == [1, 0.5]

    # A stray box is pushed down ten times as hard for the class that a person checked.
    logits = torch.zeros(2, 1, 5, requires_grad=True)
    class_loss(torch.tensor([0.4, 0.4, 0.45, 0.45]).expand(2, 1, 4), logits, targets).sum().backward()
    assert logits.grad[0, 0, 0] == pytest.approx(10 * logits.grad[0, 0, 3]) and logits.grad.min() > 0

    columns = [RULES.tag_labels.index(tuple(tag.split(":"))) for tag in Scripted.tags]
    assert data.reader.sample(data.index.record(0), None).tags[columns].tolist() == pytest.approx([1, 0.9, 0])
    assert batch.tag_weights[0, columns].tolist() == pytest.approx([1, 0.5, 0.1])
    loss = tag_loss(torch.zeros(1, 2), torch.tensor([[1, 0]]), torch.ones(2), [2], torch.tensor([1, 0.1]))
    assert loss.item() == pytest.approx(0.55 * np.log(2))

    without = opened([source.parent / "out"], model_label_weight=0)
    assert [c.name for c in without.categories] == ["dog", "sofa"]
    assert {row for pool in without.pools if pool.task != "tags" for row in pool.rows} == {0}


@pytest.mark.slow
@pytest.mark.parametrize("general_names", [False, True])
def test_crops_are_classified_unless_most_classes_have_a_models_boxes(general_names, source, monkeypatch):
    monkeypatch.setattr(CropTeacher, "_embed", lambda _, __, boxes: torch.ones(*boxes.shape[:2], 128) / 12)
    monkeypatch.setattr("mumu_baseline.training.initial.find_dual_encoder", lambda name: None)
    box = f"{{teacher: spelling, teacher_crops: 1, teacher_start: 0, general_names: {general_names}}}"
    config = quick_config(f"heads.box={box}", "train.steps=1", "train.tasks.tags=0", UNVALIDATED)
    run = train(config, labelled(source).folder, source.parent / "run")
    assert ("distillation" in logged_losses(run.folder)[0]) == general_names


def test_beside_another_split_a_teacher_is_silent_only_on_its_own_photos(source, tmp_path):
    cattle = [Category("cattle", ("cow",)), Category("wolf", novel=True)]
    other = make_source(tmp_path / "other", {"farm": {"objects": []}}, cattle)
    data = opened([other, labelled(source).folder])
    assert [c.name for c in data.categories] == ["cattle", "dog", "sofa", "bull"]
    assert batch_of(data, [0, 2]).box_targets.exhaustive.flatten().tolist() == pytest.approx(
        [1, 0, 0, 0, *[0.3] * 4]
    )
    item = SplitDataset([other, tmp_path / "out"])[2]
    assert item.labels.tolist() == [2, 1, 0, 3] and not item.exhaustive.any() and item.captions == ["A cow."]


def test_only_peoples_labels_are_held_out_or_scored(tmp_path, log):
    boxed = {f"known{n}": {"objects": [LabelledObject("dog", LEFT)], "absent": []} for n in range(10)}
    source = make_source(tmp_path / "source", boxed | {f"bare{n}": {} for n in range(90)}, CATEGORIES)
    out = labelled(source).folder
    data = opened([out])
    assert len(data.validation_rows) == 1 and data.validation_rows[0] < 10
    assert not any(data.validation_rows[0] in pool.rows for pool in data.pools)
    plain, mixed = (prepare_reference(f, f"{f}-reference") for f in (source, out))
    assert plain.digest == mixed.digest and not mixed.notes
    with pytest.raises(MumuError, match="The validation split is the training split"):
        opened([out], source)

    unchecked = labelled(make_source(tmp_path / "bare", {n: {} for n in range(20)}), name="new").folder
    with pytest.raises(MumuError, match="has only model labels"):
        opened([source], unchecked)
    with pytest.raises(MumuError, match="has only model labels"):
        prepare_reference(unchecked, tmp_path / "reference")
    opened([unchecked]).report_gaps()
    assert "Nothing is held out" in log.text


def test_for_scoring_adds_to_peoples_labels_and_every_score_says_so(source, tmp_path):
    teacher = Scripted()
    split = load_split(label(source, tmp_path / "out", boxes=teacher, tags=teacher, for_scoring=True).folder)
    known, bare = split.records(RULES)
    expected = [("dog", False), ("sofa", False), ("cow", False), ("bull", True)]
    assert [(item.label, item.crowd) for item in known.objects] == expected
    assert (known.tags["scene"], bare.tags["scene"]) == (["beach", "farm"], ["farm"])
    assert len(bare.checked_tags(RULES)) == 3
    rules = msgspec.structs.replace(RULES, weights=type(RULES.weights)(0.5, 0.5, 0))
    reference = prepare_reference(split.folder, tmp_path / "reference", rules=rules)
    answers = [
        Prediction(
            record.image_id,
            Tags([], record.tags["scene"], []),
            [Detection(item.label, 0.9, item.bbox_xyxy) for item in record.objects],
            "A dog.",
        )
        for record in (known, bare)
    ]
    result = score_predictions(answers, reference)
    assert result.scores["tagging"] == result.scores["map_base"] == pytest.approx(100)
    assert "model-labelled, in whole or in part, by script" in result.notes[0]


def test_a_name_that_is_removed_from_the_list_is_not_trained(source):
    out = labelled(source).folder
    info = json.loads((out / "split.json").read_text())
    del info["labelling"]["categories"][0]
    (out / "split.json").write_text(json.dumps(info))
    data = opened([out])
    assert [c.name for c in data.categories] == ["dog", "sofa", "cow", "wolf"]
    assert batch_of(data, [0]).box_targets.classes.tolist() == [[0, 1, 2, 0]]
