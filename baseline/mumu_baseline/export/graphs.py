"""Cutting a model into graphs: the image with all heads, a reader of prompts if any, and the writer."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from mumu_baseline.export.tracing import Swaps, trace
from mumu_baseline.runtime.backbones.base import causal_mask
from mumu_baseline.runtime.backbones.chat import ChatBackbone
from mumu_baseline.runtime.backbones.florence2 import FlorenceBackbone
from mumu_baseline.runtime.heads.base import Head
from mumu_baseline.runtime.model import UnifiedModel
from mumu_baseline.runtime.onnx import GRAPHS_FORMAT
from mumu_baseline.runtime.onnx.backbone import NEXT, READER_FILE, WRITER_FILE
from mumu_baseline.runtime.onnx.model import image_file
from mumu_baseline.runtime.predictor import counted_size
from mumu_baseline.runtime.settings import Settings
from mumu_scoring.common.errors import MumuError

Tensors = dict[str, Tensor]
NamedGraphs = Iterator[tuple[str, onnx.ModelProto]]

# Any two tokens: one alone would let the model take a shortcut that only holds for one.
_EXAMPLE_TOKENS = torch.tensor([[1, 2]])


def check_exportable(model: UnifiedModel, settings: Settings) -> None:
    if not isinstance(model.backbone, ChatBackbone | FlorenceBackbone):
        raise MumuError(
            f"A model of the {settings.architecture.family} family cannot be exported: "
            "its backbone is neither a ChatBackbone nor a FlorenceBackbone."
        )
    for name, head in model.heads.items():
        if type(head).outputs is Head.outputs:
            raise MumuError(f"The head {name} cannot be exported. Define its `names` and `outputs`.")


def _flat(cache: Any, prefix: str) -> Tensors:
    parts = (
        (number, part, layer) for number, layer in enumerate(cache.layers) for part in ("keys", "values")
    )
    return {f"{prefix}{part}_{number}": getattr(layer, part) for number, part, layer in parts}


def _cache(tensors: Tensors, prefix: str = "") -> DynamicCache:
    cache = DynamicCache()
    while f"{prefix}keys_{(number := len(cache.layers))}" in tensors:
        cache.update(tensors[f"{prefix}keys_{number}"], tensors[f"{prefix}values_{number}"], number)
    return cache


def _lengths(names: Sequence[str] | Tensors, length: str) -> dict[str, dict[int, str]]:
    return {name: {2: length} for name in names}


class Graphs:
    def __init__(self, model: UnifiedModel, settings: Settings, swaps: Swaps) -> None:
        self._model, self._settings, self._swaps = model, settings, swaps
        self._backbone: Any = model.backbone
        self._has_reader = isinstance(model.backbone, FlorenceBackbone)
        size = settings.architecture.image_size
        self._sizes = list(dict.fromkeys((counted_size(settings), size)))
        self._example: Tensor = torch.zeros(0)
        """What the image graph gave the language model, once that has been traced."""

    def __len__(self) -> int:
        return len(self._sizes) + 1 + self._has_reader

    def __iter__(self) -> NamedGraphs:
        for size in sorted(self._sizes, key=lambda size: size == self._settings.architecture.image_size):
            pixels = torch.full((1, 3, size, size), 100, dtype=torch.uint8)
            yield image_file(size), trace(self._model, self._see, {"pixels": pixels}, self._swaps)
        yield from self._florence_graphs() if self._has_reader else self._chat_graphs()

    def description(self) -> dict[str, Any]:
        """All that the runtime needs beside the graphs and the settings. Call it after tracing."""
        backbone, tokens = self._backbone, self._backbone.tokens
        if self._has_reader:
            before, after, answer = backbone.opening[1:], [tokens.end], backbone.opening
            room = backbone.positions - self._example.shape[1] - 2
        else:
            (_, before, after), answer, room = backbone.template, [], None
        language = {
            "has_reader": self._has_reader,
            "prompts": backbone.prompts._asdict(),
            "before_prompt": before,
            "after_prompt": after,
            "longest_prompt": room,
            "before_answer": answer,
            "answer_prefix": backbone.answer_prefix,
            "longest_answer": backbone.longest_answer,
            "logits": len(tokens.is_text),
            "end_token": self._settings.architecture.end_token,
            "special_tokens": tokens.tokenizer.all_special_ids,
        }
        heads = {name: list(head.names(self._settings)) for name, head in self._model.heads.items()}
        return {"format_version": GRAPHS_FORMAT, "language": language, "heads": heads}

    def _see(self, pixels: Tensor) -> Tensors:
        features = self._model.encode_batch(pixels)
        self._example = features.tokens if self._has_reader else self._backbone.opening(features.tokens)
        outputs = {"image": self._example}
        for name, head in self._model.heads.items():
            outputs |= {f"{name}.{key}": each for key, each in head.outputs(features, self._settings).items()}
        return outputs

    def _chat_graphs(self) -> NamedGraphs:
        backbone = self._backbone

        def write(image: Tensor, tokens: Tensor, **past: Tensor) -> Tensors:
            cache, words = _cache(past), torch.cat([image, backbone.embed(tokens)], dim=1)
            seen = cache.get_seq_length()
            positions = torch.arange(seen + words.shape[1])[None]
            hidden = backbone.language_model(
                inputs_embeds=words,
                attention_mask=causal_mask(positions >= 0, words.shape[1]),
                position_ids=positions[:, seen:],
                cache=cache,
                use_cache=True,
            )
            return {"logits": backbone.logits(hidden[:, -1]), **_flat(cache, NEXT)}

        inputs = {"image": self._example[:, :3].clone(), "tokens": _EXAMPLE_TOKENS}
        past = {name.removeprefix(NEXT): each for name, each in write(**inputs).items() if name != "logits"}
        varying = {"image": {1: "image_tokens"}, "tokens": {1: "tokens"}, **_lengths(past, "past")}
        yield WRITER_FILE, trace(self._model, write, inputs | past, self._swaps, varying)

    def _florence_graphs(self) -> NamedGraphs:
        backbone = self._backbone
        language = backbone.network.model.language_model

        def begin(image: Tensor, tokens: Tensor) -> EncoderDecoderCache:
            words = torch.cat([image, backbone.embed(tokens)], dim=1)
            states = language.encoder(inputs_embeds=words).last_hidden_state
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
            backbone.write(_EXAMPLE_TOKENS, states, torch.ones(1, 1, dtype=torch.bool), cache)
            return cache

        def read(image: Tensor, tokens: Tensor) -> Tensors:
            # The exporter drops all of the decoder that these keys and values do not need.
            return _flat(begin(image, tokens).cross_attention_cache, "read_")

        def write(tokens: Tensor, **past: Tensor) -> Tensors:
            cache = EncoderDecoderCache(_cache(past), _cache(past, "read_"))
            # With its keys and values in the cache, the decoder does not look at the states.
            hidden = backbone.write(tokens, torch.zeros(1, 1, 0), torch.ones(1, 1, dtype=torch.bool), cache)
            return {"logits": backbone.logits(hidden[:, -1]), **_flat(cache.self_attention_cache, NEXT)}

        inputs = {"image": self._example.clone(), "tokens": _EXAMPLE_TOKENS}
        varying = {"tokens": {1: "tokens"}}
        yield (
            READER_FILE,
            trace(self._model, read, inputs, self._swaps, varying | {"image": {1: "image_tokens"}}),
        )
        cache = begin(**inputs)
        past, seen = _flat(cache.self_attention_cache, ""), _flat(cache.cross_attention_cache, "read_")
        varying |= _lengths(past, "past") | _lengths(seen, "read")
        yield (
            WRITER_FILE,
            trace(self._model, write, {"tokens": _EXAMPLE_TOKENS} | past | seen, self._swaps, varying),
        )
