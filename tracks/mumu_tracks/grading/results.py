"""The result of grading one run."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

import msgspec

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.outputs import FileKind
from mumu_scoring.common.textfiles import read_json
from mumu_tracks.benchmarks.catalog import track_named
from mumu_tracks.context import Context

RESULT_FORMAT = 2
EXTRACTIONS = ("official", "strict")
Z_95 = NormalDist().inv_cdf(0.975)


class Mark(msgspec.Struct, frozen=True, omit_defaults=True):
    """How one question went."""

    id: str
    prediction: str | None
    """None if no answer could be read."""
    score: float
    chance: float
    failed: bool = False
    truncated: bool = False


class Tally(msgspec.Struct, frozen=True, kw_only=True):
    """Shares run from 0 to 1. They and `correct` are None for replies whose right answers are not known."""

    total: int
    correct: int | float | None
    """A question whose blanks are partly right adds a fraction."""
    unparsed: int
    errors: int
    """Failed requests. They have no answer to read, so `total` and `unparsed` count them too."""
    accuracy: float | None
    interval: tuple[float, float] | None
    """Wilson's 95% interval."""
    chance: float


class Result(Tally, frozen=True, kw_only=True):
    format_version: int = RESULT_FORMAT
    accuracy_of_answered: float | None
    """The accuracy with the failed requests left out."""
    truncated: int
    expected: int
    """How many questions a whole run has."""
    partial: bool
    samples: bool
    blanks_graded_by: str | None
    guess_seed: int | None
    extraction: str = "official"
    by_extraction: dict[str, Tally] = {}
    """The totals under each rule. A result of format 1 has none."""
    read_differently: int | None = None
    """The questions on which the official and the strict rules read different answers."""
    source: str
    context: Context
    graded_by_version: str
    notes: list[str]
    breakdowns: dict[str, dict[str, Tally]]
    marks: list[Mark] = []

    @property
    def title(self) -> str:
        label = self.context.variant.label
        return track_named(self.context.track).title + (f" ({label})" if label else "")

    def summary(self) -> dict[str, Any]:
        """Everything but the marks, as JSON values."""
        values = msgspec.to_builtins(msgspec.structs.replace(self, marks=[]))
        del values["marks"]
        return values

    def cautions(self) -> list[str]:
        """What a reader must know before quoting the score."""
        lines = []
        if self.samples:
            lines.append("SAMPLES: these questions ship with MUMU. This is no score on the benchmark.")
        if self.partial:
            lines.append(
                f"PARTIAL: {self.total - self.errors:,} of {self.expected:,} questions are answered."
            )
        if self.errors:
            rest = self.accuracy_of_answered
            without = f" Without them the accuracy is {rest:.2%}." if rest is not None else ""
            lines.append(
                f"FAILED REQUESTS: {self.errors:,}, counted as unparsed until they are retried.{without}"
            )
        if self.unparsed - self.errors > self.total / 2:
            lines.append("Most replies could not be read, so the score says little about what is known.")
        if self.truncated:
            lines.append(
                f"Replies cut off by the token limit (--max-tokens) or in thinking: {self.truncated:,}."
            )
        if self.guess_seed is not None:
            lines.append(f"Unparsed replies got a random guess (seed {self.guess_seed}).")
        return lines + self.notes

    def facts(self) -> dict[str, str]:
        """The context in words."""
        model, data, generation = self.context.model, self.context.data, self.context.generation
        facts = {
            "Model": model.name,
            "Backend": _listed(model.details, model.backend) if model.backend else "not recorded",
            "Data": "the rows in the file of answers",
            "Generation": _listed(msgspec.structs.asdict(generation)) if generation else "not recorded",
            "Extraction": self.extraction,
            "Blanks graded by": self.blanks_graded_by,
            "MUMU": _listed({"asked by": self.context.mumu_version, "graded by": self.graded_by_version}),
            "Answers": self.source,
        }
        if data:
            facts["Data"] = _listed({"revision": data.revision, "sha256": data.sha256[:12]}, data.source)
        return {name: text for name, text in facts.items() if text}

    def comparison(self) -> str | None:
        """The official and the strict extraction side by side."""
        if self.read_differently is None:
            return None
        scores = (
            f"{name.capitalize()} extraction: {totals.accuracy:.2%} ({round(totals.correct, 2):,} correct)."
            for name, totals in self.by_extraction.items()
            if totals.correct is not None
        )
        differing = (
            f"The two extractions read {self.read_differently:,} of {self.total:,} replies differently."
        )
        return " ".join([*scores, differing])


def check_extraction(name: str) -> None:
    if name not in EXTRACTIONS:
        raise MumuError(f'There is no extraction "{name}". Choose from: {", ".join(EXTRACTIONS)}.')


def _listed(values: dict[str, Any], first: str | None = None) -> str:
    pairs = (f"{name} {value}" for name, value in values.items() if value is not None)
    return ", ".join(filter(None, (first, *pairs)))


def wilson_interval(correct: float, total: int) -> tuple[float, float]:
    """Wilson's 95% interval. It is conservative for fractional scores, which vary less than 0 and 1 do."""
    weight = total + Z_95**2
    centre = (correct + Z_95**2 / 2) / weight
    half_width = Z_95 * math.sqrt(correct * (total - correct) / total + Z_95**2 / 4) / weight
    return (centre - half_width if correct else 0.0), (centre + half_width if correct < total else 1.0)


def tally(marks: Sequence[Mark], graded: bool = True) -> Tally:
    correct = math.fsum(mark.score for mark in marks)
    return Tally(
        total=len(marks),
        correct=(int(correct) if correct.is_integer() else correct) if graded else None,
        unparsed=sum(mark.prediction is None for mark in marks),
        errors=sum(mark.failed for mark in marks),
        accuracy=correct / len(marks) if graded else None,
        interval=wilson_interval(correct, len(marks)) if graded else None,
        chance=fmean(mark.chance for mark in marks),
    )


def _holds_results(path: Path) -> bool:
    values = read_json(path)
    return values.get("results", [values])[0].keys() >= {"graded_by_version", "breakdowns"}


SAVED_RESULT = FileKind("saved QA result", _holds_results)
