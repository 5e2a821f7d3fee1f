"""How layers with weights go into a graph: in float32, or in 8 bits after calibration."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mumu_baseline.export.tracing import Operator, Overrides, Overriding

# Smaller matrices save nothing, and include the last layers of the box head, which place the boxes.
_MIN_WEIGHTS = 2048
# x86 without VNNI adds two products in 16 bits. With 127 that overflows, or needs a kernel a quarter slower.
_TOP_LEVEL = 64
_SMOOTHING_POWERS = (0.0, 0.25, 0.5, 0.75, 1.0)


def _tables(model: nn.Module) -> dict[int, Tensor]:
    """The embedding tables, by their address, as all weights are known here."""
    return {each.weight.data_ptr(): each.weight for each in model.modules() if isinstance(each, nn.Embedding)}


@dataclass
class _Inputs:
    """What each channel of a linear layer's input held during calibration."""

    peak: Tensor
    total: Tensor
    squares: Tensor
    count: int

    def add(self, rows: Tensor) -> None:
        self.peak = self.peak.maximum(rows.abs().amax(dim=0))
        self.total = self.total + rows.sum(dim=0)
        self.squares = self.squares + rows.square().sum(dim=0)
        self.count += len(rows)


class _Rounded(NamedTuple):
    values: Tensor
    scales: Tensor
    """One for each row, with as many axes as `values`."""

    @classmethod
    def of(cls, weight: Tensor) -> "_Rounded":
        scales = (
            weight.abs().amax(dim=list(range(1, weight.ndim)), keepdim=True).clamp_min(1e-12) / _TOP_LEVEL
        )
        return cls((weight / scales).round().to(torch.int8), scales)


class _Linear(NamedTuple):
    input_factors: Tensor | None
    values: Tensor
    """[inputs, outputs]"""
    scales: Tensor
    zeros: Tensor
    bias_correction: Tensor


def _smoothing(weight: Tensor, seen: _Inputs) -> Tensor:
    """What to divide each input channel by, and multiply its weights by (SmoothQuant, Xiao et al. 2023).

    A few channels of a transformer are far larger than the rest, and would use up all 256 levels. Of several
    strengths, this takes the one with the least expected rounding error, of inputs and weights together.
    """
    peak, reach = (
        each.clamp_min(1e-3 * float(each.max()) + 1e-12) for each in (seen.peak, weight.abs().amax(0))
    )
    energy, gain = seen.squares / seen.count, weight.square().sum(dim=0)

    def error(divisors: Tensor) -> float:
        of_inputs = (peak / divisors).max().square() * (gain * divisors.square()).sum()
        of_weights = (weight * divisors).abs().amax(dim=1).square().sum() * (energy / divisors.square()).sum()
        return float(of_inputs / 127**2 + of_weights / _TOP_LEVEL**2)

    return min((peak**power / reach ** (1 - power) for power in _SMOOTHING_POWERS), key=error)


class Int8Quantizer:
    """Linear layers multiply in 8 bits. Convolutions and embeddings are only stored so."""

    def __init__(self, model: nn.Module) -> None:
        large = (each for each in (*model.parameters(), *model.buffers()) if each.numel() >= _MIN_WEIGHTS)
        self._weights = {each.data_ptr(): each for each in large if each.ndim > 1}
        self._tables = _tables(model)
        self._kernels = {each.weight.data_ptr() for each in model.modules() if isinstance(each, nn.Conv2d)}
        self._seen: dict[int, _Inputs] = {}

    @contextmanager
    def calibrating(self) -> Iterator[None]:
        """Watch the model while it predicts in this block."""

        def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            if (address := weight.data_ptr()) in self._weights:
                nothing = torch.zeros(weight.shape[1])
                seen = self._seen.setdefault(address, _Inputs(nothing, nothing, nothing, 0))
                seen.add(inputs.reshape(-1, weight.shape[1]))
            return functional.linear(inputs, weight, bias)

        with Overriding({functional.linear: linear}):
            yield

    def _linear(self, address: int) -> _Linear:
        weight, seen = self._weights[address], self._seen[address]
        # A table that also gives the logits must stay one matrix.
        divisors = torch.ones(weight.shape[1]) if address in self._tables else _smoothing(weight, seen)
        values, scales = _Rounded.of(weight * divisors)
        correction = (weight - values * scales / divisors) @ (seen.total / seen.count)
        factors = None if address in self._tables else 1 / divisors
        zeros = torch.zeros((), dtype=torch.int8)
        return _Linear(factors, values.T.contiguous(), scales.flatten(), zeros, correction)

    def overrides(self) -> Overrides:
        linears = {address: self._linear(address) for address in self._seen}
        stored = (self._tables.keys() | self._kernels) & self._weights.keys()
        rounded = {address: _Rounded.of(self._weights[address]) for address in stored}
        kernels = {address: (values, scales.flatten()) for address, (values, scales) in rounded.items()}

        def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            if (layer := linears.get(weight.data_ptr())) is None:
                return functional.linear(inputs, weight, bias)
            smooth = inputs if layer.input_factors is None else inputs * layer.input_factors
            shift = () if bias is None else (bias + layer.bias_correction,)
            product = Operator("com.microsoft::DynamicQuantizeMatMul", {}, len(weight))
            return product(lambda: functional.linear(inputs, weight, bias), smooth, *layer[1:4], *shift)

        def embedding(tokens: Tensor, weight: Tensor, *rest: Any, **options: Any) -> Tensor:
            if (table := rounded.get(weight.data_ptr())) is None:
                return functional.embedding(tokens, weight, *rest, **options)
            return table.values[tokens].float() * table.scales[tokens]

        def convolution(maps: Tensor, weight: Tensor, *rest: Any, **options: Any) -> Tensor:
            if (kernel := kernels.get(weight.data_ptr())) is not None:
                restore = Operator("DequantizeLinear", {"axis_i": 0})
                weight = restore(weight.clone, *kernel)
            return functional.conv2d(maps, weight, *rest, **options)

        return {functional.linear: linear, functional.embedding: embedding, functional.conv2d: convolution}
