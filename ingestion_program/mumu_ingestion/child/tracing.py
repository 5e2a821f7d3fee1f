"""Watches every torch operator of a call: its cost, its weights, and where its data came from."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn.modules import module as module_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from .dataflow import SMALLEST_IMAGE, Cost, Origin, Trace, Value, Weight
from .operators import cost_of, may_be_costly, operands, operator_name
from .weight_inventory import WeightInventory

# Fewer are thresholds or anchors.
_MIN_EXPORTED_VALUES = 10_000


def _storage(tensor: Any) -> Any:
    try:
        storage = tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()
        return (tensor.device, storage.data_ptr())
    except (RuntimeError, NotImplementedError):
        return id(tensor)


class TorchTrace(Trace):
    def __init__(self, inventory: WeightInventory, *, scramble: bool = False) -> None:
        """With `scramble`, noise replaces every layer's output."""
        super().__init__()
        self.uncounted.update(inventory.hidden_kernels)
        self._noise = torch.Generator().manual_seed(0) if scramble else None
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
            stack.enter_context(self._watching_exports())
            stack.enter_context(_Watcher(self))
            self._thread.is_caller = True
            yield

    def _watching_exports(self) -> Any:
        """Parameters that are handed to NumPy do their work where no operator is counted."""
        export = torch.Tensor.numpy

        def to_numpy(tensor: Any, **options: Any) -> Any:
            with self._lock, self._unwatched():
                for weight in self.origin(tensor).weights:
                    if weight.is_parameter and tensor.numel() >= _MIN_EXPORTED_VALUES:
                        self.uncounted[f"whatever uses {weight.name} in NumPy"] += 1
            return export(tensor, **options)

        return mock.patch.object(torch.Tensor, "numpy", to_numpy)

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
            origin = self.follow([self.origin(operand) for operand in inputs], cost)
            if namespace == "image":  # torchvision reads and decodes files itself.
                origin = Origin(from_outside=True)
            if self._noise is not None and cost and self.layer_of(cost):
                _ruin(operands(output)[0], self._noise)
            written = inputs[:1] if operator._schema.is_mutable else []
            for result in operands(output):
                if isinstance(result, torch.Tensor) and (written or not self._inventory.find(result)):
                    self._origins[_storage(result)] = origin

    def origin(self, operand: Any) -> Origin:
        if isinstance(operand, Value):
            return operand.origin
        if isinstance(operand, torch.ScriptObject):
            return Origin(frozenset({self._inventory.packed(operand)}))
        known = self._origins.get(_storage(operand))
        if known is not None:
            return known
        held = self._inventory.find(operand)
        return Origin(frozenset({held})) if held else Origin(from_outside=operand.numel() >= SMALLEST_IMAGE)

    def layer_of(self, cost: Cost) -> frozenset[Weight]:
        tensors = filter(torch.is_tensor, cost.weights)
        strays = (one for one in tensors if self.origin(one) == Origin(from_outside=True))
        return super().layer_of(cost) or frozenset(map(self._inventory.stray, strays))


def _ruin(output: Any, noise: Any) -> None:
    values = torch.randn(output.shape, generator=noise, device="cpu").mul_(4)
    output.copy_(values.to_mkldnn(output.dtype) if output.is_mkldnn else values)


class _Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, trace: TorchTrace) -> None:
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
