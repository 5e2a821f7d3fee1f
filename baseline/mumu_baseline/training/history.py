"""What a run has measured so far: kept for resuming, and shown in the log, TensorBoard and loss.png."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import msgspec
import numpy as np

from mumu_baseline.drawing import draw_prediction
from mumu_baseline.runs import TENSORBOARD_FOLDER, Validated
from mumu_baseline.runtime.images import UnreadableImageError
from mumu_scoring.common.atomic import atomic_file, write_json
from mumu_scoring.predictions import Prediction

_PLOTTED_POINTS = 150
_SECONDS_BETWEEN_LINES = 15


class History(msgspec.Struct):
    losses: list[dict[str, float]] = []
    """One entry a step, with the tasks that it had."""
    validations: list[Validated] = []

    @property
    def best(self) -> Validated | None:
        """Of equals the latest, which has learned the most."""
        return max(reversed(self.validations), key=lambda entry: entry.score, default=None)


class TensorBoardLogger:
    """TensorBoard logs. Steps that a killed run logged after its last checkpoint are hidden."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(folder / TENSORBOARD_FOLDER, purge_step=first_step)

    def log(self, group: str, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(f"{group}/{name}", value, step)

    def draw(self, group: str, examples: Sequence[tuple[Path, Prediction]], step: int) -> None:
        for number, (path, prediction) in enumerate(examples, start=1):
            with suppress(UnreadableImageError):  # Validation has named it.
                drawn = np.array(draw_prediction(path, prediction, side=480))
                self._writer.add_image(f"{group}/{number}", drawn, step, dataformats="HWC")
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def save_history(folder: Path, history: History, title: str) -> None:
    from matplotlib.figure import Figure

    write_json(folder / "history.json", {"format_version": 1, **msgspec.to_builtins(history)})
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    losses, scores = figure.subplots(1, 2)
    for name in dict.fromkeys(name for row in history.losses for name in row):
        points = np.array([(step, row[name]) for step, row in enumerate(history.losses, 1) if name in row])
        means = [part.mean(axis=0) for part in np.array_split(points, min(len(points), _PLOTTED_POINTS))]
        losses.plot(*np.transpose(means), label=name)
    for name in history.validations[-1].scores if history.validations else ():
        curve = [(entry.step, entry.scores[name]) for entry in history.validations if name in entry.scores]
        scores.plot(*zip(*curve, strict=True), marker="o", label=name)
    losses.set(xlabel="step", title="Training loss", ylim=(0, None))
    scores.set(xlabel="step", title="Held-out score", ylim=(0, None))
    for axes in (losses, scores):
        if axes.lines:
            axes.legend()
    with atomic_file(folder / "loss.png") as scratch:
        figure.savefig(scratch, format="png", dpi=110)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


class ProgressMeter:
    def __init__(self, done: int, steps: int, images_per_step: int) -> None:
        self._steps, self._images_per_step = steps, images_per_step
        self._first = self._last = done, time.monotonic()

    def line(self, losses: Sequence[dict[str, float]]) -> str | None:
        """Given every step's losses so far: the means since the last line, if it is time for another."""
        step, now = len(losses), time.monotonic()
        is_first = self._last == self._first
        if not (is_first or step == self._steps or now - self._last[1] >= _SECONDS_BETWEEN_LINES):
            return None
        recent = losses[self._last[0] :]
        names = dict.fromkeys(name for row in recent for name in row)
        means = ", ".join(f"{name} {fmean(row[name] for row in recent if name in row):.3f}" for name in names)
        speed = len(recent) * self._images_per_step / max(now - self._last[1], 1e-9)
        # From the start, so that the time of validations counts.
        left = (self._steps - step) * (now - self._first[1]) / (step - self._first[0])
        self._last = step, now
        return (
            f"Step {step:,} of {self._steps:,}, {speed:.1f} images/s, {duration(left)} left. Losses: {means}."
        )
