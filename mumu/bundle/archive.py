"""Assembling the files of a bundle, and opening one."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mumu_scoring.common.archives import Content, Files
from mumu_scoring.common.errors import MumuError


def under(folder: str, files: Mapping[str, Content]) -> Files:
    return {f"{folder.rstrip('/')}/{name}": content for name, content in files.items()}


def read_content(content: Content) -> bytes:
    return content if isinstance(content, bytes) else content.read_bytes()


ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)
"""What zipfile raises for an archive that is damaged, encrypted or compressed in an unknown way."""


class DamagedZipError(MumuError):
    pass


@contextmanager
def open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    if not path.is_file():
        raise MumuError(f"{path} is not a file. Name the ZIP that `mumu bundle` wrote.")
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except ZIP_ERRORS as error:
        raise DamagedZipError(f"{path} is not a readable ZIP file: {error}.") from error
