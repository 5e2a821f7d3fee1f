"""A training step of the default config against a plain peft and transformers loop, and the step's memory.

    python -m benchmarks.training_step --images 1

The model is Florence-2-base at full size with random weights. Every image has boxes and a caption. Both sides
freeze the image encoder, have the same LoRA and precision, and learn the same prompts and answers. The plain
loop has one row for each image and prompt, and learns no tags.
"""

import argparse
import resource
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from unittest import mock

import peft
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import Florence2ForConditionalGeneration

from benchmarks.measure import print_table
from benchmarks.prediction import PHRASES, Stopwatch, generated_images, load_model
from mumu_baseline import load_config, train
from mumu_baseline.classes import load_dual_encoder
from mumu_baseline.config import SIGLIP
from mumu_baseline.data.batches import Batch, collate
from mumu_baseline.data.sampler import SampleKey
from mumu_baseline.training.trainer import Trainer
from mumu_scoring.split import Category, LabelledObject, Record, write_split_files


def write_split(folder: Path) -> Path:
    """One generated image with eight boxes of three categories, and a caption."""
    folder.mkdir()
    generated_images(1, 640)[0].save(folder / "a.jpg")
    names = PHRASES.split(", ")
    objects = [LabelledObject(names[n % 3], (10 + 40 * n, 20 + 9 * n, 300 + 40 * n, 400)) for n in range(8)]
    record = Record("a", "a.jpg", 640, 640, objects=objects, captions=["A man, a horse."])
    write_split_files(folder, list(map(Category, names)), [record])
    return folder


def make_trainer(folder: Path) -> Trainer:
    """The default config's, with one pass a step, whole images, and the teacher from the first step."""
    load_model().half().save(folder / "model")
    changes = {
        "train": {"steps": 1, "accumulation": 1, "smallest_crop": 1},
        "heads": {"box": {"teacher_start": 0, "general_names": False}},
    }
    config = load_config(model=str(folder / "model"), changes=changes)
    stopped = mock.patch.object(Trainer, "fit", autospec=True, side_effect=InterruptedError)
    with stopped as fit, suppress(InterruptedError):
        train(config, write_split(folder / "split"), folder / "run")
    return fit.call_args.args[0]


class PlainLoop:
    def __init__(self, trainer: Trainer, base_model: Path) -> None:
        network = Florence2ForConditionalGeneration.from_pretrained(base_model, dtype=torch.float32)
        lora, layers = trainer.config.lora, r".*language_model.*\.(q_proj|k_proj|v_proj|out_proj|fc1|fc2)"
        config = peft.LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=layers
        )
        self.trainer, self.network = trainer, peft.get_peft_model(network, config).to(trainer.model.device)
        self.optimizer = torch.optim.AdamW([p for p in network.train().parameters() if p.requires_grad])

    def step(self, batch: Batch) -> None:
        """A pass for each kind of prompt, which needs the least padding."""
        model, pairs = self.trainer.model, list(zip(batch.example_losses, batch.examples, strict=True))
        image = [model.processor.image_token_id] * model.processor.num_image_tokens
        start, end = model.tokens.tokenizer.bos_token_id, model.tokens.end
        for kind in dict(pairs):
            rows = [example for loss, example in pairs if loss == kind]
            prompts, mask = model.pad([[*image, start, *row.prompt, end] for row in rows])
            labels = pad_sequence([model.to_device([start, *row.answer]) for row in rows], True, -100)
            pixels = model.normalize(torch.stack([model.to_device(batch.images[row.image]) for row in rows]))
            with self.trainer.accelerator.autocast():
                outputs = self.network(
                    input_ids=prompts, attention_mask=mask.long(), pixel_values=pixels, labels=labels
                )
            outputs.loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def peak_memory_gb() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=load_config().train.batch_size, help="in a step")
    # On a GPU, the first call of a kernel takes much longer.
    images, repeats = parser.parse_args().images, range(1 + torch.cuda.is_available())
    with tempfile.TemporaryDirectory() as folder:
        trainer, seconds = make_trainer(Path(folder)), {}
        batch = collate([trainer.dataset[SampleKey(0, "detect", (0, 0, n))] for n in range(images)])
        load_dual_encoder(SIGLIP)  # Loading the teacher is no part of a step.

        def time(name: str, step: Callable[[], object]) -> None:
            for _ in repeats:
                with (watch := Stopwatch()).timing(name):
                    step()
            seconds.update(watch)

        time("With the box head and its teacher", lambda: trainer.step(1, iter([batch])))
        time("The same work", lambda: trainer.step(1, iter([batch._replace(box_queries=None)])))
        memory, loop = peak_memory_gb(), PlainLoop(trainer, Path(folder, "model"))
        time("Plain loop", lambda: loop.step(batch))
    accelerator = trainer.accelerator
    print(f"{images} images a step on {accelerator.device}, mixed precision: {accelerator.mixed_precision}")
    rows = [(name, value, seconds["Plain loop"] / value) for name, value in seconds.items()]
    print_table(("Step", "Seconds", "Speed-up"), rows)
    print(f"The baseline's peak memory: {memory:.1f} GB")


if __name__ == "__main__":
    main()
