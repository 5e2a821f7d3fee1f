"""Chat models that put image features among the word embeddings of a causal language model."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache

from ..generation.decoding import Decoder
from .base import Backbone, Prompts, as_grid, causal_mask

# These take a list of tiles for each image. Ours has one.
TILED_MODEL_TYPES = ("idefics3", "smolvlm")


def embed_pixels(network: Any, pixel_values: Tensor) -> Tensor:
    if network.config.model_type in TILED_MODEL_TYPES:
        features = network.get_image_features(pixel_values[:, None])
    elif pixel_values.shape[-1] == network.config.vision_config.image_size:
        features = network.get_image_features(pixel_values)
    else:
        features = network.get_image_features(pixel_values, interpolate_pos_encoding=True)
    return torch.stack(list(features.pooler_output))


def _smooth_positions(table: Any, _inputs: Any, nearest: Tensor) -> Tensor:
    """SmolVLM takes each patch's nearest position, so at a smaller size its grid is unevenly spaced."""
    maps = as_grid(table.weight[None]).permute(0, 3, 1, 2).float()
    resized = functional.interpolate(maps, as_grid(nearest).shape[1], mode="bicubic")
    return resized.flatten(2).mT.to(nearest.dtype)


class ChatBackbone(Backbone):
    prompts = Prompts(
        caption="Describe the image in one sentence.",
        describe="Describe the image in detail.",
        detect="Locate the objects.",
        ground="Locate: {}",
    )
    answer_prefix = " "

    @cached_property
    def template(self) -> list[list[int]]:
        """The tokens before the image, between image and prompt, and after the prompt."""
        encode = self.tokens.tokenizer.encode
        return [encode(text, add_special_tokens=False) for text in self.architecture.chat_template]

    def language_model(self, **inputs: Any) -> Tensor:
        return self.network.get_decoder()(**inputs).last_hidden_state

    def embed_pixels(self, pixel_values: Tensor) -> Tensor:
        if not self.architecture.smooth_positions:
            return embed_pixels(self.network, pixel_values)
        table = self.network.model.vision_model.embeddings.position_embedding
        with table.register_forward_hook(_smooth_positions):
            return embed_pixels(self.network, pixel_values)

    def opening(self, image_tokens: Tensor) -> Tensor:
        """The embeddings up to the end of the image, which no prompt changes."""
        before = self.embed(self.upload(self.template[0]).long())
        return torch.cat([before.expand(len(image_tokens), -1, -1), image_tokens.to(before.dtype)], dim=1)

    def turn(self, prompt: list[int]) -> list[int]:
        return [*self.template[1], *prompt, *self.template[2]]

    def prefill(self, image_tokens: Tensor) -> Tensor:
        """The opening's keys and values: [images, layers, 2, heads, positions, head width]."""
        cache = DynamicCache()
        self.language_model(inputs_embeds=self.opening(image_tokens), cache=cache, use_cache=True)
        return torch.stack([torch.stack([layer.keys, layer.values], dim=1) for layer in cache.layers], dim=1)

    def start(self, prefills: Sequence[Tensor], prompts: Sequence[list[int]]) -> Decoder:
        tokens, mask = self.pad([self.turn(prompt) for prompt in prompts], left=True)
        return _ChatDecoder(self, torch.stack(list(prefills)), tokens, mask)


class _ChatDecoder:
    def __init__(self, backbone: ChatBackbone, prefills: Tensor, tokens: Tensor, mask: Tensor) -> None:
        self._backbone = backbone
        self._cache = DynamicCache()
        for number, layer in enumerate(prefills.unbind(1)):
            self._cache.update(layer[:, 0], layer[:, 1], number)
        self._mask = torch.cat([mask.new_ones(len(mask), prefills.shape[-2]), mask], dim=1)
        self._feed(tokens)

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        if list(rows) != list(range(len(self._mask))):
            index = self._backbone.upload(rows)
            self._cache.batch_select_indices(index)
            self._mask = self._mask[index]
        self._mask = torch.cat([self._mask, self._mask.new_ones(len(rows), 1)], dim=1)
        self._feed(self._backbone.upload(tokens)[:, None])

    def _feed(self, tokens: Tensor) -> None:
        positions = (self._mask.cumsum(dim=1) - 1)[:, -tokens.shape[1] :]
        hidden = self._backbone.language_model(
            input_ids=tokens,
            attention_mask=causal_mask(self._mask, tokens.shape[1]),
            position_ids=positions,
            cache=self._cache,
            use_cache=True,
        )
        self.logits = self._backbone.logits(hidden[:, -1])


BACKBONE = ChatBackbone
