"""Judging the rerun's predictions against the submitted ones."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from statistics import mean

from mumu_scoring.metrics.totals import SCORE_NAMES
from mumu_scoring.reproduction.similarity import Similarity
from mumu_scoring.reproduction.verdict import Agreement, Reason, ScoreChange, fail_if, review
from mumu_scoring.rules import ReproductionRules

_PARTS = {"tagging": "tags", "detection": "boxes", "captioning": "captions"}
_CONFIDENCE_SHIFT = 0.1
# A predictor that samples is as far from its submission as from itself, give or take this much.
_CHANCE_MARGIN = 0.2


def judged_scores(scores: Collection[str]) -> list[str]:
    """A, B and C. Where a skipped metric leaves no C, the caption metrics that are there stand in."""
    names = [*_PARTS, *(() if "captioning" in scores else ("cider", "spice", "clipscore"))]
    return [name for name in names if name in scores]


def score_changes(
    submitted: Mapping[str, float], rerun: Mapping[str, float], rules: ReproductionRules
) -> dict[str, ScoreChange]:
    changes = {}
    for name in judged_scores(submitted):
        allowed = max(
            rules.always_passes_points, min(rules.score_points, rules.score_share * submitted[name])
        )
        changes[name] = ScoreChange(submitted[name], rerun[name], allowed)
    return changes


def count_agreement(similarities: Collection[Similarity]) -> Agreement:
    counts = {part: sum(getattr(one, part) for one in similarities) for part in _PARTS.values()}
    return Agreement(compared=len(similarities), whole=sum(one.agrees for one in similarities), **counts)


@dataclass(frozen=True)
class Comparison:
    similarities: Collection[Similarity]
    scores: Mapping[str, ScoreChange]
    rules: ReproductionRules
    is_sample: bool
    self_similarity: float | None
    """How alike two runs are, for a predictor that is not deterministic."""

    def reasons(self) -> Iterator[Reason]:
        if not self.similarities:
            return
        agreement = count_agreement(self.similarities)
        if self.scores:
            yield from self._by_scores(agreement)
        elif not self._is_enough(agreement.whole):
            yield fail_if(
                not self._may_be_chance() and not self._may_be_unlucky_sample(agreement.whole),
                "predictions_differ",
                f"The rerun gives the submitted prediction on {agreement.whole:,} of "
                f"{agreement.compared:,} images (tags {agreement.tags:,}, boxes {agreement.boxes:,}, "
                f"captions {agreement.captions:,}). {self.rules.agreeing_images:.0%} must agree. "
                "Another device or precision can change answers too. A reference shows if scores change.",
            )
        steady = sum(one.confidence_shift <= _CONFIDENCE_SHIFT for one in self.similarities)
        if "detection" not in self.scores and not self._is_enough(steady):
            yield review(
                "confidences_differ",
                f"On {agreement.compared - steady:,} of {agreement.compared:,} images, a box has a score "
                f"more than {_CONFIDENCE_SHIFT:g} from the submitted one. Scores decide mAP, so rerun with a "
                "reference.",
            )

    def _is_enough(self, agreeing: int) -> bool:
        return agreeing >= self.rules.agreeing_images * len(self.similarities) - 1e-9

    def _may_be_chance(self) -> bool:
        similarity = mean(one.similarity for one in self.similarities)
        return self.self_similarity is not None and similarity >= self.self_similarity - _CHANCE_MARGIN

    def _may_be_unlucky_sample(self, agreeing: int) -> bool:
        """Whether a sample this poor could come from a submission on which enough images agree."""
        size, share = len(self.similarities), self.rules.agreeing_images
        # Three standard deviations of the binomial count.
        return self.is_sample and agreeing >= size * share - 3 * math.sqrt(size * share * (1 - share))

    def _by_scores(self, agreement: Agreement) -> Iterator[Reason]:
        moved = {name: change for name, change in self.scores.items() if not change.is_allowed}
        if moved:
            message = " ".join(
                f"{SCORE_NAMES[name]} is {change.rerun:.4f} in the rerun and {change.submitted:.4f} as "
                f"submitted; {change.allowed:.4f} is allowed."
                for name, change in moved.items()
            )
            # On a small sample, one image that rounds differently on this machine moves a score by points.
            is_noise = self._may_be_unlucky_sample(agreement.whole)
            advice = " Most images agree, so rerun a larger sample." if is_noise else ""
            is_certain = not is_noise and not self._may_be_chance() and any(name in _PARTS for name in moved)
            yield fail_if(is_certain, "scores_differ", message + advice)
        for name, part in _PARTS.items():
            if name not in self.scores and not self._is_enough(getattr(agreement, part)):
                cider_holds = name == "captioning" and "cider" in self.scores and "cider" not in moved
                is_noise = self._may_be_unlucky_sample(getattr(agreement, part))
                yield fail_if(
                    not (cider_holds or is_noise or self._may_be_chance()),
                    "predictions_differ",
                    f"The reference gives no score for {name} here, and the {part} agree on only "
                    f"{getattr(agreement, part):,} of {agreement.compared:,} images.",
                )
