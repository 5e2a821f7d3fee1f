"""Chat models that put image features among the word embeddings of a causal language model."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from .backbone import Backbone, Decoder, Example, Prompts

# These take a list of tiles for each image. Ours has one.
TILED_MODEL_TYPES = ("idefics3", "smolvlm")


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
        tiled = self.network.config.model_type in TILED_MODEL_TYPES
        features = self.network.get_image_features(pixel_values[:, None] if tiled else pixel_values)
        return torch.stack(list(features.pooler_output))

    def _opening(self, features: Tensor) -> Tensor:
        """The embeddings up to the end of the image, which no prompt changes."""
        before = self.embed(torch.tensor(self.template[0], dtype=torch.long, device=self.device))
        return torch.cat([before.expand(len(features), -1, -1), features.to(before.dtype)], dim=1)

    def _turn(self, prompt: list[int]) -> list[int]:
        return [*self.template[1], *prompt, *self.template[2]]

    def contexts(self, features: Tensor) -> Tensor:
        """The opening's keys and values: [images, layers, 2, heads, positions, head width]."""
        cache = DynamicCache()
        self.language_model(inputs_embeds=self._opening(features), cache=cache, use_cache=True)
        return torch.stack([torch.stack([layer.keys, layer.values], dim=1) for layer in cache.layers], dim=1)

    def start(self, contexts: Sequence[Tensor], prompts: Sequence[list[int]]) -> Decoder:
        tokens, mask = self.pad([self._turn(prompt) for prompt in prompts], left=True)
        return _ChatDecoder(self, torch.stack(list(contexts)), tokens, mask)

    def answer_logits(self, features: Tensor, examples: Sequence[Example]) -> Tensor:
        # One row holds an image and all its examples. Each sees the image and itself, as if it stood alone.
        images = sorted({example.image for example in examples})
        opening = self._opening(features[images])
        start = opening.shape[1]
        rows: dict[int, list[tuple[int, int, int, bool]]] = {image: [] for image in images}
        for number, (image, prompt, answer) in enumerate(examples, start=1):
            turn = self._turn(prompt)
            for offset, token in enumerate([*turn, *answer[:-1]]):
                rows[image].append((token, number, start + offset, offset >= len(turn) - 1))
        longest = max(map(len, rows.values()))
        shared = [(0, 0, position, False) for position in range(start)]
        padded = [[*shared, *row, *[(0, -1, 0, False)] * (longest - len(row))] for row in rows.values()]
        tokens, owners, positions, predicts = torch.tensor(padded, device=self.device).unbind(-1)
        visible = ((owners[:, :, None] == owners[:, None, :]) | (owners[:, None, :] == 0)).tril()
        hidden = self.language_model(
            inputs_embeds=torch.cat([opening, self.embed(tokens[:, start:])], dim=1),
            attention_mask=visible[:, None],
            position_ids=positions,
            use_cache=False,
        )
        return self.logits(hidden[predicts.bool()])


class _ChatDecoder:
    def __init__(self, backbone: ChatBackbone, contexts: Tensor, tokens: Tensor, mask: Tensor) -> None:
        self._backbone = backbone
        self._cache = DynamicCache()
        for number, layer in enumerate(contexts.unbind(1)):
            self._cache.update(layer[:, 0], layer[:, 1], number)
        self._mask = torch.cat([mask.new_ones(len(mask), contexts.shape[-2]), mask], dim=1)
        self._feed(tokens)

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        device = self._backbone.device
        if list(rows) != list(range(len(self._mask))):
            index = torch.tensor(rows, device=device)
            self._cache.batch_select_indices(index)
            self._mask = self._mask[index]
        self._mask = torch.cat([self._mask, self._mask.new_ones(len(rows), 1)], dim=1)
        self._feed(torch.tensor(tokens, device=device)[:, None])

    def _feed(self, tokens: Tensor) -> None:
        positions = (self._mask.cumsum(dim=1) - 1)[:, -tokens.shape[1] :]
        hidden = self._backbone.language_model(
            input_ids=tokens,
            attention_mask=self._mask,
            position_ids=positions,
            cache=self._cache,
            use_cache=True,
        )
        self.logits = self._backbone.logits(hidden[:, -1])
