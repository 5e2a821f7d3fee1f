"""The lines that say how training goes."""

import time
from collections.abc import Sequence
from statistics import fmean

_SECONDS_BETWEEN_LINES = 15


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


class Pace:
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
