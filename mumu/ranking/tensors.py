"""Reading the tensors in a stranger's files, whatever their names. Nothing is unpickled or run."""

import json
import mmap
import pickletools
import re
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from mumu_ingestion.child.onnx_graph import Message

_FLOAT_TYPES = {
    "float64": ("F64", "torch DoubleStorage", 11, "<f8"),
    "float32": ("F32", "torch FloatStorage", 1, "<f4"),
    "float16": ("F16", "torch HalfStorage", 10, "<f2"),
    "bfloat16": ("BF16", "torch BFloat16Storage", 16),
}
"""Their names in safetensors, torch, ONNX and NumPy."""
_DTYPES = {spelling: dtype for dtype, spellings in _FLOAT_TYPES.items() for spelling in spellings}
_MAX_HEADER_BYTES = 100_000_000
_MAX_COMPRESSION = 20  # Trained weights hardly compress.
_VALUES_AT_ONCE = 1 << 22
# Field numbers of onnx.proto.
_GRAPH, _INITIALIZER, _NODE, _ATTRIBUTE, _TENSOR = 7, 5, 1, 5, 5
_DATA_TYPE, _FLOAT_DATA, _RAW_DATA, _EXTERNAL_DATA = 2, 4, 9, 13


class Tensor(NamedTuple):
    data: bytes | memoryview
    stored_type: object
    file: Path

    def chunks(self) -> Iterator[np.ndarray]:
        """The values, flat: floating-point ones as float32, and any others as their bytes."""
        dtype = _DTYPES.get(self.stored_type, "uint8")  # type: ignore[call-overload]
        stored = np.dtype("uint16" if dtype == "bfloat16" else dtype)
        values = np.frombuffer(self.data, stored, len(self.data) // stored.itemsize)
        for start in range(0, len(values), _VALUES_AT_ONCE):
            chunk = values[start : start + _VALUES_AT_ONCE]
            if dtype == "bfloat16":
                chunk = (chunk.astype(np.uint32) << 16).view(np.float32)
            with np.errstate(over="ignore", invalid="ignore"):
                chunk = chunk if dtype == "uint8" else chunk.astype(np.float32, copy=False)
            yield chunk


def read_tensors(path: Path) -> Iterator[Tensor]:
    """Of a safetensors, torch, NumPy or ONNX file. Any other file, or a damaged one, raises any error."""
    with path.open("rb") as file:
        head = file.read(9)
    if head[8:] == b"{":
        return _safetensors(path)
    if head.startswith(b"PK"):
        return _archive(path)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        return iter([Tensor(array.ravel("K").view(np.uint8).data, array.dtype.str, path)])
    if re.match(rb"\x08[\x01-\x1f]", head):  # ONNX starts with its version.
        return _onnx(path)
    raise ValueError(f"{path} has no known format")


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _safetensors(path: Path) -> Iterator[Tensor]:
    content = _mapped(path)
    start = 8 + min(int.from_bytes(content[:8], "little"), _MAX_HEADER_BYTES)
    for name, entry in json.loads(bytes(content[8:start])).items():
        if name != "__metadata__":
            yield Tensor(content[start:][slice(*entry["data_offsets"])], str(entry["dtype"]), path)


def _archive(path: Path) -> Iterator[Tensor]:
    """What torch.save or numpy.savez wrote."""
    with zipfile.ZipFile(path) as archive:
        members = {
            member.filename: member
            for member in archive.infolist()
            if member.file_size <= max(_MAX_COMPRESSION * member.compress_size, _VALUES_AT_ONCE)
        }
        for name, member in members.items():
            if name.endswith(".npy"):
                with archive.open(member) as file:
                    array = np.lib.format.read_array(file, allow_pickle=False)
                yield Tensor(array.tobytes("A"), array.dtype.str, path)
            elif name.endswith(".pkl"):
                with archive.open(member) as file:
                    storages = _storage_types(file)
                for key, stored_type in storages.items():
                    yield Tensor(archive.read(members[f"{name[:-4]}/{key}"]), stored_type, path)


def _storage_types(pickle: IO[bytes]) -> dict[object, object]:
    """torch refers to each storage by the tuple ("storage", type, key, device, size)."""
    types, memo, pushed = {}, {}, list[object]()
    for opcode, argument, _ in pickletools.genops(pickle):
        if opcode.name.endswith("PUT"):
            memo[argument] = pushed[-1]
        elif opcode.name == "BINPERSID":
            types[pushed[-4]] = pushed[-5]
        else:
            pushed = [*pushed[-4:], memo.get(argument) if opcode.name.endswith("GET") else argument]
    return types


def _onnx(path: Path) -> Iterator[Tensor]:
    mapped = cache(_mapped)
    graph = Message(mapped(path)).parts(_GRAPH)[0]  # type: ignore[arg-type]
    attributes = (attribute for node in graph.parts(_NODE) for attribute in node.parts(_ATTRIBUTE))
    constants = [tensor for attribute in attributes for tensor in attribute.parts(_TENSOR)]
    for initializer in (*graph.parts(_INITIALIZER), *constants):
        fields, file = initializer.fields, path
        data = next(iter(fields[_RAW_DATA] + fields[_FLOAT_DATA]), b"")
        entries = (entry.fields for entry in initializer.parts(_EXTERNAL_DATA))
        if external := {str(entry[1][0], "utf-8"): str(entry[2][0], "utf-8") for entry in entries}:
            location = Path(external["location"])
            if location.anchor or ".." in location.parts:
                raise ValueError(f"{path} names a file outside its folder")
            file = path.parent / location
            data = mapped(file)[int(external.get("offset", 0)) :]
            data = data[: int(external.get("length", len(data)))]
        yield Tensor(data, sum(fields[_DATA_TYPE]), file)
