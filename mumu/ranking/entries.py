"""An upload with all that was found about it, and what the jury's decisions make of that."""

from dataclasses import dataclass, field

import msgspec

from mumu.ranking.jury import NOT_AUDITED, NOT_RERUN, SMALL_SAMPLE, TIME_UNKNOWN, Decision, code_of
from mumu.ranking.score_cache import Scored
from mumu.ranking.uploads import Upload
from mumu_scoring import ModelInfo
from mumu_scoring.common.files import value_digest
from mumu_scoring.reproduction.verdict import Figures, Verdict

STALE_VERDICT = "stale_verdict"
SEVERAL_RERUNS = "several_reruns"
LOWER_IN_RERUN = "lower_in_rerun"
COST_ESTIMATED = "cost_estimated"
DAMAGED_RECORD = "damaged_record"
OUTDATED = "decision_outdated"
TIE = "tie"
CONTRADICTED = "decisions_conflict"
NOT_SCORED = "not_scored"
PENDING_CHECKS = (NOT_RERUN, NOT_AUDITED, SMALL_SAMPLE, TIME_UNKNOWN, STALE_VERDICT)
"""These say nothing against an upload."""
PROCEDURAL = (*PENDING_CHECKS, SEVERAL_RERUNS, OUTDATED, CONTRADICTED, TIE, LOWER_IN_RERUN)
"""These come and go with the organizer's work, so no decision rests on them."""
ANSWERED_ONLY_BY = {SEVERAL_RERUNS: "choose", COST_ESTIMATED: "correct"}


def known(figures: Figures | ModelInfo) -> dict[str, float]:
    return {name: value for name in ModelInfo.__struct_fields__ if (value := getattr(figures, name))}


@dataclass(frozen=True)
class Finding:
    id: str
    """Its code, and a hash of the upload and of what was found. A decision names this."""
    text: str
    excludes: bool
    """True if it leaves the upload out unless the jury accepts it. Otherwise it is a question."""
    from_rerun: bool

    @property
    def code(self) -> str:
        return code_of(self.id)


@dataclass(frozen=True)
class Rerun:
    name: str
    page: str
    verdict: Verdict

    @property
    def coverage(self) -> tuple[int, int] | None:
        """The images that were answered, and all those of the submission or of the audit set."""
        coverage, audit, run = self.verdict.coverage, self.verdict.audit, self.verdict.run
        if audit and audit.images and run:
            return run.answered_images, audit.images
        return (coverage.rerun, coverage.submitted) if coverage else None

    @property
    def has_answers(self) -> bool:
        return self.coverage[0] > 0 if self.coverage else self.verdict.verdict == "pass"


@dataclass(eq=False)
class Entry:
    team: str
    upload: Upload
    digest: str
    is_registered: bool
    decisions: list[Decision] = field(default_factory=list)
    scored: Scored | None = None
    unscored_because: str = ""
    repeats: "Entry | None" = None
    """An earlier upload of the same file by the same team."""
    reruns: list[Rerun] = field(default_factory=list)
    """Audits too."""
    rerun: Rerun | None = None
    """The one that counts."""
    findings: list[Finding] = field(default_factory=list)

    def __str__(self) -> str:
        return f'upload {self.upload.name} of "{self.team}"'

    def find(
        self, code: str, text: str, *, key: object = None, excludes: bool = False, from_rerun: bool = False
    ) -> None:
        """Add a finding. It is a new one whenever `key` changes, which is its text by default."""
        mark = value_digest([self.digest, text if key is None else key])[:8]
        self.findings.append(Finding(f"{code}-{mark}", text, excludes, from_rerun))

    def latest(self, *kinds: str) -> Decision | None:
        return next((ruling for ruling in reversed(self.decisions) if ruling.decision in kinds), None)

    @property
    def disqualification(self) -> Decision | None:
        decision = self.latest("accept", "disqualify")
        return decision if decision and decision.decision == "disqualify" else None

    def is_answered(self, finding: Finding) -> bool:
        usual = ("accept",) if finding.excludes else ("accept", "settle", "correct")
        kinds = (ANSWERED_ONLY_BY[finding.code],) if finding.code in ANSWERED_ONLY_BY else usual
        binding = (
            ruling for ruling in self.decisions if ruling.decision in kinds or ruling is self.disqualification
        )
        return any(finding.id in decision.questions for decision in binding)

    @property
    def exclusions(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.excludes and not self.is_answered(finding)]

    @property
    def is_ranked(self) -> bool:
        return self.scored is not None and not self.disqualification and not self.exclusions

    @property
    def open_questions(self) -> list[Finding]:
        """For an upload that is left out, those whose answer could bring it back."""
        unanswered = [finding for finding in self.findings if not self.is_answered(finding)]
        if self.is_ranked:
            return unanswered
        if self.disqualification:
            return [finding for finding in unanswered if finding.code in (OUTDATED, SEVERAL_RERUNS)]
        if not self.scored:
            return [finding for finding in unanswered if finding.code == NOT_SCORED and not self.exclusions]
        if all(finding.from_rerun or finding.code == DAMAGED_RECORD for finding in self.exclusions):
            codes = DAMAGED_RECORD, SEVERAL_RERUNS, STALE_VERDICT
            return [finding for finding in unanswered if finding.code in codes]
        return []

    @property
    def is_in_doubt(self) -> bool:
        return any(finding.code not in PENDING_CHECKS for finding in self.open_questions)

    @property
    def waivers(self) -> list[str]:
        """A sentence for each decision that spares it a check."""
        standing = {finding.id for finding in self.findings}
        return [
            f"The jury waived {decision.waived}: {decision.reason}"
            for decision in self.decisions
            if decision.waived and standing.intersection(decision.questions)
        ]

    def is_asked(self, code: str) -> bool:
        return any(finding.code == code for finding in self.open_questions)

    @property
    def declared(self) -> ModelInfo:
        assert self.scored is not None
        return self.scored.declared

    @property
    def measured(self) -> dict[str, float]:
        return known(self.rerun.verdict.measured) if self.rerun else {}

    @property
    def corrected(self) -> dict[str, float]:
        return {name: value for decision in self.decisions for name, value in decision.figures.items()}

    def model_info(self, figures: dict[str, float] | None = None) -> ModelInfo:
        """The jury's figures, else `figures`, else the measured ones, else the declared ones."""
        return msgspec.structs.replace(self.declared, **self.measured | (figures or {}) | self.corrected)
