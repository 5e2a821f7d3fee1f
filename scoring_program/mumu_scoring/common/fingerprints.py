"""Telling by content whether a file or a folder has changed. A copy has the same fingerprint.

A file's fingerprint is its SHA-256. It is remembered with the file's inode and ctime, which a replacement
cannot keep, so an untouched file costs one `stat`.
"""

import hashlib
import itertools
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from mumu_scoring.common.files import file_digest, is_concealed, walk_files
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.common.project_files import cache_folder

logger = logging.getLogger(__name__)

MISSING = "missing"
"""The fingerprint of a path that cannot be read."""

_BATCH_SIZE = 500  # Older builds of SQLite take 999 parameters.
_READING_THREADS = 8
_MIN_BYTES_TO_REMEMBER = 1 << 20
# File systems round their times, so a file can change again without getting a new ctime.
_MIN_AGE_NS = 2 * 10**9
# On Windows, ctime is the time of creation.
_CTIME_SHOWS_CHANGES = os.name == "posix"


def fingerprint(path: Path, *, skip: Callable[[str], object] = is_concealed) -> str:
    """Of a file, or of the names and contents of a folder's files. `skip` is that of `walk_files`."""
    if path.is_dir():
        names = list(walk_files(path, skip=skip))
        digests = file_fingerprints([path / name for name in names])
        return combine(f"{digest} {name}" for digest, name in zip(digests, names, strict=True))
    if path.is_file() and path.stat().st_size >= _MIN_BYTES_TO_REMEMBER:
        [digest] = file_fingerprints([path])
        return digest
    return _read_digest(path)


def combine(fingerprints: Iterable[str]) -> str:
    """One fingerprint for many, in their order."""
    combined = hashlib.sha256()
    for line in fingerprints:
        combined.update(os.fsencode(f"{line}\n"))
    return combined.hexdigest()


def file_fingerprints(paths: Sequence[Path | str], progress: Progress = no_progress) -> Iterator[str]:
    """The fingerprint of each of many files, in their order."""
    with closing(_KnownDigests()) as known, ThreadPoolExecutor(_READING_THREADS) as pool:
        for start in range(0, len(paths), _BATCH_SIZE):
            batch = [os.fsencode(os.path.abspath(path)) for path in paths[start : start + _BATCH_SIZE]]  # noqa: PTH100
            stamps = {path: _stamp(path) for path in batch}
            digests = known.look_up(stamps)
            if unread := list(itertools.filterfalse(digests.__contains__, stamps)):
                read = pool.map(_read_digest, (Path(os.fsdecode(path)) for path in unread))
                digests.update(zip(unread, read, strict=True))
                known.store(
                    (path, stamps[path], bytes.fromhex(digests[path]))
                    for path in unread
                    if stamps[path] and digests[path] != MISSING
                )
            progress("Checking files", start + len(batch), len(paths))
            yield from (digests[path] for path in batch)


def _read_digest(path: Path) -> str:
    try:
        return file_digest(path)
    except OSError:
        return MISSING


def _stamp(path: bytes) -> str | None:
    """What any later change of the file will alter. None if nothing is certain to."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    if not _CTIME_SHOWS_CHANGES or time.time_ns() - status.st_ctime_ns < _MIN_AGE_NS:
        return None
    return f"{status.st_ino:x} {status.st_size:x} {status.st_mtime_ns:x} {status.st_ctime_ns:x}"


class _KnownDigests:
    """A table in the cache folder. Without it, as on a full or read-only disk, files are simply read."""

    def __init__(self) -> None:
        self._database: sqlite3.Connection | None = None
        try:
            self._path = cache_folder() / "fingerprints.sqlite"
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self._path, timeout=60)
            self._database.execute("PRAGMA synchronous = OFF")
            self._database.execute(
                "CREATE TABLE IF NOT EXISTS digests (path PRIMARY KEY, stamp, digest) WITHOUT ROWID"
            )
        except (OSError, ImportError, sqlite3.Error) as error:  # The starting kit has no platformdirs.
            self._give_up(error)

    def look_up(self, stamps: dict[bytes, str | None]) -> dict[bytes, str]:
        query = f"SELECT path, stamp, digest FROM digests WHERE path IN ({','.join('?' * len(stamps))})"
        try:
            rows = self._database.execute(query, list(stamps)).fetchall() if self._database else []
        except sqlite3.Error as error:
            self._give_up(error)
            return {}
        return {path: digest.hex() for path, stamp, digest in rows if stamp == stamps[path]}

    def store(self, rows: Iterable[tuple[bytes, str | None, bytes]]) -> None:
        try:
            if self._database:
                with self._database:
                    self._database.executemany("REPLACE INTO digests VALUES (?, ?, ?)", rows)
        except sqlite3.Error as error:
            logger.debug("Cannot write %s: %s", self._path, error)

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def _give_up(self, error: Exception) -> None:
        logger.debug("Fingerprints are not remembered: %s", error)
        self.close()
        if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            with suppress(OSError):
                self._path.unlink()
