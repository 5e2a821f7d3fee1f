"""Keeping the weights of all graphs once, in a safetensors file that the graphs point into.

ONNX Runtime reads "external data" at any offset of any file, and the published rules accept this format.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.external_data_helper import set_external_data
from safetensors.numpy import save_file

WEIGHTS_FILE = "weights.safetensors"
# Shapes and axes have to stay in the graph, where shape inference can read them.
_FEWEST_VALUES = 16
_LENGTH_BYTES = 8


def _tidy(graph: onnx.GraphProto) -> None:
    """Make every constant an initializer, and give values short names in place of their modules' paths."""
    nodes = []
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
        else:
            nodes.append(node)
    kept = {"", *(each.name for each in (*graph.input, *graph.output))}
    kept |= {each.name for each in graph.initializer if each.name.startswith("model.")}
    names = {name: name for name in kept}
    for each in (*graph.initializer, *graph.value_info):
        each.name = names.setdefault(each.name, f"v{len(names)}")
    for node in nodes:
        node.name = ""
        for values in (node.input, node.output):
            values[:] = [names.setdefault(name, f"v{len(names)}") for name in values]
    del graph.node[:]
    graph.node.extend(nodes)


def write_graphs(graphs: Iterable[tuple[str, onnx.ModelProto]], folder: Path) -> None:
    models: dict[str, onnx.ModelProto] = {}
    arrays: dict[str, np.ndarray] = {}
    stored_as: dict[object, str] = {}
    for file, model in graphs:
        # The exporter counts an empty tensor as one row when it works out these shapes.
        for output in model.graph.output:
            output.type.tensor_type.ClearField("shape")
        if not any(attribute.HasField("g") for node in model.graph.node for attribute in node.attribute):
            _tidy(model.graph)
        for tensor in model.graph.initializer:
            array = numpy_helper.to_array(tensor)
            if array.size >= _FEWEST_VALUES and array.dtype in (np.float32, np.int8):
                content = array.dtype, array.shape, hashlib.sha256(tensor.raw_data).digest()
                key = stored_as.setdefault(content, f"{Path(file).stem}.{tensor.name}")
                arrays.setdefault(key, array)
                set_external_data(tensor, key)
                tensor.ClearField("raw_data")
        # A message frees its memory only as a whole.
        models[file] = onnx.load_from_string(model.SerializeToString())
    save_file(arrays, folder / WEIGHTS_FILE)
    spans = _spans(folder / WEIGHTS_FILE)
    for file, model in models.items():
        for tensor in filter(lambda tensor: tensor.external_data, model.graph.initializer):
            offset, length = spans[tensor.external_data.pop().value]
            for key, value in (("location", WEIGHTS_FILE), ("offset", offset), ("length", length)):
                tensor.external_data.add(key=key, value=str(value))
        (folder / file).write_bytes(model.SerializeToString())


def _spans(path: Path) -> dict[str, tuple[int, int]]:
    """Where each tensor's bytes start in the file, and how many they are."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        first = file.tell()
    offsets = {name: entry["data_offsets"] for name, entry in header.items()}
    return {name: (first + start, stop - start) for name, (start, stop) in offsets.items()}
