"""Writing ZIP files that are the same bytes for the same content."""

import io
import stat
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO

from mumu_scoring.common.files import walk_files
from mumu_scoring.common.progress import Progress, no_progress

Content = bytes | Path
Files = dict[str, Content]
"""Maps a name in a ZIP, with forward slashes, to its bytes or to the file that holds them."""

# Weights hardly shrink, and deflating them takes longer than uploading the difference.
_STORED_SUFFIXES = (".gif", ".gz", ".jpeg", ".jpg", ".npz", ".png", ".safetensors", ".webp", ".zip")
_EARLIEST_ZIP_DATE = (1980, 1, 1, 0, 0, 0)
_UNIX = 3


def files_in(folder: Path) -> Files:
    """The files in a folder and below it, without litter and dot files."""
    return {name: folder / name for name in walk_files(folder)}


def open_content(content: Content) -> IO[bytes]:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


def size_of(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def _chunks(content: Content) -> Iterator[bytes]:
    with open_content(content) as source:
        yield from iter(lambda: source.read(1 << 20), b"")


def write_zip(
    target: Path | IO[bytes],
    files: Mapping[str, Content | Iterator[bytes]],
    progress: Progress = no_progress,
    *,
    comment: str = "",
) -> None:
    """Write the files in name order, with one date and one mode for all. `zip_comment` reads the comment."""
    with zipfile.ZipFile(target, "w") as archive:
        archive.comment = comment.encode()
        for done, name in enumerate(sorted(files), start=1):
            entry = zipfile.ZipInfo(name, _EARLIEST_ZIP_DATE)
            entry.create_system = _UNIX
            entry.external_attr = (stat.S_IFREG | 0o644) << 16
            content = files[name]
            # This decides on ZIP64, which a stream of unknown length may need.
            entry.file_size = size_of(content) if isinstance(content, Content) else zipfile.ZIP64_LIMIT
            if PurePosixPath(name).suffix.lower() not in _STORED_SUFFIXES:
                entry.compress_type = zipfile.ZIP_DEFLATED
            with archive.open(entry, "w") as destination:
                destination.writelines(_chunks(content) if isinstance(content, Content) else content)
            progress("Writing the ZIP", done, len(files))


def zip_names(path: Path) -> set[str]:
    with zipfile.ZipFile(path) as archive:
        return set(archive.namelist())


def zip_comment(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        return archive.comment.decode(errors="replace")
