"""Extra runs that show where a predictor's answers come from. The judge draws the conclusions."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mumu_ingestion.copies import lossless_copies, renamed_copy
from mumu_ingestion.driver import Driver, Halted, Outcome, was_stopped
from mumu_ingestion.errors import PredictorError
from mumu_ingestion.profiling import TRACING_SLOWDOWN, Progress, inspect_model
from mumu_ingestion.session import Session

_SCRAMBLED_IMAGES = 6
_MAX_STOPS = 3


@dataclass
class Probes:
    outcomes: dict[str, dict[str, Outcome]] = field(default_factory=dict)
    """For each image, what came of each kind of run."""
    model: dict[str, Any] | None = None
    error: dict[str, str] | None = None

    def add(self, image_id: str, kind: str, outcome: Outcome) -> None:
        self.outcomes.setdefault(image_id, {})[kind] = outcome

    def run(self, driver: Driver, images: Mapping[str, Path], scratch: Path, progress: Progress) -> None:
        try:
            self._run_copies(driver, images, scratch, progress)
            self._inspect(driver, images, progress)
        except Halted as halted:
            self.error = halted.error.as_record()
        except PredictorError as error:
            self.error = error.as_record()
        driver.finish()

    def _run_copies(
        self, driver: Driver, images: Mapping[str, Path], scratch: Path, progress: Progress
    ) -> None:
        stops = 0
        # In another order than the first run, so that answers that depend on their place differ.
        for done, (image_id, image) in enumerate(reversed(list(images.items())), start=1):
            recoded, altered = lossless_copies(image, scratch)
            # The altered copy comes first, before a cache could hold an answer for anything like it.
            copies = {"altered": altered, "recoded": recoded, "renamed": renamed_copy(image, scratch)}
            for kind, path in {**copies, "repeated": image}.items():
                outcome = driver.answer(path)
                self.add(image_id, kind, outcome)
                stops += was_stopped(outcome)
                if stops >= _MAX_STOPS:
                    raise PredictorError(**outcome["error"])
            progress("Running copies", done, len(images))

    def _inspect(self, driver: Driver, images: Mapping[str, Path], progress: Progress) -> None:
        progress("Counting operators", 0, 1)
        self.model = inspect_model(driver, list(images.values()))
        progress("Counting operators", 1, 1)
        for image_id, answer in zip(images, self.model.pop("answers", ()), strict=False):
            self.add(image_id, "traced", {"answer": answer})
        scrambled = list(images)[:_SCRAMBLED_IMAGES] if self.model.get("predict_macs") else []
        for done, image_id in enumerate(scrambled, start=1):
            outcome = driver.answer(images[image_id], _predict_scrambled)
            self.add(image_id, "scrambled", outcome)
            progress("Running with scrambled layers", done, len(scrambled))
            if was_stopped(outcome):
                break

    def run_with_predictions(self, driver: Driver, images: Mapping[str, Path], scratch: Path) -> None:
        """Predict once more, after the caller has put predictions.json back."""
        with contextlib.suppress(Halted):
            for image_id, image in images.items():
                outcome = driver.answer(image)
                self.add(image_id, "with_predictions", outcome)
                if was_stopped(outcome):
                    break
                self.add(image_id, "renamed_with_predictions", driver.answer(renamed_copy(image, scratch)))
        driver.finish()


def _predict_scrambled(session: Session, image: Path) -> Any:
    timeout = session.limits.image_seconds * TRACING_SLOWDOWN
    return session.ask("predict_scrambled", timeout, image=str(image))
