"""Outputs that appear whole or not at all."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mumu_scoring.common.errors import MumuError


def _scratch_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which replaces `path` when the block ends without an error."""
    if path.is_dir():
        raise MumuError(f"{path} is a folder. Name a file to write.")
    scratch = _scratch_beside(path)
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def check_replaceable(path: Path, marker: str | None = None) -> None:
    """Refuse a `path` that holds anything, unless a file named `marker` shows it to be our own output."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if marker is None or not (path / marker).is_file():
        raise MumuError(f"{path} already exists and is not empty. Name another place, or remove it first.")


@contextmanager
def atomic_folder(path: Path, *, replaces_marker: str | None = None) -> Iterator[Path]:
    """Yield a scratch folder, which becomes `path` when the block ends without an error.

    An existing folder is replaced only if it is empty or holds a file named `replaces_marker`.
    """
    path = path.resolve()
    check_replaceable(path, replaces_marker)
    scratch = _scratch_beside(path)
    scratch.mkdir()
    try:
        yield scratch
        publish_folder(scratch, path, replaces_marker)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def publish_folder(finished: Path, path: Path, replaces_marker: str | None = None) -> None:
    """Move a finished folder to `path`, on the same file system."""
    check_replaceable(path, replaces_marker)
    previous = _scratch_beside(path)
    if path.exists():
        path.rename(previous)
    finished.rename(path)
    shutil.rmtree(previous, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")
