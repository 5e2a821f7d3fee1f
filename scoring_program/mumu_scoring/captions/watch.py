"""Stages that run side by side, under one deadline, and stop together."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from typing import TypeVar

from mumu_scoring.common.errors import OrganizerError
from mumu_scoring.common.progress import Progress, no_progress

T = TypeVar("T")


class _StoppedError(Exception):
    """Ends a stage after another one has failed."""


@dataclass
class Watch:
    """Carries a stage's progress, deadline and stop signal. `deadline` is a time.monotonic() value."""

    deadline: float | None = None
    progress: Progress = no_progress
    _stopped: threading.Event = field(default_factory=threading.Event)
    _reporting: threading.Lock = field(default_factory=threading.Lock)

    def check(self, stage: str) -> None:
        if self._stopped.is_set():
            raise _StoppedError
        if self.deadline is not None and time.monotonic() > self.deadline:
            raise OrganizerError(
                f"{stage} did not finish before the deadline. "
                "Allow more time, or give the machine more cores."
            )

    def report(self, stage: str, done: int, total: int) -> None:
        self.check(stage)
        with self._reporting:
            self.progress(stage, done, total)

    def run_together(self, stages: Mapping[str, Callable[[], T]]) -> dict[str, T]:
        """Run each stage in a thread. The first fault stops the others and is raised."""
        with ThreadPoolExecutor(max(len(stages), 1), thread_name_prefix="captions") as pool:
            futures = {name: pool.submit(stage) for name, stage in stages.items()}
            try:
                for future in as_completed(futures.values()):
                    future.result()
            except BaseException:
                self._stopped.set()
                raise
        return {name: future.result() for name, future in futures.items()}
