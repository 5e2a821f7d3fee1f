"""What one call did, in any runtime: its cost, its weights, and where each layer's data came from."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# Values from outside with fewer elements than an 8 x 8 colour image are constants or token ids.
SMALLEST_IMAGE = 8 * 8 * 3
# A product written as (x * w).sum() shows itself by an output far larger than either factor.
BROADCAST_GROWTH = 8
# A checkpoint may hold a tied matrix once for each of its uses, of which BART's embedding has four.
MAX_COPIES = 4
VALUE_BYTES = 4
_COLOUR_CHANNELS = 4


@dataclass(eq=False)
class Weight:
    name: str
    size: int
    shapes: list[tuple[int, ...]]
    """The shapes of its matrices, which a packed weight does not show by itself."""
    is_parameter: bool
    device: str
    fingerprint: Any = None
    is_converted: bool = False
    """It was quantized or frozen, which unties it from an embedding."""
    may_be_constant: bool = False
    """It is from a graph, which does not tell parameters from constants."""
    tensors: list[Any] = field(default_factory=list)
    varying_bytes: int = 0
    """The bytes of the values that differ from the one before. A mask or an empty cache has few."""


class Origin(NamedTuple):
    """Where a tensor's values came from."""

    weights: frozenset[Weight] = frozenset()
    """The held tensors that it was made of, while nothing else has entered it."""
    from_outside: bool = False
    """It holds data from outside the runtime, such as pixels."""
    is_activation: bool = False
    """It has been through a layer."""
    encoders: frozenset[Weight] = frozenset()
    """The first layers through which pixels reached it."""


class Value(NamedTuple):
    """A tensor of a graph, as one run had it."""

    type: str
    shape: list[int]
    origin: Origin

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Cost(NamedTuple):
    """Multiply-accumulates. Only matrix products, convolutions and attention count, as is usual."""

    macs: int
    data: Any = None
    """The operand that usually holds activations."""
    weights: tuple[Any, ...] = ()
    """The operands that usually hold weights."""
    channels: int | None = None
    """The first axis of a convolution's kernel."""


class Trace:
    def __init__(self) -> None:
        self.macs = 0
        self.uncounted: Counter[str] = Counter()
        self.reached_by: dict[Weight, set[Weight]] = defaultdict(set)
        """Each held tensor that was used, with the first layers whose pixels reached it."""
        self.cheapest_call: dict[Weight, int] = {}
        """Each tensor that served as a layer's weight, with the least that one use of it cost."""
        self.input_pixels: dict[Weight, int] = {}
        """The largest image that each layer's input could be."""
        self.first_layers: dict[Weight, int] = {}
        """The layers that saw pixels, with the most pixels that one call gave them over its whole batch."""
        self.called_matrices: set[Weight] = set()

    def follow(self, origins: Sequence[Origin], cost: Cost | None = None) -> Origin:
        """Count one operator, and return the origin of its output."""
        weights = frozenset(weight for origin in origins for weight in origin.weights)
        encoders = frozenset(encoder for origin in origins for encoder in origin.encoders)
        from_outside = any(origin.from_outside for origin in origins)
        is_activation = any(origin.is_activation for origin in origins)
        if cost is not None:
            self.macs += cost.macs
            layer = self.layer_of(cost)
            self._record_layer(layer, cost)
            weights |= layer
            if layer and self._sees_pixels(cost):
                first = max(layer, key=lambda weight: weight.size)
                self.first_layers[first] = max(self.first_layers.get(first, 0), _pixels(cost, batch=True))
                encoders |= {first}
            # Token ids come from outside too, and stop being raw data at their embedding.
            from_outside &= cost.macs > 0
            is_activation = True
        if not (from_outside or is_activation):
            return Origin(weights)
        for weight in weights:
            self.reached_by[weight].update(encoders)
        return Origin(frozenset(), from_outside, is_activation, encoders)

    def origin(self, operand: Any) -> Origin:
        return operand.origin

    def layer_of(self, cost: Cost) -> frozenset[Weight]:
        """The weights among an operator's factors."""
        factors = [*cost.weights, *([] if cost.data is None else [cost.data])]
        return frozenset(weight for factor in factors for weight in self.origin(factor).weights)

    def _record_layer(self, layer: frozenset[Weight], cost: Cost) -> None:
        total = sum(weight.size for weight in layer)
        for weight in layer:
            share = cost.macs * weight.size // max(total, 1)
            # A tied matrix is free as an embedding, and costs as the output layer.
            self.cheapest_call[weight] = min(filter(None, (self.cheapest_call.get(weight), share)), default=0)
            if cost.data is not None:
                self.input_pixels[weight] = max(self.input_pixels.get(weight, 0), _pixels(cost, batch=False))

    def _sees_pixels(self, cost: Cost) -> bool:
        # A filter that turns an image into another image is preprocessing, and its output is still pixels.
        if cost.data is None or (cost.channels is not None and cost.channels <= 3):
            return False
        origin = self.origin(cost.data)
        return origin.from_outside and not origin.encoders


def _pixels(cost: Cost, *, batch: bool) -> int:
    shape = cost.data.shape
    if cost.channels is not None and len(shape) == 4 and shape[1] <= _COLOUR_CHANNELS:
        return shape[2] * shape[3] * (shape[0] if batch else 1)
    return math.prod(shape) // 3
