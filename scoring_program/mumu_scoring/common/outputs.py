"""The one rule for every --out: an output replaces only what MUMU wrote as the same kind of output.

It leaves other files alone, or refuses before any work and names them. It never lands on or around an input.
"""

import glob
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mumu_scoring.common.atomic import PARTIAL_SUFFIX, atomic_file, remove, scratch_folder, swap_folder
from mumu_scoring.common.errors import MumuError, listed, storage_faults
from mumu_scoring.common.files import is_litter, walk_files
from mumu_scoring.common.lock import LOCK_SUFFIX, BusyError, locked

INVENTORY_FILE = ".mumu-output.json"
Inputs = Iterable[Path | str | None]

# What the test of a kind may raise on a file that is not of that kind.
_NOT_OURS = (MumuError, OSError, ValueError, LookupError, TypeError, AttributeError, zipfile.BadZipFile)


@dataclass(frozen=True)
class FileKind:
    """One file, replaced whole."""

    name: str
    recognise: Callable[[Path], object]
    """Whether MUMU wrote this file as this kind, judged by its content."""

    def foreign(self, path: Path) -> list[str]:
        with suppress(*_NOT_OURS):
            if path.is_file() and (not path.stat().st_size or self.recognise(path)):
                return []
        return [path.name]


@dataclass(frozen=True)
class FolderKind:
    """A folder, replaced whole. It keeps an inventory of the files that MUMU wrote into it."""

    name: str
    without_inventory: Callable[[Path], Iterable[str]] = lambda folder: ()
    """The files that MUMU wrote, for a folder from the first release or a copy that lost its dot files."""

    def foreign(self, path: Path) -> list[str]:
        own: set[str] = set()
        with suppress(*_NOT_OURS):
            if not (path / INVENTORY_FILE).exists():
                own = set(self.without_inventory(path))
            elif (inventory := json.loads((path / INVENTORY_FILE).read_bytes()))["kind"] == self.name:
                own = {INVENTORY_FILE, *inventory["files"]}
        return [name for name in _files_of(path) if name not in own]


@dataclass(frozen=True)
class SharedFolderKind:
    """Files that are written one by one into a folder, which may hold the user's files too."""

    name: str
    recognise: Callable[[Path], object]
    """Whether MUMU wrote the members that this folder holds, judged by their content."""
    members: tuple[str, ...] = ("*",)
    """Patterns of all that may be written or removed. The default wants a new folder, or one of this kind."""

    def existing(self, path: Path) -> list[Path]:
        found = {member for pattern in self.members for member in path.glob(pattern)}
        return sorted(each for each in found if not (is_litter(each.name) or each.name.startswith(".")))

    def foreign(self, path: Path) -> list[str]:
        with suppress(*_NOT_OURS):
            if self.recognise(path):
                return []
        return [member.relative_to(path).as_posix() for member in self.existing(path)]


Kind = FileKind | FolderKind | SharedFolderKind


def _files_of(folder: Path) -> Iterator[str]:
    return walk_files(folder, skip=is_litter, follow_links=False)


def check_output(out: Path | str, kind: Kind, inputs: Inputs = ()) -> None:
    """Raise MumuError unless writing `out` loses nothing but an earlier output of this kind."""
    path = Path(out).resolve()
    replaced = kind.existing(path) if isinstance(kind, SharedFolderKind) else [path]
    for source in filter(None, inputs):
        if any(Path(source).resolve().is_relative_to(each) for each in replaced):
            raise MumuError(f"Writing {out} would replace {source}, which is an input. Name another place.")
    for file in filter(Path.is_file, path.parents):
        raise MumuError(f"{file} is a file, so {path.name} cannot be written into it. Name another place.")
    if not path.exists():
        return
    if path.is_dir() == isinstance(kind, FileKind):
        found, wanted = ("a folder", "file") if path.is_dir() else ("a file", "folder")
        raise MumuError(f"{out} is {found}. Name a {wanted} for the {kind.name}.")
    if foreign := kind.foreign(path):
        what = f"holds {listed(foreign)}, which" if path.is_dir() else "already exists, and is a file that"
        raise MumuError(
            f"{out} {what} MUMU did not write as its {kind.name}. "
            "Nothing was changed. Name another place, or move that away."
        )


@dataclass(frozen=True)
class Output:
    """An output that has passed the check, and that no other process can write meanwhile."""

    path: Path
    kind: Kind

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """Yield a scratch file or folder, which becomes the output when the block ends without an error."""
        if isinstance(self.kind, FileKind):
            with atomic_file(self.path) as scratch:
                yield scratch
                check_output(self.path, self.kind)
        else:
            with scratch_folder(self.path) as scratch:
                yield scratch
                self.publish(scratch)

    def publish(self, finished: Path) -> None:
        """Make a finished folder the output."""
        assert isinstance(self.kind, FolderKind)
        inventory = {"kind": self.kind.name, "files": list(_files_of(finished))}
        (finished / INVENTORY_FILE).write_text(json.dumps(inventory, indent=0) + "\n", encoding="utf-8")
        check_output(self.path, self.kind)  # The user may have added a file during the work.
        swap_folder(finished, self.path)

    @property
    def work_folder(self) -> Path:
        """For work that can be resumed. It outlives a failure, and goes when the claim ends well."""
        return self.path.with_name(f".{self.path.name}.unfinished")


@contextmanager
def claim_output(out: Path | str, kind: Kind, inputs: Inputs = ()) -> Iterator[Output]:
    """Check `out`, lock it, and remove what killed runs left. Enter this before any work."""
    output, inputs = Output(Path(out).resolve(), kind), list(inputs)
    path, shared = output.path, isinstance(kind, SharedFolderKind)
    lock_file = path / LOCK_SUFFIX if shared else path.with_name(f".{path.name}{LOCK_SUFFIX}")
    check_output(out, kind, inputs)
    with storage_faults(path), locked(lock_file, out):
        _remove_leftovers(lock_file, "*" if shared else glob.escape(path.name))
        yield output
        if not shared:
            remove(output.work_folder)


@contextmanager
def write_output(out: Path | str, kind: FileKind | FolderKind, inputs: Inputs = ()) -> Iterator[Path]:
    """Claim `out`, and yield the scratch file or folder that replaces it when the block ends well."""
    with claim_output(out, kind, inputs) as output, output.replacing() as scratch:
        yield scratch


def _remove_leftovers(held_lock: Path, own_name: str) -> None:
    """Remove the scratch files of killed writers, which are those whose lock no process holds."""
    folder = held_lock.parent
    for scratch in list(folder.glob(f".*{PARTIAL_SUFFIX}")):
        lock_file = scratch.with_name(re.sub(r"\.\w+\.partial$", LOCK_SUFFIX, scratch.name))
        with suppress(BusyError, OSError):
            if lock_file != held_lock and lock_file.exists():
                with locked(lock_file, scratch, wait_s=0):
                    remove(scratch)
            elif scratch.match(f".{own_name}{PARTIAL_SUFFIX}"):
                remove(scratch)


def ignore_in_git(folder: Path) -> None:
    """Keep a folder of secrets out of any repository around it."""
    with suppress(FileExistsError), (folder / ".gitignore").open("x", encoding="utf-8") as file:
        file.write("# This folder holds secrets.\n*\n")


def json_has(path: Path, *keys: str) -> bool:
    """Whether a file is a JSON object with all these keys. A kind's test can be made of this."""
    return json.loads(path.read_bytes()).keys() >= set(keys)


def head_has(path: Path, *marks: str) -> bool:
    """Whether all these texts stand in the first 64 KB of a file. A kind's test can be made of this."""
    with path.open("rb") as file:
        head = file.read(1 << 16)
    return all(mark.encode() in head for mark in marks)
