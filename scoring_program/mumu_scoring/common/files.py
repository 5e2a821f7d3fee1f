"""Listing files without the litter of operating systems, and telling whether a file has changed."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

_LITTER = frozenset({"__macosx", "__pycache__", ".ds_store", "thumbs.db", "desktop.ini", "@eadir"})


def is_litter(name: str) -> bool:
    """Whether a relative path, with forward slashes, is or lies in what a file browser or Python leaves."""
    return any(part.lower() in _LITTER or part.startswith("._") for part in name.split("/"))


def is_concealed(name: str) -> bool:
    """Whether a relative path is litter, or hidden by a leading dot."""
    return is_litter(name) or any(part.startswith(".") and part.strip(".") for part in name.split("/"))


def walk_files(
    folder: Path, *, skip: Callable[[str], object] = is_concealed, follow_links: bool = True
) -> Iterator[str]:
    """The files in a folder and below it, as relative paths with forward slashes, in a fixed order.

    `skip` is asked about each file and folder. A linked folder is entered once, or else counts as a file.
    """
    entered = {folder.resolve()}

    def walk(parent: str) -> Iterator[str]:
        with os.scandir(folder / parent) as entries:
            found = sorted((entry.is_dir(follow_symlinks=follow_links), entry.name) for entry in entries)
        for is_folder, name in found:
            if skip(relative := parent + name):
                continue
            if not is_folder:
                yield relative
            elif (real := (folder / relative).resolve()) not in entered:
                entered.add(real)
                yield from walk(f"{relative}/")

    return walk("")


def file_digest(content: Path | bytes) -> str:
    """SHA-256 of a file or of bytes."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_digest(value: Any) -> str:
    """SHA-256 of anything that msgspec can write as JSON. Stored references and runs hold these."""
    return file_digest(json.dumps(msgspec.to_builtins(value), sort_keys=True).encode())
