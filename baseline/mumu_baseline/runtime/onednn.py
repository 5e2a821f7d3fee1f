"""float32 linear layers through oneDNN. On AMD CPUs with AVX-512, torch's default (MKL) is half as fast."""

from typing import Any

import torch
from torch import Tensor, nn


def is_quicker() -> bool:
    return (
        hasattr(torch.cpu, "get_capabilities")
        and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # The public way, through `to_mkldnn`, copies inputs and outputs, and takes up to half as long again.
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        return _linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _linear(gradients[0], context.saved_tensors[0].T, None), None, None


class OneDnnLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        if not (inputs.is_cpu and inputs.dtype == torch.float32) or torch.is_autocast_enabled("cpu"):
            return super().forward(inputs)
        if not torch.is_grad_enabled():
            return _linear(inputs, self.weight, self.bias)
        if any(parameter.requires_grad for parameter in self.parameters()):
            return super().forward(inputs)
        return _FrozenLinear.apply(inputs, self.weight, self.bias)


def use_if_quicker(network: nn.Module) -> None:
    if is_quicker():
        for module in network.modules():
            if type(module) is nn.Linear:
                module.__class__ = OneDnnLinear
