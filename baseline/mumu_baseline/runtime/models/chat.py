"""Chat models that put one square image's features among the word embeddings of a causal language model."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForImageTextToText, AutoProcessor, DynamicCache
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from ..decoding import Decoder
from ..generation import Prompts
from ..settings import Architecture, ModelConfig, OutputLimits, Settings
from ..tokens import location_tokens
from .base import TextExample, UnifiedModel, causal_mask
from .features import ImageFeatures, as_grid, choose_grid
from .pretrained import ModelError, Pretrained, first_line, grow_vocabulary, input_fields, location_embeddings

# These take a list of tiles for each image. Ours has one.
_TILED_MODEL_TYPES = ("idefics3", "smolvlm")
_PROMPT_MARK, _ANSWER_MARK = "PROMPTMARK", "ANSWERMARK"


class ChatModel(UnifiedModel):
    family = "chat"
    answer_prefix = " "
    pretrained_tasks: ClassVar[tuple[str, ...]] = ("caption",)
    answers_questions = True
    prompts = Prompts(
        caption="Describe the image in one sentence.",
        describe="Describe the image in detail.",
        detect="Locate the objects.",
        ground="Locate: {}",
    )

    @classmethod
    def supports(cls, config: dict[str, Any]) -> bool:
        is_image_text = config.get("model_type") in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        return is_image_text and not config.get("is_encoder_decoder")

    @classmethod
    def build_network(
        cls, base: Pretrained, config: ModelConfig, texts: Iterable[str]
    ) -> tuple[Any, Any, Architecture]:
        network = base.load_network(AutoModelForImageTextToText, attn_implementation="sdpa")
        processor = base.load(AutoProcessor)
        if "<loc_0>" not in processor.tokenizer.get_added_vocab():
            _add_location_tokens(network, processor.tokenizer, config.location_bins)
        architecture = _architecture(base.name, network, processor, config)
        if network.config.model_type not in _TILED_MODEL_TYPES:
            check_forward_pass(base.name, network, processor, architecture)
        return network, processor, architecture

    def image_encoder_modules(self) -> list[nn.Module]:
        return [
            module for module in self.network.model.children() if module is not self.network.get_decoder()
        ]

    def task_modules(self) -> list[nn.Module]:
        return [self.network.get_decoder(), self.network.get_output_embeddings()]

    @cached_property
    def template(self) -> list[list[int]]:
        """The tokens before the image, between image and prompt, and after the prompt."""
        encode = self.tokens.tokenizer.encode
        return [encode(text, add_special_tokens=False) for text in self.settings.architecture.chat_template]

    def run_image_encoder(self, pixel_values: Tensor) -> Tensor:
        if not self.settings.architecture.smooth_positions:
            return _image_features(self.network, pixel_values)
        table = self.network.model.vision_model.embeddings.position_embedding
        with table.register_forward_hook(_interpolate_positions):
            return _image_features(self.network, pixel_values)

    def decode(self, **inputs: Any) -> Tensor:
        return self.network.get_decoder()(**inputs).last_hidden_state

    def prefix_embeds(self, image_tokens: Tensor) -> Tensor:
        """The embeddings up to the end of the image, which no prompt changes."""
        before = self.embed_tokens(self.to_device(self.template[0]).long())
        return torch.cat([before.expand(len(image_tokens), -1, -1), image_tokens.to(before.dtype)], dim=1)

    def _turn(self, prompt: list[int]) -> list[int]:
        return [*self.template[1], *prompt, *self.template[2]]

    def answer_logits(self, image_tokens: Tensor, examples: Sequence[TextExample]) -> Tensor:
        # Sequence packing: one row holds an image and all its examples. Each attends to the image and itself.
        images = sorted({example.image for example in examples})
        prefix = self.prefix_embeds(image_tokens[self.to_device(images)])
        start = prefix.shape[1]
        # For each position: its token, its example, its position id, and whether it predicts an answer token.
        rows = {image: [(0, 0, position, False) for position in range(start)] for image in images}
        for number, (image, prompt, answer) in enumerate(examples, start=1):
            turn = self._turn(prompt)
            for offset, token in enumerate([*turn, *answer[:-1]]):
                rows[image].append((token, number, start + offset, offset >= len(turn) - 1))
        longest = max(map(len, rows.values()))
        table = torch.tensor([row + [(0, -1, 0, False)] * (longest - len(row)) for row in rows.values()])
        tokens, segments, positions, _ = self.to_device(table).unbind(-1)
        visible = ((segments[:, :, None] == segments[:, None, :]) | (segments[:, None, :] == 0)).tril()
        hidden = self.decode(
            inputs_embeds=torch.cat([prefix, self.embed_tokens(tokens[:, start:])], dim=1),
            attention_mask=visible[:, None],
            position_ids=positions,
            use_cache=False,
        )
        return self.lm_head(hidden[self.to_device(table[..., -1].nonzero()).unbind(1)])

    def prefill(self, features: Sequence[ImageFeatures]) -> list[Tensor]:
        """The prefix's keys and values: for each image, [layers, 2, heads, positions, head width]."""
        cache, tokens = DynamicCache(), self.language_tokens(features)
        self.decode(inputs_embeds=self.prefix_embeds(tokens), cache=cache, use_cache=True)
        layers = [torch.stack([layer.keys, layer.values], dim=1) for layer in cache.layers]
        return list(torch.stack(layers, dim=1))

    def start_decoding(self, prefills: Sequence[Tensor], prompts: Sequence[list[int]]) -> Decoder:
        tokens, mask = self.pad([self._turn(prompt) for prompt in prompts], left=True)
        return _Decoder(self, torch.stack(list(prefills)), tokens, mask)

    def _answer(self, parts: Sequence[str | Image.Image], max_new_tokens: int) -> str:
        tokens = self.tokens
        content = [
            {"type": "text", "text": _as_plain_text(part, tokens.tokenizer)}
            if isinstance(part, str)
            else {"type": "image"}
            for part in parts
        ]
        chat = [{"role": "user", "content": content}]
        text = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        images = [part for part in parts if not isinstance(part, str)]
        pictures = {"images": [images], **_one_tile(self.network)} if images else {}
        inputs = self.processor(text=[text], return_tensors="pt", **pictures).to(self.device, self.dtype)
        generated = self.network.generate(
            **inputs,
            max_new_tokens=max_new_tokens,
            do_sample=False,
            eos_token_id=tokens.end,
            suppress_tokens=list(range(tokens.locations.start, tokens.locations.stop)),
        )[0, inputs["input_ids"].shape[1] :]
        return tokens.decode([token for token in generated.tolist() if tokens.is_text[token]])


class _Decoder:
    def __init__(self, model: ChatModel, prefills: Tensor, tokens: Tensor, mask: Tensor) -> None:
        self._model, self._cache = model, DynamicCache()
        for number, layer in enumerate(prefills.unbind(1)):
            self._cache.update(layer[:, 0], layer[:, 1], number)
        self._mask = torch.cat([mask.new_ones(len(mask), prefills.shape[-2]), mask], dim=1)
        self._step(tokens)

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        if list(rows) != list(range(len(self._mask))):
            index = self._model.to_device(rows)
            self._cache.batch_select_indices(index)
            self._mask = self._mask[index]
        self._mask = torch.cat([self._mask, self._mask.new_ones(len(rows), 1)], dim=1)
        self._step(self._model.to_device(tokens)[:, None])

    def _step(self, tokens: Tensor) -> None:
        hidden = self._model.decode(
            input_ids=tokens,
            attention_mask=causal_mask(self._mask, tokens.shape[1]),
            position_ids=(self._mask.cumsum(dim=1) - 1)[:, -tokens.shape[1] :],
            cache=self._cache,
            use_cache=True,
        )
        self.logits = self._model.lm_head(hidden[:, -1])


def _image_features(network: Any, pixel_values: Tensor) -> Tensor:
    if network.config.model_type in _TILED_MODEL_TYPES:
        features = network.get_image_features(pixel_values[:, None])
    elif pixel_values.shape[-1] == network.config.vision_config.image_size:
        features = network.get_image_features(pixel_values)
    else:
        features = network.get_image_features(pixel_values, interpolate_pos_encoding=True)
    return torch.stack(list(features.pooler_output))


def _interpolate_positions(table: Any, _inputs: Any, nearest: Tensor) -> Tensor:
    """SmolVLM takes each patch's nearest position, so at a smaller size its grid is unevenly spaced."""
    maps = as_grid(table.weight[None]).permute(0, 3, 1, 2).float()
    resized = functional.interpolate(maps, as_grid(nearest).shape[1], mode="bicubic")
    return resized.flatten(2).mT.to(nearest.dtype)


def _as_plain_text(text: str, tokenizer: Any) -> str:
    """The template's special tokens must stay special, so those in a question are broken by a word joiner."""
    for token in tokenizer.added_tokens_decoder.values():
        if token.special and len(token.content) > 1:
            text = text.replace(token.content, f"{token.content[0]}\u2060{token.content[1:]}")
    return text


def _one_tile(network: Any) -> dict[str, Any]:
    """The processor's arguments that keep it from cutting an image into several."""
    return {"do_image_splitting": False} if network.config.model_type in _TILED_MODEL_TYPES else {}


@torch.no_grad()
def _add_location_tokens(network: Any, tokenizer: Any, bins: int) -> None:
    """The <loc_N> tokens start out near the digits. LoRA then learns to use them."""
    digits = [tokenizer.encode(str(digit), add_special_tokens=False)[-1] for digit in range(10)]
    tokenizer.add_tokens(location_tokens(bins), special_tokens=True)
    grow_vocabulary(network, len(tokenizer))
    rows = tokenizer.convert_tokens_to_ids(location_tokens(bins))
    for weight in (network.get_input_embeddings().weight, network.get_output_embeddings().weight):
        like = weight[digits].float()
        weight[rows] = location_embeddings(bins, like.mean(dim=0), float(like.norm(dim=1).mean())).to(weight)


def _probe(network: Any, processor: Any, *, answered: bool) -> Any:
    """The processor's own inputs for a plain image and a marked prompt."""
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _PROMPT_MARK}]}]
    if answered:
        chat.append({"role": "assistant", "content": [{"type": "text", "text": _ANSWER_MARK}]})
    text = processor.apply_chat_template(chat, add_generation_prompt=not answered)
    image = Image.new("RGB", (64, 64), (90, 120, 150))
    return processor(text=[text], images=[[image]], return_tensors="pt", **_one_tile(network))


def _unsupported(name: str, reason: str) -> ModelError:
    return ModelError(
        f"{name} cannot be a base model: {reason}. A chat model must put one square image's features "
        "among the words of a causal language model, as SmolVLM and LLaVA do."
    )


def _architecture(name: str, network: Any, processor: Any, config: ModelConfig) -> Architecture:
    tokenizer, is_tiled = processor.tokenizer, network.config.model_type in _TILED_MODEL_TYPES
    try:
        asked, answered = (
            _probe(network, processor, answered=flag)["input_ids"][0].tolist() for flag in (False, True)
        )
        image = [index for index, token in enumerate(asked) if token == network.config.image_token_id]
        before, after = tokenizer.decode(asked[: image[0]]), tokenizer.decode(asked[image[-1] + 1 :])
        between, closing = after.split(_PROMPT_MARK)
        vision = network.config.vision_config
        step = vision.patch_size * network.config.scale_factor if is_tiled else vision.image_size
    except Exception as error:  # Each processor has its own ways to refuse.
        raise _unsupported(name, first_line(error)) from error
    ending = tokenizer.decode(answered).split(_ANSWER_MARK)[-1].strip()
    end_tokens = (token for token in tokenizer.get_added_vocab() if ending.startswith(token))
    return Architecture(
        family="chat",
        feature_width=network.get_input_embeddings().embedding_dim,
        chat_template=(before, between, closing),
        end_token=next(end_tokens, tokenizer.eos_token),
        smooth_positions=config.smooth_positions and is_tiled,
        **input_fields(processor.image_processor, config, vision.image_size, step),
        **choose_grid(network, partial(_image_features, network), step),
    )


@torch.no_grad()
def check_forward_pass(name: str, network: Any, processor: Any, architecture: Architecture) -> None:
    """Refuse a model whose own forward pass differs from ours, as with tiling or 2-D positions."""
    limits = OutputLimits(1, 1, 1, 1)
    settings = Settings(base_model=name, architecture=architecture, limits=limits, tags={"scene": ("any",)})
    model, inputs = ChatModel(network, processor, settings), _probe(network, processor, answered=False)
    try:
        features = ImageFeatures(model.run_image_encoder(inputs["pixel_values"].flatten(0, -4)))
        ours = model.start_decoding(model.prefill([features]), [model.tokens.encode(_PROMPT_MARK)]).logits[0]
        agrees = torch.allclose(ours, network(**inputs).logits[0, -1], atol=1e-2)
    except Exception as error:
        raise _unsupported(name, first_line(error)) from error
    if not agrees:
        raise _unsupported(name, "it combines image and text in a way of its own")
