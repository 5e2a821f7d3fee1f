"""Terminal output. Markup is off, so that users' text stays text."""

import io
import json
import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from mumu_scoring.common.progress import Progress

_TERMINAL_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 15


def printable(text: object) -> str:
    """Spell out the characters that a terminal would act on."""
    return _TERMINAL_CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))


def say(text: object = "") -> None:
    """Print a result on standard output."""
    sys.stdout.write(printable(text) + "\n")
    sys.stdout.flush()


def note(text: object) -> None:
    """Print a notice on standard error, which keeps --json output clean."""
    sys.stderr.write(printable(text) + "\n")


def say_json(value: Any) -> None:
    say(json.dumps(value, indent=2, allow_nan=False))


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(printable(name), overflow="fold") for name in header)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(
        table
    )


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def tolerate_any_text() -> None:
    """Spell out what the terminal's encoding lacks, instead of failing on a name such as "Ärzte"."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def show_notices() -> None:
    """Print what the project's packages log at INFO and above."""
    for package in ("mumu", "mumu_baseline", "mumu_data", "mumu_ingestion", "mumu_scoring", "mumu_tracks"):
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO)
        logger.handlers = [_NoticeHandler()]
        logger.propagate = False


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a progress callback: bars on a terminal, and an occasional line in a log."""
    if not sys.stderr.isatty():
        yield _progress_lines()
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    title = progress.TextColumn("{task.description}", markup=False)
    with progress.Progress(title, *columns, console=Console(stderr=True), redirect_stdout=False) as bars:
        tasks: dict[str, progress.TaskID] = {}

        def update(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(printable(stage))
            bars.update(tasks[stage], completed=done, total=total or None)

        yield update


def _progress_lines() -> Progress:
    last_line = time.monotonic()
    starts: dict[str, tuple[float, int]] = {}

    def update(stage: str, done: int, total: int) -> None:
        nonlocal last_line
        if stage not in starts or done <= starts[stage][1]:
            starts[stage] = time.monotonic(), done
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            (started, first), text = starts[stage], f"{stage}: {done:,}" + (f" of {total:,}" if total else "")
            if first < done < total:
                seconds = (last_line - started) / (done - first) * (total - done)
                text += f", {timedelta(seconds=round(seconds))} left"
            note(text)

    return update
