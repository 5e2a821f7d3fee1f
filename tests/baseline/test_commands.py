"""The commands, called in this process: starting another costs more than what they do here."""

import json
import logging
import runpy
import sys

import pytest

from mumu.ablation.mechanisms import mechanisms
from mumu_baseline import train
from mumu_baseline.config import config_names, load_config, parse_changes
from mumu_baseline.families import checkpoints
from mumu_baseline.families.checkpoints import ModelUnavailableError
from mumu_baseline.runs import latest_run, load_run
from mumu_baseline.runtime.settings import Category
from mumu_data import make_demo
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.project_files import project_file
from tests.baseline.helpers import QUICK

pytestmark = pytest.mark.slow

# A key of the model would count as a choice of model.
SETS = [f"--set={change}" for change in QUICK if not change.startswith("model.")]


@pytest.fixture
def call(capsys, monkeypatch, tmp_path, packed):
    """call("train.py", ...) runs a script of baseline/, and call("ablate", ...) a command."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mumu_baseline.submission.measuring.profile_package", lambda *_: packed.profile)
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("mumu") and "." not in name:
            for setting in ("handlers", "propagate"):
                monkeypatch.setattr(
                    logging.getLogger(name), setting, getattr(logging.getLogger(name), setting)
                )

    def run(first, *arguments, status=0):
        is_script = first.endswith(".py")
        monkeypatch.setattr(sys, "argv", [*["mumu"] * (not is_script), first, *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            if is_script:
                runpy.run_path(str(project_file(f"baseline/{first}")), run_name="__main__")
            else:
                runpy.run_module("mumu", run_name="__main__")
        printed = "".join(capsys.readouterr())
        assert exit_.value.code == status, printed
        return printed

    return run


@pytest.fixture
def no_hub(monkeypatch):
    def refuse(name, *_, **__):
        raise OSError(f"no route to {name}")

    local = checkpoints.cached_file
    monkeypatch.setattr(
        checkpoints,
        "cached_file",
        lambda name, *a, **k: (local if name.startswith("/") else refuse)(name, *a, **k),
    )


@pytest.mark.usefixtures("no_hub")
def test_both_scripts_work_without_arguments_and_say_what_they_use(call, tmp_path):
    assert "no finished run under outputs/" in call("make_submission.py", "--zip", status=2)
    make_demo(tmp_path / "outputs/demo-data", train_images=30, eval_images=4)
    printed = call("train.py", *SETS)
    assert "no route to florence-community/Florence-2-base\nUsing florence2-tiny instead" in printed
    assert "generated demo set" in printed
    printed = call("make_submission.py", "--zip")
    assert f"using the latest run, {latest_run().folder}" in printed and "generated demo set" in printed
    assert "predictions for 4 images" in printed and (tmp_path / "outputs/submission.zip").is_file()


@pytest.mark.usefixtures("no_hub")
def test_with_any_choice_made_a_missing_model_is_an_error_that_names_alternatives(call, demo, tmp_path):
    for arguments in (["--data", demo.split("train").folder], ["--config", "zero-shot"]):
        printed = call("train.py", *arguments, status=2)
        assert all(word in printed for word in ("no route", "--model", "smolvlm-256m", "florence2-tiny"))
    assert not (tmp_path / "outputs").exists()
    with pytest.raises(ModelUnavailableError, match="no such folder"):
        train(load_config("zero-shot", model="./nowhere"), None, tmp_path / "run")


def test_zero_shot_needs_no_data_and_takes_a_category_list(call, quick_run, demo, tmp_path):
    call("train.py", "--config", "zero-shot", "--model", quick_run.folder / "base", "--out", "run", *SETS[3:])
    (tmp_path / "names.txt").write_text("Blue Moon\r\n\r\n", encoding="utf-16")
    images = demo.split("validation").folder
    call(
        "pack",
        "--run",
        "run",
        "--images",
        images,
        "--categories",
        "names.txt",
        "--set",
        "predict.stop_probability=1",
    )
    predictions = json.loads((tmp_path / "outputs/submission/predictions.json").read_text())["predictions"]
    assert all("blue moon" in {found["label"] for found in each["detections"]} for each in predictions)
    assert "not fine-tuned" in (tmp_path / "outputs/submission/README.md").read_text()


def test_resume_finds_the_stopped_run_and_allows_a_smaller_batch(call, demo, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("mumu_baseline.training.trainer.Trainer._validate", lambda *_: sys.exit(9))
        arguments = ["--config", "florence2-tiny", "--data", demo.split("train").folder, *SETS]
        call("train", *arguments, "--set=train.checkpoint_every=4", status=9)
    stopped = latest_run(finished=False).folder
    assert "has no weights yet" in call(
        "pack", "--run", stopped, "--images", demo.split("validation").folder, status=2
    )
    assert "after step 4" in call(
        "train", "--resume", "--set=train.batch_size=2", "--set=train.accumulation=2"
    )
    assert load_run(stopped).info.finished


def test_ablate_goes_from_coco_files_to_the_table(call, shared_data, tmp_path):
    coco = shared_data / "coco_sample"
    for name in ("instances", "captions"):
        content = json.loads((coco / f"{name}.json").read_text())
        content["images"] = sorted(content["images"], key=lambda image: image["id"])[:20]
        kept = {image["id"] for image in content["images"]}
        content["annotations"] = [each for each in content["annotations"] if each["image_id"] in kept]
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    arguments = [
        "ablate",
        "--images",
        coco / "images",
        "--instances",
        "instances.json",
        "--captions",
        "captions.json",
    ]
    arguments += [
        "--config",
        "florence2-tiny",
        *SETS,
        "--skip",
        "spice,clipscore",
        "--mechanisms",
        "nms,degradations",
        "--set=predict.boxes=generated",
        "--set=predict.stop_probability=1",
        "--set=predict.box_tokens=120",
        "--set=predict.nms_iou=0.01",
    ]
    table = call(*arguments)
    assert "| Degradations on the fly | on |" in table
    results = json.loads((tmp_path / "outputs/ablation/results.json").read_text())
    scores = json.loads((tmp_path / "outputs/ablation/scores/scores.json").read_text())
    assert results["after"]["tagging"]["value"] == pytest.approx(scores["tagging"], abs=1e-4)
    assert results["novel_categories"] > 0
    # A gain is only given for the scores whose predictions the switch changed.
    (nms,) = (effect for effect in results["effects"] if effect["name"] == "nms")
    assert set(nms["gains"]) == {"detection", "map_base", "map_novel"}
    again = call(*arguments)
    assert "Training " not in again and table.split("Scored on")[1].split("Wrote")[0] in again


@pytest.mark.parametrize("name", config_names())
def test_each_mechanism_changes_each_config(name):
    config = load_config(name)
    for mechanism in mechanisms(config):
        with_it, without = mechanism.configs(config, [Category(name="zebra")])
        assert with_it != without and mechanism.is_on(with_it) and not mechanism.is_on(without), mechanism


def test_a_config_file_extends_another(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "extends: florence2-base\ntrain: {learning_rate: 3e-5, lora: {rank: 4}}"
    )
    config = load_config(tmp_path / "mine.yaml", changes=parse_changes(["train.head_learning_rate=2e-3"]))
    assert (config.name, config.train.learning_rate, config.train.head_learning_rate) == ("mine", 3e-5, 2e-3)
    assert (config.train.lora.rank, config.train.lora.alpha) == (4, 32)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("florence2", "train.seed=1", "neither a file nor one of"),
        ("florence2-base", "train.lora.rnak=4", "did you mean `rank`"),
        ("florence2-base", "train.batch_size=0", "train.batch_size"),
        ("florence2-base", "train.learning_rate=.nan", "train.learning_rate"),
        ("florence2-base", "heads.box.widht=8", "did you mean `width`"),
        ("florence2-base", "heads.boxes={}", 'Did you mean "box"'),
        ("florence2-base", "train.steps", "not KEY=VALUE"),
        ("florence2-tiny", "train.cache_features=true", "needs freeze_image_encoder"),
    ],
)
def test_a_bad_config_names_its_fault(name, change, message):
    with pytest.raises(MumuError, match=message):
        load_config(name, changes=parse_changes([change]))
