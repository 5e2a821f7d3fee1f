"""One model that a team gave to ONNX Runtime: its weights, and what its runs cost.

The team's session is left as it is. Each run is repeated in a copy without optimizations, whose profile
tells every node that ran, in loops and branches too, with the shapes that it had.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from .dataflow import SMALLEST_IMAGE, Origin, Trace, Value, Weight
from .memory import Holding
from .onnx_graph import NODE_PREFIX, Graph, Node, Tensor
from .onnx_operators import TAKE_ONLY_A_SHAPE, cost_of, is_free, unpacked_shape, uses_as_weights

_CPU = ["CPUExecutionProvider"]
_GPU = re.compile("CUDA|Tensorrt|ROCM", re.IGNORECASE)
_NODE_EVENT = re.compile(rf"{NODE_PREFIX}(\d+)_kernel_time")
# ONNX's numbers for types: float, float16, double and bfloat16; and int64, string and bool.
_FLOATS, _NO_WEIGHTS = (1, 10, 11, 16), (7, 8, 9)
_CHUNK = 1 << 20
# With the stack trace that torch's exporter attaches. What a file holds beyond that is no part of its graph.
_MAX_NODE_BYTES = 4096


class OnnxModel:
    def __init__(self, session: Any, name: str, folder: Path, known: dict[Any, Weight]) -> None:
        """`known` has the weights of other models, and gets the new ones."""
        self._path = folder / "model.onnx"
        self._copy: Any = None
        self._events: Iterator[dict[str, Any]] | None = None
        _save_plain(session, self._path)
        self._graph = Graph(self._path)
        self._path.write_bytes(self._graph.numbered)
        device = "cuda" if _GPU.search(session.get_providers()[0]) else "cpu"
        uses, self._weights = uses_as_weights(self._graph.nodes), {}
        sizes = {}
        for tensor in self._graph.tensors():
            sizes[tensor.key] = Holding(math.prod(tensor.shape), len(tensor.data))
            if tensor.key in uses and math.prod(tensor.shape) > 1:
                key, weight = _weight(tensor, unpacked_shape(tensor, uses[tensor.key]), name, device)
                self._weights[tensor.key] = known.setdefault(key, weight)
        file_bytes = len(session._model_bytes or b"") or Path(session._model_path).stat().st_size
        tensor_bytes = sum(size.bytes for size in sizes.values())
        is_inline = file_bytes >= tensor_bytes
        source = None if is_inline else session._model_path
        places = Graph(Path(source).resolve()).external_places() if source else {}
        self.stored = {places.get(key, (self, key)): size for key, size in sizes.items()}
        """The tensors by their place in a file, which several graphs may share."""
        structure = file_bytes - tensor_bytes if is_inline else file_bytes
        self.graph_bytes = min(structure, _MAX_NODE_BYTES * len(self._graph.nodes))

    def repeat(self, feeds: dict[str, Any]) -> None:
        if self._copy is None:
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.enable_profiling, options.profile_file_prefix = True, str(self._path)
            # The profile leaves out the shape of a weight that was packed beforehand.
            options.add_session_config_entry("session.disable_prepacking", "1")
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            self._copy = onnxruntime.InferenceSession(str(self._path), options, providers=_CPU)
        self._copy.run(None, feeds)

    def count_next_run(self, inputs: dict[str, Value], trace: Trace) -> None:
        """Runs are counted in the order in which they were repeated, after the last one."""
        self._events = self._events or _read_profile(self._copy.end_profiling())
        origins = _input_origins(inputs, trace)

        def origin(name: str) -> Origin:
            if name in origins:
                return origins[name]
            if name in self._weights:
                return Origin(frozenset({self._weights[name]}))
            return trace.follow([origin(source) for source in self._graph.sources.get(name, ())])

        def values(names: list[str], shapes: list[dict[str, list[int]]]) -> dict[int, Value]:
            given = [position for position, name in enumerate(names) if name]
            if len(given) != len(shapes):  # The profile has only those that are tensors.
                return {}
            return {at: Value(*shapes[n].popitem(), origin(names[at])) for n, at in enumerate(given)}

        for event in self._events:
            if event["name"] == "model_run":
                return
            if event["cat"] != "Node" or not event["name"].endswith("_kernel_time"):
                continue
            ran, numbered = event["args"], _NODE_EVENT.fullmatch(event["name"])
            node = (
                self._graph.nodes[int(numbered[1])] if numbered else Node("", ran["op_name"], [], [], {}, [])
            )
            cost = cost_of(
                node,
                values(node.inputs, ran["input_type_shape"]),
                values(node.outputs, ran["output_type_shape"]),
            )
            if cost is None and not is_free(node):
                trace.uncounted[f"{node.domain or 'onnx'}.{node.operator}"] += 1
            taken = [] if node.operator in TAKE_ONLY_A_SHAPE else [*node.inputs, *node.results]
            result = trace.follow([origin(name) for name in taken], cost)
            origins.update((name, result) for name in node.outputs if name)
        trace.uncounted["the nodes that ONNX Runtime's profile had no room for"] += 1


def _save_plain(session: Any, path: Path) -> None:
    """Have ONNX Runtime inline the functions and gather the weights, from wherever the team has them."""
    options = session._sess_options_initial or onnxruntime.SessionOptions()
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "model.data")
    changes = {
        "graph_optimization_level": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
        "optimized_model_filepath": str(path),
        "enable_profiling": False,
    }
    with ExitStack() as stack:
        for name, value in changes.items():
            stack.callback(setattr, options, name, getattr(options, name))
            setattr(options, name, value)
        onnxruntime.InferenceSession(session._model_path or session._model_bytes, options, providers=_CPU)


def _weight(tensor: Tensor, shape: tuple[int, ...], model: str, device: str) -> tuple[Any, Weight]:
    """With a key that copies share, transposed ones too, as an export makes of tied weights."""
    width = len(tensor.data) / math.prod(tensor.shape)
    bits = np.frombuffer(tensor.data, f"u{width:.0f}" if width in (2, 4, 8) else "u1")
    lowest, highest, sums, has_levels = bits.min(), bits.max(), np.zeros(3, np.uint64), False
    for start in range(0, len(bits), _CHUNK):
        chunk = bits[start : start + _CHUNK].astype(np.uint64)
        sums += np.array([chunk.sum(), (chunk * chunk).sum(), (chunk * chunk * chunk).sum()])
        has_levels = has_levels or bool(((chunk != lowest) & (chunk != highest)).any())
    sides = tuple(sorted(side for side in shape if side != 1))
    # Tensors of one or two values, such as masks and zeroed biases, are alike without being copies.
    key = (sides, tuple(sums.tolist()), None if has_levels else tensor.name)
    is_parameter = tensor.data_type not in _NO_WEIGHTS and (has_levels or len(sides) < 2)
    name, is_converted = f"{model}.{tensor.name}", tensor.data_type not in _FLOATS
    weight = Weight(name, math.prod(shape), [sides], is_parameter, device, None, is_converted, True)
    weight.varying_bytes = int((bits[1:] != bits[:-1]).sum()) * bits.itemsize
    return key, weight


def _input_origins(inputs: dict[str, Value], trace: Trace) -> dict[str, Origin]:
    """Values pass from one model to the next through NumPy, where they cannot be followed.

    So whatever has an image's shape is taken for pixels, and other large values for the work of the encoders
    that have run. Before any has, they may be pixels in another form, such as patches.
    """
    large = {name for name, one in inputs.items() if one.size >= SMALLEST_IMAGE and _may_be_pixels(one.type)}
    pixels = {name for name in large if _has_an_images_shape(inputs[name].shape)}
    encoders = frozenset(trace.first_layers)
    origins = dict.fromkeys(inputs, Origin(is_activation=True))
    origins.update(dict.fromkeys(large, Origin(is_activation=True, encoders=encoders)))
    origins.update(dict.fromkeys(pixels if pixels or encoders else large, Origin(from_outside=True)))
    return origins


def _may_be_pixels(type_name: str) -> bool:
    return type_name.startswith("float") or type_name.endswith("int8")


def _has_an_images_shape(shape: list[int]) -> bool:
    return len(shape) >= 3 and 3 in (shape[-3], shape[-1]) and sorted(shape[-3:])[1] >= 8


def _read_profile(path: str) -> Iterator[dict[str, Any]]:
    with Path(path).open(encoding="utf-8", errors="replace") as file:
        yield from (json.loads(line.rstrip().rstrip(",")) for line in file if line.startswith("{"))
