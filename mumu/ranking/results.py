"""The content of ranking.json. Fields with a default are those that an earlier release lacks."""

from datetime import datetime
from pathlib import Path

import msgspec

from mumu.ranking.jury import Decision
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import convert_stored, read_json

RANKING_FORMAT = 2
RANKING_FILE = "ranking.json"
NO_REGISTRATION = "No registration list was given, so no fact sheet was checked and each account is a team."


class Lead(msgspec.Struct):
    """How far a team is ahead of the next one, by a paired bootstrap."""

    over: str
    points: float
    interval: tuple[float, float]
    share_ahead: float
    within_noise: bool
    tie_break: str | None = None
    """What decided, if the final score did not."""


class Standing(msgspec.Struct):
    rank: int
    team: str
    submission: str
    sha256: str
    scores: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    declared: dict[str, float]
    measured: list[str]
    """The figures in `scores` that a rerun measured."""
    verdict: str | None
    flags: list[str]
    """The open questions about this upload, apart from a missing rerun."""
    rank_by_preset: dict[str, int]
    lead: Lead | None = None
    affiliation: str = ""
    uploaded: datetime | None = None
    corrected: list[str] = []
    """The figures in `scores` that the jury set."""
    coverage: tuple[int, int] | None = None
    """The images that were rerun, and those that were submitted."""
    rank_by_estimate: int | None = None
    """The rank with the rerun's estimates in place of declared figures that it could not measure."""

    def source_of(self, figure: str) -> str:
        return "jury" if figure in self.corrected else "measured" if figure in self.measured else "declared"


class Question(msgspec.Struct):
    """A finding about an upload, and where it stands."""

    id: str
    text: str
    excludes: bool
    is_open: bool
    is_answered: bool


class RerunRow(msgspec.Struct):
    name: str
    page: str
    """The path of its report."""
    verdict: str
    date: datetime | None
    coverage: tuple[int, int] | None
    is_audit: bool
    counts: bool


class UploadRow(msgspec.Struct):
    submission: str
    team: str
    sha256: str
    account: str
    is_registered: bool
    uploaded: datetime | None
    outcome: str
    final: float | None
    questions: list[Question]
    reruns: list[RerunRow]
    holds_up: list[str]
    """The prizes and awards that its open questions keep provisional."""


class LeftOut(msgspec.Struct):
    team: str
    submission: str
    reason: str


class Alternative(msgspec.Struct):
    team: str | None
    condition: str


class Prize(msgspec.Struct):
    place: int
    team: str | None
    amount: float
    currency: str
    open_questions: list[str]
    provisional: bool = True
    otherwise: list[Alternative] = []
    remarks: list[str] = []

    @property
    def name(self) -> str:
        return f"Prize {self.place}"


class Candidate(msgspec.Struct):
    team: str
    evidence: str


class Award(msgspec.Struct):
    name: str
    rule: str
    candidates: list[Candidate]
    team: str | None = None
    open_questions: list[str] = []
    provisional: bool = True
    otherwise: list[Alternative] = []
    remarks: list[str] = []


class Change(msgspec.Struct):
    what: str
    why: list[str]


class Ranking(msgspec.Struct, kw_only=True):
    format_version: int = RANKING_FORMAT
    title: str = "MUMU Challenge"
    date: datetime | None = None
    ranking: list[Standing]
    prizes: list[Prize]
    awards: list[Award]
    left_out: list[LeftOut]
    uploads: list[UploadRow] = []
    decisions: list[Decision] = []
    jury_file: str | None = None
    jury_sha256: str | None = None
    """Of the decisions that this file held."""
    earlier: str | None = None
    """The file name, without its suffix, under which the ranking before this one is kept."""
    changes: list[Change] = []
    notes: list[str]
    rules: list[str] = []
    preset: str
    resamples: int
    seed: int
    signature: dict[str, str]

    @property
    def honours(self) -> list[Prize | Award]:
        return [*self.prizes, *self.awards]


def read_ranking(path: Path) -> Ranking:
    """Read a ranking.json, or the one in a folder."""
    path = path / RANKING_FILE if path.is_dir() else path
    content = read_json(path)
    if not isinstance(content, dict) or "ranking" not in content:
        raise MumuError(f"{path} is not a {RANKING_FILE}. `mumu rank` writes one.")
    return convert_stored(content, Ranking, RANKING_FORMAT, path)
