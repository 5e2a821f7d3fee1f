"""The ranking as it is stored in ranking.json."""

import msgspec

RANKING_FORMAT = 1


class Lead(msgspec.Struct):
    """How far a team is ahead of the next one, by a paired bootstrap."""

    over: str
    points: float
    interval: tuple[float, float]
    share_ahead: float
    within_noise: bool


class Standing(msgspec.Struct):
    rank: int
    team: str
    submission: str
    sha256: str
    scores: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    declared: dict[str, float]
    measured: list[str]
    """The figures in `scores` that a rerun measured. The others are as declared."""
    verdict: str | None
    flags: list[str]
    """What the organizer must settle before a prize is paid."""
    rank_by_preset: dict[str, int]
    lead: Lead | None = None


class LeftOut(msgspec.Struct):
    team: str
    submission: str
    reason: str


class Prize(msgspec.Struct):
    place: int
    team: str
    amount: float
    currency: str
    open_questions: list[str]


class Candidate(msgspec.Struct):
    team: str
    evidence: str


class Award(msgspec.Struct):
    name: str
    rule: str
    candidates: list[Candidate]


class Ranking(msgspec.Struct, kw_only=True):
    format_version: int = RANKING_FORMAT
    ranking: list[Standing]
    prizes: list[Prize]
    awards: list[Award]
    left_out: list[LeftOut]
    notes: list[str]
    preset: str
    resamples: int
    seed: int
    signature: dict[str, str]
