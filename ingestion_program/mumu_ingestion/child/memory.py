"""Data that a predictor keeps or loads outside torch and ONNX Runtime, where no parameter is counted."""

from __future__ import annotations

import array
import contextlib
import ctypes
import gc
import io
import mmap
import os
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .dataflow import VALUE_BYTES

_BUFFERS = (bytes, bytearray, memoryview, array.array, mmap.mmap, ctypes.Array)
# Anything smaller is taken for a program's own constants and docstrings.
_MIN_NUMBERS, _MIN_BUFFER_BYTES, _MIN_TEXT_LENGTH = 16, 2**10, 2**16


class Holding(NamedTuple):
    values: int
    bytes: int


def find_holdings() -> list[Holding]:
    """Every array, buffer, long text and list of numbers that is alive in the process."""
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", ())
    session = getattr(sys.modules.get("onnxruntime"), "InferenceSession", ())
    holders = (ndarray, io.BytesIO, *_BUFFERS)
    owners, models = {}, set()
    for value in _live_objects():
        kind = type(value)
        if issubclass(kind, session):
            models.add(id(vars(value).get("_model_bytes")))
        elif kind in (list, tuple, str) or issubclass(kind, holders):
            # A view is counted as the array that it is cut from.
            while issubclass(type(value), ndarray) and isinstance(value.base, (ndarray, *_BUFFERS)):
                value = value.base
            owners[id(value)] = value
    holdings = (_measure(value, ndarray) for key, value in owners.items() if key not in models)
    return [holding for holding in holdings if holding]


def _live_objects() -> Iterator[Any]:
    gc.collect()
    containers = gc.get_objects()
    yield from containers
    # The collector lists neither arrays nor the dicts and tuples that hold nothing else.
    while containers:
        untracked = {id(value): value for value in gc.get_referents(*containers) if not gc.is_tracked(value)}
        containers = list(untracked.values())
        yield from containers


def _measure(value: Any, ndarray: Any) -> Holding | None:
    if isinstance(value, (list, tuple)):
        is_numbers = len(value) >= _MIN_NUMBERS and type(value[-1]) in (int, float)
        return Holding(len(value), len(value) * VALUE_BYTES) if is_numbers else None
    if isinstance(value, ndarray):
        parts = (_measure(part, ndarray) for part in value.flat) if value.dtype.kind == "O" else ()
        return Holding(value.size, value.nbytes + sum(part.bytes for part in parts if part))
    if isinstance(value, str):
        return Holding(len(value), len(value)) if len(value) >= _MIN_TEXT_LENGTH else None
    size = 0
    with contextlib.suppress(TypeError, ValueError):  # It is no buffer, or closed.
        size = memoryview(value.getvalue() if isinstance(value, io.BytesIO) else value).nbytes
    return Holding(size, size) if size >= _MIN_BUFFER_BYTES else None


def watch_call(call: Callable[[], Any], own_paths: list[Path]) -> tuple[int, int]:
    """The most bytes that Python and NumPy allocate in a call, and those of other files that it opens."""
    opened: list[Any] = []
    is_watching = True

    def note_open(event: str, arguments: Any) -> None:
        if is_watching and event == "open" and not isinstance(arguments[0], int):
            opened.append(arguments[0])

    sys.addaudithook(note_open)
    tracemalloc.stop()  # The package may have started it.
    tracemalloc.start()
    try:
        call()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        is_watching = False
        tracemalloc.stop()
    own = {path.resolve() for path in own_paths}
    paths = {Path(os.fsdecode(name)).resolve() for name in opened}
    others = (path for path in paths if path.is_file() and own.isdisjoint([path, *path.parents]))
    return peak, sum(path.stat().st_size for path in others)
