"""Dynamic int8 quantization with SmoothQuant and bias correction, both of which ONNX Runtime's own lacks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mumu_baseline.export.tracing import Operator, Overrides, Overriding, convolution, embedding_tables

# Smaller matrices save nothing, and include the last layers of box heads, which place the boxes.
_MIN_WEIGHTS, _MIN_OUTPUTS = 2048, 8
_MAX_LEVEL = 127
_SMOOTHING_ALPHA, _QUIET_CHANNELS = 0.75, 0.75


@dataclass
class _Statistics:
    """Of each channel of a linear layer's input, during calibration."""

    abs_max: Tensor
    total: Tensor
    count: int = 0

    def add(self, rows: Tensor) -> None:
        self.abs_max = self.abs_max.maximum(rows.abs().amax(dim=0))
        self.total = self.total + rows.sum(dim=0)
        self.count += len(rows)


class _Linear(NamedTuple):
    input_factors: Tensor | None
    operands: tuple[Tensor, ...]
    """The weights [inputs, outputs], their scales and their zero point."""
    bias_correction: Tensor


def _quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The int8 values, and a scale for each output channel.

    x86 without VNNI adds the products of two neighbours in 16 bits, so their sum has to fit 8 bits too.
    Rounding may add 1 to it, and 255 x 128 still fits.
    """
    rows = weight.flatten(1)
    peaks = torch.cat([rows, rows[:, :-1:2] + rows[:, 1::2]], dim=1).abs().amax(dim=1)
    scales = peaks.clamp_min(1e-12) / _MAX_LEVEL
    return (rows / scales[:, None]).round().to(torch.int8).view(weight.shape), scales


def _smoothing_scales(weight: Tensor, input_peaks: Tensor) -> Tensor:
    """What to divide each input channel by, and multiply its weights by (SmoothQuant, Xiao et al. 2023).

    A transformer's few outlier channels would use up all 256 levels. Quiet channels are not raised in turn:
    one that no calibration image excited would be the outlier of the next.
    """
    peaks = input_peaks.clamp_min(input_peaks.quantile(_QUIET_CHANNELS).maximum(1e-3 * input_peaks.max()))
    gains = weight.norm(dim=0)
    gains = gains.clamp_min(1e-3 * gains.max())
    return (peaks + 1e-12) ** _SMOOTHING_ALPHA / (gains + 1e-12) ** (1 - _SMOOTHING_ALPHA)


class Int8Quantizer:
    """Linear layers multiply in 8 bits. Convolutions and embeddings are only stored so."""

    def __init__(self, model: nn.Module, exact: Iterable[Tensor] = ()) -> None:
        """The `exact` tensors stay in float32."""
        self._weights = {
            tensor.data_ptr(): tensor
            for tensor in (*model.parameters(), *model.buffers())
            if tensor.ndim > 1 and tensor.numel() >= _MIN_WEIGHTS and len(tensor) >= _MIN_OUTPUTS
        }
        for tensor in exact:
            self._weights.pop(tensor.data_ptr(), None)
        self._tables = embedding_tables(model)
        self._kernels = {layer.weight.data_ptr() for layer in model.modules() if isinstance(layer, nn.Conv2d)}
        self._statistics: dict[int, _Statistics] = {}

    @contextmanager
    def calibrating(self) -> Iterator[None]:
        """Observe the model while it predicts in this block."""

        def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            if (address := weight.data_ptr()) in self._weights:
                zeros = torch.zeros(weight.shape[1])
                statistics = self._statistics.setdefault(address, _Statistics(zeros, zeros))
                statistics.add(inputs.reshape(-1, weight.shape[1]))
            return functional.linear(inputs, weight, bias)

        with Overriding({functional.linear: linear}):
            yield

    def _linear(self, address: int) -> _Linear:
        weight, inputs, is_tied = self._weights[address], self._statistics[address], address in self._tables
        # A table that also gives the logits must stay one matrix.
        smoothing = torch.ones(weight.shape[1]) if is_tied else _smoothing_scales(weight, inputs.abs_max)
        values, scales = _quantize(weight * smoothing)
        correction = (weight - values * scales[:, None] / smoothing) @ (inputs.total / inputs.count)
        operands = values.T.contiguous(), scales, torch.zeros((), dtype=torch.int8)
        return _Linear(None if is_tied else 1 / smoothing, operands, correction)

    def overrides(self) -> Overrides:
        """For tracing, after calibration."""
        linears = {address: self._linear(address) for address in self._statistics}
        addresses = (self._tables.keys() | self._kernels) & self._weights.keys()
        stored = {address: _quantize(self._weights[address]) for address in addresses}

        def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            if (layer := linears.get(weight.data_ptr())) is None:
                return functional.linear(inputs, weight, bias)
            smoothed = inputs if layer.input_factors is None else inputs * layer.input_factors
            corrected = () if bias is None else (bias + layer.bias_correction,)
            product = Operator("com.microsoft::DynamicQuantizeMatMul", {}, [len(weight)])
            return product(
                lambda: functional.linear(inputs, weight, bias), smoothed, *layer.operands, *corrected
            )

        def embedding(tokens: Tensor, weight: Tensor, *rest: Any, **options: Any) -> Tensor:
            if weight.data_ptr() not in stored:
                return functional.embedding(tokens, weight, *rest, **options)
            values, scales = stored[weight.data_ptr()]
            return values[tokens].float() * scales[tokens][..., None]

        def conv2d(maps: Tensor, weight: Tensor, *rest: Any, **options: Any) -> Tensor:
            if kernel := stored.get(weight.data_ptr()):
                weight = Operator("DequantizeLinear", {"axis_i": 0})(weight.clone, *kernel)
            return convolution(maps, weight, *rest, **options)

        return {functional.linear: linear, functional.embedding: embedding, functional.conv2d: conv2d}
