"""Faster and smaller layers for a CPU, from torch's public operators alone."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Below these sizes, converting or looping costs what it saves.
_MIN_ONEDNN_ROWS, _MIN_ONEDNN_WEIGHTS = 32, 2**19
_MIN_ATTENTION_TOKENS = 256


def _capabilities() -> Any:
    return torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}


def has_bfloat16() -> bool:
    return bool(_capabilities().get("avx512_bf16"))


def is_amd_avx512() -> bool:
    """On these, torch's default float32 products (MKL) and its bfloat16 attention run at half speed."""
    is_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    return is_avx512 and "AMD" in _capabilities().get("cpu_name", "")


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_plain = inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_large = inputs.shape[:-1].numel() >= _MIN_ONEDNN_ROWS or weight.numel() >= _MIN_ONEDNN_WEIGHTS
    if is_plain and is_large and inputs.numel() and not torch.is_grad_enabled():
        return functional.linear(inputs.to_mkldnn(), weight, bias).to_dense()
    return functional.linear(inputs, weight, bias)


class OneDnnLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return _linear(inputs, self.weight, self.bias)


def use_onednn_if_faster(network: nn.Module) -> None:
    if is_amd_avx512():
        for module in network.modules():
            if type(module) is nn.Linear:
                module.__class__ = OneDnnLinear


class _AttentionByHead(TorchFunctionMode):
    """One head's scores stay in the processor's cache."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if function is not functional.scaled_dot_product_attention or not _is_plain_attention(args, options):
            return function(*args, **options)
        query, key, value = (tensor.flatten(0, 1) for tensor in args)
        query = query * (options.get("scale") or query.shape[-1] ** -0.5)
        heads = [(q @ k.T).softmax(dim=-1) @ v for q, k, v in zip(query, key, value, strict=True)]
        return torch.stack(heads).unflatten(0, args[0].shape[:2])


def _is_plain_attention(args: Any, options: dict[str, Any]) -> bool:
    extras = (value for name, value in options.items() if name != "scale")
    return (
        len(args) == 3
        and args[0].dtype == torch.bfloat16
        and args[0].ndim == 4
        and args[0].shape[2] >= _MIN_ATTENTION_TOKENS
        and not any(isinstance(value, Tensor) or value for value in extras)
    )


def fast_attention(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    is_half = dtype == torch.bfloat16 or torch.is_autocast_enabled("cpu")
    applies = device.type == "cpu" and is_half and not torch.is_grad_enabled() and is_amd_avx512()
    return _AttentionByHead() if applies else nullcontext()


def _quantize_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    scales = values.abs().amax(dim=1, keepdim=True).clamp_min(1e-8) / 127
    return (values / scales).round_(), scales


class Int8Linear(nn.Module):
    """8-bit weights, and a scale for each token, so that an image's result does not depend on its batch.

    torch has no public 8-bit product. float32 holds whole numbers up to 2**24, and gives the same sums.
    """

    scales: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight, scales = _quantize_rows(linear.weight.detach())
        self.weight = nn.Parameter(weight.to(torch.int8), requires_grad=False)
        self.bias = linear.bias
        self.register_buffer("scales", scales.T)
        self._multiply: Callable[..., Tensor] = _linear if is_amd_avx512() else functional.linear

    def forward(self, inputs: Tensor) -> Tensor:
        rows, scales = _quantize_rows(inputs.reshape(-1, inputs.shape[-1]))
        outputs = self._multiply(rows, self.weight.float(), None).mul_(scales).mul_(self.scales)
        return (outputs if self.bias is None else outputs.add_(self.bias)).unflatten(0, inputs.shape[:-1])


def quantize(network: Any) -> None:
    """Replace the linear layers, except one that shares its weight with the embeddings."""
    embeddings = network.get_input_embeddings().weight
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear and child.weight is not embeddings:
                setattr(parent, name, Int8Linear(child))
