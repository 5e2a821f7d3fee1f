"""One child process with a loaded predictor, under a time limit and a memory cap."""

import contextlib
import json
import math
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from mumu_ingestion.child.worker import REPLY_MARK
from mumu_ingestion.errors import PredictorError, RunError
from mumu_ingestion.watchdog import GB, SAMPLE_SECONDS, ProcessTree

BOOT_SCRIPT = Path(__file__).resolve().parent / "child" / "boot.py"
_START_SECONDS = 120
_FINISH_SECONDS = 10
_MAX_REPLY_BYTES = 4 * 2**20
_DEADLINE = "The deadline of the run passed."
_KEPT_OUTPUT = 256 * 2**10


@dataclass(frozen=True)
class Launch:
    """How to start a worker."""

    command: Sequence[str]
    environment: Mapping[str, str]


@dataclass(frozen=True)
class TimeAndMemoryLimits:
    load_seconds: float = math.inf
    image_seconds: float = math.inf
    memory_gb: float = math.inf
    ends_at: float = math.inf
    """The deadline of the whole run, on the clock of time.monotonic()."""


@dataclass
class Output:
    """What a package printed. Only the start and the end are kept, however much it is."""

    size: int = 0
    head: bytearray = field(default_factory=bytearray)
    tail: bytearray = field(default_factory=bytearray)

    def add(self, chunk: bytes) -> None:
        room = _KEPT_OUTPUT - len(self.head)
        self.size += len(chunk)
        self.head += chunk[:room]
        self.tail += chunk[room:]
        del self.tail[:-_KEPT_OUTPUT]

    def text(self) -> str:
        dropped = self.size - len(self.head) - len(self.tail)
        gap = f"\n[{dropped:,} bytes left out]\n".encode() if dropped else b""
        return (self.head + gap + self.tail).decode(errors="replace")


class Session:
    def __init__(self, launch: Launch, limits: TimeAndMemoryLimits, output: Output) -> None:
        self.limits = limits
        self.cuda_peak_bytes = 0
        self.seconds = 0.0
        """How long the last request took."""
        self.is_open = True
        self._output = output
        self._replies: queue.Queue[bytes | None] = queue.Queue(maxsize=4)
        pipe = subprocess.PIPE
        try:
            self._process = subprocess.Popen(
                launch.command,
                env=launch.environment,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                start_new_session=True,
            )
        except OSError as error:
            raise RunError(f"Cannot start {launch.command[0]}: {error.strerror}.") from error
        self.tree = ProcessTree(self._process.pid)
        self._readers = [
            threading.Thread(target=self._read_replies, args=(self._process.stdout,), daemon=True),
            threading.Thread(target=self._read_output, args=(self._process.stderr,), daemon=True),
        ]
        for reader in self._readers:
            reader.start()

    def load(self, package: Path, predictor: str | None) -> str:
        """Construct the predictor, and return its class's name."""
        self.ask("ping", _START_SECONDS)
        self.tree.mark_started()
        return str(self.ask("load", self.limits.load_seconds, package=str(package), predictor=predictor))

    def predict(self, image: Path) -> Any:
        return self.ask("predict", self.limits.image_seconds, image=str(image))

    def ask(self, action: str, timeout: float, **arguments: Any) -> Any:
        """Make a request. After any failure but an exception in the package, the session is closed."""
        assert self._process.stdin is not None
        started = time.monotonic()
        if started > self.limits.ends_at and action != "finish":
            self.close()
            raise PredictorError("deadline", _DEADLINE)
        with contextlib.suppress(OSError):  # The wait below finds out how the process ended.
            self._process.stdin.write(json.dumps({"do": action, **arguments}).encode() + b"\n")
            self._process.stdin.flush()
        try:
            line = self._wait(started, timeout)
            self.seconds = time.monotonic() - started
            reply = self._parse(line)
            self._check_memory()
        except BaseException:
            self.close()
            raise
        if "error" in reply:
            raise PredictorError("exception", *reply["error"])
        return reply.get("value")

    def finish(self) -> list[str]:
        """End in good order, and name the processes that the package left running."""
        try:
            if self.is_open:
                with contextlib.suppress(PredictorError):
                    self.ask("finish", _FINISH_SECONDS)
            if self.is_open and self.tree.left_behind():
                time.sleep(0.5)  # They may be on their way out.
            return self.tree.left_behind() if self.is_open else []
        finally:
            self.close()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.tree.kill()
            self._process.wait()
            with contextlib.suppress(OSError):
                assert self._process.stdin is not None
                self._process.stdin.close()
            for reader in self._readers:
                reader.join(2)

    def _wait(self, started: float, timeout: float) -> bytes:
        while True:
            with contextlib.suppress(queue.Empty):
                line = self._replies.get(timeout=SAMPLE_SECONDS)
                if line is None:
                    raise self._death()
                return line
            self._check_memory()
            if self._process.poll() is not None and self._replies.empty():
                raise self._death()
            if time.monotonic() > self.limits.ends_at:
                raise PredictorError("deadline", _DEADLINE)
            if time.monotonic() - started > timeout:
                raise PredictorError("timeout", f"There was no answer within {timeout:g} s.")

    def _parse(self, line: bytes) -> dict[str, Any]:
        if not line.endswith(b"\n"):
            raise PredictorError("oversized", f"The answer is larger than {_MAX_REPLY_BYTES >> 20} MB.")
        try:
            # NaN stays as text, so that it can be stored, and is then refused as no number.
            reply = json.loads(line[len(REPLY_MARK) :], parse_constant=str)
            self.cuda_peak_bytes = max(self.cuda_peak_bytes, int(reply["cuda_bytes"]))
            self.tree.peak_bytes = max(self.tree.peak_bytes, int(reply["own_bytes"]))
            if "error" in reply:
                reply["error"] = str(reply["error"]["message"]), str(reply["error"]["where"])
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise PredictorError("died", "The package wrote into the runner's channel.") from error
        return reply

    def _check_memory(self) -> None:
        self.tree.sample()
        if self.tree.peak_bytes > self.limits.memory_gb * GB:
            reached = self.tree.peak_bytes / GB
            cap = self.limits.memory_gb
            raise PredictorError("memory", f"Memory reached {reached:.2f} GB, past the cap of {cap:g} GB.")

    def _death(self) -> PredictorError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self.close()
        status = self._process.returncode
        last_words = self._output.text()[-1000:].strip()
        # A sandbox reports a signal as a shell does.
        number = -status if status < 0 else status - 128
        if number in set(signal.Signals):
            name = signal.Signals(number).name
            kind = "killed" if name in ("SIGKILL", "SIGTERM", "SIGILL") else "died"
            return PredictorError(kind, f"The process was ended by {name}.", last_words)
        return PredictorError("died", f"The process ended with status {status}.", last_words)

    def _read_replies(self, stream: IO[bytes]) -> None:
        with stream, contextlib.suppress(queue.Full):
            while line := stream.readline(_MAX_REPLY_BYTES):
                if line.startswith(REPLY_MARK):
                    self._replies.put_nowait(line)
            self._replies.put_nowait(None)

    def _read_output(self, stream: Any) -> None:
        with stream:
            while chunk := stream.read1(2**16):
                self._output.add(chunk)
