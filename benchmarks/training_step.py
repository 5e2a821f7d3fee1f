"""A training step of the default config against a plain peft and transformers loop, and the step's memory.

    python -m benchmarks.training_step --images 2

The model is Florence-2-base at full size with random weights. Every image has tags, boxes and a caption. Both
sides freeze the image encoder, have the same LoRA, and learn the same prompts and answers. The plain loop has
one row for each image and prompt. It has no tagging head, so it learns the tags as one more answer.
"""

import argparse
import resource
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Florence2ForConditionalGeneration

from benchmarks.measure import print_table
from benchmarks.prediction import Stopwatch
from benchmarks.prediction_package import write_model, write_split
from mumu_baseline import load_config, train
from mumu_baseline.tasks.base import Sample
from mumu_baseline.tasks.box.embeddings import load_dual_encoder
from mumu_baseline.tasks.language import Target
from mumu_baseline.training.mixing import SampleKey
from mumu_baseline.training.optimizing import cast_frozen_layers
from mumu_baseline.training.trainer import Trainer

_GB = 2**30


def make_trainer(folder: Path, images: int) -> Trainer:
    """The default config's, with one pass a step, whole images, and the teacher from the first step."""
    changes = {
        "train": {"steps": 1, "batch_size": images, "accumulation": 1, "smallest_crop": 1},
        "heads": {"box": {"teacher_start": 0}},
    }
    config = load_config(model=str(write_model(folder / "model")), changes=changes)
    stopped = mock.patch.object(Trainer, "fit", autospec=True, side_effect=InterruptedError)
    with stopped as fit, suppress(InterruptedError):
        train(config, write_split(folder / "split"), folder / "run")
    return fit.call_args.args[0]


def draw(trainer: Trainer, count: int) -> list[Sample]:
    return [trainer.samples[SampleKey(0, "detect", (0, 0, place))] for place in range(count)]


class PlainLoop:
    def __init__(self, trainer: Trainer) -> None:
        network, lora = (
            Florence2ForConditionalGeneration.from_pretrained(
                trainer.run.checkpoint.name, dtype=torch.float32
            ),
            trainer.config.lora,
        )
        layers = r".*language_model.*\.(q_proj|k_proj|v_proj|out_proj|fc1|fc2)"
        config = peft.LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=layers
        )
        self.trainer, self.backbone = trainer, trainer.assembly.model.backbone
        self.network = peft.get_peft_model(network, config).to(self.backbone.device).train()
        self.optimizer = torch.optim.AdamW([each for each in network.parameters() if each.requires_grad])

    def step(self, samples: Sequence[Sample], watch: Stopwatch) -> None:
        """A batch for each prompt, which needs the least padding."""
        tokens = self.backbone.tokens
        tags = Target("tags", tokens.encode("Locate the tags."), [*tokens.encode("a beach"), tokens.end])
        for rows in zip(*([tags, *sample.targets["language"]] for sample in samples), strict=True):
            with watch.timing(rows[0].loss):
                with self.trainer.accelerator.autocast():
                    loss = self.network(**self._inputs(samples, rows)).loss
                loss.backward()
        with watch.timing("optimizer"):
            self.optimizer.step()
            self.optimizer.zero_grad()

    def _inputs(self, samples: Sequence[Sample], rows: Sequence[Target]) -> dict[str, Tensor]:
        backbone, processor = self.backbone, self.trainer.assembly.processor
        image, start = [processor.image_token_id] * processor.num_image_tokens, backbone.opening[1]
        prompts, mask = backbone.pad([[*image, start, *row.prompt, backbone.tokens.end] for row in rows])
        labels = pad_sequence([backbone.upload([start, *row.answer]) for row in rows], True, -100)
        pixels = backbone.normalise(torch.stack([sample.pixels for sample in samples]))
        return {"input_ids": prompts, "attention_mask": mask.long(), "pixel_values": pixels, "labels": labels}


def baseline_step(trainer: Trainer, samples: list[Sample]) -> Stopwatch:
    watch, features = Stopwatch(), trainer.objective.features

    def timed_features(samples: Sequence[Sample]) -> Any:
        with watch.timing("encoder"):
            return features(samples)

    with mock.patch.object(trainer.objective, "features", timed_features), watch.timing("step"):
        trainer._step(1, iter([samples]))
    return watch


class LiveTensors(TorchDispatchMode):
    """The most bytes that the results of operators hold at one time."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        for each in () if operator.is_view else result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, Tensor) and id(storage := each.untyped_storage()) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage))
                self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def counted_gb(trainer: Trainer, samples: list[Sample], dtype: torch.dtype) -> float:
    """Weights, the teacher, AdamW's state, and the peak of a pass on tensors that have only sizes."""
    model, learned = trainer.assembly.model, list(trainer.assembly.learned().values())
    cast_frozen_layers(model.backbone.network, dtype)
    teacher = load_dual_encoder(trainer.run.config.head("box").teacher)[0]
    # Two moments, and the gradient that is kept from the pass before.
    held = [*model.parameters(), *model.buffers(), *teacher.parameters(), *learned * 3]
    autocast = torch.autocast("cpu", enabled=dtype != torch.float32)
    with FakeTensorMode(allow_non_fake_inputs=True), LiveTensors() as live:
        with autocast:
            loss = trainer.objective.train()(samples)[0]
        torch.autograd.grad(loss, learned, allow_unused=True)
    return (live.peak + sum(each.nbytes for each in held)) / _GB


def measured_gb() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved() / _GB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / _GB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=load_config().train.batch_size, help="in a step")
    images, on_gpu = parser.parse_args().images, torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(Path(folder), images)
        samples = draw(trainer, images)
        # Loading the teacher and its names is no part of a step.
        load_dual_encoder(trainer.run.config.head("box").teacher)
        assert len(trainer.tasks["box"]._teacher._names)
        same_work = [replace(each, targets=each.targets | {"box": None}) for each in samples]
        # On a GPU, the first call of a kernel takes much longer.
        for _ in range(1 + on_gpu):
            steps = {"with the box head and its teacher": baseline_step(trainer, samples)}
        memory = [(images, "measured", measured_gb())]
        loop = PlainLoop(trainer)
        for _ in range(1 + on_gpu):
            loop.step(samples, plain := Stopwatch())
            steps["the same work"] = baseline_step(trainer, same_work)
        del loop
        print(f"Florence-2-base with random weights on {trainer.accelerator.device}: {images} images a step")
        print_table(("Plain loop", *plain), [(plain.total(), *plain.values())])
        peers = plain.total(), plain.total() - plain["tags"]
        print_table(
            ("Baseline", "Seconds", "Against the plain loop", "Without its tags", "Image encoder"),
            [
                (name, w["step"], *(peer / w["step"] for peer in peers), w["encoder"])
                for name, w in steps.items()
            ],
        )
        if not on_gpu:
            default = load_config().train.batch_size
            for count, dtype in (
                (images, torch.float32),
                (default, torch.float32),
                (default, torch.bfloat16),
            ):
                memory.append((count, f"counted, {dtype}", counted_gb(trainer, draw(trainer, count), dtype)))
        print_table(("Images in a pass", "Peak memory", "GB"), memory)


if __name__ == "__main__":
    main()
