"""Entries of a cache that several processes share. An entry is a file or a folder."""

import glob
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mumu_scoring.common.atomic import PARTIAL_SUFFIX, atomic_file, remove, scratch_folder, swap_folder
from mumu_scoring.common.errors import MumuError, storage_advice, storage_faults
from mumu_scoring.common.lock import BusyError, locked

logger = logging.getLogger(__name__)

# Not the suffix of outputs, so that an entry can be written as one.
_LOCK_SUFFIX = ".mumu-cache-lock"


@contextmanager
def cache_entry(path: Path) -> Iterator[Path]:
    """Hold an entry, waiting for any other process that holds it, and remove what killed processes left.

    Look whether the work is done inside the block. A full disk there is blamed on the cache.
    """
    lock_file = path.with_name(f".{path.name}{_LOCK_SUFFIX}")
    with storage_faults(path), ExitStack() as stack:
        try:
            stack.enter_context(locked(lock_file, path, wait_s=1))
        except BusyError:
            logger.info("Waiting for another process, which is writing %s.", path)
            stack.enter_context(locked(lock_file, path, wait_s=-1))
        except OSError as error:
            raise MumuError(f"Cannot write {path}: {error.strerror}. {storage_advice(path)}") from error
        _remove_leftovers(path)
        # A lock file outlives only a process that was killed.
        for other in set(path.parent.glob(f".*{_LOCK_SUFFIX}")) - {lock_file}:
            with suppress(BusyError, OSError), locked(other, other, wait_s=0):
                _remove_leftovers(path.with_name(other.name[1:].removesuffix(_LOCK_SUFFIX)))
        yield path


def cached_file(path: Path, write: Callable[[Path], object]) -> Path:
    """The file at `path`. If there is none, one process calls `write` with a scratch file."""
    if not path.exists():
        with cache_entry(path):
            if not path.exists():
                with atomic_file(path) as scratch:
                    write(scratch)
    return path


def cached_folder(path: Path, write: Callable[[Path], object]) -> Path:
    """The folder at `path`. If there is none, one process calls `write` with a scratch folder."""
    if not path.exists():
        with cache_entry(path):
            if not path.exists():
                with scratch_folder(path) as scratch:
                    write(scratch)
                    swap_folder(scratch, path)
    return path


def _remove_leftovers(entry: Path) -> None:
    beside = entry.parent.glob(f".{glob.escape(entry.name)}{PARTIAL_SUFFIX}")
    for scratch in [*beside, *entry.rglob(f".*{PARTIAL_SUFFIX}")]:
        remove(scratch)
