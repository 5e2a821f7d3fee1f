"""Compiling our Java drivers on first use, into the cache."""

import atexit
import hashlib
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from mumu_scoring.captions.java import BRIEF_RUN, class_path, java_command, java_failure, run_java
from mumu_scoring.captions.watch import Watch
from mumu_scoring.common.atomic import scratch_folder
from mumu_scoring.common.cache import cache_entry
from mumu_scoring.common.errors import MumuError, OrganizerError
from mumu_scoring.common.project_files import cache_folder

_SOURCES = Path(__file__).with_name("drivers")
_STAGE = "Compiling the Java driver"
_CHECKSUM_FILE = "classes.sha256"
# Debian's and Ubuntu's JRE packages have the compiler as a module, though they have no `javac` program.
_JAVAC = ("--module", "jdk.compiler/com.sun.tools.javac.Main")
# Classes for an old release run on every Java that shares the cache.
_JAVAC_OPTIONS = ("-source", "11", "-target", "11", "-encoding", "UTF-8", "-proc:none", "-nowarn")


class NoCompilerError(OrganizerError):
    """This Java can run classes but not compile them."""


def compiled_driver(
    pattern: str, jars: Sequence[Path], watch: Watch, resources: Mapping[str, bytes] | None = None
) -> Path:
    """The folder with the classes of the sources that `pattern` matches, and the files in `resources`."""
    sources = sorted(_SOURCES.glob(pattern))
    resources = resources or {}
    name = hashlib.sha256(repr((_digest(sources), sorted(resources))).encode()).hexdigest()[:16]
    kept = cache_folder() / "drivers" / name
    if _is_whole(kept):
        return kept
    classes = _private_folder() / name
    if not _is_whole(classes):
        _compile(sources, jars, resources, classes, watch)
    _publish(classes, kept)
    return classes


def _compile(
    sources: Sequence[Path], jars: Sequence[Path], resources: Mapping[str, bytes], classes: Path, watch: Watch
) -> None:
    with tempfile.TemporaryDirectory(dir=classes.parent) as scratch:
        arguments = *_JAVAC_OPTIONS, "-cp", class_path(jars), "-d", scratch, *map(str, sources)
        status, output = run_java(java_command(*BRIEF_RUN, *_JAVAC, *arguments), watch, _STAGE)
        if status and "jdk.compiler not found" in output:
            raise NoCompilerError(
                "SPICE compiles a small driver once, and this Java has no compiler. Install a JDK "
                "(Debian and Ubuntu: apt install default-jdk-headless), or run `mumu setup` on a machine "
                f"that has one and copy its cache to {cache_folder()}."
            )
        if status or not _files(Path(scratch)):
            raise java_failure(_STAGE, status, output)
        for name, content in resources.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_bytes(content)
        (Path(scratch) / _CHECKSUM_FILE).write_text(_digest(_files(Path(scratch))))
        _publish(Path(scratch), classes)
    if not _is_whole(classes):
        raise OrganizerError(f"Cannot write to {classes.parent}. Free some space there, or set TMPDIR.")


def _publish(classes: Path, destination: Path) -> None:
    """Copy whole or not at all. The cache may be read-only, and another process may get there first."""
    with suppress(OSError, MumuError), cache_entry(destination), scratch_folder(destination) as scratch:
        shutil.copytree(classes, scratch, dirs_exist_ok=True)
        for path in (scratch, *scratch.rglob("*")):
            path.chmod(0o755 if path.is_dir() else 0o644)
        if destination.exists() and not _is_whole(destination):
            shutil.rmtree(destination)
        scratch.rename(destination)


@cache
def _private_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="mumu-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _is_whole(classes: Path) -> bool:
    try:
        return (classes / _CHECKSUM_FILE).read_bytes() == _digest(_files(classes)).encode()
    except OSError:
        return False


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.name != _CHECKSUM_FILE)


def _digest(paths: Sequence[Path]) -> str:
    return hashlib.sha256(b"".join(path.name.encode() + path.read_bytes() for path in paths)).hexdigest()
