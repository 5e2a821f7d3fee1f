"""Records in JSON and JSON Lines files: plain, gzipped or zipped, alone or in folders. Nothing is written."""

import codecs
import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.files import is_concealed, walk_files

SUFFIXES = (".json", ".jsonl", ".ndjson", ".gz", ".zip")
_DEFAULT_BYTE_LIMIT = 8 << 30
_DEEPEST_NESTING = 4
_SHOWN_CHARACTERS = 40
_ARCHIVE_FAULTS = (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError, UnicodeError)


@dataclass(frozen=True)
class QaRecord:
    values: dict[str, Any]
    where: str
    """The file and the line, for messages."""
    folder: Path = Path()
    """Where the record's image paths start from."""


@dataclass(frozen=True)
class RecordFile:
    name: PurePosixPath
    """The file's path. For a member of a ZIP it runs through the archive."""
    records: list[QaRecord]
    notes: list[str]
    cut_short: bool = False


def files_with_suffix(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """The files in and below a folder. Linked folders are not entered."""
    files = (
        folder / name for name in walk_files(folder, follow_links=False) if name.lower().endswith(suffixes)
    )
    return sorted(filter(Path.is_file, files))


def read_record_files(path: Path, byte_limit: int = _DEFAULT_BYTE_LIMIT) -> Iterator[RecordFile]:
    """Read a file, or every JSON file in and below a folder or an archive."""
    if not path.exists():
        raise MumuError(f"{path} does not exist.")
    files = [path]
    if path.is_dir():
        files = files_with_suffix(path, SUFFIXES)
    unpacker = _Unpacker(byte_limit)
    for file in files:
        with file.open("rb") as stream:
            for name, content in unpacker.members(PurePosixPath(file.as_posix()), stream):
                yield _parse(name, _decode(name, content), file.absolute().parent)


class _Unpacker:
    """Opens archives by their first bytes, and stops at a limit on all that comes out of them."""

    def __init__(self, byte_limit: int) -> None:
        self._limit = self._left = byte_limit

    def members(
        self, name: PurePosixPath, stream: IO[bytes] | gzip.GzipFile, depth: int = 0
    ) -> Iterator[tuple[PurePosixPath, bytes]]:
        if depth > _DEEPEST_NESTING:
            raise MumuError(f"{name} lies in too many archives. Unpack it first.")
        try:
            content = self._read(name, stream)
            if content.startswith(b"\x1f\x8b"):
                yield from self.members(name, gzip.GzipFile(fileobj=io.BytesIO(content)), depth + 1)
            elif content.startswith(b"PK"):
                yield from self._zip_members(name, zipfile.ZipFile(io.BytesIO(content)), depth + 1)
            else:
                yield name, content
        except _ARCHIVE_FAULTS as error:
            raise MumuError(f"{name} is damaged, cut short or encrypted ({error}). Copy it again.") from error

    def _zip_members(
        self, name: PurePosixPath, archive: zipfile.ZipFile, depth: int
    ) -> Iterator[tuple[PurePosixPath, bytes]]:
        for entry in sorted(archive.infolist(), key=lambda entry: entry.filename):
            inner = PurePosixPath(entry.filename.replace("\\", "/").lstrip("/"))
            if inner.suffix.lower() in SUFFIXES and not entry.is_dir() and not is_concealed(str(inner)):
                with archive.open(entry) as stream:
                    yield from self.members(name / inner, stream, depth)

    def _read(self, name: PurePosixPath, stream: IO[bytes] | gzip.GzipFile) -> bytes:
        blocks = []
        while block := stream.read(1 << 22):
            self._left -= len(block)
            if self._left < 0:
                raise MumuError(
                    f"{name} brings the unpacked size over the limit of {self._limit >> 20:,} MB."
                )
            blocks.append(block)
        return b"".join(blocks)


def _decode(name: PurePosixPath, content: bytes) -> str:
    if content.startswith(b"PAR1"):
        raise MumuError(f"{name} is a Parquet file, which holds questions (--data) and not answers.")
    encoding = json.detect_encoding(content[:4])
    try:
        # Not final: a file that was cut short may end inside a character.
        return codecs.getincrementaldecoder(encoding)().decode(content, final=False)
    except UnicodeError as error:
        raise MumuError(f"{name} is not valid {encoding.upper()} text. Save it as UTF-8.") from error


def _parse(name: PurePosixPath, text: str, folder: Path) -> RecordFile:
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        if re.match(r"\s*(\[|\{\s*\n)", text):
            raise MumuError(f"{name} is not valid JSON: {error}. Was it cut short?") from error
        return _parse_lines(name, text, folder)
    entries = whole if isinstance(whole, list) else [whole]
    records = [
        QaRecord(entry, f"{name}, record {number}", folder)
        for number, entry in enumerate(entries, start=1)
        if isinstance(entry, dict)
    ]
    # A published MMLU-Pro file has the keys of its summaries strewn among its records.
    strays = len(entries) - len(records)
    notes = [f"{name}: {strays:,} entries are not records and are passed over."] if strays else []
    return RecordFile(name, records, notes)


def _parse_lines(name: PurePosixPath, text: str, folder: Path) -> RecordFile:
    # Not splitlines(), which also cuts at U+2028 inside a reply.
    lines = text.rstrip("\0\x1a \t\r\n").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    records: list[QaRecord] = []
    for number, line in enumerate(lines, start=1):
        if not (content := line.lstrip("\ufeff").strip()):
            continue
        where = f"{name}, line {number}"
        try:
            values = json.loads(content)
        except (ValueError, RecursionError) as error:
            if number == len(lines) and _ends_early(content, error):
                note = f"{where}, the last, was cut short and is left out."
                return RecordFile(name, records, [note], cut_short=True)
            raise MumuError(
                f"{where} is not valid JSON: {getattr(error, 'msg', error)}. Each line must hold one record "
                f"and nothing else, and this one begins: {content[:_SHOWN_CHARACTERS]}"
            ) from error
        if not isinstance(values, dict):
            raise MumuError(f"{where} is not a JSON object. Each line must hold one record.")
        records.append(QaRecord(values, where, folder))
    return RecordFile(name, records, [])


def _ends_early(line: str, error: Exception) -> bool:
    """Whether a line is the beginning of a record, and not a whole one with a mistake in it."""
    if not isinstance(error, json.JSONDecodeError) or not line.startswith("{") or error.msg == "Extra data":
        return False
    return not line.endswith("}") or error.pos >= len(line) or error.msg.startswith("Unterminated")


def json_line(values: dict[str, Any]) -> bytes:
    """One line of a JSON Lines file. Half a surrogate pair in a reply becomes its JSON escape."""
    return json.dumps(values, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"
