"""Multiply-accumulates of torch's operators."""

from __future__ import annotations

import math
import re
from typing import Any

import torch

from .dataflow import BROADCAST_GROWTH, Cost

# The positions of the two factors. The first one's last axis is summed over.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "matmul", "linear"), (0, 1)),
    **dict.fromkeys(("_int_mm", "_scaled_mm", "mkldnn_linear"), (0, 1)),
    **dict.fromkeys(("_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv", "_addmm_activation"), (1, 2)),
    **dict.fromkeys(("addmm_", "baddbmm_", "addmv_"), (1, 2)),
}
_CONVOLUTIONS = frozenset(
    {"convolution", "_convolution", "cudnn_convolution", "mkldnn_convolution", "_slow_conv2d_forward"}
)
# Self-attention with its linear layers, and the positions of their matrices.
_FUSED_ATTENTION = {"_native_multi_head_attention": (5, 7), "_transformer_encoder_layer_fwd": (3, 5, 14, 16)}
_LOOKUPS = re.compile(r"_?embedding")
_RECURRENT = re.compile(r"mkldnn_rnn_layer|_cudnn_rnn$|miopen_rnn$|quantized_(lstm|gru)$")
_COSTLY = re.compile(
    r"(^|_)(add|badd)?b?mm(_|$)|matmul|conv(?!ert)|(?<!bi)(?<!_tri)linear(?!1d)|^_trilinear|attention|transformer"
    r"|rnn|lstm|gru|cdist|_fft"
)
_OWN_NAMESPACES = frozenset({"aten", "prim", "prims", "profiler", "quantized", "quantized_decomposed"})
_CHEAP_EXTENSIONS = re.compile(r"image\.|torchvision\.(nms|(ps_)?roi_)")


def operator_name(operator: Any) -> tuple[str, str]:
    """("aten", "mm") for aten.mm.default."""
    namespace, _, name = operator._schema.name.partition("::")
    return namespace, name


def operands(value: Any) -> list[Any]:
    """The tensors and packed weights in nested arguments."""
    if isinstance(value, (torch.Tensor, torch.ScriptObject)):
        return [value]
    if isinstance(value, (list, tuple)):
        return [operand for item in value for operand in operands(item)]
    return []


def cost_of(namespace: str, name: str, args: Any, output: Any, size_of: Any) -> Cost | None:
    """The cost of a call, or None if there is no formula. `size_of` gives a packed weight's shapes."""
    results = operands(output)
    if not results or any(getattr(operand, "is_nested", False) for operand in operands(args)):
        return None
    result = results[0]
    if namespace == "quantized":
        return _quantized(name, args, result, size_of)
    if (namespace, name) == ("mkldnn", "_linear_pointwise"):
        # One overload takes a tensor to add before the weight. Only the bias, a vector, can follow it.
        weight = [operand for operand in operands(args) if operand.dim() == 2][-1]
        return Cost(result.numel() * args[0].shape[-1], args[0], (weight,))
    if (namespace, name) == ("torchvision", "deform_conv2d") or (
        namespace == "aten" and name in _CONVOLUTIONS
    ):
        transposed = name in ("convolution", "_convolution") and args[6]
        positions = (args[0] if transposed else result).numel()
        return Cost(positions * math.prod(args[1].shape[1:]), args[0], (args[1],), len(args[1]))
    return _aten(name, args, result, size_of) if namespace == "aten" else None


def _aten(name: str, args: Any, result: Any, size_of: Any) -> Cost | None:
    if name in _PRODUCTS:
        left, right = (args[position] for position in _PRODUCTS[name])
        return Cost(result.numel() * left.shape[-1], left, (right,))
    if name == "addbmm":
        return Cost(args[1].numel() * args[2].shape[-1], args[1], (args[2],))
    if name == "_grouped_mm" and args[0].dim() == 2 and args[1].dim() == 3:
        return Cost(args[0].numel() * args[1].shape[-1], args[0], (args[1],))
    if name.startswith("_scaled_dot_product") and "backward" not in name:
        query, key, value = args[:3]
        return Cost(math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]))
    if name in _FUSED_ATTENTION:
        tokens, matrices = args[0], tuple(args[position] for position in _FUSED_ATTENTION[name])
        layers = math.prod(tokens.shape[:-1]) * sum(matrix.numel() for matrix in matrices)
        return Cost(layers + 2 * tokens.numel() * tokens.shape[-2], tokens, matrices)
    if _LOOKUPS.match(name):
        return Cost(0, None, (args[0],))
    if _RECURRENT.match(name):
        return _recurrent(name, args, size_of)
    if name == "mul" and len(operands(args)) == 2:
        grown = result.numel() >= BROADCAST_GROWTH * max(args[0].numel(), args[1].numel())
        return Cost(result.numel()) if grown and result.is_floating_point() else None
    return None


def _recurrent(name: str, args: Any, size_of: Any) -> Cost:
    steps = math.prod(args[0].shape[:-1])
    if name.startswith("quantized"):
        cells = tuple(operand for operand in operands(args) if isinstance(operand, torch.ScriptObject))
        return Cost(
            steps * sum(math.prod(shape) for cell in cells for shape in size_of(cell)), args[0], cells
        )
    matrices = args[1:3] if name == "mkldnn_rnn_layer" else [one for one in args[1] if one.dim() == 2]
    return Cost(steps * sum(matrix.numel() for matrix in matrices), args[0], tuple(matrices))


def _quantized(name: str, args: Any, result: Any, size_of: Any) -> Cost | None:
    packed = [operand for operand in args if isinstance(operand, torch.ScriptObject)]
    if name == "matmul":
        return Cost(result.numel() * args[0].shape[-1], args[0], (args[1],))
    if len(packed) != 1 or "pack" in name:
        return None
    if name.startswith("embedding"):
        return Cost(0, None, (packed[0],))
    if name.startswith("linear"):
        return Cost(result.numel() * args[0].shape[-1], args[0], (packed[0],))
    if name.startswith("conv"):
        positions = (args[0] if "transpose" in name else result).numel()
        kernel = size_of(packed[0])[0]
        return Cost(positions * math.prod(kernel[1:]), args[0], (packed[0],), kernel[0])
    return None


def may_be_costly(namespace: str, name: str) -> bool:
    """Whether an operator without a formula must be named as not counted."""
    if namespace in _OWN_NAMESPACES:
        return bool(_COSTLY.search(name)) and not name.endswith(("prepack", "unpack"))
    return not _CHEAP_EXTENSIONS.match(f"{namespace}.{name}")
