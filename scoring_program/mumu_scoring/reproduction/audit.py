"""The verdict on a run over labelled images that the submission has no predictions for."""

from collections.abc import Collection, Sequence

from mumu_scoring.metrics.totals import SCORE_NAMES
from mumu_scoring.reference.stored import Reference
from mumu_scoring.reproduction.comparison import judged_scores
from mumu_scoring.reproduction.judge import Judgement, verdict_on_run
from mumu_scoring.reproduction.permutation import FALSE_ALARMS, ScoredSet, allowed_drops
from mumu_scoring.reproduction.provenance import Provenance
from mumu_scoring.reproduction.reading import Predictions, Rerun
from mumu_scoring.reproduction.verdict import Audit, AuditScore, Reason, review
from mumu_scoring.scoring import score_validated
from mumu_scoring.submission.columns import Submission, collect


def judge_audit(
    rerun: Rerun,
    submission: Submission,
    reference: Reference,
    test_reference: Reference | None,
    *,
    skip: Collection[str] = (),
    notes: Sequence[str] = (),
) -> Judgement:
    """Score the answers against `reference`, and compare with what was submitted for `test_reference`."""
    skip = {*skip, *reference.skipped, *(test_reference.skipped if test_reference else ())}

    def scored(predictions: Predictions, labels: Reference) -> ScoredSet:
        known = collect(predictions[one] for one in labels.image_ids if one in predictions)
        return ScoredSet(known, labels, score_validated(known, labels, skip=skip))

    submitted = Predictions(submission)
    scores: dict[str, AuditScore] = {}
    on_test = None
    if any(one in rerun.answers for one in reference.image_ids):
        audit = scored(rerun.answers, reference)
        scores = {name: AuditScore(audit.result.rounded[name]) for name in judged_scores(audit.result.scores)}
        test = scored(submitted, test_reference) if test_reference else None
        on_test = judged_scores(test.result.scores) if test else None
        if test and (names := [name for name in scores if name in test.result.scores]):
            for name, allowed in allowed_drops(test, audit, names).items():
                scores[name] = AuditScore(scores[name].audit, test.result.rounded[name], round(allowed, 4))
    reasons = [*Provenance(rerun, submitted, reference.rules.reproduction.box_iou).reasons()]
    reasons += _drop_reasons(scores, on_test) if len(rerun.answers) else ()
    notes = [*notes, "The submission has no predictions for these images, so this audit is no rerun of it."]
    found = Audit(reference.digest, scores, len(reference.image_ids))
    return Judgement(
        verdict_on_run(rerun, submission, reference.rules, reference, reasons, notes, audit=found)
    )


def _drop_reasons(scores: dict[str, AuditScore], on_test: list[str] | None) -> list[Reason]:
    if on_test is None:
        return [review("not_compared", "No test scores were compared. Repeat this with --test-reference.")]
    reasons = []
    drops = [
        f"{SCORE_NAMES[name]} is {score.test:.2f} on the test set and {score.audit:.2f} on the audit set; "
        f"sampling noise explains a drop of {score.allowed_drop:.2f}."
        for name, score in scores.items()
        if score.has_dropped
    ]
    if drops:
        cause = "The model may have been fitted to the test images."
        chance = f"About {FALSE_ALARMS:.0%} of honest models drop this far."
        reasons.append(review("audit_drop", " ".join([*drops, cause, chance])))
    compared = {name for name, score in scores.items() if score.test is not None}
    if lacking := [name for name in on_test if name not in compared]:
        message = f"The images that were run allow no comparison for {' and '.join(lacking)}."
        reasons.append(review("not_compared", message))
    return reasons
