"""Florence-2: an encoder reads image and prompt, and a decoder writes the answer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, EncoderDecoderCache

from ..generation.decoding import Decoder
from .base import Backbone, Prompts, causal_mask

# With this many image tokens, a CPU reads rows faster one by one: near its cache, and without padding.
_LONG_ROW = 256


class FlorenceBackbone(Backbone):
    # The sentences that Microsoft's processor puts for <CAPTION>, <MORE_DETAILED_CAPTION>, <OD> and
    # <CAPTION_TO_PHRASE_GROUNDING>.
    prompts = Prompts(
        caption="What does the image describe?",
        describe="Describe with a paragraph what is shown in the image.",
        detect="Locate the objects with category name in the image.",
        ground="Locate the phrases in the caption: {}",
    )
    answer_prefix = ""

    @property
    def opening(self) -> list[int]:
        """Every answer starts with </s><s>."""
        return [self.network.config.text_config.decoder_start_token_id, self.tokens.tokenizer.bos_token_id]

    def embed_pixels(self, pixel_values: Tensor) -> Tensor:
        return self.network.get_image_features(pixel_values).pooler_output

    def prefill(self, image_tokens: Tensor) -> Tensor:
        # The encoder lets the image attend to the prompt, so nothing after the image encoder can be shared.
        return image_tokens

    def read(self, features: Tensor, prompts: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        """Run the text encoder on one image and one prompt a row. Returns its states and their mask."""
        room = self.positions - features.shape[1] - 2
        tokens, mask = self.pad([[self.opening[1], *prompt[:room], self.tokens.end] for prompt in prompts])
        words = self.embed(tokens)
        mask = torch.cat([mask.new_ones(features.shape[:2]), mask], dim=1)
        inputs = torch.cat([features.to(words.dtype), words], dim=1)
        encoder = self.network.model.language_model.encoder
        padding = mask[:, None, None] if len(set(map(len, prompts))) > 1 else None
        return encoder(inputs_embeds=inputs, attention_mask=padding).last_hidden_state, mask

    def write(self, tokens: Tensor, states: Tensor, mask: Tensor, cache: Any = None) -> Tensor:
        """Run the decoder on the next tokens of each row, given what `read` returned."""
        length = tokens.shape[1] + (0 if cache is None else cache.get_seq_length())
        return self.network.model.language_model.decoder(
            input_ids=tokens,
            attention_mask=causal_mask(mask.new_ones(1, length), tokens.shape[1]),
            encoder_hidden_states=states,
            encoder_attention_mask=mask[:, None, None],
            cache=cache,
            use_cache=cache is not None,
        ).last_hidden_state

    def start(self, prefills: Sequence[Tensor], prompts: Sequence[list[int]]) -> Decoder:
        if self.device.type != "cpu" or len(prefills[0]) < _LONG_ROW:
            return _FlorenceDecoder(self, *self.read(torch.stack(list(prefills)), prompts))
        rows = [self.read(image[None], [prompt]) for image, prompt in zip(prefills, prompts, strict=True)]
        states, mask = (pad_sequence([row[part][0] for row in rows], batch_first=True) for part in (0, 1))
        return _FlorenceDecoder(self, states, mask)


class _FlorenceDecoder:
    def __init__(self, backbone: FlorenceBackbone, states: Tensor, mask: Tensor) -> None:
        self._backbone = backbone
        self._states, self._mask = states, mask
        self._sources = list(range(len(states)))
        self._cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        self._feed([backbone.opening] * len(states))
        # From here on the decoder reads the cached keys and values, and only the shape of the states.
        self._states = states[:, :, :0]
        for layer in self._cache.cross_attention_cache.layers:
            layer.keys, layer.values = layer.keys.contiguous(), layer.values.contiguous()

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        if list(rows) != list(range(len(self._sources))):
            index = self._backbone.upload(rows)
            self._cache.self_attention_cache.batch_select_indices(index)
            sources = [self._sources[row] for row in rows]
            # Beams swap places at every step, but those of one prompt share the large cross-attention cache.
            if sources != self._sources:
                self._cache.cross_attention_cache.batch_select_indices(index)
                self._states, self._mask, self._sources = self._states[index], self._mask[index], sources
        self._feed([[token] for token in tokens])

    def _feed(self, tokens: list[list[int]]) -> None:
        hidden = self._backbone.write(self._backbone.upload(tokens), self._states, self._mask, self._cache)
        self.logits = self._backbone.logits(hidden[:, -1])


BACKBONE = FlorenceBackbone
