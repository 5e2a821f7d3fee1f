"""`mumu train --teacher`."""

import shutil

import msgspec
import pytest

from mumu_baseline import predict, train
from mumu_baseline.training.starting import open_data
from mumu_scoring import MumuError, load_rules
from mumu_scoring.common.progress import no_progress
from mumu_scoring.common.project_files import cache_folder
from mumu_scoring.split import write_split_files
from tests.baseline.helpers import quick_config, train_tiny_mobile

pytestmark = pytest.mark.slow

NO_BOXES = dict.fromkeys(("objects", "covers", "absent", "partial"))


def stripped(split, folder, categories, changes):
    """The first images of a split, each without some of its labels."""
    records = [
        msgspec.structs.replace(record, **{"image": str(split.image_path(record))} | change)
        for record, change in zip(split.records(), changes, strict=False)
    ]
    folder.mkdir()
    write_split_files(folder, categories, records)
    return records


def test_a_teacher_gives_only_what_training_images_lack(quick_run, demo, tmp_path):
    split, folder = demo.split("train"), tmp_path / "data"
    categories = [msgspec.structs.replace(c, novel=n == 0) for n, c in enumerate(split.categories)]
    records = stripped(split, folder, categories, [NO_BOXES, {"captions": None}] * 10)
    plain = open_data(quick_config(), folder, None, load_rules(), no_progress)
    row = next(row for row in range(0, 20, 2) if row not in plain.validation_rows)
    (said,) = predict(quick_run.folder, records[row].image).values()
    base = [each for each in said.detections if each.label in {c.name for c in categories[1:]}]
    config = quick_config(f"train.pseudo_box_score={base[0].score * 0.999}")
    data = open_data(config, folder, None, load_rules(), no_progress, quick_run)
    assert data.validation_rows.tolist() == plain.validation_rows.tolist()
    given = data.index.record(row).objects
    assert (given[0].label, given[0].crowd) == (base[0].label, False)
    assert given[0].bbox_xyxy == pytest.approx(base[0].bbox_xyxy, abs=0.1)
    for number in range(20):
        before, after = plain.index.record(number), data.index.record(number)
        if number in data.validation_rows:
            assert before == after == data.validation.record(number)
        elif number % 2:
            assert after.objects == before.objects and after.captions
        else:
            assert after.captions == before.captions
            assert categories[0].name not in {each.label for each in after.objects or ()}


def test_tagged_photos_alone_teach_all_three_tasks(quick_run, demo, tmp_path):
    stripped(demo.split("train"), tmp_path / "data", [], [NO_BOXES | {"captions": None}] * 4)
    config = quick_config("train.steps=2", "train.pseudo_box_score=0.001")
    run = train(config, tmp_path / "data", tmp_path / "run", teacher=quick_run.folder)
    history = (run.folder / "history.json").read_text()
    assert run.info.categories and '"proposals"' in history and '"caption"' in history
    assert (run.info.teacher, run.info.validation) == (str(quick_run.folder), None)
    with pytest.raises(MumuError, match="differs in: data"):
        train(config, tmp_path / "data", tmp_path / "run")
    with pytest.raises(MumuError, match="No training image lacks"):
        train(config, demo.split("train").folder, tmp_path / "new", teacher=quick_run.folder)
    assert not (tmp_path / "new").exists()


def test_another_box_score_needs_no_new_labelling_and_no_features_are_stored(demo, tmp_path):
    teacher = train_tiny_mobile(demo, tmp_path, "vit", "train.steps=2", "train.cache_features=true")
    split, stages = demo.split("validation"), []
    copies = [str(shutil.copy(split.image_path(record), tmp_path)) for record in list(split.records())[:6]]
    stripped(split, tmp_path / "data", split.categories, [NO_BOXES | {"image": path} for path in copies])
    stored = set(cache_folder().glob("features/*/*/*"))

    def objects_from(score):
        config = quick_config(f"train.pseudo_box_score={score}", "train.validation_images=0")
        data = open_data(
            config, tmp_path / "data", None, load_rules(), lambda stage, *_: stages.append(stage), teacher
        )
        return sum(len(data.index.record(row).objects or ()) for row in range(len(copies)))

    assert objects_from(1) == objects_from(0.5) == 0 < objects_from(0.0001)
    assert stages.count("Labelling with the teacher") == 2 * len(
        copies
    )  # The lowest score needs fainter boxes.
    assert stored and set(cache_folder().glob("features/*/*/*")) == stored
