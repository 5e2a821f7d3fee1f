"""Timing a process tree, and printing the figures."""

import os
import resource
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from mumu.console import say_table

_SAMPLE_EVERY_S = 0.05


@dataclass(frozen=True)
class Measurement:
    wall_s: float
    cpu_s: float
    peak_gb: float
    stdout: str


def measure_process(command: Sequence[object], env: Mapping[str, str] | None = None) -> Measurement:
    """Run a command to its end. Memory is the most that it and its children held together."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    start = time.perf_counter()
    peak = 0
    with tempfile.TemporaryFile("w+") as stdout:
        process = psutil.Popen(list(map(str, command)), stdout=stdout, env={**os.environ, **(env or {})})
        status = None
        while status is None:
            with suppress(psutil.Error):
                members = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in members))
            with suppress(psutil.TimeoutExpired):
                status = process.wait(_SAMPLE_EVERY_S)
        wall_s = time.perf_counter() - start
        stdout.seek(0)
        printed = stdout.read()
    if status:
        raise subprocess.CalledProcessError(status, list(map(str, command)), printed)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return Measurement(wall_s, cpu_s, peak / 2**30, printed)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    say_table(header, ([f"{cell:.2f}" if isinstance(cell, float) else cell for cell in row] for row in rows))
