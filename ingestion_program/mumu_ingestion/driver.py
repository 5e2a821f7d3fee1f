"""Keeps a predictor running: hands it one image at a time, and starts it again after it was stopped."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mumu_ingestion.errors import PredictorError
from mumu_ingestion.session import Launch, Output, Session, TimeAndMemoryLimits

Outcome = dict[str, Any]
"""Holds `answer` and `seconds`, or `error`."""


class Halted(Exception):
    """The predictor could not be loaded, or the deadline passed."""

    def __init__(self, error: PredictorError) -> None:
        super().__init__(error.message)
        self.error = error


class Driver:
    def __init__(
        self,
        launch: Callable[[], Launch],
        package: Path,
        inbox: Path,
        limits: TimeAndMemoryLimits,
        predictor: str | None,
    ) -> None:
        self.output = Output()
        self.left_behind: set[str] = set()
        self.class_name: str | None = None
        self.latest: Session | None = None
        self._launch, self._package, self._inbox = launch, package, inbox
        self._limits, self._predictor = limits, predictor
        inbox.mkdir(exist_ok=True)

    def session(self) -> Session:
        if self.latest is None or not self.latest.is_open:
            self.latest = Session(self._launch(), self._limits, self.output)
            try:
                self.class_name = self.latest.load(self._package, self._predictor)[:200]
            except PredictorError as error:
                self.latest.close()
                raise Halted(error) from error
        return self.latest

    @contextmanager
    def offered(self, image: Path) -> Iterator[Path]:
        """Put a copy of an image where the predictor can see it."""
        copy = self._inbox / image.name
        shutil.copyfile(image, copy)
        try:
            yield copy
        finally:
            copy.unlink(missing_ok=True)

    def answer(self, image: Path, request: Callable[[Session, Path], Any] = Session.predict) -> Outcome:
        session = self.session()
        with self.offered(image) as copy:
            try:
                return {"answer": request(session, copy), "seconds": session.seconds}
            except PredictorError as error:
                if error.kind == "deadline":
                    raise Halted(error) from error
                return {"error": error.as_record()}

    def finish(self) -> None:
        """End the present process in good order. The next request starts a fresh one."""
        if self.latest is not None:
            self.left_behind.update(self.latest.finish())

    def close(self) -> None:
        if self.latest is not None:
            self.latest.close()


def was_stopped(outcome: Outcome) -> bool:
    """Whether the process had to go, which costs a timeout or a new load each time."""
    return "error" in outcome and outcome["error"]["kind"] != "exception"
