"""Florence-2: a text encoder reads image and prompt, and a decoder writes the answer."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForImageTextToText, AutoProcessor, DynamicCache, EncoderDecoderCache

from ..constraints import TextConstraint
from ..decoding import Decoder, greedy_search
from ..generation import Prompts
from ..images import to_pixels
from ..settings import GFLOPS_IMAGE_SIZE, Architecture, ModelConfig
from .base import TextExample, UnifiedModel, causal_mask
from .features import ImageFeatures, choose_grid
from .florence2_sources import build_from_scratch, is_legacy, load_legacy
from .pretrained import ModelError, Pretrained, input_fields

_MIN_PROMPT_POSITIONS = 32
# From this many image tokens, a CPU encodes rows faster one by one: near its cache, and without padding.
_LONG_ROW = 256


class Florence2Model(UnifiedModel):
    family = "florence2"
    pretrained_tasks = ("caption", "detect")
    answers_questions = True
    # The sentences that Microsoft's processor puts for <CAPTION>, <MORE_DETAILED_CAPTION>, <OD> and
    # <CAPTION_TO_PHRASE_GROUNDING>.
    prompts = Prompts(
        caption="What does the image describe?",
        describe="Describe with a paragraph what is shown in the image.",
        detect="Locate the objects with category name in the image.",
        ground="Locate the phrases in the caption: {}",
    )

    @classmethod
    def supports(cls, config: dict[str, Any]) -> bool:
        return config.get("model_type") == "florence2"

    @classmethod
    def build_network(
        cls, base: Pretrained, config: ModelConfig, texts: Iterable[str]
    ) -> tuple[Any, Any, Architecture]:
        if config.scratch is not None:
            network, processor = build_from_scratch(config, config.scratch, [*texts, *cls.prompts * 100])
        elif is_legacy(base.config):
            network, processor = load_legacy(base)
        else:
            network = base.load_network(AutoModelForImageTextToText, attn_implementation="sdpa")
            processor = base.load(AutoProcessor)
        return network, processor, _architecture(network.eval(), processor, config)

    @property
    def max_image_size(self) -> int:
        return _max_image_size(self.network.config)

    def image_encoder_modules(self) -> list[nn.Module]:
        return [self.network.model.vision_tower, self.network.model.multi_modal_projector]

    def task_modules(self) -> list[nn.Module]:
        return [self.network.model.language_model, self.network.lm_head]

    def enable_activation_checkpointing(self) -> None:
        super().enable_activation_checkpointing()
        # transformers leaves out the image encoder, which holds most of the activations.
        for stage in self.network.model.vision_tower.blocks:
            for block in stage:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    @property
    def decoder_prefix(self) -> list[int]:
        """Every answer starts with </s><s>."""
        return [self.network.config.text_config.decoder_start_token_id, self.tokens.tokenizer.bos_token_id]

    def run_image_encoder(self, pixel_values: Tensor) -> Tensor:
        return self.network.get_image_features(pixel_values).pooler_output

    def encode_text(self, image_tokens: Tensor, prompts: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        """Run the text encoder on one image and one prompt a row. Returns its states and their mask."""
        room, start = self.max_positions - image_tokens.shape[1] - 2, self.decoder_prefix[1]
        tokens, mask = self.pad([[start, *prompt[:room], self.tokens.end] for prompt in prompts])
        words = self.embed_tokens(tokens)
        mask = torch.cat([mask.new_ones(image_tokens.shape[:2]), mask], dim=1)
        inputs = torch.cat([image_tokens.to(words.dtype), words], dim=1)
        padding = mask[:, None, None] if len(set(map(len, prompts))) > 1 else None
        encoder = self.network.model.language_model.encoder
        return encoder(inputs_embeds=inputs, attention_mask=padding).last_hidden_state, mask

    def decode(self, tokens: Tensor, states: Tensor, mask: Tensor, cache: Any = None) -> Tensor:
        """Run the decoder on the next tokens of each row, given what `encode_text` returned."""
        length = tokens.shape[1] + (0 if cache is None else cache.get_seq_length())
        return self.network.model.language_model.decoder(
            input_ids=tokens,
            attention_mask=causal_mask(mask.new_ones(1, length), tokens.shape[1]),
            encoder_hidden_states=states,
            encoder_attention_mask=mask[:, None, None],
            cache=cache,
            use_cache=cache is not None,
        ).last_hidden_state

    def answer_logits(self, image_tokens: Tensor, examples: Sequence[TextExample]) -> Tensor:
        images, prompts, answers = zip(*examples, strict=True)
        states, mask = self.encode_text(image_tokens[self.to_device(images)], prompts)
        tokens, _ = self.pad([[*self.decoder_prefix, *answer[:-1]] for answer in answers])
        # The first position only predicts <s>, which is given.
        positions = [(row, 1 + column) for row, answer in enumerate(answers) for column in range(len(answer))]
        return self.lm_head(self.decode(tokens, states, mask)[self.to_device(positions).unbind(1)])

    def prefill(self, features: Sequence[ImageFeatures]) -> list[Tensor]:
        # The text encoder lets the image attend to the prompt, so nothing after the image encoder is shared.
        return [image.tokens[0] for image in features]

    def start_decoding(self, prefills: Sequence[Tensor], prompts: Sequence[list[int]]) -> Decoder:
        if self.device.type != "cpu" or len(prefills[0]) < _LONG_ROW:
            return _Decoder(self, *self.encode_text(torch.stack(list(prefills)), prompts))
        pairs = zip(prefills, prompts, strict=True)
        rows = [self.encode_text(image[None], [prompt]) for image, prompt in pairs]
        states, mask = (pad_sequence([row[part][0] for row in rows], batch_first=True) for part in (0, 1))
        return _Decoder(self, states, mask)

    def _answer(self, parts: Sequence[str | Image.Image], max_new_tokens: int) -> str:
        """A question that is too long loses its beginning."""
        architecture = self.settings.architecture
        image_tokens = torch.zeros(0, architecture.feature_width, device=self.device)
        if images := [part for part in parts if not isinstance(part, str)]:
            pixels = to_pixels(_contact_sheet(images, architecture.image_size), architecture)
            image_tokens = self.encode(pixels[None])[0].tokens[0]
        room = self.max_positions - len(image_tokens) - 2
        prompt = self.tokens.encode(" ".join(part for part in parts if isinstance(part, str)))[-room:]
        constraint = TextConstraint(self.tokens, min(max_new_tokens, self.max_new_tokens))
        (generation,) = greedy_search(self.start_decoding([image_tokens], [prompt]), [constraint])
        return self.tokens.decode(generation.token_ids)


class _Decoder:
    def __init__(self, model: Florence2Model, states: Tensor, mask: Tensor) -> None:
        self._model, self._states, self._mask = model, states, mask
        self._sources = list(range(len(states)))
        self._cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        self._step([model.decoder_prefix] * len(states))
        # From here on the decoder reads the cached keys and values, and only the shape of the states.
        self._states = states[:, :, :0]
        for layer in self._cache.cross_attention_cache.layers:
            layer.keys, layer.values = layer.keys.contiguous(), layer.values.contiguous()

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        if list(rows) != list(range(len(self._sources))):
            index = self._model.to_device(rows)
            self._cache.self_attention_cache.batch_select_indices(index)
            sources = [self._sources[row] for row in rows]
            # Beams swap places at every step, but those of one prompt share the large cross-attention cache.
            if sources != self._sources:
                self._cache.cross_attention_cache.batch_select_indices(index)
                self._states, self._mask, self._sources = self._states[index], self._mask[index], sources
        self._step([[token] for token in tokens])

    def _step(self, tokens: list[list[int]]) -> None:
        hidden = self._model.decode(self._model.to_device(tokens), self._states, self._mask, self._cache)
        self.logits = self._model.lm_head(hidden[:, -1])


def _max_image_size(config: Any) -> int:
    vision = config.vision_config
    side = math.isqrt(config.text_config.max_position_embeddings - _MIN_PROMPT_POSITIONS)
    return math.prod(vision.patch_stride) * min(side, vision.max_position_embeddings)


def _architecture(network: Any, processor: Any, config: ModelConfig) -> Architecture:
    vision, images = network.config.vision_config, processor.image_processor
    step = math.prod(vision.patch_stride)
    fields = input_fields(images, config, images.size["height"], step)
    if (max_size := _max_image_size(network.config)) < GFLOPS_IMAGE_SIZE:
        raise ModelError(
            f"The model has too few positions for the {GFLOPS_IMAGE_SIZE} pixels that GFLOPs are counted on."
        )
    if (size := fields["image_size"]) > max_size:
        raise ModelError(f"model.image_size can be at most {max_size} for this model, not {size}.")
    if "<loc_0>" not in processor.tokenizer.get_added_vocab():
        raise ModelError(
            "The tokenizer has no location tokens (<loc_0>, <loc_1>, ...), so it is not Florence-2's."
        )
    fields |= choose_grid(network, network.get_image_features, 2 * step)
    return Architecture(
        family="florence2", feature_width=network.get_input_embeddings().embedding_dim, **fields
    )


def _contact_sheet(images: Sequence[Image.Image], size: int) -> Image.Image:
    """Florence-2 has room for one image, so several are laid out in reading order."""
    if len(images) == 1:
        return images[0]
    columns = math.ceil(math.sqrt(len(images)))
    sheet = Image.new("RGB", (columns * size, math.ceil(len(images) / columns) * size), "white")
    for index, image in enumerate(images):
        sheet.paste(image.resize((size, size)), (index % columns * size, index // columns * size))
    return sheet
