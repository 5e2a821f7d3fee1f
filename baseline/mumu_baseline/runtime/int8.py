"""8-bit linear layers for the CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def _quantize_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    scales = values.abs().amax(dim=1, keepdim=True).clamp_min(1e-8) / 127
    return (values / scales).round_().to(torch.int8), scales


def has_quick_kernel() -> bool:
    """On other CPUs, torch multiplies 8-bit matrices in a plain loop, 25 times slower than float32."""
    return (
        hasattr(torch.cpu, "get_capabilities")
        and bool(torch.cpu.get_capabilities().get("avx512_vnni"))
        and torch.backends.mkldnn.is_available()
    )


class Int8Linear(nn.Module):
    """Each token has its own scale. torch's dynamic quantization has one for the whole batch, which would
    make an image's result depend on its neighbours."""

    scales: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight, scales = _quantize_rows(linear.weight.detach())
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = linear.bias
        self._has_quick_kernel = has_quick_kernel()
        self.register_buffer("scales", scales.T)

    def forward(self, inputs: Tensor) -> Tensor:
        rows, scales = _quantize_rows(inputs.reshape(-1, inputs.shape[-1]))
        if self._has_quick_kernel:
            # No public operator sums 8-bit products in 32 bits.
            products = torch._int_mm(rows, self.weight.T)
        else:
            # float32 holds whole numbers up to 2**24, so the answers are the same.
            products = functional.linear(rows.float(), self.weight.float())
        outputs = products.to(inputs.dtype).mul_(scales).mul_(self.scales)
        return (outputs if self.bias is None else outputs.add_(self.bias)).unflatten(0, inputs.shape[:-1])


def quantize(network: Any) -> None:
    """Replace the linear layers, except one that shares its weight with the embeddings."""
    embeddings = network.get_input_embeddings().weight
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear and child.weight is not embeddings:
                setattr(parent, name, Int8Linear(child))
