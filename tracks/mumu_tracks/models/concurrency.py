"""Putting many prompts to a model at once."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from mumu_scoring.common.errors import MumuError
from mumu_tracks.files.pictures import UnreadablePicture
from mumu_tracks.messages import Generation, Prompt, Reply, RequestFailed, ServerFailed
from mumu_tracks.models import Model

logger = logging.getLogger(__name__)

Label = TypeVar("Label")
_MIN_FAILURES_TO_STOP = 10


def ask_all(
    model: Model,
    prompts: Sequence[tuple[Label, Prompt]],
    generation: Generation,
    keep: Callable[[Label, Reply | Exception], None],
    *,
    answered_before: bool,
) -> None:
    """Ask every prompt, and hand each outcome to `keep` as it comes in, one at a time."""
    work = _Work(model, iter(prompts), generation, keep, answered_before)
    if model.workers == 1:
        work.do()
    else:
        _do_in_threads(work, min(model.workers, len(prompts)))
    if work.fault:
        raise work.fault


@dataclass
class _Work(Generic[Label]):
    model: Model
    waiting: Iterator[tuple[Label, Prompt]]
    generation: Generation
    keep: Callable[[Label, Reply | Exception], None]
    has_answered: bool
    stopped: bool = False
    fault: Exception | None = None
    _failures_in_a_row: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def do(self) -> None:
        try:
            while job := self._next():
                label, prompt = job
                try:
                    outcome: Reply | Exception = self.model.ask(prompt, self.generation)
                except (RequestFailed, UnreadablePicture) as failure:
                    outcome = failure
                with self._lock:
                    self.keep(label, outcome)
                    self._count(outcome)
        except Exception as fault:  # Raised again in the caller's thread, once the others have finished.
            self.stopped, self.fault = True, self.fault or fault

    def _next(self) -> tuple[Label, Prompt] | None:
        with self._lock:
            return None if self.stopped else next(self.waiting, None)

    def _count(self, outcome: Reply | Exception) -> None:
        if isinstance(outcome, Reply):
            self._failures_in_a_row, self.has_answered = 0, True
        # Once the model has answered, a stretch of questions that it refuses must not stop the run.
        elif isinstance(outcome, ServerFailed) or not self.has_answered:
            self._failures_in_a_row += 1
        if self._failures_in_a_row >= max(_MIN_FAILURES_TO_STOP, 2 * self.model.workers):
            raise MumuError(
                f"Stopped after {self._failures_in_a_row} failures in a row. The last: {outcome}\n"
                "  The answers so far are kept. Remove the cause and run the same command to resume."
            )


def _do_in_threads(work: _Work[Label], count: int) -> None:
    def do_and_signal(finished: threading.Event) -> None:
        try:
            work.do()
        finally:
            finished.set()

    # Events, because a join() that Ctrl-C interrupts takes its thread for finished.
    # Daemon threads, so that a second Ctrl-C does not have to wait for a slow server.
    finished = []
    try:
        for _ in range(count):
            event = threading.Event()
            threading.Thread(target=do_and_signal, args=(event,), daemon=True).start()
            finished.append(event)
        for event in finished:
            event.wait()
    except KeyboardInterrupt:
        work.stopped = True
        logger.info("Stopping after the requests under way. Press Ctrl-C again to drop them.")
        for event in finished:
            event.wait()
        raise
