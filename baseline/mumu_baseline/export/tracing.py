"""Tracing torch code into an ONNX graph, with some functions replaced by forms that export or run better.

This uses the TorchScript exporter. The one on torch.export takes many times as long, and gives slower graphs.
"""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mumu_scoring.common.errors import MumuError

OPSET = 20
Tensors = dict[str, Tensor]
Overrides = Mapping[Callable[..., Any], Callable[..., Any]]

# From this many tokens on, attention is faster in ONNX Runtime's tiled kernel, and needs far less memory.
_MIN_FUSED_TOKENS = 256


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
    """An ONNX operator that torch has no function for.

    Its output is float, and shaped as its first input, but for the `last_sizes`.
    """

    name: str
    attributes: dict[str, Any]
    last_sizes: Sequence[int] = ()

    def __call__(self, compute: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        """`compute` gives the value that tracing continues with."""
        return _Node.apply((self, compute), *inputs)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: tuple[Operator, Callable[[], Tensor]], *inputs: Tensor) -> Tensor:
        return call[1]()

    @staticmethod
    def symbolic(graph: Any, call: tuple[Operator, Any], *inputs: Any) -> Any:
        (name, attributes, last_sizes), kind = call[0], inputs[0].type()
        node = graph.op(name, *inputs, **attributes)
        if sizes := kind.varyingSizes():
            sizes = [*sizes[: len(sizes) - len(last_sizes)], *last_sizes]
            node.setType(kind.with_dtype(torch.float32).with_sizes(sizes))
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
    if attn_mask is None and query.ndim == 4 and min(query.shape[2], key.shape[2]) >= _MIN_FUSED_TOKENS:
        heads = int(query.shape[1])
        attributes = {"num_heads_i": heads, "scale_f": scale}
        fused = Operator("com.microsoft::MultiHeadAttention", attributes, [heads * depth])
        joined = [tensor.transpose(1, 2).flatten(2) for tensor in (query, key, value)]
        return fused(joined[0].clone, *joined).reshape(int(query.shape[0]), -1, heads, depth).transpose(1, 2)
    scores = (query * scale) @ key.transpose(-1, -2)
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == torch.bool
        scores = torch.where(attn_mask, scores, -torch.inf) if is_boolean else scores + attn_mask
    return scores.softmax(dim=-1) @ value


def _adaptive_avg_pool(maps: Tensor, output_size: int | Sequence[int]) -> Tensor:
    """ONNX has no pooling into windows of unequal size."""
    sizes = (output_size, output_size) if isinstance(output_size, int) else output_size
    for axis, count in zip((-2, -1), sizes, strict=True):
        length = int(maps.shape[axis])
        spans = [(index * length // count, -(-(index + 1) * length // count)) for index in range(count)]
        maps = torch.cat([maps.narrow(axis, a, b - a).mean(axis, keepdim=True) for a, b in spans], axis)
    return maps


def _std_mean(values: Tensor, dim: int, correction: int) -> tuple[Tensor, Tensor]:
    """ONNX Runtime sums the rows of a matrix six times as fast as any other inner axis."""
    rows = values.movedim(dim, 0)
    shape, rows = rows.shape[1:], rows.flatten(1)
    mean = rows.sum(dim=0) / len(rows)
    deviations = rows - mean
    variance = (deviations * deviations).sum(dim=0) / (len(rows) - correction)
    return variance.sqrt().view(shape), mean.view(shape)


def _interpolate(maps: Tensor, size: Any = None, **options: Any) -> Tensor:
    """The exporter lacks antialiasing, with which some ViTs resize their position embeddings."""
    compute = partial(functional.interpolate, maps, size, **options)
    if not options["antialias"] or size is None or options["align_corners"]:
        return compute()
    sizes = [size] * 2 if isinstance(size, int) else list(map(int, size))
    attributes = {"antialias_i": 1, "cubic_coeff_a_f": -0.5, "exclude_outside_i": 1}
    resize = Operator("Resize", attributes | {"mode_s": options["mode"].removeprefix("bi")}, sizes)
    unused = torch.zeros(0)
    return resize(compute, maps, unused, unused, torch.tensor([*map(int, maps.shape[:2]), *sizes]))


def _linear(tables: Mapping[int, Tensor], inputs: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    compute = partial(functional.linear, inputs, weight, bias)
    if weight.data_ptr() not in tables or bias is not None or inputs.ndim != 2:
        return compute()
    # The exporter would store a second, transposed copy of a tied embedding table.
    return Operator("Gemm", {"transB_i": 1}, [len(weight)])(compute, inputs, weight)


def convolution(
    maps: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any, **named: Any
) -> Tensor:
    """A ViT's first convolution is a linear layer, and runs nearly three times as fast as one."""
    kernel = height, width = tuple(map(int, weight.shape[2:]))
    is_tiling = options in ((kernel, padding, (1, 1), 1) for padding in ((0, 0), "valid"))
    if named or not is_tiling or maps.shape[1] != 3 or maps.shape[2] % height or maps.shape[3] % width:
        return functional.conv2d(maps, weight, bias, *options, **named)
    patches = maps.unflatten(3, (-1, width)).unflatten(2, (-1, height)).permute(0, 2, 4, 1, 3, 5)
    return functional.linear(patches.flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2)


def embedding_tables(model: nn.Module) -> dict[int, Tensor]:
    """By their address, which is how an override recognises a weight."""
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Embedding))
    return {layer.weight.data_ptr(): layer.weight for layer in layers}


def _static_size(tensor: Tensor, dim: int | None = None) -> Any:
    return torch.Size(map(int, tensor.size())) if dim is None else int(tensor.size(dim))


_EXPORTABLE_FORMS: Overrides = {
    functional.scaled_dot_product_attention: _attention,
    functional.adaptive_avg_pool2d: _adaptive_avg_pool,
    functional.conv2d: convolution,
    functional.interpolate: _interpolate,
    torch.std_mean: _std_mean,
    torch.linalg.vecdot: lambda first, second, dim=-1: (first * second).sum(dim),
    Tensor.mT.__get__: lambda tensor: tensor.transpose(-1, -2),  # type: ignore[attr-defined]
}
# The tracer makes a tensor of every length, and then records the arithmetic on it.
_STATIC_SHAPES: Overrides = {
    Tensor.shape.__get__: _static_size,  # type: ignore[attr-defined]
    Tensor.size: _static_size,
    Tensor.numel: lambda tensor: int(tensor.numel()),
}


class _Wrapper(nn.Module):
    def __init__(self, model: nn.Module, graph: Graph, overrides: Overrides) -> None:
        super().__init__()
        self.model, self._graph = model, graph
        self._overrides: Overrides = {
            **_EXPORTABLE_FORMS,
            **({} if graph.dynamic_axes else _STATIC_SHAPES),
            functional.linear: partial(_linear, embedding_tables(model)),
            **overrides,
        }
        self.output_names: list[str] = []

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with Overriding(self._overrides):
            outputs = self._graph.function(**dict(zip(self._graph.inputs, inputs, strict=True)))
        self.output_names[:] = outputs
        return tuple(outputs.values())


@contextmanager
def _silenced() -> Iterator[None]:
    """On a failure, the exporter prints the whole graph from C++, whatever `verbose` says."""
    stdout = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as sink, warnings.catch_warnings(action="ignore"):
            os.dup2(sink.fileno(), 1)
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def trace(model: nn.Module, graph: Graph, overrides: Overrides) -> onnx.ModelProto:
    wrapper = _Wrapper(model, graph, overrides).eval()
    with tempfile.TemporaryDirectory(prefix="mumu-export-") as scratch, _silenced():
        path = Path(scratch, "graph.onnx")
        try:
            # What `torch.from_numpy` leaves in a trace.
            torch.onnx.register_custom_op_symbolic("aten::lift_fresh", lambda _graph, value: value, OPSET)
            torch.onnx.export(
                wrapper,
                tuple(graph.inputs.values()),
                str(path),
                dynamo=False,
                opset_version=OPSET,
                input_names=list(graph.inputs),
                output_names=wrapper.output_names,
                dynamic_axes=graph.dynamic_axes,
                autograd_inlining=False,
            )
        except Exception as error:  # The tracer, the exporter and the model's own code each have their kinds.
            cause = (str(error).strip() or repr(error)).splitlines()[0][:300].rstrip(". ")
            raise MumuError(
                f"torch {torch.__version__} cannot export this model: {cause}. "
                "`mumu pack` submits it without ONNX."
            ) from error
        return onnx.load(path)
