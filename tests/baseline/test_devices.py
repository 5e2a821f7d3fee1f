"""What crosses between host and device. Only the tests marked `cuda` need a GPU."""

import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode
from torch.profiler import profile
from torchvision.ops import generalized_box_iou_loss

from benchmarks.prediction import generated_images, plain_settings, wrap
from mumu_baseline import train
from mumu_baseline.runtime import loop
from mumu_baseline.runtime.generation.requests import BoxRequest, EncodedImage, TextRequest, generate
from mumu_baseline.runtime.images import open_upright, to_pixels
from mumu_baseline.runtime.pipeline import Pipeline
from mumu_baseline.tasks.base import Sample
from mumu_baseline.tasks.box.losses import giou_loss
from mumu_baseline.training import feeding
from mumu_baseline.training.trainer import Trainer
from tests.baseline.helpers import quick_config, save_tiny_chat, tiny_chat, tiny_florence

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU that torch can use")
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
        return wrap(tiny_florence("model.scratch.text.init_std=0.3")).eval()
    return wrap(tiny_chat(save_tiny_chat(tmp_path_factory.mktemp("chat"), "idefics3"))).eval()


def encoded(model):
    pixels = [to_pixels(image, model.backbone.architecture) for image in generated_images(3, 64)]
    return [EncodedImage(features) for features in model.encode(np.stack(pixels))]


@pytest.mark.slow
@pytest.mark.parametrize(("requests", "numbers"), [(REQUESTS, 2), ([TextRequest("Describe.", 9, 3)], 2 * 4)])
def test_a_step_brings_back_only_tokens_and_their_probabilities(model, requests, numbers):
    rows = []
    head = model.backbone.network.get_output_embeddings()
    with model.predicting(), head.register_forward_hook(lambda _, __, logits: rows.append(len(logits))):
        views = encoded(model)
        with Transfers() as transfers, profile() as profiled:
            generate(model.backbone, [(view, request) for view in views for request in requests], 64)
    assert len(rows) >= 9
    assert transfers.reads == [numbers * count for count in rows]
    assert not transfers.blocking_uploads
    assert not WAITING_OPERATORS.intersection(event.key for event in profiled.key_averages())


def test_no_kernel_is_fetched_from_the_hub(model, tmp_path):
    model.backbone.network.save_pretrained(tmp_path)
    assert not model.backbone.network.use_kernels
    assert not model.backbone.load_network(tmp_path).use_kernels


def test_decoding_and_reading_images_import_no_torch():
    modules = ", ".join(f"mumu_baseline.runtime.{name}" for name in ("generation.requests", "images"))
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
        patch.setattr(Trainer, "_step", stop)
        train(quick_config(*changes), demo.split("train").folder, folder)
    return stopped.value.args


@pytest.mark.slow
def test_the_losses_and_their_gradients_never_wait_for_the_device(monkeypatch, demo, tmp_path):
    """The device "meta" holds no values, and like a GPU it refuses tensors that were left on the host."""
    trainer, batches = first_step(
        monkeypatch, demo, tmp_path, "train.batch_size=8", "train.precision=float32"
    )
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device=None: False)
    samples, objective = next(batches), trainer.objective.to("meta").train()
    assert all(any(sample.targets[name] is not None for sample in samples) for name in ("language", "box"))
    with Uploads() as uploads:
        objective(samples)[0].backward()
    assert not uploads.blocking


@pytest.mark.slow
def test_training_reads_its_losses_only_when_it_logs(monkeypatch, demo, tmp_path):
    # As on a GPU.
    monkeypatch.setattr("mumu_baseline.training.trainer._CPU_STEPS_BETWEEN_LOGS", 20)
    logged, log = [], Trainer._log_losses
    monkeypatch.setattr(Trainer, "_log_losses", lambda *own: (logged.append(len(own[1])), log(*own)))
    config = quick_config("train.steps=23", "train.batch_size=1", "train.checkpoint_every=15")
    train(config, demo.split("train").folder, tmp_path)
    assert logged == [15, 5, 3]


def test_the_box_loss_that_never_waits_equals_torchvisions():
    corners = (
        torch.rand(2, 200, 2, 2, generator=torch.Generator().manual_seed(0)).sort(dim=2).values.flatten(2)
    )
    boxes = corners[0].requires_grad_()
    ours, theirs = (loss(boxes, corners[1]) for loss in (giou_loss, generalized_box_iou_loss))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), boxes) for each in (ours, theirs)))


def small_samples():
    pixels = torch.arange(3 * 5 * 5, dtype=torch.uint8).view(5, 5, 3).permute(2, 0, 1)
    targets = {"box": (torch.tensor([0.5, 1.5]), torch.tensor([True]), pixels)}
    return [Sample(np.array([number]), pixels, targets=targets) for number in range(4)]


@pytest.mark.parametrize(("free", "warns"), [(2**20, False), (100, True)])
def test_workers_send_the_same_batches_whatever_the_shared_memory(monkeypatch, caplog, free, warns):
    monkeypatch.setattr(feeding, "free_shared_memory", lambda: free)
    samples, blocks, unpack = small_samples(), [], feeding.PackedBatch.samples
    monkeypatch.setattr(
        feeding.PackedBatch, "samples", lambda own: (blocks.append(own.block), unpack(own))[1]
    )
    first, second = feeding.load_batches(samples, [[0, 1], [3]], 1, 150)
    assert [sample.tags[0] for sample in first + second] == [0, 1, 3]
    torch.testing.assert_close(second[0].targets, samples[3].targets)
    assert second[0].targets["box"][2] is second[0].pixels
    assert ("--shm-size=1g" in caplog.text) == warns
    if not torch.cuda.is_available():
        assert isinstance(blocks[0], np.ndarray) if warns else blocks[0].is_shared()


def test_the_next_batch_is_read_while_this_one_runs_without_tf32(monkeypatch, tmp_path):
    base, second_is_read, seen = tiny_florence(), threading.Event(), []
    pipeline = Pipeline(wrap(base).eval(), plain_settings(base))
    paths = [tmp_path / f"{number}.png" for number in range(pipeline.options.batch_size + 1)]
    for path, image in zip(paths, generated_images(len(paths), 16), strict=True):
        image.save(path)

    def read(path, size):
        if path == paths[-1]:
            second_is_read.set()
        return open_upright(path, size)

    def predict(jobs):
        seen.append((second_is_read.wait(30), torch.backends.cudnn.conv.fp32_precision == "tf32"))
        return jobs

    monkeypatch.setattr(loop, "open_upright", read)
    monkeypatch.setattr(pipeline, "predict", predict)
    for _ in loop.predict_images([pipeline], list(map(loop.ImageInput, paths))):
        assert torch.backends.cudnn.conv.fp32_precision == "tf32" and torch.is_grad_enabled()
    assert seen == [(True, False)] * 2


def test_a_large_jpeg_is_decoded_small_and_keeps_its_geometry(tmp_path):
    photo, exif = generated_images(1, 64)[0].resize((2003, 1201)), Image.Exif()
    exif[274] = 6
    photo.save(tmp_path / "large.jpg", exif=exif)
    photo.resize((1600, 1200)).save(tmp_path / "usual.jpg")
    (whole, geometry), (draft, same) = (open_upright(tmp_path / "large.jpg", size) for size in (None, 200))
    assert (whole.size, draft.size, same) == ((1201, 2003), (301, 501), geometry)
    small = [np.asarray(image.resize((200, 200)), float) for image in (whole, draft)]
    assert abs(small[0] - small[1]).mean() < 1.5
    assert open_upright(tmp_path / "usual.jpg", 200)[0].size == (1600, 1200)


@cuda
def test_a_gpu_gives_the_answers_of_a_cpu(model):
    requests, found = [*REQUESTS, TextRequest("Describe.", 9, 3)], []
    for device in ("cuda", "cpu"):
        with model.to(device).predicting():
            views = encoded(model)
            generate(model.backbone, [(view, request) for view in views for request in requests], 64)
        texts = [text.text for view in views for own in view.texts.values() for text in own]
        found.append(
            (texts, [(box.label, box.box) for view in views for own in view.boxes.values() for box in own])
        )
    assert found[0] == found[1]


@cuda
@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_a_training_step_on_a_gpu_is_pinned_and_never_waits(monkeypatch, demo, tmp_path, precision):
    trainer, batches = first_step(
        monkeypatch, demo, tmp_path, f"train.precision={precision}", "train.workers=2"
    )
    assert all(each.pixels.is_pinned() and each.pixels.dtype == torch.uint8 for each in next(batches))
    trainer._step(1, batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        totals = trainer._step(2, batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert totals.isfinite().all()
