"""Runs Java as a child process, with a timeout, and without showing output that may quote captions."""

import contextlib
import os
import queue
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from mumu_scoring.captions.watch import Watch
from mumu_scoring.common.errors import OrganizerError

HOW_TO_INSTALL = "Install Java 17 or newer (Debian and Ubuntu: apt install default-jdk-headless)"
BRIEF_RUN = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")

_DEFAULT_PATIENCE_S = 300.0
_POLL_S = 0.1
_OUT_OF_MEMORY_STATUS = 3
# The JVM writes its own notices to standard output too, so drivers mark their answers.
_ANSWER_MARK = b"= "
_OPTIONS = (
    # Lower-casing follows the locale, and Turkish has another "i".
    "-Duser.language=en",
    "-Duser.country=US",
    "-Dfile.encoding=UTF-8",
    "-XX:+IgnoreUnrecognizedVMOptions",
    "-XX:+ExitOnOutOfMemoryError",
    "-XX:-UsePerfData",
    # A crash report or a core dump could hold hidden references.
    "-XX:+SuppressFatalErrorMessage",
    "-XX:-CreateCoredumpOnCrash",
)


def find_java() -> str:
    """The program that `MUMU_JAVA` names, or else `java` on the PATH."""
    chosen = os.environ.get("MUMU_JAVA")
    if found := shutil.which(chosen or "java"):
        return str(Path(found).absolute())
    if chosen:
        raise OrganizerError(f"MUMU_JAVA names {chosen}, which is not a program. Point it at bin/java.")
    raise OrganizerError(
        f"CIDEr and SPICE need Java, and there is no `java` on the PATH. {HOW_TO_INSTALL}, "
        "or name the program in MUMU_JAVA."
    )


def java_command(*arguments: str | Path) -> list[str]:
    return [find_java(), *_OPTIONS, *map(str, arguments)]


def class_path(entries: Iterable[Path]) -> str:
    return os.pathsep.join(str(entry.absolute()) for entry in entries)


def run_java(
    command: Sequence[str], watch: Watch, stage: str, *, folder: Path | None = None, patient: bool = False
) -> tuple[int, str]:
    """Run a command to its end. Returns its exit status and everything that it printed."""
    with _started(command, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, folder=folder) as process:
        output = b"".join(_lines_of(process, watch, stage, float("inf") if patient else _patience()))
        return _exit_status(process), output.decode(errors="replace")


def ask_java(
    command: Sequence[str], requests: Sequence[bytes], watch: Watch, stage: str
) -> Generator[bytes, None, None]:
    """Send a driver one line for each request, and yield its answers in the same order."""
    if not requests:
        return
    answered = 0
    with _started(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        threading.Thread(target=_feed, args=(process.stdin, requests), daemon=True).start()
        for line in _lines_of(process, watch, stage, _patience()):
            if line.startswith(_ANSWER_MARK) and line.endswith(b"\n"):
                yield line[len(_ANSWER_MARK) : -1]
                answered += 1
                if answered == len(requests):
                    return
        status = _exit_status(process)
    # Without requests Java has no secret to tell, so what it prints then may be shown.
    refused_to_start = answered == 0 and 0 <= status < 128
    raise java_failure(stage, status, run_java(command, watch, stage)[1] if refused_to_start else "")


def java_failure(stage: str, status: int, public_output: str = "") -> OrganizerError:
    if status == _OUT_OF_MEMORY_STATUS:
        return OrganizerError(f"{stage}: Java ran out of memory. Give the machine more memory.")
    if status < 0 or status > 128:
        return OrganizerError(
            f"{stage}: Java was killed by signal {-status if status < 0 else status - 128}. "
            "Check that the machine has enough memory, and run this again."
        )
    said = " ".join(public_output.split())[:400]
    return OrganizerError(
        f"{stage}: Java stopped early with exit status {status}{f' ({said})' if said else ''}. "
        "Check that `java -version` shows 17 or newer, and run `mumu setup`."
    )


def _patience() -> float:
    setting = os.environ.get("MUMU_JAVA_TIMEOUT") or _DEFAULT_PATIENCE_S
    with contextlib.suppress(ValueError):
        if float(setting) > 0:
            return float(setting)
    raise OrganizerError(f"MUMU_JAVA_TIMEOUT is {setting!r}. Set it to a number of seconds above 0.")


@contextlib.contextmanager
def _started(
    command: Sequence[str], *, stdin: int, stderr: int, folder: Path | None = None
) -> Iterator["subprocess.Popen[bytes]"]:
    # In the C locale, Java cannot open a path that is not ASCII.
    environment = {**os.environ, "LC_ALL": "C.UTF-8"}
    try:
        process = subprocess.Popen(
            command, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr, env=environment, cwd=folder
        )
    except OSError as error:
        raise OrganizerError(f"Cannot start {command[0]}: {error.strerror}. {HOW_TO_INSTALL}.") from error
    try:
        yield process
    finally:
        if process.poll() is None:
            _kill_tree(process)


def _kill_tree(process: "subprocess.Popen[bytes]") -> None:
    """Kill a process and its children: `java` is often a script that starts the JVM."""
    import psutil

    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
    process.kill()
    process.wait()


def _exit_status(process: "subprocess.Popen[bytes]") -> int:
    try:
        return process.wait(timeout=30)
    except subprocess.TimeoutExpired:
        return -signal.SIGTERM


def _feed(pipe: IO[bytes], requests: Sequence[bytes]) -> None:
    # A broken pipe means that Java has died, which the reading side reports.
    with contextlib.suppress(OSError), pipe:
        pipe.writelines(request + b"\n" for request in requests)


def _lines_of(
    process: "subprocess.Popen[bytes]", watch: Watch, stage: str, patience: float
) -> Iterator[bytes]:
    lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def collect(pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                lines.put(line)
        lines.put(None)

    threading.Thread(target=collect, args=(process.stdout,), daemon=True).start()
    last_heard = time.monotonic()
    while True:
        watch.check(stage)
        try:
            line = lines.get(timeout=_POLL_S)
        except queue.Empty:
            if time.monotonic() - last_heard > patience:
                raise OrganizerError(
                    f"{stage}: Java gave no answer for {patience:g} seconds and was stopped. Run this again; "
                    "on a very slow machine, allow more seconds in MUMU_JAVA_TIMEOUT."
                ) from None
            continue
        if line is None:
            return
        yield line
        last_heard = time.monotonic()
