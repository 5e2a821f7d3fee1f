"""Tracing torch code into an ONNX graph, with some functions swapped for forms that export or run better."""

import hashlib
import json
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from onnx.external_data_helper import set_external_data
from safetensors.numpy import save_file
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mumu_scoring.common.errors import MumuError

OPSET = 20
WEIGHTS_FILE = "weights.safetensors"
Tensors = dict[str, Tensor]
Overrides = Mapping[Callable[..., Any], Callable[..., Any]]

# From this many keys on, attention is quicker in ONNX Runtime's tiled kernel, and needs far less memory.
_MANY_KEYS = 256
# Shapes and axes have to stay in the graph, where shape inference can read them.
_MIN_VALUES = 16
_LENGTH_BYTES = 8


class Graph(NamedTuple):
    """A function of a model's weights, with example inputs."""

    function: Callable[..., Tensors]
    inputs: Tensors
    dynamic_axes: Mapping[str, dict[int, str]] | None = None


class Overriding(TorchFunctionMode):
    """Inside this block, calls of the torch functions in `overrides` go to their replacements."""

    def __init__(self, overrides: Overrides) -> None:
        super().__init__()
        self._overrides = overrides

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._overrides.get(function, function)(*args, **(kwargs or {}))


class Operator(NamedTuple):
    """An ONNX operator that torch has no function for. Its output is float, and shaped as its first input.

    `width` replaces the length of the last axis.
    """

    name: str
    attributes: dict[str, Any]
    width: int | None = None

    def __call__(self, compute: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        """`compute` gives the value that tracing goes on with."""
        return _Node.apply((self, compute), *inputs)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: tuple[Operator, Callable[[], Tensor]], *inputs: Tensor) -> Tensor:
        return call[1]()

    @staticmethod
    def symbolic(graph: Any, call: tuple[Operator, Any], *inputs: Any) -> Any:
        operator, kind = call[0], inputs[0].type()
        node = graph.op(operator.name, *inputs, **operator.attributes)
        sizes = kind.varyingSizes()
        if sizes:
            node.setType(
                kind.with_dtype(torch.float32).with_sizes([*sizes[:-1], operator.width or sizes[-1]])
            )
        return node


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if is_causal or enable_gqa:
        options: dict[str, Any] = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
        return functional.scaled_dot_product_attention(query, key, value, attn_mask, **options)
    depth = int(query.shape[-1])
    scale = depth**-0.5 if scale is None else float(scale)
    if attn_mask is None and query.ndim == 4 and min(query.shape[2], key.shape[2]) >= _MANY_KEYS:
        heads = int(query.shape[1])
        attributes = {"num_heads_i": heads, "scale_f": scale}
        joined = [each.transpose(1, 2).flatten(2) for each in (query, key, value)]
        mixed = Operator("com.microsoft::MultiHeadAttention", attributes, heads * depth)(
            joined[0].clone, *joined
        )
        return mixed.reshape(int(query.shape[0]), -1, heads, depth).transpose(1, 2)
    scores = (query * scale) @ key.transpose(-1, -2)
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == torch.bool
        scores = torch.where(attn_mask, scores, -torch.inf) if is_boolean else scores + attn_mask
    return scores.softmax(dim=-1) @ value


def _adaptive_mean(maps: Tensor, output_size: int | Sequence[int]) -> Tensor:
    """ONNX has no pooling into windows of unequal size."""
    sizes = (output_size, output_size) if isinstance(output_size, int) else output_size
    for axis, count in zip((-2, -1), sizes, strict=True):
        length = int(maps.shape[axis])
        spans = [(each * length // count, -(-(each + 1) * length // count)) for each in range(count)]
        maps = torch.cat([maps.narrow(axis, a, b - a).mean(axis, keepdim=True) for a, b in spans], axis)
    return maps


def _plain_size(tensor: Tensor, dim: int | None = None) -> Any:
    return torch.Size(map(int, tensor.size())) if dim is None else int(tensor.size(dim))


_ALWAYS: Overrides = {
    functional.scaled_dot_product_attention: _attention,
    functional.adaptive_avg_pool2d: _adaptive_mean,
    torch.linalg.vecdot: lambda first, second, dim=-1: (first * second).sum(dim),
    Tensor.mT.__get__: lambda tensor: tensor.transpose(-1, -2),  # type: ignore[attr-defined]
}
# The tracer makes a tensor of every length, and then records the arithmetic on it.
_FIXED_SHAPES: Overrides = {
    Tensor.shape.__get__: _plain_size,  # type: ignore[attr-defined]
    Tensor.size: _plain_size,
    Tensor.numel: lambda tensor: int(tensor.numel()),
}


class _Traced(nn.Module):
    def __init__(
        self, model: nn.Module, function: Callable[..., Any], names: list[str], overrides: Overrides
    ) -> None:
        super().__init__()
        self.model, self._function, self._names, self._overrides = model, function, names, overrides
        self.output_names: list[str] = []

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with Overriding(self._overrides):
            outputs = self._function(**dict(zip(self._names, inputs, strict=True)))
        self.output_names[:] = outputs
        return tuple(outputs.values())


def trace(model: nn.Module, graph: Graph, overrides: Overrides) -> onnx.ModelProto:
    function, inputs, varying = graph
    tables = {layer.weight.data_ptr() for layer in model.modules() if isinstance(layer, nn.Embedding)}

    def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight.data_ptr() not in tables or bias is not None or inputs.ndim != 2:
            return functional.linear(inputs, weight, bias)
        # The exporter would store a second, transposed copy of the table.
        gemm = Operator("Gemm", {"transB_i": 1}, len(weight))
        return gemm(lambda: functional.linear(inputs, weight), inputs, weight)

    overrides = {functional.linear: linear, **overrides}
    # On a failure it would print the whole graph.
    torch._C._jit_set_onnx_log_enabled(False)
    # What `torch.from_numpy` leaves in a trace.
    torch.onnx.register_custom_op_symbolic("aten::lift_fresh", lambda _graph, value: value, OPSET)
    traced = _Traced(
        model, function, list(inputs), {**_ALWAYS, **({} if varying else _FIXED_SHAPES), **overrides}
    )
    with tempfile.TemporaryDirectory(prefix="mumu-export-") as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = Path(scratch, "graph.onnx")
        try:
            torch.onnx.export(
                traced.eval(),
                tuple(inputs.values()),
                str(path),
                dynamo=False,
                opset_version=OPSET,
                input_names=list(inputs),
                output_names=traced.output_names,
                dynamic_axes=varying,
                autograd_inlining=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise MumuError(f"This model cannot be exported. {str(error).splitlines()[0][:300]}") from error
        return onnx.load(path)


def _tidy(graph: onnx.GraphProto) -> None:
    """Make every constant an initializer, and give values short names in place of their modules' paths."""
    nodes = []
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
        else:
            nodes.append(node)
    kept = {"", *(each.name for each in (*graph.input, *graph.output))}
    kept |= {each.name for each in graph.initializer if each.name.startswith("model.")}
    names = {name: name for name in kept}
    for each in (*graph.initializer, *graph.value_info):
        each.name = names.setdefault(each.name, f"v{len(names)}")
    for node in nodes:
        node.name = ""
        for values in (node.input, node.output):
            values[:] = [names.setdefault(name, f"v{len(names)}") for name in values]
    del graph.node[:]
    graph.node.extend(nodes)


def save_graphs(graphs: Iterable[tuple[str, onnx.ModelProto]], folder: Path) -> None:
    models: dict[str, onnx.ModelProto] = {}
    arrays: dict[str, np.ndarray] = {}
    stored_as: dict[object, str] = {}
    for file, model in graphs:
        # The exporter counts an empty tensor as one row when it works out these shapes.
        for output in model.graph.output:
            output.type.tensor_type.ClearField("shape")
        if not any(attribute.HasField("g") for node in model.graph.node for attribute in node.attribute):
            _tidy(model.graph)
        for tensor in model.graph.initializer:
            array = numpy_helper.to_array(tensor)
            if array.size >= _MIN_VALUES and array.dtype in (np.float32, np.int8):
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
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        first = file.tell()
    offsets = {name: entry["data_offsets"] for name, entry in header.items()}
    return {name: (first + start, stop - start) for name, (start, stop) in offsets.items()}
