"""Tracing torch code into an ONNX graph, with some functions swapped for forms that export or run better."""

import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mumu_scoring.common.errors import MumuError

OPSET = 20
Swaps = Mapping[Callable[..., Any], Callable[..., Any]]

# From this many keys on, attention is quicker in ONNX Runtime's tiled kernel, and needs far less memory.
_MANY_KEYS = 256


class Swapping(TorchFunctionMode):
    """Inside this block, calls of the torch functions in `swaps` go to their replacements."""

    def __init__(self, swaps: Swaps) -> None:
        super().__init__()
        self._swaps = swaps

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._swaps.get(function, function)(*args, **(kwargs or {}))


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


_ALWAYS: Swaps = {
    functional.scaled_dot_product_attention: _attention,
    functional.adaptive_avg_pool2d: _adaptive_mean,
    torch.linalg.vecdot: lambda first, second, dim=-1: (first * second).sum(dim),
    Tensor.mT.__get__: lambda tensor: tensor.transpose(-1, -2),  # type: ignore[attr-defined]
}
# The tracer makes a tensor of every length, and then records the arithmetic on it.
_FIXED_SHAPES: Swaps = {
    Tensor.shape.__get__: _plain_size,  # type: ignore[attr-defined]
    Tensor.size: _plain_size,
    Tensor.numel: lambda tensor: int(tensor.numel()),
}


class _Traced(nn.Module):
    def __init__(
        self, model: nn.Module, function: Callable[..., Any], names: list[str], swaps: Swaps
    ) -> None:
        super().__init__()
        self.model, self._function, self._names, self._swaps = model, function, names, swaps
        self.output_names: list[str] = []

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with Swapping(self._swaps):
            outputs = self._function(**dict(zip(self._names, inputs, strict=True)))
        self.output_names[:] = outputs
        return tuple(outputs.values())


def trace(
    model: nn.Module,
    function: Callable[..., dict[str, Tensor]],
    inputs: dict[str, Tensor],
    swaps: Swaps,
    varying: Mapping[str, dict[int, str]] | None = None,
) -> onnx.ModelProto:
    """The graph of a function of `model`'s weights. `varying` names the inputs' axes of no fixed length.

    This uses the TorchScript exporter, for its speed.
    """
    # On a failure it would print the whole graph.
    torch._C._jit_set_onnx_log_enabled(False)
    # What `torch.from_numpy` leaves in a trace.
    torch.onnx.register_custom_op_symbolic("aten::lift_fresh", lambda _graph, value: value, OPSET)
    traced = _Traced(
        model, function, list(inputs), {**_ALWAYS, **({} if varying else _FIXED_SHAPES), **swaps}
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
