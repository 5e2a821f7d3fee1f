"""A phase's dates and caps, which Codabench does not enforce. The leaderboard and the ranking share this."""

from collections import Counter
from datetime import UTC, datetime
from typing import NamedTuple

from mumu.bundle.settings import PhaseSettings, platform_date


class Violation(NamedTuple):
    code: str
    text: str


class PhaseLimits:
    """Admits the uploads to one phase. Ask about each once, the earliest first."""

    def __init__(self, phase: PhaseSettings) -> None:
        self._phase = phase
        self._used = Counter[tuple[str, str]]()

    def admit(self, team: str, uploaded: datetime, *, finished: bool = True) -> Violation | None:
        """Why the upload does not count, or None. Only one that is admitted and finished uses up the caps."""
        phase, when = self._phase, uploaded.astimezone(UTC).replace(microsecond=0)
        came = f"It came at {platform_date(when)} UTC, and the phase"
        if when < phase.start:
            return Violation("early", f"{came} opened at {platform_date(phase.start)}.")
        if when > phase.end:
            return Violation("late", f"{came} closed at {platform_date(phase.end)}.")
        if finished:
            caps = {"in all": phase.max_submissions, f"on {when.date()}": phase.max_submissions_per_day}
            for span, cap in caps.items():
                if self._used[team, span] >= cap:
                    return Violation("over_cap", f"The team had used up its {cap} uploads {span}.")
            self._used.update((team, span) for span in caps)
        return None
