"""Work in progress on disk, so that a killed `prepare` resumes."""

import zlib
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path


def resume(path: Path, make_from: Callable[[int], Generator[bytes, None, None]]) -> list[bytes]:
    """Return the records that the journal at `path` holds, and the rest as `make_from(count)` yields them.

    A record has no line break. One that a kill or a power cut left unfinished is made again.
    """
    records: list[bytes] = []
    path.touch()
    with path.open("rb+") as journal:
        good_bytes = 0
        for line in journal:
            record = line[:-1].partition(b" ")[2]
            if line != _line(record):
                break
            records.append(record)
            good_bytes += len(line)
        journal.seek(good_bytes)
        journal.truncate()
        with closing(make_from(len(records))) as rest:
            for record in rest:
                journal.write(_line(record))
                journal.flush()
                records.append(record)
    return records


def _line(record: bytes) -> bytes:
    return b"%08x %b\n" % (zlib.crc32(record), record)
