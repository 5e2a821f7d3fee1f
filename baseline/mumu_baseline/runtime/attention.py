"""bfloat16 attention one head at a time, which on AMD CPUs is twice as fast as torch's fused kernel."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from . import onednn

_FEWEST_TOKENS = 256


class _HeadByHead(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if function is not functional.scaled_dot_product_attention or not _is_plain(args, options):
            return function(*args, **options)
        query, key, value = (each.flatten(0, 1) for each in args)
        query = query * (options.get("scale") or query.shape[-1] ** -0.5)
        heads = [(q @ k.T).softmax(dim=-1) @ v for q, k, v in zip(query, key, value, strict=True)]
        return torch.stack(heads).unflatten(0, args[0].shape[:2])


def _is_plain(args: Any, options: dict[str, Any]) -> bool:
    extras = (value for name, value in options.items() if name != "scale")
    return (
        len(args) == 3
        and args[0].dtype == torch.bfloat16
        and args[0].ndim == 4
        and args[0].shape[2] >= _FEWEST_TOKENS
        and not any(isinstance(value, torch.Tensor) or value for value in extras)
    )


def quick_attention(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    is_half = dtype == torch.bfloat16 or torch.is_autocast_enabled("cpu")
    applies = device.type == "cpu" and is_half and not torch.is_grad_enabled() and onednn.is_quicker()
    return _HeadByHead() if applies else nullcontext()
