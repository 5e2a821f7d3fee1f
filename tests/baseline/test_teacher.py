"""`mumu train --teacher`."""

import shutil

import msgspec
import pytest

from mumu_baseline import load, train
from mumu_baseline.checkpoint import open_checkpoint
from mumu_baseline.training.splits import open_data
from mumu_scoring import MumuError, load_rules
from mumu_scoring.common.progress import no_progress
from mumu_scoring.common.project_files import cache_folder
from tests.baseline.helpers import NO_BOXES, UNVALIDATED, changed_split, logged_losses, quick_config

pytestmark = pytest.mark.slow


def labelled(folder, teacher, *changes, progress=no_progress):
    checkpoint = teacher and open_checkpoint(teacher)
    return open_data(quick_config(*changes).train, [folder], None, load_rules(), progress, checkpoint)


def test_a_teacher_gives_only_what_training_images_lack(quick_run, demo, tmp_path):
    split = demo.split("train")
    categories = [msgspec.structs.replace(c, novel=n == 0) for n, c in enumerate(split.categories)]
    folder = changed_split(split, tmp_path / "data", categories, [NO_BOXES, {"captions": None}] * 10)
    plain, moved = labelled(folder, None), shutil.copytree(quick_run.folder / "model", tmp_path / "moved")
    row = next(row for row in range(0, 20, 2) if row not in plain.validation_rows)
    detections = load(moved).predict(folder / plain.index.record(row).image).detections
    best = next(box for box in detections if box.label in {c.name for c in categories[1:]})
    data = labelled(folder, moved, f"train.pseudo_box_score={best.score * 0.999}")
    assert data.validation_rows.tolist() == plain.validation_rows.tolist()
    given = data.index.record(row).objects
    assert (given[0].label, given[0].crowd) == (best.label, False)
    assert given[0].bbox_xyxy == pytest.approx(best.bbox_xyxy, abs=0.1)
    for number in range(20):
        before, after = plain.index.record(number), data.index.record(number)
        if number in data.validation_rows:
            assert before == after == data.validation.record(number)
        elif number % 2:
            assert after.objects == before.objects and after.captions
        else:
            assert after.captions == before.captions
            assert categories[0].name not in {item.label for item in after.objects or ()}


def test_with_a_zip_as_teacher_tagged_photos_alone_teach_all_three_tasks(packed, demo, train_split, tmp_path):
    data = changed_split(demo.split("train"), tmp_path / "data", [], [NO_BOXES | {"captions": None}] * 4)
    config = quick_config("train.steps=2", "train.pseudo_box_score=0.001")
    run = train(config, data, tmp_path / "run", teacher=packed.path)
    checkpoint = open_checkpoint(run.folder)
    assert checkpoint.settings.trained_categories and checkpoint.provenance.stages[0].teacher
    assert {"proposals", "caption"} <= logged_losses(run.folder)[0].keys()
    assert (run.info.teacher, run.info.validation) == (str(packed.path), None)
    with pytest.raises(MumuError, match="differs in: teacher"):
        train(config, data, run.folder)
    with pytest.raises(MumuError, match="No training image lacks"):
        train(config, train_split, tmp_path / "new", teacher=packed.path)
    assert not (tmp_path / "new").exists()


def test_only_a_replaced_photo_or_a_very_low_score_needs_new_labelling(mobile_run, demo, tmp_path):
    split, stages = demo.split("validation"), []
    folder = changed_split(split, tmp_path / "data", split.categories, [NO_BOXES] * 6)
    features = set(cache_folder().glob("features/*/*/*"))

    def label(score):
        stages.clear()
        changes = f"train.pseudo_box_score={score}", UNVALIDATED
        data = labelled(folder, mobile_run.folder, *changes, progress=lambda stage, *_: stages.append(stage))
        return list(map(data.index.record, range(6))), stages.count("Labelling with the teacher")

    for score, expected in ((1, 6), (0.9, 0)):
        records, count = label(score)
        assert count == expected and not any(record.objects for record in records)
    before, count = label(0.0001)
    assert count == 6 and before[0].objects != before[1].objects
    shutil.copy2(folder / before[1].image, folder / before[0].image)
    after, count = label(0.0001)
    assert count == 1 and after[0].objects != before[0].objects and after[1:] == before[1:]
    assert set(cache_folder().glob("features/*/*/*")) == features
