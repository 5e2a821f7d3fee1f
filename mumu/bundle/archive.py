"""ZIP files that are the same bytes for the same content."""

import hashlib
import io
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress, no_progress

Content = bytes | Path
Files = dict[str, Content]
"""Maps a name in a ZIP, with forward slashes, to its bytes or to the file that holds them."""

_ALREADY_COMPRESSED = frozenset({".gif", ".gz", ".jpeg", ".jpg", ".npz", ".png", ".webp", ".zip"})
_EARLIEST_ZIP_DATE = (1980, 1, 1, 0, 0, 0)
_UNIX = 3


def files_in(folder: Path) -> Files:
    """The files in a folder and below it, without caches and dot files."""
    found: Files = {}
    for path in folder.rglob("*"):
        relative = path.relative_to(folder)
        litter = any(part.startswith(".") or part in ("__pycache__", "__MACOSX") for part in relative.parts)
        if path.is_file() and not litter:
            found[relative.as_posix()] = path
    return found


def under(folder: str, files: Mapping[str, Content]) -> Files:
    return {f"{folder.rstrip('/')}/{name}": content for name, content in files.items()}


def open_content(content: Content) -> IO[bytes]:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


def read_content(content: Content) -> bytes:
    return content if isinstance(content, bytes) else content.read_bytes()


def size_of(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def sha256(content: Content) -> str:
    with open_content(content) as source:
        return hashlib.file_digest(source, "sha256").hexdigest()  # type: ignore[call-overload]


def write_zip(
    target: Path | IO[bytes], files: Mapping[str, Content], progress: Progress = no_progress
) -> None:
    """Write the files in name order, with one date and one mode for all."""
    with zipfile.ZipFile(target, "w") as archive:
        for done, name in enumerate(sorted(files), start=1):
            entry = zipfile.ZipInfo(name, _EARLIEST_ZIP_DATE)
            entry.create_system = _UNIX
            entry.external_attr = (stat.S_IFREG | 0o644) << 16
            entry.file_size = size_of(files[name])  # Decides on ZIP64.
            if PurePosixPath(name).suffix.lower() not in _ALREADY_COMPRESSED:
                entry.compress_type = zipfile.ZIP_DEFLATED
            with open_content(files[name]) as source, archive.open(entry, "w") as destination:
                shutil.copyfileobj(source, destination, 1 << 20)
            progress("Writing the ZIP", done, len(files))


def zip_bytes(files: Mapping[str, Content]) -> bytes:
    buffer = io.BytesIO()
    write_zip(buffer, files)
    return buffer.getvalue()


ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)
"""What zipfile raises for an archive that is damaged, encrypted or compressed in an unknown way."""


@contextmanager
def open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    if not path.is_file():
        raise MumuError(f"{path} is not a file. Name the ZIP that `mumu bundle` wrote.")
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except ZIP_ERRORS as error:
        raise MumuError(f"{path} is not a readable ZIP file: {error}.") from error
