import json
import os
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

from mumu_baseline import load_answerer, train
from mumu_baseline.assembly import assemble, load_trained, read_best
from mumu_baseline.evaluation.splits import predict_split
from mumu_baseline.families.spec import Example
from mumu_baseline.runs import load_run
from mumu_baseline.runtime.backbones.base import Backbone
from mumu_baseline.training.validation import Validator
from mumu_scoring import prepare_reference, score_predictions
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.lock import LOCK_SUFFIX
from mumu_scoring.split import Category, LabelledObject, Record, load_split, write_split_files
from tests.baseline.helpers import QUICK, best_weights, largest_difference, quick_config, save_tiny_chat

pytestmark = pytest.mark.slow

LORA = ("train.lora.rank=4", "train.freeze_image_encoder=true")


@pytest.fixture(scope="module")
def data(demo):
    return demo.split("train").folder


def stop_after(step):
    def progress(stage, done, total):
        if (stage, done) == ("Training", step):
            raise KeyboardInterrupt

    return progress


def test_a_run_describes_itself(quick_run):
    folder = quick_run.folder
    assert load_run(folder).info == quick_run.info
    assert quick_run.info.finished and quick_run.info.generated
    assert set(quick_run.info.best.scores) == {"tagging", "detection", "map_base", "cider"}
    assert set(quick_run.info.best.box_sources) == {"head", "generated", "fused"}
    assert Image.open(folder / "loss.png").width > 500
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    losses = [event.value for event in board.Scalars("loss/caption")]
    assert len(losses) == 40 and losses[-1] < losses[0] / 2
    assert [event.step for event in board.Scalars("validation/map_base")] == [40]
    assert len(board.Tags()["images"]) == 4
    assert (folder / "best.safetensors").stat().st_mode == (folder / "run.json").stat().st_mode
    thresholds = read_best(quick_run)[1].thresholds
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


def test_a_run_killed_while_saving_resumes_to_the_same_weights(data, tmp_path):
    changes = ("train.checkpoint_every=2", "model.scratch.text.dropout=0.1", "train.accumulation=2")
    command = ["train", "--config", "florence2-tiny", "--data", data, "--out", tmp_path / "killed"]
    command += [f"--set={change}" for change in (*QUICK, *changes, "train.workers=1")]
    killed = subprocess.run([sys.executable, "-c", KILLER, *map(str, command)], stdout=subprocess.DEVNULL)
    assert killed.returncode == -signal.SIGKILL
    steps = []
    train(quick_config(*changes), data, tmp_path / "killed", progress=lambda *args: steps.append(args))
    assert [done for stage, done, _ in steps if stage == "Training"] == [3, 4, 5, 6]
    train(quick_config(*changes), data, tmp_path / "unbroken")
    assert largest_difference(*(best_weights(tmp_path / name) for name in ("killed", "unbroken"))) == 0
    assert not list((tmp_path / "killed").glob(".*.partial"))


BOTH = """
import atexit, os, sys
from mumu.commands import baseline
from pathlib import Path
data, images, out, *changes = sys.argv[1:]
def list_threads():
    names = [task.read_text() for task in Path("/proc/self/task").glob("*/comm")]
    Path(out, "threads-" + os.environ["RANK"]).write_text("".join(names))
atexit.register(list_threads)
baseline.train(config="florence2-tiny", data=[Path(data)], out=Path(out, "two"), changes=changes)
import mumu_baseline
from mumu_baseline.submission.predicting import predict_missing
from mumu_baseline.processes import on_main
from mumu_scoring.common.images import find_images
package = on_main(lambda: mumu_baseline.export_package(Path(out, "two"), Path(out, "package")))
predict_missing(package / "model", find_images(Path(images)), Path(out, "journal"), lambda *_: None)
"""


def test_two_processes_learn_what_one_learns_and_share_the_predicting(demo, data, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (tmp_path / "both.py").write_text(BOTH)
    launch = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}".split()
    arguments = [tmp_path / "both.py", data, demo.split("validation").folder, tmp_path, *QUICK]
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
    train(quick_config(), data, tmp_path / "one")
    two, one = (
        json.loads((tmp_path / name / "history.json").read_text())["losses"] for name in ("two", "one")
    )
    assert two == [pytest.approx(step, rel=1e-3) for step in one]
    parts = [path.read_text().splitlines() for path in (tmp_path / "journal").iterdir()]
    assert [len(lines) for lines in parts] == [5, 5]
    assert len({json.loads(line)["prediction"]["image_id"] for lines in parts for line in lines}) == 10


def test_no_run_overwrites_another_or_other_files(quick_run, data, tmp_path):
    before = (quick_run.folder / "best.safetensors").stat().st_mtime_ns
    assert train(quick_run.config, data, quick_run.folder).info.finished
    with pytest.raises(MumuError, match=r"holds another run, which differs in: train\.learning_rate\."):
        train(quick_config("train.steps=40", "train.learning_rate=0.1"), data, quick_run.folder)
    assert (quick_run.folder / "best.safetensors").stat().st_mtime_ns == before
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(MumuError, match=r"thesis\.txt"):
        train(quick_config(), data, tmp_path)


def test_a_run_has_one_trainer_at_a_time(data, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(quick_config(), data, tmp_path, progress=stop_after(1))
    with FileLock(tmp_path / LOCK_SUFFIX), pytest.raises(MumuError, match="Another process"):
        train(quick_config(), data, tmp_path)
    assert (tmp_path / "run.json").is_file()


def test_the_best_step_is_kept(data, tmp_path, monkeypatch):
    scores, seen, validate = iter([1.0, 3.0, 2.0]), [], Validator.run

    def rigged(self, model, settings, step, progress):
        seen.append(model.tag_head.classify[1].weight.detach().clone())
        found = validate(self, model, settings, step, progress)
        return found._replace(validated=msgspec.structs.replace(found.validated, score=next(scores)))

    monkeypatch.setattr(Validator, "run", rigged)
    run = train(quick_config("train.validate_every=2", "train.validation_images=0"), data, tmp_path)
    assert run.info.best.step == 4
    assert [torch.equal(best_weights(tmp_path)["tag_head.classify.1.weight"], w) for w in seen] == [
        False,
        True,
        False,
    ]


def test_checkpointing_activations_changes_nothing(data, tmp_path):
    for name in ("true", "false"):
        train(
            quick_config("train.validation_images=0", f"train.checkpoint_activations={name}"),
            data,
            tmp_path / name,
        )
    assert largest_difference(best_weights(tmp_path / "true"), best_weights(tmp_path / "false")) < 1e-6


@pytest.fixture(scope="module", params=["florence2", "idefics3"])
def pretrained(request, quick_run, tmp_path_factory):
    if request.param == "florence2":
        return str(quick_run.folder / "base")
    return str(save_tiny_chat(tmp_path_factory.mktemp("chat"), request.param))


def test_lora_learns_in_mixed_precision_merges_exactly_and_answers(pretrained, data, tmp_path):
    changes = ("train.precision=bfloat16", "train.checkpoint_activations=true", "train.learning_rate=0.02")
    run = train(quick_config(*LORA, *changes, model=pretrained), data, tmp_path)
    weights = best_weights(tmp_path)
    assert all(
        ("lora_" in name and "vision" not in name) or name.startswith(("tag_head", "box_head"))
        for name in weights
    )
    unmerged = assemble(run)
    unmerged.restore(weights, tmp_path)
    models = [unmerged.model.eval(), load_trained(run).model, load_trained(run, adapted=False).model]
    assert not any("lora" in name for name in models[1].state_dict())
    features = torch.randn(1, 4, unmerged.settings.architecture.feature_width)
    apart, merged, before = (
        unmerged.family.answer_logits(m.backbone, features, [Example(0, [9, 8], [7, 6])]) for m in models
    )
    assert torch.allclose(apart, merged, atol=1e-3) and not torch.allclose(before, merged, atol=0.1)
    answerer, image = load_answerer(tmp_path), Image.new("L", (30, 20))
    for parts in (["What is <image> this?"], ["Compare", image, "with", image], [image, "word " * 1100]):
        assert isinstance(answer := answerer.answer(parts, 4), str) and "<loc" not in answer


def test_cached_features_spare_the_encoder_and_change_nothing(quick_run, data, tmp_path, monkeypatch):
    encoded, encode = [], Backbone.encode_images
    monkeypatch.setattr(
        Backbone, "encode_images", lambda self, x, **k: encoded.append(len(x)) or encode(self, x, **k)
    )
    counts = {}
    for name, cached in (("plain", "false"), ("cold", "true"), ("warm", "true")):
        changes = (*LORA, f"train.cache_features={cached}", "train.flip=false", "train.degrade_share=0")
        train(quick_config(*changes, model=str(quick_run.folder / "base")), data, tmp_path / name)
        counts[name] = sum(encoded) - sum(counts.values())
    assert counts["plain"] >= counts["cold"] > counts["warm"] == 0
    assert largest_difference(best_weights(tmp_path / "cold"), best_weights(tmp_path / "warm")) == 0
    plain, warm = (
        json.loads((tmp_path / name / "history.json").read_text())["losses"] for name in ("plain", "warm")
    )
    # The grid is cached in eight bits.
    assert warm == [pytest.approx(step, rel=0.1) for step in plain]
    assert [step["tags"] for step in warm] == pytest.approx([step["tags"] for step in plain], rel=1e-4)


def test_one_unreadable_image_is_passed_over_and_many_stop_the_run(demo, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "mumu_baseline.training.trainer.logger.warning", lambda text, *args: warnings.append(text % args)
    )
    folder = shutil.copytree(demo.split("validation").folder, tmp_path / "split")
    first, *others = sorted((folder / "images").iterdir())
    first.write_bytes(b"")
    config = quick_config("train.validation_images=0")
    assert train(config, folder, tmp_path / "one").info.finished
    assert len(warnings) == 1 and first.name in warnings[0]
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
            own = [
                (names[a["category_id"]], *a["bbox"])
                for a in coco["annotations"]
                if a["image_id"] == image["id"]
            ]
            if 1 <= len(own) <= 3 and all(min(w, h) > 60 for *_, w, h in own):
                objects = [LabelledObject(name, (x, y, x + w, y + h)) for name, x, y, w, h in own]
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
    result = score_predictions(predict_split(run, load_split(tmp_path), [run.config.predict])[0], reference)
    assert len(eight) == 8 and result.precisions[:, 0].mean() >= 0.9
