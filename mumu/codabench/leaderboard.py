"""Score the sealed phases on the organizer's machine, and keep Codabench's leaderboard in step.

A round works out what each row should show from the pulled folder and the challenge, and changes only what
differs. So it needs no journal of its posts, and a round that was cut short is finished by the next.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from mumu.bundle.record import CompetitionRecord, read_competition_record
from mumu.bundle.settings import SCORED_PHASES, PhaseSettings, competition_template, platform_date
from mumu.codabench.client import Platform
from mumu.codabench.pulling import listed_rows, pull_phase
from mumu.codabench.records import FINISHED, PlatformRecord
from mumu.codabench.resources import Competition, PhaseInfo, Upload
from mumu.ranking.order import ORDER
from mumu.ranking.phase_limits import PhaseLimits
from mumu.ranking.score_cache import ScoreCache
from mumu_data.challenge import COMPETITION_FILE, PRIVATE_TEST, VALIDATION
from mumu_scoring import SubmissionError, prepare_reference
from mumu_scoring.common.codabench_worker import OUTSIDE_DATES, OVER_CAP, UNUSABLE, WAITING
from mumu_scoring.common.errors import MumuError, explain_fault
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.common.outputs import SharedFolderKind, claim_output, head_has, ignore_in_git
from mumu_scoring.scoring import DECIMALS
from mumu_scoring.split import ANNOTATIONS_FILE, CATEGORIES_FILE

logger = logging.getLogger(__name__)

_SCORES_FOLDER = "scores"
_MARK_FILE = "competition.txt"
_KIND = SharedFolderKind("scored competition", lambda folder: head_has(folder / _MARK_FILE, "/competitions/"))


@dataclass(frozen=True)
class _Outcome:
    """Either scores, or the number that stands in every column."""

    scores: Mapping[str, float] | None = None
    code: float = WAITING
    reason: str = ""


@dataclass
class Round:
    posted: int = 0
    held: int = 0
    """Private test uploads whose scores wait for the end of the phase."""
    unfinished: int = 0
    """Uploads that Codabench has not validated yet."""
    failures: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return (
            f"Updated {self.posted} upload(s). Held until the private test closes: {self.held}. "
            f"Still running on Codabench: {self.unfinished}."
        )


@contextmanager
def open_leaderboard(
    platform: Platform,
    competition: int,
    challenge: Path,
    out: Path,
) -> Iterator["Leaderboard"]:
    """`out` gets a pulled folder for each sealed phase. One process at a time can hold it."""
    address = f"{platform.page_of(competition)}\n"
    with claim_output(out, _KIND, [challenge]):
        _required_record(challenge)
        if not (out / _MARK_FILE).exists():
            (out / _MARK_FILE).write_text(address, encoding="utf-8")
        elif (other := (out / _MARK_FILE).read_text(encoding="utf-8")) != address:
            raise MumuError(f"{out} holds the uploads of {other.strip()}. Name another folder.")
        ignore_in_git(out)
        yield Leaderboard(platform, competition, challenge, out)


class Leaderboard:
    def __init__(self, platform: Platform, competition: int, challenge: Path, out: Path) -> None:
        self.platform, self.competition, self.challenge, self.out = platform, competition, challenge, out
        self.phases: dict[str, PhaseSettings] = {}
        self.caches: dict[str, ScoreCache] = {}
        """For each sealed phase."""
        self._loaded: list[str] = []
        self._rejections: dict[Path, str] = {}

    def update(self) -> Round:
        self._load_challenge()
        result, competition = Round(), self.platform.organized_competition(self.competition)
        for name, phase in self._matched_phases(competition).items():
            try:
                if name in self.caches:
                    self._place_best(*self._score_sealed(name, phase, result))
                elif self.caches:  # With no sealed phase, Codabench places the best upload itself.
                    self._place_best(*self._read_scored(name, phase))
            except MumuError as error:
                result.failures.append(f"{phase.name}: {error}")
        return result

    def _load_challenge(self) -> None:
        """New dates and corrected labels take effect in the next round."""
        labels = (
            f"{split}/{file}" for split in SCORED_PHASES for file in (ANNOTATIONS_FILE, CATEGORIES_FILE)
        )
        state = [fingerprint(self.challenge / name) for name in (COMPETITION_FILE, *labels)]
        if state == self._loaded:
            return
        record, caches = _required_record(self.challenge), {}
        for name in record.settings.phases.sealed():
            folder = record.reference_folder(self.challenge, name)
            reference = prepare_reference(
                self.challenge / name, folder, rules=record.rules, hidden=name != VALIDATION
            )
            caches[name] = ScoreCache(self.out / _SCORES_FOLDER, reference)
        self.phases, self.caches, self._loaded = record.settings.phases.enabled(), caches, state
        self._rejections.clear()

    def _matched_phases(self, competition: Competition) -> dict[str, PhaseInfo]:
        """Refuse to judge by other dates or caps than the teams see."""
        advice = (
            "Is this the right challenge? To change dates or caps, edit the settings, run `mumu bundle`, "
            f"and then `mumu codabench upload BUNDLE {competition.id}`."
        )
        if len(competition.phases) != len(self.phases):
            names = ", ".join(phase["name"] for phase in competition_template()["phases"][: len(self.phases)])
            raise MumuError(f"The competition's phases are not those of the bundle: {names}. {advice}")
        for (name, ours), theirs in zip(self.phases.items(), competition.phases, strict=True):
            if theirs.differences(ours.platform_keys()):
                raise MumuError(
                    f"The challenge has {name} from {platform_date(ours.start)} to {platform_date(ours.end)} "
                    f"UTC, with {ours.max_submissions_per_day} uploads a day and {ours.max_submissions} in "
                    f"all. Codabench shows something else. {advice}"
                )
        return dict(zip(self.phases, competition.phases, strict=True))

    def _score_sealed(
        self, name: str, phase: PhaseInfo, result: Round
    ) -> tuple[list[Upload], dict[int, _Outcome]]:
        # Read before the list is, so that nothing is released while an upload could still count.
        is_held = name == PRIVATE_TEST and self.platform.clock <= self.phases[name].end
        pulled = pull_phase(self.platform, phase.id, self.out / name)
        result.failures += (f"Submission {number}: {reason}" for number, reason in pulled.failed.items())
        # Without one of a team's uploads, its place under the caps is unknown.
        incomplete = {row.owner for row in pulled.rows if row.id in pulled.failed and row.status == FINISHED}
        outcomes = {}
        for number, outcome in self._judge(name, pulled.records, incomplete, result):
            result.held += bool(is_held and outcome.scores)
            outcomes[number] = _Outcome() if is_held and outcome.scores else outcome
        outcomes |= {rerun: outcomes[first] for rerun, first in pulled.reruns.items() if first in outcomes}
        for row in pulled.rows:
            result.unfinished += row.is_running
            if row.has_scores and row.id in outcomes:
                result.posted += self._post(row, outcomes[row.id], phase)
        return [row for row in pulled.rows if row.owner not in incomplete], outcomes

    def _judge(
        self, name: str, records: Mapping[int, PlatformRecord], incomplete: set[str], result: Round
    ) -> Iterator[tuple[int, _Outcome]]:
        """The earliest upload comes first."""
        limits = PhaseLimits(self.phases[name])
        originals: dict[tuple[str, str], _Outcome] = {}
        timed = [(record.uploaded, number) for number, record in records.items() if record.uploaded]
        for uploaded, number in sorted(timed):
            record, path = records[number], self.out / name / f"{number}.zip"
            if record.status != FINISHED or record.owner in incomplete:
                continue
            if record.storage_fault:
                yield number, _Outcome(code=UNUSABLE, reason=record.storage_fault)
            elif (key := (record.owner, fingerprint(path))) in originals:
                yield number, originals[key]  # As in the ranking, the same file uses up no cap again.
            elif refusal := _refusal(limits, record.owner, uploaded):
                yield number, refusal
            else:
                originals[key] = self._score(name, path, key[1], result)
                yield number, originals[key]

    def _score(self, name: str, path: Path, digest: str, result: Round) -> _Outcome:
        if path not in self._rejections:
            try:
                scores = self.caches[name].score(path, digest).scores
                return _Outcome({key: round(score, DECIMALS) for key, score in scores.items()})
            except SubmissionError as error:
                self._rejections[path] = str(error)
            except Exception as error:  # One upload must not stop the others from being scored.
                result.failures.append(f"Submission {path.stem}: {explain_fault(error)}")
                return _Outcome()
        return _Outcome(code=UNUSABLE, reason=self._rejections[path])

    def _read_scored(self, name: str, phase: PhaseInfo) -> tuple[list[Upload], dict[int, _Outcome]]:
        """A phase that Codabench scores has public labels and decides nothing, so its word will do."""
        rows, limits, outcomes = listed_rows(self.platform, phase.id), PhaseLimits(self.phases[name]), {}
        for row in rows:
            scores = {score.column_key: float(score.score) for score in row.scores}
            if row.has_scores:
                outcomes[row.id] = _refusal(limits, row.owner, row.created_when) or _Outcome(scores)
        return rows, outcomes

    def _post(self, row: Upload, outcome: _Outcome, phase: PhaseInfo) -> bool:
        """The final score goes last, so that a row still reads as waiting until it is whole."""
        wanted = {key: outcome.scores[key] if outcome.scores else outcome.code for key, *_ in ORDER}
        changed = False
        for score in sorted(row.scores, key=lambda score: (score.column_key == "final", score.id)):
            # Codabench adds up the scores of a column, so any beyond the first must be 0.
            if float(score.score) != (value := wanted.pop(score.column_key, 0)):
                change = {"score": f"{value:.{DECIMALS}f}"}
                self.platform.ask("PATCH", f"/api/submission_scores/{score.id}/", dict, json=change)
                changed = True
        if changed:
            what = f"final {outcome.scores['final']:.{DECIMALS}f}" if outcome.scores else outcome.reason
            logger.info("%s, submission %d by %s: %s", phase.name, row.id, row.owner, what or "waiting")
        return changed

    def _place_best(self, rows: list[Upload], outcomes: Mapping[int, _Outcome]) -> None:
        by_owner = defaultdict(list)
        for row in rows:
            by_owner[row.owner].append(row)
        # `outcomes` has the earliest upload first, and so `min` takes the earliest of equals.
        scored = {number: outcome.scores for number, outcome in outcomes.items() if outcome.scores}
        for team_rows in by_owner.values():
            ready = {row.id for row in team_rows if row.has_scores}
            best = min(filter(ready.__contains__, scored), key=lambda n: _place(scored[n]), default=None)
            for row in team_rows:
                if row.on_leaderboard != (row.id == best):
                    link = f"/api/submissions/{row.id}/submission_leaderboard_connection/"
                    self.platform.ask("DELETE" if row.on_leaderboard else "POST", link, dict)


def _required_record(challenge: Path) -> CompetitionRecord:
    if record := read_competition_record(challenge):
        return record
    raise MumuError(f"No bundle was built from {challenge}. Name the --challenge of `mumu bundle`.")


def _refusal(limits: PhaseLimits, team: str, uploaded: datetime) -> _Outcome | None:
    if violation := limits.admit(team, uploaded):
        return _Outcome(
            code=OVER_CAP if violation.code == "over_cap" else OUTSIDE_DATES, reason=violation.text
        )
    return None


def _place(scores: Mapping[str, float]) -> list[float]:
    return [-scores[key] if sorting == "desc" else scores[key] for key, sorting, _ in ORDER]
