"""Cutting a model into graphs: the image encoder with its heads, Florence-2's text encoder, the decoder."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx
import torch
from onnx import numpy_helper
from onnx.external_data_helper import set_external_data
from safetensors.numpy import save_file
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from mumu_baseline.export.tracing import Graph, Overrides, Tensors, trace
from mumu_baseline.runtime import onnx_model
from mumu_baseline.runtime.models import ChatModel, Florence2Model, UnifiedModel
from mumu_baseline.runtime.models.base import causal_mask
from mumu_baseline.runtime.onnx_model import NEXT
from mumu_baseline.runtime.settings import GRAPHS_FILE, SETTINGS_FILE
from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress

WEIGHTS_FILE = "weights.safetensors"

# Shapes and axes have to stay in the graph, where shape inference can read them.
_MIN_EXTERNAL_VALUES = 16
_HEADER_LENGTH_BYTES = 8
_TOKEN_AXES, _IMAGE_AXES = {"tokens": {1: "tokens"}}, {"image": {1: "image_tokens"}}
# Any two tokens: one alone would let the model take a shortcut that only holds for one.
_EXAMPLE_TOKENS = torch.tensor([[1, 2]])
_CROSS = "read_"
"""Starts the names of the cross-attention cache."""


def write_onnx_model(model: UnifiedModel, overrides: Overrides, folder: Path, progress: Progress) -> None:
    """Write the folder that `OnnxModel` loads."""
    if not isinstance(model, ChatModel | Florence2Model):
        raise MumuError(f"A model of the {model.family} family cannot be exported.")
    architecture, tokens = model.settings.architecture, model.tokens
    pixels = {
        size: torch.full((1, 3, size, size), 100, dtype=torch.uint8)
        for size in (architecture.gflops_size, architecture.image_size)
    }
    graphs = {
        onnx_model.image_graph_file(size): Graph(partial(_image_outputs, model), {"pixels": example})
        for size, example in pixels.items()
    }
    image = _image_outputs(model, pixels[architecture.image_size])["image"]
    text_graphs, language = (_chat if isinstance(model, ChatModel) else _florence)(model, image)
    graphs |= text_graphs

    def traced() -> Iterator[Any]:
        for done, (name, graph) in enumerate(graphs.items()):
            progress("Tracing", done, len(graphs))
            yield name, trace(model, graph, overrides)
        progress("Tracing", len(graphs), len(graphs))

    folder.mkdir()
    _save_graphs(traced(), folder)
    language |= {
        "has_reader": onnx_model.TEXT_ENCODER_FILE in graphs,
        "prompts": model.prompts._asdict(),
        "answer_prefix": model.answer_prefix,
        "longest_answer": model.max_new_tokens,
        "logits": len(tokens.is_text),
        "end_token": architecture.end_token,
        "special_tokens": tokens.tokenizer.all_special_ids,
    }
    write_json(folder / GRAPHS_FILE, {"format_version": onnx_model.GRAPHS_FORMAT, "language": language})
    (folder / SETTINGS_FILE).write_bytes(msgspec.yaml.encode(model.settings))
    tokens.tokenizer.backend_tokenizer.save(str(folder / onnx_model.TOKENIZER_FILE))


def _image_outputs(model: UnifiedModel, pixels: Tensor) -> Tensors:
    features = model.encode_batch(pixels)
    tokens = model.language_tokens([features])
    image = model.prefix_embeds(tokens) if isinstance(model, ChatModel) else tokens
    outputs = {"image": image, onnx_model.TAGS_OUTPUT: model.tag_head(features).sigmoid()}
    if model.box_head is not None:
        outputs |= zip(onnx_model.BOX_OUTPUTS, model.detect(features), strict=True)
    return outputs


def _from_cache(cache: Any, prefix: str = "") -> Tensors:
    return {
        f"{prefix}{part}_{number}": getattr(layer, part)
        for number, layer in enumerate(cache.layers)
        for part in ("keys", "values")
    }


def _to_cache(tensors: Tensors, prefix: str = "") -> DynamicCache:
    cache = DynamicCache()
    while f"{prefix}keys_{(number := len(cache.layers))}" in tensors:
        cache.update(tensors[f"{prefix}keys_{number}"], tensors[f"{prefix}values_{number}"], number)
    return cache


def _cache_axes(names: Iterable[str]) -> dict[str, dict[int, str]]:
    return {name: {2: "read" if name.startswith(_CROSS) else "past"} for name in names}


def _chat(model: Any, image: Tensor) -> tuple[dict[str, Graph], dict[str, Any]]:
    """The graphs of the language model, and the tokens that go around a prompt."""

    def decode(image: Tensor, tokens: Tensor, **past: Tensor) -> Tensors:
        cache, embeds = _to_cache(past), torch.cat([image, model.embed_tokens(tokens)], dim=1)
        cached = cache.get_seq_length()
        positions = torch.arange(cached + embeds.shape[1])[None]
        hidden = model.decode(
            inputs_embeds=embeds,
            attention_mask=causal_mask(positions >= 0, embeds.shape[1]),
            position_ids=positions[:, cached:],
            cache=cache,
            use_cache=True,
        )
        return {"logits": model.lm_head(hidden[:, -1]), **_from_cache(cache, NEXT)}

    inputs = {"image": image[:, :3].clone(), "tokens": _EXAMPLE_TOKENS}
    past = {name.removeprefix(NEXT): value for name, value in decode(**inputs).items() if name != "logits"}
    decoder = Graph(decode, inputs | past, _IMAGE_AXES | _TOKEN_AXES | _cache_axes(past))
    _, before, after = model.template
    template = {"before_prompt": before, "after_prompt": after, "longest_prompt": None, "before_answer": []}
    return {onnx_model.DECODER_FILE: decoder}, template


def _florence(model: Any, image: Tensor) -> tuple[dict[str, Graph], dict[str, Any]]:
    def prefill(image: Tensor, tokens: Tensor) -> EncoderDecoderCache:
        embeds = torch.cat([image, model.embed_tokens(tokens)], dim=1)
        states = model.network.model.language_model.encoder(inputs_embeds=embeds).last_hidden_state
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        model.decode(_EXAMPLE_TOKENS, states, torch.ones(1, 1, dtype=torch.bool), cache)
        return cache

    def encode(image: Tensor, tokens: Tensor) -> Tensors:
        # The exporter drops all of the decoder that these keys and values do not need.
        return _from_cache(prefill(image, tokens).cross_attention_cache, _CROSS)

    def decode(tokens: Tensor, **past: Tensor) -> Tensors:
        cache = EncoderDecoderCache(_to_cache(past), _to_cache(past, _CROSS))
        # With its keys and values in the cache, the decoder does not look at the states.
        hidden = model.decode(tokens, torch.zeros(1, 1, 0), torch.ones(1, 1, dtype=torch.bool), cache)
        return {"logits": model.lm_head(hidden[:, -1]), **_from_cache(cache.self_attention_cache, NEXT)}

    inputs = {"image": image.clone(), "tokens": _EXAMPLE_TOKENS}
    cache = prefill(**inputs)
    past = _from_cache(cache.self_attention_cache) | _from_cache(cache.cross_attention_cache, _CROSS)
    encoder = Graph(encode, inputs, _IMAGE_AXES | _TOKEN_AXES)
    decoder = Graph(decode, {"tokens": _EXAMPLE_TOKENS} | past, _TOKEN_AXES | _cache_axes(past))
    template = {
        "before_prompt": model.decoder_prefix[1:],
        "after_prompt": [model.tokens.end],
        "longest_prompt": model.max_positions - image.shape[1] - 2,
        "before_answer": model.decoder_prefix,
    }
    return {onnx_model.TEXT_ENCODER_FILE: encoder, onnx_model.DECODER_FILE: decoder}, template


def _compact(graph: onnx.GraphProto) -> None:
    """Make every constant an initializer, and give values short names in place of their modules' paths."""
    nodes = []
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
        else:
            nodes.append(node)
    kept = {"", *(value.name for value in (*graph.input, *graph.output))}
    kept |= {value.name for value in graph.initializer if value.name.startswith("model.")}
    names = {name: name for name in kept}
    for value in (*graph.initializer, *graph.value_info):
        value.name = names.setdefault(value.name, f"v{len(names)}")
    for node in nodes:
        node.name = ""
        for values in (node.input, node.output):
            values[:] = [names.setdefault(name, f"v{len(names)}") for name in values]
    del graph.node[:]
    graph.node.extend(nodes)


def _save_graphs(graphs: Iterable[tuple[str, onnx.ModelProto]], folder: Path) -> None:
    """Keep the weights of all graphs once, in a safetensors file that the graphs point into.

    ONNX Runtime reads external data at any offset of any file, and the published rules accept this format.
    """
    models: dict[str, onnx.ModelProto] = {}
    arrays: dict[str, np.ndarray] = {}
    stored_as: dict[object, str] = {}
    for file, model in graphs:
        # The exporter counts an empty tensor as one row when it works out these shapes.
        for output in model.graph.output:
            output.type.tensor_type.ClearField("shape")
        if not any(attribute.HasField("g") for node in model.graph.node for attribute in node.attribute):
            _compact(model.graph)
        for tensor in model.graph.initializer:
            array = numpy_helper.to_array(tensor)
            if array.size >= _MIN_EXTERNAL_VALUES and array.dtype in (np.float32, np.int8):
                content = array.dtype, array.shape, hashlib.sha256(tensor.raw_data).digest()
                key = stored_as.setdefault(content, f"{Path(file).stem}.{tensor.name}")
                arrays.setdefault(key, array)
                set_external_data(tensor, key)
                tensor.ClearField("raw_data")
        # A message frees its memory only as a whole.
        models[file] = onnx.load_from_string(model.SerializeToString())
    save_file(arrays, folder / WEIGHTS_FILE)
    spans = _spans(folder / WEIGHTS_FILE)
    for file, model in models.items():
        for tensor in filter(lambda tensor: tensor.external_data, model.graph.initializer):
            offset, length = spans[tensor.external_data.pop().value]
            for key, value in (("location", WEIGHTS_FILE), ("offset", offset), ("length", length)):
                tensor.external_data.add(key=key, value=str(value))
        (folder / file).write_bytes(model.SerializeToString())


def _spans(path: Path) -> dict[str, tuple[int, int]]:
    """Where each tensor's bytes start in the file, and how many they are."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")))
        first = file.tell()
    offsets = {name: entry["data_offsets"] for name, entry in header.items()}
    return {name: (first + start, stop - start) for name, (start, stop) in offsets.items()}
