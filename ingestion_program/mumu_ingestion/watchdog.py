"""Measures a process tree from outside, where its code cannot reach the figures."""

import contextlib
import math
import os
import signal
import sys
import time
from pathlib import Path

import psutil

GB = 2**30
SAMPLE_SECONDS = 0.1
_GONE = (psutil.Error, OSError)
# These belong to the sandbox, to Python or to torch, and end with the process that started them.
_HELPERS = ("multiprocessing.resource_tracker", "multiprocessing.forkserver", "torch_shm_manager")
_COMPILER = "compile_worker"
# Reading proportional sizes is slow, so it waits until the tree may have grown by this factor.
_GROWTH = 1.01


def _own_peak(process: psutil.Process) -> int:
    """The peak as the kernel kept it, which no spike between two samples escapes."""
    if sys.platform == "linux":
        for line in Path(f"/proc/{process.pid}/status").read_bytes().splitlines():
            if line.startswith(b"VmHWM:"):
                return int(line.split()[1]) * 1024
    return getattr(process.memory_info(), "peak_wset", 0)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except _GONE:
        return False


class ProcessTree:
    def __init__(self, pid: int) -> None:
        self.peak_bytes = 0
        self._root = psutil.Process(pid)
        self._seen = {self._root}
        self._scanned_at = -math.inf
        self._own: set[psutil.Process] = {self._root}

    def mark_started(self) -> None:
        """Take the present processes as ours: the sandbox, a launcher and the worker."""
        self._own = set(self._members())

    def _members(self, max_age: float = 0) -> list[psutil.Process]:
        """Looking for new ones reads every process of the machine, which is too slow for each image."""
        if time.monotonic() - self._scanned_at >= max_age:
            self._scanned_at = time.monotonic()
            with contextlib.suppress(*_GONE):
                self._seen.update(self._root.children(recursive=True))
        self._seen = set(filter(_is_alive, self._seen))
        return list(self._seen)

    def sample(self) -> None:
        resident = {}
        members = self._members(SAMPLE_SECONDS)
        for process in members:
            with contextlib.suppress(*_GONE):
                resident[process] = process.memory_info().rss
                self.peak_bytes = max(self.peak_bytes, resident[process], _own_peak(process))
        if not self._own.issuperset(members) and sum(resident.values()) > _GROWTH * self.peak_bytes:
            self.peak_bytes = max(self.peak_bytes, sum(map(_share_of_memory, resident)))

    def cpu_seconds(self) -> tuple[float, float]:
        """The CPU time so far of the worker, and of the processes that the package started."""
        own = others = 0.0
        for process in self._members(SAMPLE_SECONDS):
            with contextlib.suppress(*_GONE):
                times = process.cpu_times()
                spent = times.user + times.system
                if process in self._own:
                    own += spent
                elif _COMPILER not in " ".join(process.cmdline()):
                    others += spent
                others += times.children_user + times.children_system
        return own, others

    def left_behind(self) -> list[str]:
        commands = []
        for process in set(self._members()) - self._own:
            with contextlib.suppress(*_GONE):
                commands.append(" ".join(process.cmdline()) or process.name())
        helpers = (*_HELPERS, _COMPILER)
        return sorted(command[:200] for command in commands if not any(name in command for name in helpers))

    def kill(self) -> None:
        members = self._members()
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(self._root.pid, signal.SIGKILL)
        for process in members:
            with contextlib.suppress(*_GONE):
                process.kill()


def _share_of_memory(process: psutil.Process) -> int:
    """Pages that forked processes share count once in the sum."""
    try:
        memory = process.memory_full_info()
    except _GONE:
        return 0
    return getattr(memory, "pss", memory.uss)
