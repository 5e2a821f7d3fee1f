"""What a package's weight files hold, as far as can be told without loading or unpickling them."""

import json
import math
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from mumu_ingestion.child.loading import WEIGHT_SUFFIXES
from mumu_ingestion.errors import RunError
from mumu_ingestion.files import is_litter

STORED_SUFFIXES = (
    *WEIGHT_SUFFIXES, ".ckpt", ".data", ".gguf", ".h5", ".msgpack", ".npy", ".npz", ".onnx", ".onnx_data",
    ".ort", ".pb", ".pkl", ".pt2", ".pte", ".tflite",
)  # fmt: skip
_LARGEST_HEADER = 100_000_000  # The format's own limit.
_WIDEST_USUAL_VALUE = 4
# Names and indexes in a pickle or an archive, which are no values.
_CONTAINER_ALLOWANCE = 2**20


@dataclass(frozen=True)
class StoredWeights:
    parameters: int | None
    """The values in the safetensors headers, buffers included. None unless every weights file has one."""
    bytes: int
    """The size of all weights files, unpacked."""
    at_least: int
    """The values in the headers, and one for every four bytes of the files that have none."""


def count_stored_parameters(package: Path) -> StoredWeights:
    """Look at the weight files anywhere in a submission, which is a ZIP or a folder."""
    in_headers = total_bytes = opaque_bytes = 0
    try:
        for name, size, open_file in _files(Path(package)):
            if is_litter(str(name)) or name.suffix.lower() not in STORED_SUFFIXES:
                continue
            with open_file() as file:
                values = _values_in_header(file, size)
            total_bytes += size
            in_headers += values or 0
            opaque_bytes += size if values is None else 0
    except Exception as error:  # zipfile and its decoders raise errors of every kind on a damaged archive.
        raise RunError(f"Cannot read the weights of {package}: {error}.") from error
    guessed = max(0, opaque_bytes - _CONTAINER_ALLOWANCE) // _WIDEST_USUAL_VALUE
    return StoredWeights(
        in_headers if total_bytes and not opaque_bytes else None, total_bytes, in_headers + guessed
    )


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
    if not 2 <= length <= min(_LARGEST_HEADER, size - 8):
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
