"""The commands, called in this process: starting another costs more than what they do here."""

import json
import os
import runpy
import sys

import pytest

from mumu_baseline import load_config, train
from mumu_baseline.building import BaseModelUnavailableError
from mumu_baseline.checkpoint import latest_run, load_run, open_checkpoint
from mumu_baseline.runtime.models import pretrained
from mumu_data import make_demo
from mumu_scoring.common.project_files import project_file
from tests.baseline.helpers import QUICK, UNVALIDATED

pytestmark = pytest.mark.slow

# A key of the model would count as a choice of model.
SETS = [f"--set={change}" for change in (*QUICK, UNVALIDATED) if not change.startswith("model.")]


@pytest.fixture
def call(capsys, monkeypatch, tmp_path, unmeasured):
    """call("train.py", ...) runs a script of baseline/, and call("pack", ...) a command."""
    monkeypatch.chdir(tmp_path)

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

    local = pretrained.cached_file
    monkeypatch.setattr(
        pretrained,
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
    assert "of the 63 tags had labels in training; " in printed
    printed = call("make_submission.py", "--zip")
    assert f"using the latest run, {latest_run().folder}" in printed and "generated demo set" in printed
    assert "predictions for 4 images" in printed and (tmp_path / "outputs/submission.zip").is_file()


@pytest.mark.usefixtures("no_hub")
def test_with_any_choice_made_a_missing_model_is_an_error_that_names_alternatives(call, demo, tmp_path):
    for arguments in (["--data", demo.split("train").folder], ["--config", "zero-shot"]):
        printed = call("train.py", *arguments, status=2)
        assert all(word in printed for word in ("no route", "--model", "smolvlm-256m", "florence2-tiny"))
    assert not (tmp_path / "outputs").exists()
    with pytest.raises(BaseModelUnavailableError, match="no such folder"):
        train(load_config("zero-shot", model="./nowhere"), None, tmp_path / "run")


def test_zero_shot_needs_no_data_and_takes_a_category_list(call, quick_run, demo, tmp_path):
    call(
        "train.py", "--config", "zero-shot", "--model", quick_run.folder / "model", "--out", "run", *SETS[3:]
    )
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
    assert all("blue moon" in {box["label"] for box in item["detections"]} for item in predictions)
    assert "not fine-tuned" in (tmp_path / "outputs/submission/README.md").read_text()


def test_an_untrained_run_takes_the_names_of_its_splits_categories(quick_run, demo, tmp_path):
    split = demo.split("train")
    train(load_config("zero-shot", model=str(quick_run.folder / "model")), split.folder, tmp_path)
    names = [category.name for category in open_checkpoint(tmp_path).settings.trained_categories]
    assert names == [category.name for category in split.categories if not category.novel]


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


def test_the_usual_flags_set_their_keys(call, mobile_run, demo, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    data = "--data", demo.split("validation").folder, f"--set={UNVALIDATED}"
    flags = *data, "--epochs", 0.5, "--batch-size", 2, "--lr", 0.004
    assert "Write cpu, cuda, or cuda:N" in call(
        "train", "--config=florence2-tiny", *flags, "--device=gpu", status=2
    )
    printed = call("train", "--config=florence2-tiny", *flags, "--device=cpu", "--out=tiny")
    assert "Running on the CPU" in printed and "3 steps of 2 images" in printed
    assert printed.index("GFLOPs at 224 pixels, so E is 0.9") < printed.index("Step 1 of 3")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "-1"
    call("train", "--init", mobile_run.folder, *flags, "--out=frozen")
    tiny, frozen = (load_run(name).config.train for name in ("tiny", "frozen"))
    assert (tiny.learning_rate, tiny.head_learning_rate) == (0.004, 0.002)
    # Nothing pretrained learns there, so the rate is that of the new layers.
    assert (frozen.learning_rate, frozen.head_learning_rate, frozen.steps) == (0.0001, 0.004, None)


def test_init_takes_its_config_from_a_zip_and_asks_for_data(call, packed, demo):
    assert "Name a split with --data" in call("train", "--init", packed.path, status=2)
    data = demo.split("validation").folder
    call(
        "train",
        "--init",
        packed.path,
        "--data",
        data,
        "--set=train.steps=1",
        f"--set={UNVALIDATED}",
        "--out=run",
    )
    assert [stage.steps for stage in open_checkpoint("run").provenance.stages] == [40, 1]
