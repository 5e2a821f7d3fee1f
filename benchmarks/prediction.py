"""The baseline's prediction against transformers' `generate`, for one image at a time and in batches.

    python -m benchmarks.prediction --model florence2-random --images 8
    python -m benchmarks.prediction --model HuggingFaceTB/SmolVLM-256M-Instruct

All sides get the same weights, pixels and three prompts, and write the same number of tokens greedily.
`florence2-random` is Florence-2-base at full size with random weights, which cost as much as trained ones.
"""

import argparse
import resource
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchmarks.measure import print_table
from mumu_baseline.config import ModelConfig, Scratch
from mumu_baseline.families.chat import one_tile
from mumu_baseline.families.checkpoints import Checkpoint
from mumu_baseline.families.florence2 import florence_base
from mumu_baseline.families.florence2.scratch import build_from_scratch
from mumu_baseline.families.loading import load_base
from mumu_baseline.families.spec import Base
from mumu_baseline.runtime import onednn
from mumu_baseline.runtime.backbones.base import Backbone, join_features
from mumu_baseline.runtime.generation.constraints import (
    BoxConstraint,
    Constraint,
    PhraseConstraint,
    TextConstraint,
)
from mumu_baseline.runtime.generation.decoding import decode_greedily
from mumu_baseline.runtime.images import to_pixels
from mumu_baseline.runtime.model import UnifiedModel, best_device
from mumu_baseline.runtime.settings import OutputLimits, Settings

# transformers' defaults are those of Florence-2-base's image encoder. The language model is BART-base.
FLORENCE2_BASE = Scratch(
    vocabulary=300,
    vision={"projection_dim": 768},
    text={
        "vocab_size": 51328,
        "d_model": 768,
        **{f"{half}_layers": 6 for half in ("encoder", "decoder")},
        **{f"{half}_attention_heads": 12 for half in ("encoder", "decoder")},
        **{f"{half}_ffn_dim": 3072 for half in ("encoder", "decoder")},
    },
)
PHRASES = "man, horse, beach"
# A short caption, eight boxes (the median of 2,000 real <OD> answers), and three grounded phrases.
_MEDIAN_TOKENS = (14, 44, 20)


class Stopwatch(Counter[str]):
    """Seconds by stage: CPU time, which other programs hardly change, or wall time on a GPU."""

    @staticmethod
    def now() -> float:
        if not torch.cuda.is_available():
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = self.now()
        yield
        self[stage] += self.now() - start  # type: ignore[assignment]


def with_lengths(constraint: Any, lengths: Sequence[int]) -> Constraint:
    """The constraint does its work, but each row gets the likeliest token until it has its length."""
    constraint.state.lengths, own_choice = np.array(lengths), constraint.choose

    def choose(probabilities: Tensor) -> Tensor:
        own_choice(probabilities)
        probabilities[:, constraint.tokens.end] = 2 * (constraint.state.lengths <= constraint.step)
        return probabilities.argmax(1)

    constraint.choose = choose
    return constraint


def random_florence() -> Base:
    model = ModelConfig(scratch=FLORENCE2_BASE, image_size=768, location_bins=1000)
    network, processor = build_from_scratch(model, FLORENCE2_BASE, [PHRASES] * 9, seed=0)
    return florence_base(network, processor, model)


def prompts_of(backbone: Backbone) -> list[str]:
    return [backbone.prompts.caption, backbone.prompts.detect, backbone.prompts.ground.format(PHRASES)]


def stock_inputs(base: Base, images: Sequence[Image.Image], prompt: str) -> Any:
    """What the model's own processor makes of images that have the model's size already."""
    if base.architecture.family == "florence2":
        return base.processor(text=[prompt] * len(images), images=list(images), return_tensors="pt")
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    texts = [base.processor.apply_chat_template(chat, add_generation_prompt=True)] * len(images)
    pictures = [[image] for image in images]
    return base.processor(
        text=texts, images=pictures, return_tensors="pt", do_resize=False, **one_tile(base.network)
    )


def _generate(
    base: Base, backbone: Any, images: Sequence[Image.Image], prompt: str, lengths: list[int]
) -> list[list[int]]:
    inputs, end = stock_inputs(base, images, prompt).to(backbone.device, backbone.dtype), backbone.tokens.end
    if base.architecture.family == "florence2":
        inputs["decoder_input_ids"] = backbone.upload([backbone.opening] * len(images))
    start = inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]
    ends = backbone.upload(lengths) + start

    def end_at_length(written: Tensor, scores: Tensor) -> Tensor:
        scores[:, end] = torch.where(ends <= written.shape[1], 1e9, -1e9)
        return scores

    written = base.network.generate(
        **inputs,
        max_new_tokens=max(lengths) + 1,
        do_sample=False,
        num_beams=1,
        no_repeat_ngram_size=0,
        forced_bos_token_id=None,
        forced_eos_token_id=None,
        eos_token_id=end,
        suppress_tokens=np.flatnonzero(~backbone.tokens.is_writable).tolist(),
        logits_processor=[end_at_length],
    )
    return [row[start : start + length] for row, length in zip(written.tolist(), lengths, strict=True)]


def batched_generate(
    base: Base, backbone: Backbone, images: Sequence[Image.Image], lengths: np.ndarray
) -> list[list[int]]:
    """One call for each prompt. The answers come image by image."""
    columns = zip(prompts_of(backbone), lengths.T.tolist(), strict=True)
    answers = [_generate(base, backbone, images, prompt, own) for prompt, own in columns]
    return [answer for row in zip(*answers, strict=True) for answer in row]


def usual_loop(
    base: Base, backbone: Backbone, images: Sequence[Image.Image], lengths: np.ndarray
) -> list[list[int]]:
    pairs = zip(images, lengths, strict=True)
    return [answer for image, own in pairs for answer in batched_generate(base, backbone, [image], own[None])]


def shared_pass(
    model: UnifiedModel, images: Sequence[Image.Image], lengths: np.ndarray, watch: Stopwatch | None = None
) -> list[list[int]]:
    """The pipeline's two rounds: caption and detection together, then grounding."""
    backbone, watch, count = model.backbone, Stopwatch() if watch is None else watch, len(images)
    tokens, limit = backbone.tokens, int(lengths.max()) + 1
    constraints = [
        TextConstraint(tokens, limit, count),
        BoxConstraint(tokens, limit, 0.5, count),
        PhraseConstraint(tokens, limit, 0.5, [PHRASES.split(", ")] * count),
    ]
    with watch.timing("Image encoder"):
        features = model.encode(np.stack([to_pixels(image, backbone.architecture) for image in images]))
    with watch.timing("Reading prompts"):
        prefills = list(backbone.prefill(join_features(features).tokens))
    prompts, answers = list(map(tokens.encode, prompts_of(backbone))), []
    for round_ in ((0, 1), (2,)):
        with watch.timing("Reading prompts"):
            decoder = backbone.start(prefills * len(round_), [prompts[n] for n in round_ for _ in images])
        with watch.timing("Decoding"):
            answers += decode_greedily(decoder, [with_lengths(constraints[n], lengths[:, n]) for n in round_])
    return [answer.written for image in range(count) for answer in answers[image::count]]


def generated_images(count: int, size: int) -> list[Image.Image]:
    rng = np.random.default_rng(0)
    return [
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((size, size)) for _ in range(count)
    ]


def answer_lengths(images: int) -> np.ndarray:
    """[images, prompts], spread as real answers are."""
    spread = np.random.default_rng(0).lognormal(0, (0.2, 0.7, 0.3), (images, 3))
    return np.rint(spread / np.median(spread, axis=0) * _MEDIAN_TOKENS).astype(int)


def plain_settings(base: Base) -> Settings:
    limits = OutputLimits(detections=1, label_characters=1, caption_tokens=1, caption_characters=1)
    return Settings(base_model="", architecture=base.architecture, limits=limits, tags={"quality": ("blur",)})


def wrap(base: Base) -> UnifiedModel:
    return UnifiedModel(base.network, base.tokenizer, plain_settings(base))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="florence2-random", help="a name, a folder, or florence2-random")
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument(
        "--also", nargs="*", default=[], choices=("int8", "bfloat16"), help="further precisions"
    )
    arguments = parser.parse_args()

    def load() -> Base:
        if arguments.model == "florence2-random":
            return random_florence()
        return load_base(Checkpoint(arguments.model), ModelConfig(name=arguments.model))

    base = load()
    model = wrap(base).eval().to(best_device())
    images, lengths = (
        generated_images(arguments.images, base.architecture.image_size),
        answer_lengths(arguments.images),
    )
    seconds, rows = Stopwatch(), []
    with model.predicting():
        if torch.cuda.is_available():  # There, the first call of a kernel takes much longer.
            batched_generate(base, model.backbone, images, np.ones_like(lengths))
        with seconds.timing("generate, one image"):
            expected = usual_loop(base, model.backbone, images, lengths)
        with seconds.timing("generate, batched"):
            batched_generate(base, model.backbone, images, lengths)
    paths = [("baseline", precision) for precision in ("float32", *arguments.also)]
    # Shows how much of the gain is owed to this kind of CPU.
    for path, precision in [("baseline without oneDNN", "float32")] * onednn.is_quicker() + paths:
        del base, model
        base, stages = load(), Stopwatch()
        with mock.patch.object(onednn, "is_quicker", bool if path != "baseline" else onednn.is_quicker):
            model = wrap(base).for_inference(precision, best_device(precision))
            with model.predicting():
                if model.backbone.device.type == "cuda":
                    shared_pass(model, images, np.ones_like(lengths))
                answers = shared_pass(model, images, lengths, stages)
        same = f"{sum(a == b for a, b in zip(answers, expected, strict=True))} of {len(expected)}"
        ratios = (peer / stages.total() for peer in seconds.values())
        rows.append((f"{path}, {precision}", stages.total(), *ratios, same, *stages.values()))
    print(f"{arguments.model} on {best_device()}: {len(images)} images, {lengths.sum()} tokens")
    print_table(("Peer", "Seconds"), seconds.items())
    print_table(("Path", "Seconds", *(f"Against {peer}" for peer in seconds), "Same answers", *stages), rows)
    print(f"Peak memory of the process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")


if __name__ == "__main__":
    main()
