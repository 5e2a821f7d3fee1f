"""From a rerun and its submission to a verdict."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from mumu_scoring.predictions import ModelInfo, Prediction
from mumu_scoring.reference.stored import Reference
from mumu_scoring.reproduction.comparison import Comparison, count_agreement, score_changes
from mumu_scoring.reproduction.costs import cost_reasons, measured_figures
from mumu_scoring.reproduction.provenance import Provenance
from mumu_scoring.reproduction.reading import Predictions, Rerun
from mumu_scoring.reproduction.run_checks import run_notes, run_reasons
from mumu_scoring.reproduction.similarity import Similarity, compare_predictions
from mumu_scoring.reproduction.verdict import (
    Coverage,
    Figures,
    Reason,
    Run,
    Verdict,
    estimated_figures,
    outcome_of,
    review,
)
from mumu_scoring.rules import Rules
from mumu_scoring.scoring import score_validated
from mumu_scoring.submission.columns import Submission, collect

_DIFFERENCES_KEPT = 12


@dataclass(frozen=True)
class Difference:
    submitted: Prediction
    rerun: Prediction
    similarity: Similarity


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    differences: list[Difference] = field(default_factory=list)
    """The images that differ most."""
    by_image: dict[str, Similarity] = field(default_factory=dict)


def without_rerun(reason: Reason, declared: ModelInfo | None = None, notes: Sequence[str] = ()) -> Judgement:
    """The verdict on a submission that did not get as far as running."""
    return Judgement(
        Verdict(verdict=reason.level, reasons=[reason], notes=list(notes), declared=_figures(declared))
    )


def judge(
    rerun: Rerun,
    submission: Submission,
    rules: Rules,
    reference: Reference | None = None,
    *,
    skip: Collection[str] = (),
    scored_ids: Sequence[str] | None = None,
    notes: Sequence[str] = (),
    deadline: float | None = None,
) -> Judgement:
    """Scores are compared on `scored_ids`, which default to the answered images that the reference has."""
    submitted, box_iou = Predictions(submission), rules.reproduction.box_iou
    by_image = {
        one: compare_predictions(submitted[one], rerun.answers[one], box_iou) for one in rerun.answers
    }
    provenance = Provenance(rerun, submitted, box_iou)
    if scored_ids is None:
        scored_ids = [one for one in reference.image_ids if one in rerun.answers] if reference else []
    scores = {}
    if reference is not None and scored_ids and by_image:
        before, after = _score_both(submitted, rerun.answers, scored_ids, reference, skip, deadline)
        scores = score_changes(before, after, rules.reproduction)
    self_similarity = None if provenance.is_deterministic else provenance.self_similarity
    is_sample = len(by_image) < len(submitted)
    reasons = [
        *provenance.reasons(),
        *Comparison(by_image.values(), scores, rules.reproduction, is_sample, self_similarity).reasons(),
    ]
    notes = list(notes)
    if by_image and len(rerun.image_ids) < len(submitted):
        notes.append(
            f"The verdict rests on {len(rerun.image_ids):,} of the {len(submitted):,} submitted images."
        )
    if reference is not None and by_image and not scores:
        notes.append("The reference has no labels for these images, so only agreement is judged.")
    agreement = count_agreement(by_image.values())
    coverage = Coverage(len(submitted), agreement.compared, agreement.compared - agreement.whole)
    verdict = verdict_on_run(
        rerun,
        submission,
        rules,
        reference,
        reasons,
        notes,
        coverage=coverage,
        agreement=agreement,
        scores=scores,
    )
    differing = sorted(
        (one for one in by_image if not by_image[one].agrees), key=lambda one: by_image[one].similarity
    )
    differences = [
        Difference(submitted[one], rerun.answers[one], by_image[one]) for one in differing[:_DIFFERENCES_KEPT]
    ]
    return Judgement(verdict, differences, by_image)


def verdict_on_run(
    rerun: Rerun,
    submission: Submission,
    rules: Rules,
    reference: Reference | None,
    reasons: Iterable[Reason],
    notes: Iterable[str],
    **results: Any,
) -> Verdict:
    """Add what any run shows, which is its costs and how it went. `results` are fields of the verdict."""
    record, answered = rerun.record, len(rerun.answers)
    reasons = [*reasons, *run_reasons(rerun), *_cost_reasons(rerun, submission.model_info, rules)]
    if not answered and not reasons:
        reasons.append(review("incomplete", "No image was run."))
    notes = [*notes, *run_notes(rerun)]
    if answered and reference is not None:
        notes += reference.caveats
    measured = measured_figures(record.measurements, rules) if answered else Figures()
    return Verdict(
        verdict=outcome_of(reasons),
        reasons=sorted(reasons, key=lambda reason: reason.level),
        notes=notes,
        declared=_figures(submission.model_info),
        measured=measured,
        estimated=estimated_figures(record.measurements, measured),
        run=Run(
            submitted_images=len(submission.image_ids),
            planned_images=len(rerun.image_ids),
            answered_images=answered,
            seed=record.seed,
            python=record.python,
            predictor=record.predictor,
            isolation=record.isolation,
        ),
        measurements=record.measurements,
        **results,
    )


def _figures(declared: ModelInfo | None) -> Figures:
    return Figures(**msgspec.structs.asdict(declared)) if declared else Figures()


def _cost_reasons(rerun: Rerun, declared: ModelInfo | None, rules: Rules) -> Iterable[Reason]:
    reasons = cost_reasons(rerun.record.measurements, declared, rules)
    if len(rerun.answers) and rerun.record.halt is None and rerun.record.probe_error is None:
        return reasons
    # The run's own reason already says why nothing was measured.
    return (reason for reason in reasons if reason.code != "not_measured")


def _score_both(
    submitted: Predictions,
    answers: Predictions,
    image_ids: Sequence[str],
    reference: Reference,
    skip: Collection[str],
    deadline: float | None,
) -> tuple[dict[str, float], dict[str, float]]:
    def score(predictions: Iterable[Prediction]) -> dict[str, float]:
        result = score_validated(collect(predictions), reference, skip=skip, deadline=deadline)
        return result.rounded if reference.hidden else result.scores

    before = score(submitted[one] for one in image_ids)
    # An image without an answer has a reason of its own, and must not move the scores as well.
    if all(answers[one] == submitted[one] for one in image_ids if one in answers):
        return before, before
    return before, score((answers if one in answers else submitted)[one] for one in image_ids)
