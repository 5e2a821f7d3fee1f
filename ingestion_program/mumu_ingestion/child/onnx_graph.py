"""Reading a model that ONNX Runtime has saved. A team's environment need not have the `onnx` package.

The numbers are those of the fields in onnx.proto.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

NODE_PREFIX = "mumu_node_"
_VARINT, _BYTES = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_VALUE_FIELDS = (9, 4, 5, 7, 10, 11)


class Message:
    """One protobuf message, as lists of integers and bytes by field number."""

    def __init__(self, data: bytes) -> None:
        self.fields: dict[int, list[Any]] = defaultdict(list)
        self._spans: list[tuple[int, bytes]] = []
        start = 0
        while start < len(data):
            key, end = _read_varint(data, start)
            value: Any
            if key & 7 == _VARINT:
                value, end = _read_varint(data, end)
            else:
                length, end = _read_varint(data, end) if key & 7 == _BYTES else (_FIXED_WIDTHS[key & 7], end)
                value, end = data[end : end + length], end + length
            self.fields[key >> 3].append(value)
            self._spans.append((key >> 3, data[start:end]))
            start = end

    def parts(self, number: int) -> list[Message]:
        return [Message(value) for value in self.fields[number]]

    def texts(self, number: int) -> list[str]:
        return [value.decode(errors="replace") for value in self.fields[number]]

    def text(self, number: int) -> str:
        return "".join(self.texts(number))

    def replaced(self, changes: dict[int, list[bytes]]) -> bytes:
        kept = [span for number, span in self._spans if number not in changes]
        for number, values in changes.items():
            kept += [_varint(number << 3 | _BYTES) + _varint(len(value)) + value for value in values]
        return b"".join(kept)


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while data[position] & 128:
        value, shift, position = value | (data[position] & 127) << shift, shift + 7, position + 1
    return value | data[position] << shift, position + 1


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _external_data(tensor: Message) -> dict[str, str]:
    return {entry.text(1): entry.text(2) for entry in tensor.parts(13)}


class Node(NamedTuple):
    domain: str
    operator: str
    inputs: list[str]
    """With "" for an optional one that is left out."""
    outputs: list[str]
    attributes: dict[str, Any]
    """Those that are an integer or a text."""
    results: list[str]
    """The outputs of its subgraphs."""


class Tensor(NamedTuple):
    key: str
    """Its name in `Node.inputs`, which differs from that of any other subgraph's tensor."""
    name: str
    shape: tuple[int, ...]
    data_type: int
    data: bytes


class Graph:
    def __init__(self, path: Path) -> None:
        self.nodes: list[Node] = []
        self.sources: dict[str, list[str]] = {}
        """For each input of a subgraph, the inputs of the node that runs it."""
        self._folder = path.parent
        self._initializers: list[tuple[str, Message, list[int]]] = []
        self._subgraphs = 0
        model = Message(path.read_bytes())
        self.numbered = model.replaced({7: [self._read(model.parts(7)[0], {}, None)]})
        """The model, with each node named by `NODE_PREFIX` and its place in `nodes`."""

    def _read(self, graph: Message, outer: dict[str, str], parent: Node | None) -> bytes:
        self._subgraphs += parent is not None
        prefix = f"{self._subgraphs}/" if parent else ""
        tensors = [(tensor, tensor.fields[1]) for tensor in graph.parts(5)]
        tensors += [(sparse.parts(1)[0], sparse.fields[3]) for sparse in graph.parts(15)]
        inputs, messages = [value.text(1) for value in graph.parts(11)], graph.parts(1)
        own = [*inputs, *(one.text(8) for one, _ in tensors), *(n for one in messages for n in one.texts(2))]
        scope = {**outer, **{name: prefix + name for name in own}, "": ""}
        self._initializers += [(scope[tensor.text(8)], tensor, shape) for tensor, shape in tensors]
        if parent:
            self.sources.update((scope[name], parent.inputs) for name in inputs)
            parent.results.extend(scope[value.text(1)] for value in graph.parts(12))
        return graph.replaced({1: [self._read_node(one, scope) for one in messages], 2: [b"graph"]})

    def _read_node(self, message: Message, scope: dict[str, str]) -> bytes:
        inputs, outputs = ([scope[name] for name in message.texts(number)] for number in (1, 2))
        node = Node(message.text(7), message.text(4), inputs, outputs, {}, [])
        name, attributes = f"{NODE_PREFIX}{len(self.nodes)}".encode(), []
        self.nodes.append(node)
        for attribute in message.parts(5):
            node.attributes[attribute.text(1)] = attribute.text(4) or sum(attribute.fields[3])
            attributes.append(
                attribute.replaced({6: [self._read(g, scope, node) for g in attribute.parts(6)]})
            )
        return message.replaced({3: [name], 5: attributes})

    def external_places(self) -> dict[str, tuple[Path, str]]:
        """The file and the offset of each tensor that is stored outside the graph, by its key."""
        places = ((key, _external_data(tensor)) for key, tensor, _ in self._initializers)
        return {key: (self._folder / at["location"], at.get("offset", "0")) for key, at in places if at}

    def tensors(self) -> Iterator[Tensor]:
        for key, tensor, shape in self._initializers:
            data = b"".join(part for number in _VALUE_FIELDS for part in tensor.fields[number])
            external = _external_data(tensor)
            if external:
                with (self._folder / external["location"]).open("rb") as file:
                    file.seek(int(external.get("offset", 0)))
                    data = file.read(int(external.get("length", -1)))
            yield Tensor(key, tensor.text(8), tuple(shape), sum(tensor.fields[2]), data)
