"""Every tensor that the process holds, found through the garbage collector and not through the predictor."""

from __future__ import annotations

import bisect
import contextlib
import gc
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from .dataflow import MAX_COPIES, VALUE_BYTES, Weight

_NAMING_DEPTH = 4
_FINGERPRINT_VALUES = 64
# TorchScript calls these itself, past the dispatcher, after torch.jit.optimize_for_inference.
_HIDDEN_KERNELS = ("prim::mkldnn_convolution", "prim::oneDNNFusionGroup", "prim::TensorExprGroup")


def address(tensor: Any) -> tuple[str, int] | None:
    """Where a tensor's first element lies, or None if it has no plain storage."""
    try:
        pointer = tensor.data_ptr()
    except (RuntimeError, ValueError):
        return None
    return (str(tensor.device), pointer) if pointer else None


def fingerprint(tensor: Any) -> Any:
    """Equal for copies of one matrix, whatever their layout in memory."""
    if tensor.dim() < 2 or address(tensor) is None or not tensor.numel():
        return None
    values = tensor.detach().int_repr() if tensor.is_quantized else tensor.detach()
    sample = values.reshape(-1)[:: max(1, tensor.numel() // _FINGERPRINT_VALUES) | 1].tolist()
    # Constant matrices, such as zeroed adapters, are alike without being copies.
    return (tuple(tensor.shape), tuple(sample)) if len(set(sample)) > 1 else None


def _is_lazy(tensor: Any) -> bool:
    return isinstance(tensor, (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer))


def _size(tensor: Any) -> int:
    """bitsandbytes stores two 4-bit weights in each element, and keeps the true shape beside them."""
    return math.prod(getattr(getattr(tensor, "quant_state", None), "shape", None) or tensor.shape)


def _span(tensor: Any) -> int:
    steps = sum((tensor.size(axis) - 1) * tensor.stride(axis) for axis in range(tensor.dim()))
    return (steps + 1) * tensor.element_size()


def _varying_bytes(tensor: Any) -> int:
    if address(tensor) is None or tensor.is_quantized or tensor.is_nested:
        return 0
    values = tensor.detach().reshape(-1)
    return int((values[1:] != values[:-1]).sum()) * tensor.element_size()


def _interleaves(tensor: Any, other: Any) -> bool:
    """Column slices of one matrix overlap in their spans, yet share no element."""
    if address(tensor) == address(other):
        return False
    return _span(other) > other.numel() * other.element_size()


def _unpacked(value: Any) -> list[Any]:
    """The tensors inside the packed weights of a quantized module."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _unpacked(item)]
    if isinstance(value, torch.ScriptObject):
        for method in ("unpack", "__getstate__"):
            if value._has_method(method):  # type: ignore[attr-defined]
                return _unpacked(value._get_method(method)())
    return []


def _named_modules(value: Any, name: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The modules that the predictor's attributes lead to, which give the report its names."""
    if id(value) in seen or depth > _NAMING_DEPTH or isinstance(value, (type, type(gc))):
        return
    seen.add(id(value))
    if isinstance(value, torch.nn.Module):
        yield name or type(value).__name__, value
        return
    if isinstance(value, (list, tuple)):
        value = dict(enumerate(value[:100]))
    items = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    if isinstance(items, dict) and len(items) <= 1000:
        for key, item in list(items.items()):
            yield from _named_modules(item, f"{name}.{key}" if name else str(key), depth + 1, seen)


class WeightInventory:
    def __init__(self, predictor: Any) -> None:
        self.weights: list[Weight] = []
        self.state_size = 0
        """What a checkpoint of all modules could hold: with buffers, and with tied weights each time."""
        self.hidden_kernels: set[str] = set()
        self._modules: dict[int, Any] = {}
        self._by_identity: dict[Any, Weight] = {}
        self._starts: list[tuple[str, int]] = []
        self._extents: list[tuple[int, Weight]] = []
        self._passing: dict[Any, Weight] = {}
        self._packed_objects: list[Any] = []
        gc.collect()
        alive = gc.get_objects()
        modules = [one for one in alive if issubclass(type(one), torch.nn.Module) and "_modules" in vars(one)]
        inner = {id(child) for module in modules for child in module.children()}
        roots = list(_named_modules(predictor, "", 0, set()))
        roots.sort(key=lambda root: id(root[1]) in inner)
        roots += [(type(module).__name__, module) for module in modules if id(module) not in inner]
        self._add_parameters(
            [entry for name, module in roots for entry in self._take(module, name)], passing=False
        )
        for name, module in roots:
            for buffer_name, buffer in module.named_buffers():
                self._add(buffer, f"{name}.{buffer_name}", is_parameter=False)
        state = (t for m in modules for t in (*m.parameters(recurse=False), *m.buffers(recurse=False)))
        copies = Counter(self.find(tensor) for tensor in state if not _is_lazy(tensor))
        self.state_size += sum(weight.size * min(n, MAX_COPIES) for weight, n in copies.items() if weight)
        loose = [one for one in alive if issubclass(type(one), torch.Tensor) and address(one)]
        for tensor in sorted(loose, key=lambda one: -one.numel()):
            self._add(tensor, "(loose tensors)", is_parameter=False)

    @property
    def state_bytes(self) -> int:
        """A checkpoint may be in float32, whatever the model's precision."""
        return self.state_size * VALUE_BYTES

    def adopt(self, root: Any) -> list[Any]:
        """Take in a module that predict() loads, perhaps anew in each call, and return its parameters."""
        entries = self._take(root, type(root).__name__)
        self._add_parameters(entries, passing=True)
        return [parameter for _, parameter in entries]

    def _take(self, root: Any, name: str) -> list[tuple[str, Any]]:
        """Mark the modules below `root` as known, and return the parameters of the new ones."""
        entries = []
        for path, module in root.named_modules(prefix=name):
            if id(module) in self._modules:
                continue
            self._modules[id(module)] = module
            entries += [(f"{path}.{key}", one) for key, one in module.named_parameters(recurse=False)]
            for value in vars(module).values():
                if isinstance(value, torch.ScriptObject) and not isinstance(module, torch.jit.ScriptModule):
                    self.packed(value, path)
            if isinstance(module, torch.jit.ScriptModule):
                self._read_script(module._c, path)
        return [(path, one) for path, one in entries if not _is_lazy(one)]

    def _read_script(self, script: Any, name: str) -> None:
        is_frozen = not script.hasattr("training")
        for method in map(script._get_method, script._method_names()):
            with contextlib.suppress(RuntimeError, AttributeError):
                method._debug_flush_compilation_cache()  # Earlier calls may have fused its operators.
            self.hidden_kernels.update(filter(method.graph.findNode, _HIDDEN_KERNELS))
            # Freezing turns the parameters into constants.
            for kind in ("prim::Constant", "prim::ConstantMKLDNNTensor") if is_frozen else ():
                for node in method.graph.findAllNodes(kind):
                    is_tensor = node.hasAttribute("value") and node.kindOf("value") == "t"
                    if is_tensor and node.t("value").dim() and node.output().uses():
                        self._add_constant(node.t("value"), f"{name}.{node.output().debugName()}")

    def _add_constant(self, tensor: Any, name: str) -> None:
        count = len(self.weights)
        self._add(tensor, name, is_parameter=tensor.is_floating_point(), passing=True)
        for weight in self.weights[count:]:
            weight.is_converted = weight.may_be_constant = True
            self.state_size += weight.size

    def _add_parameters(self, entries: list[tuple[str, Any]], *, passing: bool) -> None:
        # Largest first, so that a slice of a parameter is seen as part of it, and not the other way round.
        for name, parameter in sorted(entries, key=lambda entry: -entry[1].numel()):
            self._add(parameter, name, is_parameter=True, passing=passing)

    def knows(self, module: Any) -> bool:
        return id(module) in self._modules

    def find(self, tensor: Any) -> Weight | None:
        """The held tensor that this one is, or is a view of."""
        start = address(tensor)
        if start is None:
            return self._by_identity.get(id(tensor))
        position = bisect.bisect_right(self._starts, start) - 1
        if position >= 0 and self._starts[position][0] == start[0] and start[1] < self._extents[position][0]:
            return self._extents[position][1]
        return None

    def packed(self, packed: Any, name: str = "(packed weights)") -> Weight:
        key = ("packed", hash(packed))
        if key not in self._by_identity:
            tensors = _unpacked(packed)
            shapes = [tuple(tensor.shape) for tensor in tensors if tensor.dim() > 1]
            weight = Weight(name, sum(map(_size, tensors)), shapes, True, "cpu", is_converted=True)
            self._packed_objects.append(packed)
            self._by_identity[key] = weight
            self.weights.append(weight)
            self.state_size += weight.size
        return self._by_identity[key]

    def stray(self, tensor: Any) -> Weight:
        """A weight that enters torch during a call: from NumPy, from a file, or as a graph's constant."""
        key = fingerprint(tensor) or tuple(tensor.shape)
        if key not in self._passing:
            shapes = [tuple(tensor.shape)]
            self._passing[key] = Weight("(loose tensors)", tensor.numel(), shapes, False, tensor.device.type)
            self.weights.append(self._passing[key])
        return self._passing[key]

    def _add(self, tensor: Any, name: str, *, is_parameter: bool, passing: bool = False) -> None:
        if _is_lazy(tensor) or tensor.is_meta or not tensor.numel():
            return
        known = self.find(tensor)
        if known is not None and not (is_parameter and _interleaves(tensor, known.tensors[0])):
            return
        mark = fingerprint(tensor) if is_parameter else None
        weight = Weight(name, _size(tensor), [tuple(tensor.shape)], is_parameter, tensor.device.type, mark)
        weight.varying_bytes = 0 if is_parameter else _varying_bytes(tensor)
        kept = self._passing.setdefault(mark or (name, tuple(tensor.shape)), weight) if passing else weight
        if kept is weight:
            self.weights.append(weight)
        kept.tensors.append(tensor)  # Held for good, so that no other tensor gets its address.
        start = address(tensor)
        if start is None:
            self._by_identity[id(tensor)] = kept
            return
        position = bisect.bisect_right(self._starts, start)
        self._starts.insert(position, start)
        self._extents.insert(position, (start[1] + _span(tensor), kept))
