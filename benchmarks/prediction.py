"""The baseline's prediction against transformers' `generate`, called for each image and prompt.

    python -m benchmarks.prediction --images 1
    python -m benchmarks.prediction --model HuggingFaceTB/SmolVLM-256M-Instruct

Both get the same weights, pixels and three prompts, and write the same number of tokens greedily. The default
model is Florence-2-base at full size with random weights, which cost as much as trained ones.
"""

import argparse
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchmarks.measure import print_table
from mumu_baseline.building import create_model, find_base_model
from mumu_baseline.config import Config
from mumu_baseline.runtime.constraints import BoxConstraint, Constraint, PhraseConstraint, TextConstraint
from mumu_baseline.runtime.decoding import greedy_search
from mumu_baseline.runtime.images import to_pixels
from mumu_baseline.runtime.models import UnifiedModel
from mumu_baseline.runtime.settings import ModelConfig, PredictOptions, Scratch
from mumu_scoring.rules import load_rules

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
    """The constraint does its work, but each row gets the most probable token until it has its length."""
    constraint.state.lengths, constrained_choice = np.array(lengths), constraint.choose

    def choose(probabilities: Tensor) -> Tensor:
        constrained_choice(probabilities)
        probabilities[:, constraint.tokens.end] = 2 * (constraint.state.lengths <= constraint.step)
        return probabilities.argmax(1)

    constraint.choose = choose
    return constraint


def load_model(name: str | None = None, precision: Any = "float32") -> UnifiedModel:
    """Without a `name`, Florence-2-base with random weights."""
    random = ModelConfig(scratch=FLORENCE2_BASE, image_size=768, location_bins=1000)
    config = Config(model=ModelConfig(name=name) if name else random, predict=PredictOptions(precision))
    return create_model(config, load_rules(), find_base_model(config), [PHRASES] * 9)


def three_prompts(model: UnifiedModel) -> list[str]:
    return [model.prompts.caption, model.prompts.detect, model.prompts.ground.format(PHRASES)]


def processor_inputs(model: UnifiedModel, image: Image.Image, prompt: str) -> Any:
    """What the model's own processor makes of an image that has the model's size already."""
    if model.family == "florence2":
        return model.processor(text=[prompt], images=[image], return_tensors="pt")
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    text = model.processor.apply_chat_template(chat, add_generation_prompt=True)
    tiles = {"do_image_splitting": False} if hasattr(model.network.config, "scale_factor") else {}
    return model.processor(text=[text], images=[[image]], return_tensors="pt", do_resize=False, **tiles)


def _generate(model: Any, image: Image.Image, prompt: str, length: int) -> list[int]:
    inputs, tokens = processor_inputs(model, image, prompt).to(model.device, model.dtype), model.tokens
    if model.family == "florence2":
        inputs["decoder_input_ids"] = model.to_device([model.decoder_prefix])
    generated = model.network.generate(
        **inputs,
        max_new_tokens=length,
        do_sample=False,
        num_beams=1,
        no_repeat_ngram_size=0,
        forced_bos_token_id=None,
        forced_eos_token_id=None,
        suppress_tokens=[*np.flatnonzero(~tokens.is_allowed).tolist(), tokens.end],
    )
    return generated[0, -length:].tolist()


def generate_loop(model: UnifiedModel, images: Sequence[Image.Image], lengths: np.ndarray) -> list[list[int]]:
    return [
        _generate(model, image, prompt, length)
        for image, row in zip(images, lengths.tolist(), strict=True)
        for prompt, length in zip(three_prompts(model), row, strict=True)
    ]


def shared_pass(
    model: UnifiedModel, images: Sequence[Image.Image], lengths: np.ndarray, watch: Stopwatch
) -> list[list[int]]:
    """The predictor's two rounds: caption and detection together, then grounding."""
    tokens, limit, count = model.tokens, int(lengths.max()) + 1, len(images)
    constraints = [
        TextConstraint(tokens, limit, count),
        BoxConstraint(tokens, limit, 0.5, count),
        PhraseConstraint(tokens, limit, 0.5, [PHRASES.split(", ")] * count),
    ]
    with watch.timing("Image encoder"):
        features = model.encode(np.stack([to_pixels(image, model.settings.architecture) for image in images]))
    with watch.timing("Prompts"):
        prefills = list(model.prefill(features))
    prompts, answers = list(map(tokens.encode, three_prompts(model))), []
    for round_ in ((0, 1), (2,)):
        with watch.timing("Prompts"):
            decoder = model.start_decoding(
                prefills * len(round_), [prompts[n] for n in round_ for _ in images]
            )
        with watch.timing("Decoding"):
            answers += greedy_search(decoder, [with_lengths(constraints[n], lengths[:, n]) for n in round_])
    return [answer.token_ids for image in range(count) for answer in answers[image::count]]


def generated_images(count: int, size: int) -> list[Image.Image]:
    rng = np.random.default_rng(0)
    return [
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((size, size)) for _ in range(count)
    ]


def answer_lengths(images: int) -> np.ndarray:
    """[images, prompts], spread as real answers are."""
    spread = np.random.default_rng(0).lognormal(0, (0.2, 0.7, 0.3), (images, 3))
    return np.rint(spread / np.median(spread, axis=0) * _MEDIAN_TOKENS).astype(int)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="a name on the hub, or a folder")
    parser.add_argument("--images", type=int, default=4)
    parser.add_argument("--also", nargs="*", default=[], choices=("int8", "bfloat16"), help="more precisions")
    arguments, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    model, peer, rows = load_model(arguments.model).to(device), Stopwatch(), []
    images = generated_images(arguments.images, model.settings.architecture.image_size)
    lengths = answer_lengths(arguments.images)
    with model.inference_mode():
        if device == "cuda":  # There, the first call of a kernel takes much longer.
            generate_loop(model, images, np.ones_like(lengths))
        with peer.timing("generate"):
            expected = generate_loop(model, images, lengths)
    for precision in ("float32", *arguments.also):
        model = (model if precision == "float32" else load_model(arguments.model, precision)).for_inference()
        with model.inference_mode():
            for _ in range(1 + (device == "cuda")):
                answers = shared_pass(model, images, lengths, stages := Stopwatch())
        same = f"{sum(a == b for a, b in zip(answers, expected, strict=True))} of {len(expected)}"
        rows.append((precision, stages.total(), peer.total() / stages.total(), same, *stages.values()))
    print(
        f"{len(images)} images, {lengths.sum()} tokens, on {device}. `generate` takes {peer.total():.2f} s."
    )
    print_table(("Precision", "Seconds", "Speed-up", "Same answers", *stages), rows)


if __name__ == "__main__":
    main()
