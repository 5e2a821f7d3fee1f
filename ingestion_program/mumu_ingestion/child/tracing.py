"""Watches every torch operator of a call: its cost, its weights, and where its data came from."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as module_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from .operators import Cost, cost_of, may_be_costly, operands, operator_name
from .weight_inventory import Weight, WeightInventory

# Values from outside torch with fewer elements than an 8 x 8 colour image are constants or token ids.
_SMALLEST_IMAGE = 8 * 8 * 3
_COLOUR_CHANNELS = 4


class Origin(NamedTuple):
    """Where a tensor's values came from."""

    weights: frozenset[Weight] = frozenset()
    """The held tensors that it was made of, while nothing else has entered it."""
    from_outside: bool = False
    """It holds data from outside torch, such as pixels."""
    is_activation: bool = False
    """It has been through a layer."""
    encoders: frozenset[Weight] = frozenset()
    """The first layers through which pixels reached it."""

    @property
    def is_raw(self) -> bool:
        return self.from_outside and not self.encoders


def _storage(tensor: Any) -> Any:
    try:
        storage = tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()
        return (tensor.device, storage.data_ptr())
    except (RuntimeError, NotImplementedError):
        return id(tensor)


class Trace:
    def __init__(self, inventory: WeightInventory, *, scramble: bool = False) -> None:
        """With `scramble`, noise replaces every layer's output."""
        self._scramble = scramble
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
        self._inventory = inventory
        self._origins: dict[Any, Origin] = {}
        self._lock = threading.RLock()
        self._thread = threading.local()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_plain_execution())
            stack.enter_context(module_hooks.register_module_forward_pre_hook(self._enter_module))
            stack.enter_context(module_hooks.register_module_forward_hook(self._leave_module))
            stack.enter_context(_Watcher(self))
            self._thread.is_caller = True
            yield

    def _enter_module(self, module: Any, _inputs: Any) -> None:
        with self._lock, self._unwatched():
            if not self._inventory.knows(module):
                for tensor in self._inventory.adopt(module):
                    self._origins.pop(_storage(tensor), None)
            matrices = (
                self._inventory.find(one) for one in module.parameters(recurse=False) if one.dim() > 1
            )
            self.called_matrices.update(filter(None, matrices))
        # A dispatch mode belongs to one thread, so a model that runs in a pool needs its own.
        if not hasattr(self._thread, "is_caller") and getattr(self._thread, "outermost", None) is None:
            self._thread.outermost, self._thread.watcher = module, _Watcher(self)
            self._thread.watcher.__enter__()

    def _leave_module(self, module: Any, _inputs: Any, _output: Any) -> None:
        if getattr(self._thread, "outermost", None) is module:
            self._thread.outermost = None
            self._thread.watcher.__exit__(None, None, None)

    @staticmethod
    def _unwatched() -> Any:
        return torch._C._DisableTorchDispatch()

    def record(self, operator: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        namespace, name = operator_name(operator)
        with self._lock:
            cost = cost_of(namespace, name, args, output, lambda one: self._inventory.packed(one).shapes)
            if cost is None and may_be_costly(namespace, name):
                self.uncounted[f"{namespace}.{name}"] += 1
            if name.startswith("lift_fresh"):
                self._origins.pop(_storage(args[0]), None)  # A freed tensor may have had this address.
            inputs = operands([args, list(kwargs.values())])
            if name.startswith("new_") or name.endswith("_like"):
                inputs = []  # These take only a shape or a type from their argument.
            layer = self._record_layer(cost) if cost else frozenset()
            origin = self._combine([self._origin(operand) for operand in inputs], cost, layer)
            if layer and self._scramble:
                _ruin(operands(output)[0])
            written = inputs[:1] if operator._schema.is_mutable else []
            for result in operands(output):
                if isinstance(result, torch.Tensor) and (written or not self._inventory.find(result)):
                    self._origins[_storage(result)] = origin

    def _origin(self, operand: Any) -> Origin:
        if isinstance(operand, torch.ScriptObject):
            return Origin(frozenset({self._inventory.packed(operand)}))
        known = self._origins.get(_storage(operand))
        if known is not None:
            return known
        held = self._inventory.find(operand)
        return Origin(frozenset({held})) if held else Origin(from_outside=operand.numel() >= _SMALLEST_IMAGE)

    def _combine(self, origins: list[Origin], cost: Cost | None, layer: frozenset[Weight]) -> Origin:
        weights = frozenset(weight for origin in origins for weight in origin.weights)
        encoders = frozenset(encoder for origin in origins for encoder in origin.encoders)
        from_outside = any(origin.from_outside for origin in origins)
        is_activation = any(origin.is_activation for origin in origins)
        if cost is not None:
            self.macs += cost.macs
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

    def _record_layer(self, cost: Cost) -> frozenset[Weight]:
        """Note the cost against the operands that are weights, and return those."""
        factors = [*cost.weights, *([] if cost.data is None else [cost.data])]
        layer = {weight for factor in factors for weight in self._origin(factor).weights}
        if not layer:
            strays = [one for one in cost.weights if self._origin(one) == Origin(from_outside=True)]
            layer = set(map(self._inventory.stray, strays))
        total = sum(weight.size for weight in layer)
        for weight in layer:
            share = cost.macs * weight.size // max(total, 1)
            # A tied matrix is free as an embedding, and costs as the output layer.
            self.cheapest_call[weight] = min(filter(None, (self.cheapest_call.get(weight), share)), default=0)
            if cost.data is not None:
                self.input_pixels[weight] = max(self.input_pixels.get(weight, 0), _pixels(cost, batch=False))
        return frozenset(layer)

    def _sees_pixels(self, cost: Cost) -> bool:
        if cost.data is None or not self._origin(cost.data).is_raw:
            return False
        # A filter that turns an image into another image is preprocessing, and its output is still pixels.
        kernel = cost.weights[0]
        is_filter = cost.is_convolution and isinstance(kernel, torch.Tensor) and len(kernel) <= 3
        return not is_filter


def _ruin(output: Any) -> None:
    output.copy_(torch.randn(output.shape, device=output.device).mul_(4))


def _pixels(cost: Cost, *, batch: bool) -> int:
    shape = cost.data.shape
    if cost.is_convolution and len(shape) == 4 and shape[1] <= _COLOUR_CHANNELS:
        return shape[2] * shape[3] * (shape[0] if batch else 1)
    return cost.data.numel() // 3


class _Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(operator, "_schema"):  # Control flow and Triton kernels, whose insides are not seen.
            self._trace.uncounted[str(operator)] += 1
            return operator(*args, **kwargs)
        if operator_name(operator)[0] == "aten" and not any(map(_is_wrapped, types)):
            # Under inference_mode, linear, matmul and attention arrive whole and not as their parts.
            with self:
                output = operator.decompose(*args, **kwargs)
            if output is not NotImplemented:
                return output
        output = operator(*args, **kwargs)
        self._trace.record(operator, args, kwargs, output)
        return output


def _is_wrapped(tensor_type: type) -> bool:
    """Quantization libraries subclass Tensor, and implement whole operators such as linear."""
    return tensor_type not in (torch.Tensor, torch.nn.Parameter)


@contextlib.contextmanager
def _plain_execution() -> Iterator[None]:
    """Turn off the fused and compiled paths, which hide their operators."""
    with contextlib.ExitStack() as stack:
        attention = getattr(torch.backends, "mha", None)
        if attention is not None:
            stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
            attention.set_fastpath_enabled(False)
        if "torch._dynamo" in sys.modules and hasattr(getattr(torch, "compiler", None), "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.jit.optimized_execution(False))
        yield
