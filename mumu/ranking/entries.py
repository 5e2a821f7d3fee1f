"""From an upload to an entry that can be ranked, or to the reason why it cannot."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from mumu.ranking.registration import Registration, comparable, fact_sheet_problems
from mumu.ranking.results import LeftOut
from mumu.ranking.score_cache import ScoreCache, Scored
from mumu.ranking.uploads import Upload
from mumu.ranking.verification import measured_figures, size_doubts
from mumu_scoring import ModelInfo, Rules, SubmissionError
from mumu_scoring.metrics.totals import cost_scores
from mumu_scoring.reproduction.verdict import Verdict
from mumu_scoring.rules import Coefficients
from mumu_scoring.scoring import DECIMALS
from mumu_scoring.submission.findings import Rejected
from mumu_scoring.submission.package import submission_digest

# The leaderboard's columns in competition.yaml. The first four are the challenge's rule.
ORDER = (
    ("final", "desc"),
    ("peak_memory_gb", "asc"),
    ("parameters_m", "asc"),
    ("detection", "desc"),
    ("tagging", "desc"),
    ("captioning", "desc"),
    ("efficiency", "desc"),
    ("gflops_224", "asc"),
)


@dataclass(frozen=True)
class Entry:
    team: str
    upload: Upload
    digest: str
    scored: Scored
    verdict: Verdict | None
    flags: list[str]

    @property
    def model_info(self) -> ModelInfo:
        """Measured figures wherever there are any."""
        return msgspec.structs.replace(self.scored.declared, **measured_figures(self.verdict))

    def scores(self, rules: Rules, coefficients: Coefficients | None = None) -> dict[str, float]:
        """Rounded as on the platform, so that ties are real."""
        coefficients = coefficients or rules.efficiency.coefficients
        scores = self.scored.scores | cost_scores(
            self.scored.scores, self.model_info, rules.weights, coefficients
        )
        return {name: round(score, DECIMALS) for name, score in scores.items()}


def best_in_order(
    entries: Iterable[Entry], rules: Rules, coefficients: Coefficients | None = None
) -> list[Entry]:
    """Each team's best entry, the winner first."""

    def place(entry: Entry) -> tuple[object, ...]:
        scores = entry.scores(rules, coefficients)
        columns = (scores.get(name, 0) * (-1 if sorting == "desc" else 1) for name, sorting in ORDER)
        return (*columns, entry.upload.uploaded, entry.upload.name)

    best: dict[str, Entry] = {}
    for entry in sorted(entries, key=place):
        best.setdefault(entry.team, entry)
    return list(best.values())


@dataclass
class Admission:
    cache: ScoreCache
    registration: Registration | None
    verdicts: dict[str, Verdict]
    include_unfinished: bool
    entries: list[Entry] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    failed_teams: set[str] = field(default_factory=set)
    used_verdicts: set[str] = field(default_factory=set)
    _spellings: dict[str, str] = field(default_factory=dict)

    def consider(self, upload: Upload) -> None:
        team = self._team_of(upload)
        if reason := self._admit(upload, team):
            self.left_out.append(LeftOut(team, upload.name, reason))

    def _team_of(self, upload: Upload) -> str:
        if self.registration and (member := self.registration.member_of(upload)):
            return member.team
        # As on the platform, an account is a team unless the registration list joins several.
        name = upload.record.owner or upload.name
        return self._spellings.setdefault(comparable(name), name)

    def _admit(self, upload: Upload, team: str) -> str | None:
        record = upload.record
        member = self.registration.member_of(upload) if self.registration else None
        if self.registration and member is None and record.owner:
            return f'The account "{record.owner}" is not registered.'
        # These do not count against a phase's cap, so they would be free tries.
        if record.status != "Finished" and not self.include_unfinished:
            return f"Its status on the platform is {record.status}. --include-unfinished ranks it."
        digest = submission_digest(upload.path)
        verdict = self.verdicts.get(digest)
        self.used_verdicts.add(digest)
        if verdict and verdict.verdict == "fail":
            self.failed_teams.add(team)
            return "The rerun failed: " + " ".join(r.message for r in verdict.reasons if r.level == "fail")
        try:
            scored = self.cache.score(upload.path, digest)
        except SubmissionError as error:
            return f"Rejected: {error.faults[0].examples[0] if isinstance(error, Rejected) else error}"
        flags = fact_sheet_problems(upload, member) if self.registration else []
        if "parameters_m" not in measured_figures(verdict):
            flags += size_doubts(upload.path, scored.declared)
        if verdict and verdict.verdict == "review":
            flags += [f"The rerun needs review: {reason.message}" for reason in verdict.reasons]
        self.entries.append(Entry(team, upload, digest, scored, verdict, flags))
        return None
