"""What crosses between host and device. Only the tests marked `needs_gpu` need a GPU."""

import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.profiler import profile
from torchvision.ops import generalized_box_iou_loss

from benchmarks.prediction import generated_images
from mumu_baseline import devices, train
from mumu_baseline.data import batches as loader
from mumu_baseline.data.sampler import BatchSampler
from mumu_baseline.losses import giou_loss
from mumu_baseline.runtime import predictor
from mumu_baseline.runtime.generation import BoxRequest, TextRequest
from mumu_baseline.runtime.images import load_image, to_pixels
from mumu_baseline.training.criterion import Criterion, ModelWithLoss, StepInput
from mumu_baseline.training.trainer import Trainer
from mumu_scoring.common.errors import MumuError
from tests.baseline.helpers import (
    UNVALIDATED,
    needs_gpu,
    quick_config,
    save_tiny_chat,
    tiny_chat,
    tiny_florence,
)

# The operators behind item(), bool() and indexing with a mask.
WAITING_OPERATORS = {"aten::is_nonzero", "aten::item", "aten::nonzero", "aten::equal"}
REQUESTS = [
    TextRequest("Describe.", 9),
    BoxRequest("Locate the objects.", 30, True, 1.0),
    BoxRequest("man, red car", 20, True, 1.0, ("man", "red car")),
]


class Transfers(TorchFunctionMode):
    """The sizes of what is read from tensors, and of each upload that would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.reads, self.blocking_uploads = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        if name in ("tolist", "numpy", "cpu", "item", "__bool__", "__array__", "__int__", "__float__"):
            self.reads.append(args[0].numel())
        if name in ("tensor", "as_tensor") and "device" in (kwargs or {}) and result.numel():
            self.blocking_uploads.append(result.numel())
        return result


@pytest.fixture(scope="module", params=["florence2", "idefics3"])
def model(request, tmp_path_factory):
    if request.param == "florence2":
        return tiny_florence("model.scratch.text.init_std=0.3")
    return tiny_chat(save_tiny_chat(tmp_path_factory.mktemp("chat"), "idefics3"))


def jobs(model, requests):
    """The arguments of `generate`, for each request on three images."""
    pixels = [to_pixels(image, model.settings.architecture) for image in generated_images(3, 64)]
    prefills = model.prefill(model.encode(np.stack(pixels)))
    return [prefill for prefill in prefills for _ in requests], requests * 3


@pytest.mark.slow
@pytest.mark.parametrize("requests", [REQUESTS, [TextRequest("Describe.", 9, 3)]], ids=["greedy", "beams"])
def test_a_step_brings_back_only_tokens_and_their_probabilities(model, requests):
    rows = []
    head = model.network.get_output_embeddings()
    with model.inference_mode(), head.register_forward_hook(lambda _, __, logits: rows.append(len(logits))):
        arguments = jobs(model, requests)
        with Transfers() as transfers, profile() as profiled:
            model.generate(*arguments)
    assert len(rows) >= 9
    if requests is REQUESTS:
        assert transfers.reads == [2 * count for count in rows]
    else:  # For each image: a step's parents, tokens and state, and at last its three texts and their scores.
        assert transfers.reads == [3 * (3 + 3 + 1)] * len(rows) + [3 * 9, 3] * 3
    assert not transfers.blocking_uploads
    assert not WAITING_OPERATORS.intersection(event.key for event in profiled.key_averages())


def test_no_kernel_is_fetched_from_the_hub(model, tmp_path):
    model.network.save_pretrained(tmp_path)
    assert not model.network.use_kernels
    assert not model.load_network(tmp_path, torch.float32).use_kernels


def test_decoding_and_reading_images_import_no_torch():
    modules = ", ".join(f"mumu_baseline.runtime.{name}" for name in ("predictor", "generation", "images"))
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; sys.exit('torch' in sys.modules)"], check=True
    )


class Uploads(TorchFunctionMode):
    """Notes each copy to the device "meta" that would wait for a GPU. Reading from that device raises."""

    def __init__(self):
        super().__init__()
        self.blocking = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        if isinstance(result, torch.Tensor) and result.is_meta:
            copies = name == "to" and args[0].is_cpu and not (kwargs or {}).get("non_blocking")
            indexes = name == "__getitem__" and isinstance(args[1], list)
            if copies or indexes or name in ("tensor", "as_tensor", "new_tensor"):
                self.blocking.append((name, result.shape))
        return result


class FirstStepError(Exception):
    pass


def first_step(monkeypatch, demo, folder, *changes):
    """A trainer and its batches, as they are before the first step."""

    def stop(trainer, step, batches):
        raise FirstStepError(trainer, batches)

    with monkeypatch.context() as patch, pytest.raises(FirstStepError) as stopped:
        patch.setattr(Trainer, "step", stop)
        train(quick_config(*changes), demo.split("train").folder, folder)
    return stopped.value.args


@pytest.mark.slow
def test_the_losses_and_their_gradients_never_wait_for_the_device(monkeypatch, demo, tmp_path):
    """The device "meta" holds no values, and like a GPU it refuses tensors that were left on the host."""
    trainer, batches = first_step(
        monkeypatch, demo, tmp_path, "train.batch_size=8", "train.precision=float32"
    )
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device=None: False)
    batch, model = next(batches), trainer.model.to("meta")
    assert batch.examples and batch.box_queries
    with Uploads() as uploads:
        criterion = Criterion(model, trainer.run.config, trainer.data.reader.positive_weights)
        ModelWithLoss(model, criterion).train()(StepInput(batch))[0].backward()
    assert not uploads.blocking


@pytest.mark.slow
def test_training_reads_its_losses_only_when_it_logs(monkeypatch, demo, tmp_path):
    monkeypatch.setattr("mumu_baseline.training.trainer._STEPS_BETWEEN_LOGS", {"cpu": 20, "cuda": 20})
    logged, log = [], Trainer._log_losses
    monkeypatch.setattr(Trainer, "_log_losses", lambda *args: (logged.append(len(args[1])), log(*args)))
    config = quick_config("train.steps=23", "train.batch_size=1", "train.checkpoint_every=15", UNVALIDATED)
    train(config, demo.split("train").folder, tmp_path)
    assert logged == [15, 5, 3]


def test_the_box_loss_that_never_waits_equals_torchvisions():
    corners = (
        torch.rand(2, 200, 2, 2, generator=torch.Generator().manual_seed(0)).sort(dim=2).values.flatten(2)
    )
    boxes = corners[0].requires_grad_()
    ours, theirs = (loss(boxes, corners[1]) for loss in (giou_loss, generalized_box_iou_loss))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), boxes) for loss in (ours, theirs)))


def test_workers_send_the_same_batches_and_are_fewer_without_shared_memory(monkeypatch, demo, tmp_path, log):
    trainer, in_process = first_step(monkeypatch, demo, tmp_path, "train.workers=0")
    # One worker holds two batches, and training two more.
    usage = shutil.disk_usage(tmp_path)._replace(free=5 * 4 * 3 * 64**2)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr(loader, "SHARED_MEMORY", tmp_path)
    sampler = BatchSampler(trainer.data.pools, quick_config("train.workers=3").train, range(2))
    from_worker = list(loader.load_batches(trainer.dataset, sampler))
    assert "--shm-size=1g. Using 1 instead" in log.text and len(from_worker) == 2
    for ours, theirs in zip(from_worker, in_process, strict=False):
        assert ours.examples == theirs.examples and ours.infos == theirs.infos
        torch.testing.assert_close(
            *([b.images, b.tags, b.box_targets] for b in (ours, theirs)), rtol=0, atol=0
        )


def test_the_next_batch_is_read_while_this_one_runs_without_tf32(monkeypatch):
    loop, second_is_read, seen = predictor.Predictor(tiny_florence()), threading.Event(), []
    images = generated_images(loop.options.batch_size + 1, 16)

    def read(image, size):
        if image is images[-1]:
            second_is_read.set()
        return load_image(image, size)

    def run_batch(batch):
        seen.append((second_is_read.wait(30), torch.backends.cudnn.conv.fp32_precision == "tf32"))
        return batch

    monkeypatch.setattr(predictor, "load_image", read)
    monkeypatch.setattr(loop, "_run_batch", run_batch)
    for _ in loop.run(list(map(predictor.ImageInput, images))):
        assert torch.backends.cudnn.conv.fp32_precision == "tf32" and torch.is_grad_enabled()
    assert seen == [(True, False)] * 2


def test_a_gpu_that_torch_cannot_use_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    assert devices.unusable_gpu() is None
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA T4'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert "built without CUDA" in devices.unusable_gpu()
    devices.select_device("cpu")
    assert devices.unusable_gpu() is None


@pytest.mark.parametrize(("visible", "chosen"), [({}, "1"), ({"CUDA_VISIBLE_DEVICES": "4,6"}, "6")])
def test_a_gpus_number_counts_among_the_visible_ones(monkeypatch, visible, chosen):
    monkeypatch.setattr(os, "environ", dict(visible))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: os.environ["CUDA_VISIBLE_DEVICES"] != "-1")
    devices.select_device("cuda:1")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == chosen
    with pytest.raises(MumuError, match="no usable GPU for --device cuda:2"):
        devices.select_device("cuda:2")


@needs_gpu
def test_a_gpu_gives_the_answers_of_a_cpu(model):
    answers = []
    for device in ("cuda", "cpu"):
        with model.to(device).inference_mode():
            generated = model.generate(*jobs(model, [*REQUESTS, TextRequest("Describe.", 9, 3)]))
        answers.append([[answer._replace(score=0) for answer in row] for row in generated])
    assert answers[0] == answers[1]


@needs_gpu
@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_a_training_step_on_a_gpu_is_pinned_and_never_waits(monkeypatch, demo, tmp_path, precision):
    trainer, batches = first_step(
        monkeypatch, demo, tmp_path, f"train.precision={precision}", "train.workers=2"
    )
    assert all(pixels.is_pinned() and pixels.dtype == torch.uint8 for pixels in next(batches).images)
    trainer.step(1, batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        totals = trainer.step(2, batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert totals.isfinite().all()
