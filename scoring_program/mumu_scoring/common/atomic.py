"""Files and folders that appear whole or not at all. What a user names with --out goes through `outputs`."""

import json
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mumu_scoring.common.errors import MumuError, storage_faults

PARTIAL_SUFFIX = "." + "[0-9a-f]" * 8 + ".partial"
"""The pattern of what follows `.NAME` in the name of a scratch file or folder."""


def scratch_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def remove(path: Path) -> None:
    """Remove a file, a link or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield an empty scratch file, which replaces `path` when the block ends without an error.

    Only its owner may read a `private` file. Any other gets the usual permissions, whatever wrote it.
    """
    if path.is_dir():
        raise MumuError(f"{path} is a folder. Name a file to write.")
    scratch = scratch_beside(path)
    try:
        with storage_faults(path, scratch):
            scratch.touch(0o600 if private else 0o666, exist_ok=False)
            mode = scratch.stat().st_mode
            yield scratch
            if scratch.stat().st_mode != mode:
                scratch.chmod(mode)
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            scratch.replace(path)
    finally:
        remove(scratch)


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Yield a new folder beside `path`, and remove what is left of it."""
    scratch = scratch_beside(path)
    try:
        with storage_faults(path):
            scratch.mkdir()
            yield scratch
    finally:
        remove(scratch)


def swap_folder(finished: Path, path: Path) -> None:
    """Put a finished folder in the place of `path`, on the same file system."""
    _share_like_folder(finished)
    previous = scratch_beside(path)
    if path.exists():
        path.rename(previous)
    finished.rename(path)
    remove(previous)


def _share_like_folder(folder: Path) -> None:
    """Give files their folder's permissions. safetensors writes files that only their owner can read."""
    mode = folder.stat().st_mode & 0o666
    with os.scandir(folder) as entries:
        for entry in entries:
            status = entry.stat(follow_symlinks=False)
            if stat.S_ISDIR(status.st_mode):
                _share_like_folder(Path(entry))
            # A file with a second link is the user's own.
            elif status.st_mode == stat.S_IFREG | 0o600 and status.st_nlink == 1:
                Path(entry).chmod(mode)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")
