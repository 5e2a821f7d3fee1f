"""The order of the uploads, and what decided it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, cmp_to_key

import msgspec

from mumu.ranking.entries import Entry
from mumu_scoring import ModelInfo, Rules
from mumu_scoring.metrics.totals import cost_scores
from mumu_scoring.scoring import DECIMALS

# The leaderboard's columns in competition.yaml. The first four are the challenge's rule.
ORDER = (
    ("final", "desc", None),
    ("peak_memory_gb", "asc", "lower peak memory"),
    ("parameters_m", "asc", "fewer parameters"),
    ("detection", "desc", "higher B"),
    ("tagging", "desc", "higher A"),
    ("captioning", "desc", "higher C"),
    ("efficiency", "desc", "higher E"),
    ("gflops_224", "asc", "fewer GFLOPs"),
)
_EQUAL_MEMORY = "the final score at equal memory"
PUBLISHED_TIE_BREAKS = [_EQUAL_MEMORY, *(words for *_, words in ORDER[:4])]


@dataclass(frozen=True, eq=False)
class Contender:
    """An upload with one set of costs."""

    entry: Entry
    model: ModelInfo
    rules: Rules

    @cached_property
    def scores(self) -> dict[str, float]:
        """Rounded as on the platform, so that ties are real."""
        assert self.entry.scored is not None
        tasks, rules = self.entry.scored.scores, self.rules
        scores = tasks | cost_scores(tasks, self.model, rules.weights, rules.efficiency.coefficients)
        return {name: round(score, DECIMALS) for name, score in scores.items()}

    @property
    def before_efficiency(self) -> float:
        assert self.entry.scored is not None
        weights = msgspec.structs.asdict(self.rules.weights)
        return sum(weight * self.entry.scored.scores[name] for name, weight in weights.items() if weight)


def on_equal_terms(contender: Contender, other: Contender) -> tuple[dict[str, float], dict[str, float]]:
    """Both uploads' scores, with the same memory if the noise of measuring it can explain the difference."""
    low, high = sorted((contender.model.peak_memory_gb, other.model.peak_memory_gb))
    is_measured = any("peak_memory_gb" in side.entry.measured for side in (contender, other))
    if is_measured and math.isclose(low, high, rel_tol=contender.rules.prizes.memory_tolerance):
        contender, other = (
            Contender(side.entry, msgspec.structs.replace(side.model, peak_memory_gb=low), side.rules)
            for side in (contender, other)
        )
    return contender.scores, other.scores


def compare(contender: Contender, other: Contender) -> tuple[int, str | None]:
    """-1 if `contender` comes first, else 1; and the tie-break that decided, unless the final score did."""
    ours, theirs = on_equal_terms(contender, other)
    for name, sorting, words in ORDER:
        if ours.get(name) != theirs.get(name):
            is_first = (ours[name] > theirs[name]) == (sorting == "desc")
            first, second = (contender, other) if is_first else (other, contender)
            if name == "final" and first.scores[name] <= second.scores[name]:
                words = _EQUAL_MEMORY
            return -1 if is_first else 1, words
    place, rival = contender.entry.upload.place, other.entry.upload.place
    return -1 if place <= rival else 1, "the earlier upload" if place[0] != rival[0] else "the file's name"


def in_order(contenders: Iterable[Contender]) -> list[Contender]:
    # A tolerance is not transitive, so the sort starts from an order that does not depend on the caller's.
    by_time = sorted(contenders, key=lambda contender: contender.entry.upload.place)

    def sign(contender: Contender, other: Contender) -> int:
        return compare(contender, other)[0]

    return sorted(by_time, key=cmp_to_key(sign))


def by_efficiency(ordered: Iterable[Contender]) -> list[Contender]:
    """The highest E first. Equals keep their order."""

    def gap(contender: Contender, other: Contender) -> float:
        ours, theirs = on_equal_terms(contender, other)
        return theirs["efficiency"] - ours["efficiency"]

    return sorted(ordered, key=cmp_to_key(gap))  # type: ignore[arg-type]


def best_of_each_team(ordered: Iterable[Contender]) -> list[Contender]:
    best: dict[str, Contender] = {}
    for contender in ordered:
        best.setdefault(contender.entry.team, contender)
    return list(best.values())
