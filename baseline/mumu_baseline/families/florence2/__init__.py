"""Florence-2, in transformers' format or in Microsoft's older one."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recompute
from transformers import AutoModelForImageTextToText, AutoProcessor

from mumu_baseline.config import ModelConfig
from mumu_baseline.families.checkpoints import Checkpoint
from mumu_baseline.families.florence2.legacy import is_legacy, load_legacy
from mumu_baseline.families.loading import common_facts, grid_facts
from mumu_baseline.families.spec import Base, Example, Family, Part
from mumu_baseline.runtime.backbones.florence2 import FlorenceBackbone
from mumu_baseline.runtime.generation.constraints import TextConstraint
from mumu_baseline.runtime.generation.decoding import decode_greedily
from mumu_baseline.runtime.images import to_pixels
from mumu_baseline.runtime.settings import COUNTED_SIZE, Architecture
from mumu_scoring.common.errors import MumuError

_ROOM_FOR_PROMPTS = 32


class Florence2(Family):
    def recognise(self, config: dict[str, Any]) -> bool:
        return config.get("model_type") == "florence2"

    def load(self, checkpoint: Checkpoint, model: ModelConfig, prepared: Path) -> Base:
        if is_legacy(checkpoint.config):
            return florence_base(*load_legacy(checkpoint), model)
        network = checkpoint.load_network(AutoModelForImageTextToText, attn_implementation="sdpa")
        return florence_base(network, checkpoint.load(AutoProcessor), model)

    def pretrained_parts(self, network: Any, *, with_image_encoder: bool) -> list[nn.Module]:
        return [network] if with_image_encoder else [network.model.language_model, network.lm_head]

    def checkpoint_activations(self, network: Any) -> None:
        super().checkpoint_activations(network)
        # transformers leaves out the image encoder, which holds most of the activations.
        for stage in network.model.vision_tower.blocks:
            for block in stage:
                block.forward = partial(recompute, block.forward, use_reentrant=False)

    def answer_logits(
        self, backbone: FlorenceBackbone, image_tokens: Tensor, examples: Sequence[Example]
    ) -> Tensor:
        images = backbone.upload([example.image for example in examples])
        states, mask = backbone.read(image_tokens[images], [example.prompt for example in examples])
        tokens, _ = backbone.pad([[*backbone.opening, *example.answer[:-1]] for example in examples])
        # The first position only predicts <s>, which is given.
        places = [(row, 1 + place) for row, each in enumerate(examples) for place in range(len(each.answer))]
        return backbone.logits(backbone.write(tokens, states, mask)[backbone.upload(places).unbind(1)])

    def answer(self, backbone: FlorenceBackbone, processor: Any, parts: Sequence[Part], limit: int) -> str:
        """A question that is too long loses its beginning."""
        tokens, architecture = backbone.tokens, backbone.architecture
        features = torch.zeros(0, architecture.feature_width, device=backbone.device)
        if images := [part for part in parts if not isinstance(part, str)]:
            sheet = _contact_sheet(images, architecture.image_size)
            features = backbone.encode_images(to_pixels(sheet, architecture)[None]).tokens[0]
        room = backbone.positions - len(features) - 2
        prompt = tokens.encode(" ".join(part for part in parts if isinstance(part, str)))[-room:]
        constraint = TextConstraint(tokens, min(limit, backbone.longest_answer))
        (answer,) = decode_greedily(backbone.start([features], [prompt]), [constraint])
        return tokens.decode(answer.written)


def florence_base(network: Any, processor: Any, model: ModelConfig) -> Base:
    vision, images = network.config.vision_config, processor.image_processor
    step = math.prod(vision.patch_stride)
    facts = common_facts(images, model, images.size["height"], step)
    side = math.isqrt(network.config.text_config.max_position_embeddings - _ROOM_FOR_PROMPTS)
    largest = step * min(side, vision.max_position_embeddings)
    if largest < COUNTED_SIZE:
        raise MumuError(
            f"The model has too few positions for the {COUNTED_SIZE} pixels that GFLOPs are counted on."
        )
    if facts["image_size"] > largest:
        raise MumuError(
            f"model.image_size can be at most {largest} for this model, not {facts['image_size']}."
        )
    if "<loc_0>" not in processor.tokenizer.get_added_vocab():
        raise MumuError(
            "The tokenizer has no location tokens (<loc_0>, <loc_1>, ...), so it is not Florence-2's."
        )
    facts |= grid_facts(network.eval(), network.get_image_features, 2 * step)
    width = network.get_input_embeddings().embedding_dim
    return Base(network, processor, Architecture(family="florence2", feature_width=width, **facts))


def _contact_sheet(images: Sequence[Image.Image], size: int) -> Image.Image:
    """Florence-2 has room for one image, so several are laid out in reading order."""
    if len(images) == 1:
        return images[0]
    columns = math.ceil(math.sqrt(len(images)))
    sheet = Image.new("RGB", (columns * size, math.ceil(len(images) / columns) * size), "white")
    for place, image in enumerate(images):
        sheet.paste(image.resize((size, size)), (place % columns * size, place // columns * size))
    return sheet


FAMILY = Florence2()
