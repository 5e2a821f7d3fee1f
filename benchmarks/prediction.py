"""The baseline's prediction against the usual loop, with one image and one prompt for each `generate` call.

    python -m benchmarks.prediction --model florence2-random --images 8
    python -m benchmarks.prediction --model HuggingFaceTB/SmolVLM-256M-Instruct

Both sides get the same weights, pixels and three prompts, and write the same number of tokens greedily.
`florence2-random` is Florence-2-base at full size with random weights, which cost as much as trained ones.
"""

import argparse
import resource
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.measure import print_table
from mumu_baseline.config import ModelConfig, Scratch
from mumu_baseline.families.chat import one_tile
from mumu_baseline.families.checkpoints import Checkpoint
from mumu_baseline.families.florence2 import florence_base
from mumu_baseline.families.florence2.scratch import build_from_scratch
from mumu_baseline.families.loading import load_base
from mumu_baseline.families.spec import Base
from mumu_baseline.runtime import onednn
from mumu_baseline.runtime.backbones.base import Backbone
from mumu_baseline.runtime.generation.constraints import Constraint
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


class FixedLength(Constraint):
    def _choose(self, probabilities: np.ndarray) -> int:
        probabilities[self.tokens.end] = 0
        return super()._choose(probabilities)


def random_florence() -> Base:
    model = ModelConfig(scratch=FLORENCE2_BASE, image_size=768, location_bins=1000)
    network, processor = build_from_scratch(model, FLORENCE2_BASE, [PHRASES] * 9, seed=0)
    return florence_base(network, processor, model)


def prompts_of(backbone: Backbone) -> list[str]:
    return [backbone.prompts.caption, backbone.prompts.detect, backbone.prompts.ground.format(PHRASES)]


def usual_loop(
    base: Base, backbone: Backbone, images: Sequence[Image.Image], lengths: np.ndarray
) -> list[list[int]]:
    answers = []
    is_chat = base.architecture.family == "chat"
    unwritable = np.flatnonzero(~backbone.tokens.is_writable).tolist()
    for image, row in zip(images, lengths.tolist(), strict=True):
        for prompt, length in zip(prompts_of(backbone), row, strict=True):
            inputs = stock_inputs(base, image, prompt).to(backbone.device, backbone.dtype)
            if not is_chat:
                inputs["decoder_input_ids"] = torch.tensor([backbone.opening], device=backbone.device)
            written = base.network.generate(
                **inputs,
                max_new_tokens=length,
                do_sample=False,
                num_beams=1,
                no_repeat_ngram_size=0,
                forced_bos_token_id=None,
                forced_eos_token_id=None,
                suppress_tokens=[*unwritable, backbone.tokens.end],
            )
            answers.append(written[0, -length:].tolist())
    return answers


def stock_inputs(base: Base, image: Image.Image, prompt: str) -> Any:
    """What the model's own processor makes of an image that has the model's size already."""
    if base.architecture.family == "florence2":
        return base.processor(text=prompt, images=image, return_tensors="pt")
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    text = base.processor.apply_chat_template(chat, add_generation_prompt=True)
    return base.processor(
        text=[text], images=[[image]], return_tensors="pt", do_resize=False, **one_tile(base.network)
    )


def shared_pass(backbone: Backbone, images: Sequence[Image.Image], lengths: np.ndarray) -> list[list[int]]:
    """The pipeline's two rounds: caption and detection together, then grounding."""
    features = torch.cat(
        [backbone.encode_images(to_pixels(image, backbone.architecture)[None]).tokens for image in images]
    )
    prefills = backbone.prefill(features)
    prompts = [backbone.tokens.encode(prompt) for prompt in prompts_of(backbone)]
    constraints = [[FixedLength(backbone.tokens, length) for length in row] for row in lengths.tolist()]
    for round_ in ((0, 1), (2,)):
        jobs = [(image, prompt) for image in range(len(images)) for prompt in round_]
        decoder = backbone.start(
            [prefills[image] for image, _ in jobs], [prompts[prompt] for _, prompt in jobs]
        )
        decode_greedily(decoder, [constraints[image][prompt] for image, prompt in jobs])
    return [constraint.written for row in constraints for constraint in row]


def plain_settings(base: Base) -> Settings:
    limits = OutputLimits(detections=1, label_characters=1, caption_tokens=1, caption_characters=1)
    return Settings(base_model="", architecture=base.architecture, limits=limits, tags={"quality": ("blur",)})


def wrap(base: Base) -> UnifiedModel:
    return UnifiedModel(base.network, base.tokenizer, plain_settings(base))


def _timed(work: Callable[[], list[list[int]]]) -> tuple[list[list[int]], float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    with torch.no_grad():
        answers = work()
    return answers, time.perf_counter() - wall, time.process_time() - cpu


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
    backbone = wrap(base).eval().to(best_device()).backbone
    rng, size = np.random.default_rng(0), base.architecture.image_size
    images = [
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((size, size))
        for _ in range(arguments.images)
    ]
    spread = rng.lognormal(0, (0.2, 0.7, 0.3), (len(images), 3))
    lengths = np.rint(spread / np.median(spread, axis=0) * _MEDIAN_TOKENS).astype(int)
    expected, usual_wall, usual_cpu = _timed(lambda: usual_loop(base, backbone, images, lengths))
    rows = [("usual loop", "float32", usual_wall, usual_cpu, 1.0, 1.0, "")]
    paths = [("baseline", precision) for precision in ("float32", *arguments.also)]
    # Shows how much of the gain is owed to this kind of CPU.
    stock_layers = [("baseline without oneDNN", "float32")] * onednn.is_quicker()
    for path, precision in stock_layers + paths:
        if path == "baseline":
            del base, backbone
            base = load()
            backbone = wrap(base).for_inference(precision, best_device(precision)).backbone
        answers, wall, cpu = _timed(lambda backbone=backbone: shared_pass(backbone, images, lengths))
        same = f"{sum(a == b for a, b in zip(answers, expected, strict=True))} of {len(expected)}"
        rows.append((path, precision, wall, cpu, usual_wall / wall, usual_cpu / cpu, same))
    print(f"{arguments.model} on {backbone.device}: {len(images)} images, {size} px, {lengths.sum()} tokens")
    print_table(("Path", "Precision", "Wall s", "CPU s", "Wall ratio", "CPU ratio", "Same answers"), rows)
    print(f"Peak memory of the process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")


if __name__ == "__main__":
    main()
