"""One view of a submission's files, whether they are in a ZIP or in a folder."""

import io
import os
import re
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.files import file_digest, is_litter
from mumu_scoring.rules import Rules, UploadLimits
from mumu_scoring.submission.findings import Findings, Rejected, Unreadable, quoted

PREDICTIONS_FILE = "predictions.json"
GB = 2**30
MB = 2**20

# Small files of repeated text compress very well and can do no harm.
_HARMLESS_BYTES = 64 * MB
_DIRECTORY_BYTES_PER_ENTRY = 512
_OTHER_ARCHIVES = (
    (0, b"Rar!", "RAR"),
    (0, b"7z\xbc\xaf", "7-Zip"),
    (0, b"\x1f\x8b", "gzip or tar.gz"),
    (0, b"BZh", "bzip2"),
    (0, b"\xfd7zXZ", "xz"),
    (0, b"\x28\xb5\x2f\xfd", "Zstandard"),
    (257, b"ustar", "tar"),
)
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OverflowError, OSError)
_ZIP_AGAIN = "Make the ZIP again from inside the submission's folder: `zip -r ../submission.zip .`"


@dataclass
class Package:
    """A submission's regular files by their path from its root, without the litter that file browsers add."""

    archive: zipfile.ZipFile | None = None
    files: dict[str, zipfile.ZipInfo | Path] = field(default_factory=dict)
    bare: bool = False
    """True for a predictions.json that was given alone."""

    def size(self, name: str) -> int:
        entry = self.files[name]
        return entry.stat().st_size if isinstance(entry, Path) else entry.file_size

    def chunks(self, name: str) -> Iterator[bytes]:
        try:
            with self._open(name) as file:
                while chunk := file.read(MB):
                    yield chunk
        except _DAMAGE as error:
            raise Unreadable(
                "damaged_file", f"{quoted(name)} cannot be read: {error}.", _ZIP_AGAIN
            ) from error

    def read(self, name: str) -> bytes:
        return b"".join(self.chunks(name))

    def _open(self, name: str) -> IO[bytes]:
        entry = self.files[name]
        if isinstance(entry, Path):
            return entry.open("rb")
        assert self.archive is not None
        return self.archive.open(entry)


@contextmanager
def open_package(path: Path, limits: UploadLimits, findings: Findings) -> Iterator[Package]:
    """List a ZIP, a folder or a bare predictions.json. This reads the contents of no entry."""
    if path.is_dir():
        yield _list_folder(path, limits, findings)
        return
    if not path.is_file():
        raise MumuError(f"There is no submission at {path}. Name a ZIP, a folder or a {PREDICTIONS_FILE}.")
    with _BoundedFile(path, max(limits.entries * _DIRECTORY_BYTES_PER_ENTRY, 2 * MB)) as file:
        head = file.read(512)
        if head.startswith(b"PK") or _ends_like_zip(path, head):
            with _open_zip(file, path) as archive:
                yield _list_zip(archive, path.stat().st_size, limits, findings)
            return
    for offset, magic, name in _OTHER_ARCHIVES:
        if head.startswith(magic, offset):
            raise Unreadable("not_a_zip", f"{quoted(path.name)} is a {name} file, not a ZIP.", _ZIP_AGAIN)
    if path.suffix.lower() == ".zip":
        what = "is not a ZIP, whatever its name says" if head else "is empty"
        raise Unreadable("not_a_zip", f"{quoted(path.name)} {what}.", _ZIP_AGAIN)
    yield Package(files={PREDICTIONS_FILE: path}, bare=True)


def _ends_like_zip(path: Path, head: bytes) -> bool:
    is_other_archive = any(head.startswith(magic, offset) for offset, magic, _ in _OTHER_ARCHIVES)
    return path.suffix.lower() == ".zip" and not is_other_archive and zipfile.is_zipfile(path)


class _BoundedFile(io.BufferedReader):
    """A file that limits the size of one read, so that zipfile cannot load a huge directory."""

    def __init__(self, path: Path, longest_read: int) -> None:
        super().__init__(io.FileIO(path))
        self._longest_read = longest_read

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > self._longest_read:
            raise _too_many_files("The ZIP's list of files is too long.")
        return super().read(size)


def _too_many_files(example: str) -> Unreadable:
    return Unreadable("too_many_files", example, "Leave out data sets, caches and virtual environments.")


def _open_zip(file: IO[bytes], path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except _DAMAGE as error:
        example = f"{quoted(path.name)} is truncated or damaged: its list of files cannot be read."
        raise Unreadable("damaged_zip", example, f"A copy may have been cut short. {_ZIP_AGAIN}") from error


def _list_zip(archive: zipfile.ZipFile, zip_bytes: int, limits: UploadLimits, findings: Findings) -> Package:
    entries = archive.infolist()
    _check_totals(len(entries), sum(entry.file_size for entry in entries), limits)
    sizes = [(quoted(entry.filename), entry.file_size, entry.compress_size) for entry in entries]
    for what, unpacked, packed in [*sizes, ("The ZIP", sum(size[1] for size in sizes), zip_bytes)]:
        if unpacked > max(_HARMLESS_BYTES, packed * limits.expansion_ratio):
            ratio = unpacked // max(packed, 1)
            example = f"{what} expands {ratio:,} times; the limit is {limits.expansion_ratio:g}."
            raise Unreadable(
                "expansion_ratio", example, "Remove padding, or store it uncompressed: `zip -0`."
            )
    package = Package(archive)
    for entry in entries:
        name = _register(package, entry.filename, entry, findings)
        if name is None:
            continue
        if entry.flag_bits & 1:
            raise Unreadable(
                "encrypted_zip", f"{quoted(name)} is encrypted.", "Make the ZIP without a password."
            )
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            method = zipfile.compressor_names.get(entry.compress_type, "an unknown method")  # type: ignore[attr-defined]
            raise Unreadable(
                "compression", f"{quoted(name)} is compressed with {method}, not deflate.", _ZIP_AGAIN
            )
        if stat.S_ISLNK(entry.external_attr >> 16):
            findings.fault("link", f"{quoted(name)} is a link.", "Put the file itself in its place.")
    folders = {name[: slash.start()] for name in package.files for slash in re.finditer("/", name)}
    for name in sorted(folders & package.files.keys()):
        findings.fault("repeated_entry", f"{quoted(name)} is both a file and a folder.", _ZIP_AGAIN)
    return package


def _list_folder(root: Path, limits: UploadLimits, findings: Findings) -> Package:
    package = Package()
    root = root.resolve()
    for folder, subfolders, names in os.walk(root):
        subfolders.sort()
        for path in (Path(folder, name) for name in sorted(names + subfolders)):
            name = path.relative_to(root).as_posix()
            # Following such a link on the platform could put the reference into a message.
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(root):
                example = f"{quoted(name)} is a link that leaves the submission."
                findings.fault("link", example, "Put the file itself in its place.")
            elif path.is_file():
                _register(package, name, path, findings)
            _check_totals(len(package.files), 0, limits)
    _check_totals(len(package.files), sum(map(package.size, package.files)), limits)
    return package


def _check_totals(entries: int, unpacked_bytes: int, limits: UploadLimits) -> None:
    if entries > limits.entries:
        raise _too_many_files(f"The submission holds more than {limits.entries:,} files.")
    if unpacked_bytes > limits.unpacked_gb * GB:
        example = (
            f"The submission unpacks to {unpacked_bytes / GB:.1f} GB; the limit is {limits.unpacked_gb:g} GB."
        )
        raise Unreadable("too_large", example, "Leave out optimizer states and earlier checkpoints.")


def _register(
    package: Package, stored_name: str, entry: zipfile.ZipInfo | Path, findings: Findings
) -> str | None:
    path = stored_name.replace("\\", "/")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if parts and (path.startswith("/") or ".." in parts or re.match(r"[A-Za-z]:", path)):
        findings.fault("path_leaves_root", f"The path {quoted(stored_name)} leaves the root.", _ZIP_AGAIN)
        return None
    if len(path) > 1024 or any(len(os.fsencode(part)) > 255 for part in parts):
        findings.fault("long_path", f"The path {quoted(stored_name)} is too long to unpack.", "Shorten it.")
        return None
    name = "/".join(parts)
    if not parts or path.endswith("/") or is_litter(name):
        return None
    if name in package.files:
        findings.fault("repeated_entry", f"{quoted(name)} is in the submission more than once.", _ZIP_AGAIN)
    package.files[name] = entry
    return name


def unpack(path: Path, destination: Path, rules: Rules) -> None:
    """Copy a submission's files into `destination`. Raises SubmissionError if that would not be safe."""
    findings = Findings()
    with open_package(path, rules.upload, findings) as package:
        if package.bare:
            raise MumuError(
                f"{path} is a single file. This needs the whole submission, as a ZIP or a folder."
            )
        if findings.faults:
            raise Rejected(list(findings.faults.values()))
        for name, entry in package.files.items():
            target = destination / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(entry, Path):
                shutil.copyfile(entry, target)
            else:
                with target.open("wb") as file:
                    file.writelines(package.chunks(name))


def submission_digest(path: Path) -> str:
    """SHA-256 of a file, or of a folder's names and contents."""
    if path.is_file():
        return file_digest(path)
    files = sorted(file for file in path.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    listing = "".join(f"{submission_digest(file)} {file.relative_to(path).as_posix()}\n" for file in files)
    return file_digest(os.fsencode(listing))
