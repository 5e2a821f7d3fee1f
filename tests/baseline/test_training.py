import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
from itertools import islice

import msgspec
import pytest
import torch
from filelock import FileLock
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mumu_baseline import load, load_answerer, train
from mumu_baseline.building import make_trainable
from mumu_baseline.checkpoint import load_run, open_checkpoint
from mumu_baseline.data.feature_cache import FeatureCache
from mumu_baseline.loading import labelled_input
from mumu_baseline.runtime.models import UnifiedModel
from mumu_baseline.runtime.models.base import TextExample
from mumu_baseline.runtime.predictor import ImageInput, Predictor
from mumu_baseline.training.history import ProgressMeter
from mumu_baseline.training.trainer import Trainer
from mumu_baseline.training.validation import Validator
from mumu_scoring import prepare_reference, read_submission, score_predictions
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.lock import LOCK_SUFFIX
from mumu_scoring.split import Category, LabelledObject, Record, load_split, write_split_files
from tests.baseline.helpers import (
    QUICK,
    UNVALIDATED,
    best_weights,
    changed_split,
    largest_difference,
    logged_losses,
    quick_config,
    save_tiny_chat,
    stop_after,
    tiny_florence,
)

pytestmark = pytest.mark.slow

LORA = ("train.lora.rank=4", "train.freeze_image_encoder=true")


def test_a_run_describes_itself(quick_run):
    folder = quick_run.folder
    assert load_run(folder).info == quick_run.info
    assert quick_run.info.finished and open_checkpoint(folder).provenance.stages[0].generated_data
    assert set(quick_run.info.best.scores) == {"tagging", "detection", "map_base", "cider"}
    assert set(quick_run.info.best.box_sources) == {"head", "generated", "fused"}
    assert Image.open(folder / "loss.png").width > 500
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    losses = [event.value for event in board.Scalars("loss/caption")]
    assert len(losses) == 40 and losses[-1] < losses[0] / 2
    assert [event.step for event in board.Scalars("validation/map_base")] == [40]
    assert len(board.Tags()["images"]) == 4
    assert {path.stat().st_mode for path in folder.glob("model/*")} == {(folder / "run.json").stat().st_mode}
    thresholds = open_checkpoint(folder).settings.thresholds
    assert "quality:blur" in thresholds and "scene:airport" not in thresholds


KILLER = """
import os, signal, sys, torch
from mumu.cli import main
saves = []
def save(state, path, save=torch.save):
    save(state, path)
    saves.append(path)
    if len(saves) == 2:
        os.truncate(path, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = save
main(sys.argv[1:])
"""


def test_a_run_killed_while_saving_resumes_to_the_same_weights(train_split, tmp_path):
    changes = (
        "train.checkpoint_every=2",
        "model.scratch.text.dropout=0.1",
        "train.accumulation=2",
        UNVALIDATED,
    )
    command = ["train", "--config", "florence2-tiny", "--data", train_split, "--out", tmp_path / "killed"]
    command += [f"--set={change}" for change in (*QUICK, *changes, "train.workers=1")]
    killed = subprocess.run([sys.executable, "-c", KILLER, *map(str, command)], stdout=subprocess.DEVNULL)
    assert killed.returncode == -signal.SIGKILL
    steps = []
    train(quick_config(*changes), train_split, tmp_path / "killed", progress=lambda *args: steps.append(args))
    assert [done for stage, done, _ in steps if stage == "Training"] == [3, 4, 5, 6]
    train(quick_config(*changes), train_split, tmp_path / "unbroken")
    assert largest_difference(*(best_weights(tmp_path / name) for name in ("killed", "unbroken"))) == 0
    assert not list((tmp_path / "killed").glob(".*.partial"))


BOTH = """
import atexit, os, pickle, sys
from pathlib import Path
from mumu.commands import baseline
data, images, out, *changes = sys.argv[1:]
def list_threads():
    names = [task.read_text() for task in Path("/proc/self/task").glob("*/comm")]
    Path(out, "threads-" + os.environ["RANK"]).write_text("".join(names))
atexit.register(list_threads)
baseline.train("florence2-tiny", None, [Path(data)], Path(out, "two"), Path(images), changes=changes)
from mumu_baseline import profiling
def profile(package, images, sandbox):
    journals = (package.parent / "predictions").iterdir()
    print("Shares:", [len(path.read_text().splitlines()) for path in journals])
    return pickle.loads(Path(out, "profile").read_bytes())
profiling.profile_package = profile
baseline.pack(run=Path(out, "two"), images=Path(images), out=Path(out, "two.zip"))
"""


def test_two_processes_learn_what_one_learns_and_share_the_predicting(demo, train_split, packed, tmp_path):
    validation = demo.split("validation").folder
    (tmp_path / "profile").write_bytes(pickle.dumps(packed.profile))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (tmp_path / "both.py").write_text(BOTH)
    launch = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}".split()
    arguments = [tmp_path / "both.py", train_split, validation, tmp_path, *QUICK]
    arguments += ["train.batch_size=1", "train.accumulation=2"]
    done = subprocess.run(
        [sys.executable, "-m", "accelerate.commands.launch", *launch, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=900,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("The run is in") == 1
    # A thread of gloo's that outlives Python aborts the process now and then.
    assert ["gloo" in path.read_text() for path in tmp_path.glob("threads-*")] == [False, False]
    train(quick_config(UNVALIDATED), train_split, tmp_path / "one", validation=validation)
    two, one = (logged_losses(tmp_path / name) for name in ("two", "one"))
    assert two == [pytest.approx(step, rel=1e-3) for step in one]
    assert "tagging" in load_run(tmp_path / "two").info.best.scores
    assert "Shares: [5, 5]" in done.stdout and len(read_submission(tmp_path / "two.zip").image_ids) == 10


def test_no_run_overwrites_another_or_other_files(quick_run, train_split, tmp_path):
    before = (quick_run.folder / "model/model.safetensors").stat().st_mtime_ns
    assert train(quick_run.config, train_split, quick_run.folder).info.finished
    with pytest.raises(MumuError, match=r"holds another run, which differs in: train\.learning_rate\."):
        train(quick_config("train.steps=40", "train.learning_rate=0.1"), train_split, quick_run.folder)
    assert (quick_run.folder / "model/model.safetensors").stat().st_mtime_ns == before
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(MumuError, match=r"thesis\.txt"):
        train(quick_config(), train_split, tmp_path)


def test_a_run_has_one_trainer_at_a_time(train_split, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(quick_config(), train_split, tmp_path, progress=stop_after(1))
    with FileLock(tmp_path / LOCK_SUFFIX), pytest.raises(MumuError, match="Another process"):
        train(quick_config(), train_split, tmp_path)
    assert (tmp_path / "run.json").is_file()


def test_the_best_step_is_kept(train_split, tmp_path, monkeypatch):
    scores, seen, validate = iter([1.0, 3.0, 2.0]), [], Validator.run

    def rigged(self, model, step, progress):
        seen.append(model.tag_head.classify[1].weight.detach().clone())
        validation = validate(self, model, step, progress)
        return validation._replace(
            validated=msgspec.structs.replace(validation.validated, score=next(scores))
        )

    monkeypatch.setattr(Validator, "run", rigged)
    run = train(quick_config("train.validate_every=2", UNVALIDATED), train_split, tmp_path)
    assert run.info.best.step == 4
    assert [torch.equal(best_weights(tmp_path)["tag_head/classify.1.weight"], w) for w in seen] == [
        False,
        True,
        False,
    ]


def test_checkpointing_activations_changes_nothing(train_split, tmp_path):
    for name in ("true", "false"):
        train(
            quick_config(UNVALIDATED, f"train.checkpoint_activations={name}"),
            train_split,
            tmp_path / name,
        )
    assert largest_difference(best_weights(tmp_path / "true"), best_weights(tmp_path / "false")) < 1e-6


@pytest.mark.parametrize("family", ["florence2", "idefics3"])
def test_lora_learns_in_mixed_precision_merges_exactly_and_answers(
    family, quick_run, train_split, tmp_path, monkeypatch
):
    base = quick_run.folder / "model" if family == "florence2" else save_tiny_chat(tmp_path / "chat", family)
    trainers, fit = [], Trainer.fit
    monkeypatch.setattr(Trainer, "fit", lambda self: trainers.append(self) or fit(self))
    changes = ("train.precision=bfloat16", "train.checkpoint_activations=true", "train.learning_rate=0.02")
    run = train(quick_config(*LORA, *changes, UNVALIDATED, model=str(base)), train_split, tmp_path / "run")
    learned = {name: value for name, value in trainers[0].model.named_parameters() if value.requires_grad}
    assert all(
        ("lora_" in n and "vision" not in n) or n.startswith(("tag_head", "box_head")) for n in learned
    )
    assert open_checkpoint(run.folder).provenance.stages[0].lora_rank == 4

    answerer, before, unmerged = (load_answerer(run.folder, adapted=flag) for flag in (True, False, False))
    make_trainable(unmerged.model, run.config.train)
    unmerged.model.load_state_dict({n: value for n, value in learned.items() if "lora_" in n}, strict=False)
    assert not any("lora" in name for name in best_weights(run.folder))
    features = torch.randn(1, 4, before.model.settings.architecture.feature_width, device=before.model.device)
    apart, merged, untrained = (
        loaded.model.answer_logits(features, [TextExample(0, [9, 8], [7, 6])])
        for loaded in (unmerged, answerer, before)
    )
    assert torch.allclose(apart, merged, atol=1e-3) and not torch.allclose(untrained, merged, atol=0.1)
    image = Image.new("L", (30, 20))
    for parts in (["What is <image> this?"], ["Compare", image, "with", image], [image, "word " * 1100]):
        assert isinstance(answer := answerer.answer(parts, 4), str) and "<loc" not in answer


def test_cached_features_spare_the_encoder_and_change_nothing(quick_run, demo, tmp_path, monkeypatch):
    encoded, encode, counts = [], UnifiedModel.encode, {}
    monkeypatch.setattr(UnifiedModel, "encode", lambda self, x: encoded.append(len(x)) or encode(self, x))
    split = demo.split("train")
    data = changed_split(split, tmp_path / "data", split.categories, [{"captions": None}] * 20)
    for name, cached in (("plain", "false"), ("cold", "true"), ("warm", "true")):
        changes = (*LORA, f"train.cache_features={cached}", "train.flip=false", "train.degrade_share=0")
        train(quick_config(*changes, model=str(quick_run.folder / "model")), data, tmp_path / name)
        counts[name] = sum(encoded) - sum(counts.values())
    assert counts["plain"] >= counts["cold"] > counts["warm"] == 0
    assert largest_difference(best_weights(tmp_path / "cold"), best_weights(tmp_path / "warm")) == 0
    plain, warm = (logged_losses(tmp_path / name) for name in ("plain", "warm"))
    # The grid is cached in eight bits.
    assert warm == [pytest.approx(step, rel=0.1) for step in plain]
    assert [step["tags"] for step in warm] == pytest.approx([step["tags"] for step in plain], rel=1e-4)


def test_a_model_without_a_box_head_validates_from_the_cache_too(demo, tmp_path, monkeypatch):
    model, split = tiny_florence(), demo.split("validation")
    model.settings = msgspec.structs.replace(model.settings, generates_boxes=True)
    predictor = Predictor(model, cache=FeatureCache(tmp_path, torch.float32))
    inputs = [ImageInput(split.image_path(next(iter(split.records()))))]
    first = list(predictor.run(inputs))
    monkeypatch.setattr(model, "encode", None)
    assert list(predictor.run(inputs)) == first


def test_a_run_is_not_finished_once_its_images_have_changed(demo, tmp_path):
    folder = shutil.copytree(demo.split("validation").folder, tmp_path / "split")
    config = quick_config("train.steps=1", UNVALIDATED)
    run = train(config, folder, tmp_path / "run")
    assert train(config, shutil.copytree(folder, tmp_path / "copy"), run.folder) == run
    first, second, *_ = (folder / "images").iterdir()
    shutil.copy2(second, first)
    with pytest.raises(MumuError, match=r"another run, which differs in: images\."):
        train(config, folder, run.folder)


def test_one_unreadable_image_is_passed_over_and_many_stop_the_run(demo, tmp_path, log):
    folder = shutil.copytree(demo.split("validation").folder, tmp_path / "split")
    first, *others = sorted((folder / "images").iterdir())
    first.write_bytes(b"")
    config = quick_config(UNVALIDATED)
    assert train(config, folder, tmp_path / "one").info.finished
    assert log.text.count("Training skips it") == log.text.count(first.name) == 1
    for path in others:
        path.unlink()
    with pytest.raises(MumuError, match="4 of 4 training images could not be read"):
        train(config, folder, tmp_path / "all")
    assert not (tmp_path / "all").exists()


@pytest.mark.parametrize("source", ["generated", "head"])
def test_eight_photos_can_be_overfitted(shared_data, tmp_path, source):
    coco = json.loads((shared_data / "coco_sample/instances.json").read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}

    def records():
        for image in sorted(coco["images"], key=lambda image: image["id"]):
            boxes = [
                (names[a["category_id"]], *a["bbox"])
                for a in coco["annotations"]
                if a["image_id"] == image["id"]
            ]
            if 1 <= len(boxes) <= 3 and all(min(w, h) > 60 for *_, w, h in boxes):
                objects = [LabelledObject(name, (x, y, x + w, y + h)) for name, x, y, w, h in boxes]
                path = shared_data.resolve() / "coco_sample/images" / image["file_name"]
                yield Record(str(image["id"]), str(path), image["width"], image["height"], objects=objects)

    eight = list(islice(records(), 8))
    write_split_files(
        tmp_path, [Category(name) for name in sorted({o.label for r in eight for o in r.objects})], eight
    )
    changes = ("train.steps=110", "train.batch_size=8", "train.flip=false", "train.degrade_share=0")
    changes += ("train.loss_weights.ground=0", "predict.ground_caption=false", "predict.box_tokens=30")
    changes += ("heads.box=null",) if source == "generated" else ("train.loss_weights.detect=0",)
    run = train(quick_config(*changes, "train.tasks={tags: 0, caption: 0}"), tmp_path, tmp_path / "run")
    reference = prepare_reference(tmp_path, tmp_path / "reference")
    model, split = load(run.folder), load_split(tmp_path)
    inputs = {record.image_id: labelled_input(split, record, model.predictor) for record in eight}
    result = score_predictions(list(model.predictions(inputs)), reference)
    assert len(eight) == 8 and result.precisions[:, 0].mean() >= 0.9


def test_progress_gives_mean_losses_speed_and_time_left(monkeypatch):
    monkeypatch.setattr("time.monotonic", iter([0, 10, 20, 30]).__next__)
    meter, losses = ProgressMeter(0, 603, 8), [{"tags": 9.0}, {"tags": 2.0, "caption": 5.0}, {"tags": 1.0}]
    lines = [meter.line(losses[:step]) for step in (1, 2, 3)]
    monkeypatch.undo()
    assert lines[0] and lines[1:] == [
        None,
        "Step 3 of 603, 0.8 images/s, 1 h 40 min left. Losses: tags 1.500, caption 5.000.",
    ]
