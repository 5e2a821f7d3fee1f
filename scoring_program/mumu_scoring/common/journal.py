"""Finished work as JSON Lines, written as it goes, so that a stopped command resumes."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from mumu_scoring.common.errors import storage_faults

T = TypeVar("T")

_SECONDS_BETWEEN_SYNCS = 5.0


def read_journal(path: Path, row_type: type[T]) -> Iterator[T]:
    """The rows that were written whole. The work of a line that was cut short is simply done again."""
    decoder = msgspec.json.Decoder(row_type)
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            try:
                row = decoder.decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError):
                continue
            yield row


@contextmanager
def append_to_journal(
    path: Path, encode: Callable[[Any], bytes] = msgspec.json.encode
) -> Iterator[Callable[[Any], None]]:
    """Yield a function that adds a row. A kill loses none, and a power cut a few seconds' worth."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with storage_faults(path), path.open("ab+") as file:
        file.seek(max(0, file.tell() - 1))
        if file.read(1) not in (b"", b"\n"):
            file.write(b"\n")
        synced = time.monotonic()

        def append(row: Any) -> None:
            nonlocal synced
            file.write(encode(row).rstrip(b"\n") + b"\n")
            file.flush()
            if time.monotonic() - synced > _SECONDS_BETWEEN_SYNCS:
                os.fsync(file.fileno())
                synced = time.monotonic()

        yield append
