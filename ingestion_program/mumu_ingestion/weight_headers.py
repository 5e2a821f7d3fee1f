"""What a package's files hold, as far as can be told without loading or unpickling them."""

import json
import math
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from mumu_ingestion.child.dataflow import VALUE_BYTES
from mumu_ingestion.child.loading import WEIGHT_SUFFIXES
from mumu_ingestion.errors import RunError
from mumu_ingestion.files import PREDICTIONS_FILE, is_litter

STORED_SUFFIXES = (
    *WEIGHT_SUFFIXES, ".ckpt", ".data", ".gguf", ".h5", ".msgpack", ".npy", ".npz", ".onnx", ".onnx_data",
    ".ort", ".pb", ".pkl", ".pt2", ".pte", ".tflite",
)  # fmt: skip
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_TEXT_SAMPLE_BYTES, _MAX_TEXT_BYTES = 2**12, 2**26
# Names and indexes in a pickle or an archive, which are no values.
_CONTAINER_ALLOWANCE = 2**20


@dataclass(frozen=True)
class StoredWeights:
    parameters: int | None
    """The values in the safetensors headers, buffers included. None unless every weights file has one."""
    bytes: int
    """The size of all weights files, unpacked."""
    at_least: int
    """The values in the headers, and one for every four bytes of the weights files that have none."""
    in_headers: int
    opaque_bytes: int
    """All that no header describes, in files of any name. Text counts at its compressed size."""
    largest_opaque: list[str]


def count_stored_parameters(package: Path) -> StoredWeights:
    """Look at every file of a submission, which is a ZIP or a folder."""
    in_headers = weights_bytes = headless_bytes = 0
    opaque: Counter[str] = Counter()
    try:
        for name, size, open_file in _files(Path(package)):
            if is_litter(str(name)) or str(name) == PREDICTIONS_FILE:
                continue
            with open_file() as file:
                values = _values_in_header(file, size)
                opaque[str(name)] = _information_bytes(file, size) if values is None else file.tell()
            if values is not None or name.suffix.lower() in STORED_SUFFIXES:
                weights_bytes += size
                in_headers += values or 0
                headless_bytes += size if values is None else 0
    except Exception as error:  # zipfile and its decoders raise errors of every kind on a damaged archive.
        raise RunError(f"Cannot read the weights of {package}: {error}.") from error
    return StoredWeights(
        parameters=in_headers if weights_bytes and not headless_bytes else None,
        bytes=weights_bytes,
        at_least=in_headers + max(0, headless_bytes - _CONTAINER_ALLOWANCE) // VALUE_BYTES,
        in_headers=in_headers,
        opaque_bytes=opaque.total(),
        largest_opaque=sorted(opaque, key=lambda name: (-opaque[name], name))[:3],
    )


def _information_bytes(file: IO[bytes], size: int) -> int:
    """Compression shrinks code and vocabularies to a fifth, and weights in text only to their true size."""
    file.seek(0)
    start = file.read(_TEXT_SAMPLE_BYTES)
    if b"\0" in start or size > _MAX_TEXT_BYTES:
        return size
    return min(size, len(zlib.compress(start + file.read())))


def _files(package: Path) -> Iterator[tuple[PurePosixPath, int, Callable[[], IO[Any]]]]:
    if package.is_dir():
        for path in filter(Path.is_file, package.rglob("*")):
            yield (
                PurePosixPath(path.relative_to(package).as_posix()),
                path.stat().st_size,
                partial(path.open, "rb"),
            )
        return
    with zipfile.ZipFile(package) as archive:
        for entry in archive.infolist():
            if not entry.is_dir():
                name = PurePosixPath(entry.filename.replace("\\", "/"))
                yield name, entry.file_size, partial(archive.open, entry)


def _values_in_header(file: IO[bytes], size: int) -> int | None:
    """None for any other format, and for a header that does not account for its file."""
    length = int.from_bytes(file.read(8), "little")
    if not 2 <= length <= min(_MAX_HEADER_BYTES, size - 8):
        return None
    try:
        header = json.loads(file.read(length))
        shapes = [tensor["shape"] for name, tensor in header.items() if name != "__metadata__"]
        if not all(type(side) is int and side >= 0 for shape in shapes for side in shape):
            return None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    values = sum(map(math.prod, shapes))
    # A value takes from half a byte to eight bytes.
    data_bytes = size - 8 - length
    return values if values <= 2 * data_bytes and data_bytes <= 8 * values else None
