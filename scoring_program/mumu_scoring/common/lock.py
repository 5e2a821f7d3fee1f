"""The lock that keeps two processes from writing one output. It ends with its process, however that dies."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mumu_scoring.common.errors import MumuError

LOCK_SUFFIX = ".mumu-lock"


class BusyError(MumuError):
    """Another process holds the lock."""


@contextmanager
def locked(lock_file: Path, guarded: object, *, wait_s: float = 0.2) -> Iterator[None]:
    """Hold `lock_file`, or refuse and name what it guards. A negative `wait_s` waits without end."""
    from filelock import FileLock, Timeout

    lock_file.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(lock_file).acquire(timeout=wait_s)
    except Timeout:
        raise BusyError(
            f"Another process is writing {guarded}. Wait for it, or name another place."
        ) from None
    with lock:
        try:
            yield
        finally:
            # Before the release: filelock gives a waiting process no lock on a removed file.
            with suppress(OSError):
                lock_file.unlink()
