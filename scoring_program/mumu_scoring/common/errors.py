"""Errors whose message is meant for the user. The command line prints them without a traceback."""

import errno
import importlib
import os
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

NOT_TO_BLAME = "The submission is not to blame."
REPORT_BUG = "Please report this as a bug."

_MAX_NAMED = 20
_NO_HOST_MEMORY = "This machine ran out of memory."
_NO_GPU_MEMORY = "The GPU ran out of memory. Lower the batch size, or free the GPU."
_FREE_SPACE = "Free some space, or write to another disk."
_STORAGE_ADVICE = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EFBIG: "The file system or `ulimit -f` allows no file of this size.",
}


class MumuError(Exception):
    """A wrong call, or input that cannot be used. The message names the cause and the way out."""

    exit_status = 2


class OrganizerError(MumuError):
    """Scoring failed for a reason that the submission has no part in: no Java, a damaged reference."""


class SubmissionError(MumuError):
    """The submission is at fault."""

    exit_status = 1


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MumuError(
            f"This needs the package {error.name}. Install it with: pip install 'mumu[{extra}]'"
        ) from error


def listed(names: Iterable[object]) -> str:
    """Names for a message: the first twenty, and a count of the rest."""
    every = [str(name) for name in names]
    rest = len(every) - _MAX_NAMED
    return ", ".join(every[:_MAX_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")


def machine_fault(error: BaseException | None) -> str | None:
    """The cause in one line, if `error` or one behind it says that disk space or memory ran out."""
    while error is not None:
        if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
            return _NO_HOST_MEMORY
        if type(error).__name__ == "OutOfMemoryError":  # torch's, which this package must not import
            return _NO_GPU_MEMORY
        for number, advice in _STORAGE_ADVICE.items():
            # Libraries in Rust and C++ raise errors of their own, which quote the system's words.
            if getattr(error, "errno", None) == number or os.strerror(number) in str(error):
                return f"{os.strerror(number)}. {advice}"
        error = error.__cause__ or error.__context__
    return None


def explain_fault(error: BaseException) -> str:
    """Any error in one line. An unforeseen one's own text can quote a secret label, so it is left out."""
    if isinstance(error, MumuError | ImportError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror + (f": {error.filename}" if error.filename else ".")
    frames = traceback.extract_tb(error.__traceback__)[-4:]
    places = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    return machine_fault(error) or f"MUMU failed with {type(error).__name__} at {places}. {REPORT_BUG}"


@contextmanager
def storage_faults(path: Path, unfinished: Path | None = None) -> Iterator[None]:
    """Turn a full disk, a limit on file size or a lack of memory into a MumuError."""
    try:
        yield
    except MumuError:
        raise
    except Exception as error:
        cause = machine_fault(error) or (unfinished and _fault_of_appending(unfinished))
        if not cause:
            raise
        is_memory = cause in (_NO_HOST_MEMORY, _NO_GPU_MEMORY)
        cause = cause.replace(_FREE_SPACE, storage_advice(path, _FREE_SPACE))
        raise MumuError(cause if is_memory else f"Cannot write {path}: {cause}") from error


def storage_advice(path: Path, outside_cache: str = "Name another place.") -> str:
    """What to do when `path` cannot be written."""
    from mumu_scoring.common.project_files import cache_folder

    with suppress(ImportError):  # The starting kit runs without platformdirs.
        if path.resolve().is_relative_to(cache_folder().resolve()):
            return (
                f"That is MUMU's cache. Make room in {cache_folder()}, or set MUMU_CACHE to another folder."
            )
    return outside_cache


def _fault_of_appending(path: Path) -> str | None:
    """Find out why a write failed by appending to the file, since torch.save hides the cause."""
    try:
        with path.open("ab") as file:
            file.write(bytes(1 << 16))
    except OSError as error:
        return machine_fault(error)
    return None
