"""verdict.json."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import check_format_version, convert, read_json
from mumu_scoring.reproduction.record import Isolation, Measurements

VERDICT_FORMAT = 1
VERDICT_FILE = "verdict.json"

Outcome = Literal["pass", "fail", "review"]


class Reason(msgspec.Struct, frozen=True):
    code: str
    """A name that scripts can rely on. docs/reproduction.md lists them."""
    level: Literal["fail", "review"]
    message: str


def fail(code: str, message: str) -> Reason:
    return Reason(code, "fail", message)


def review(code: str, message: str) -> Reason:
    return Reason(code, "review", message)


def fail_if(is_certain: bool, code: str, message: str) -> Reason:
    """What an honest team could have caused, or our machine, is left to the jury."""
    return Reason(code, "fail" if is_certain else "review", message)


class Figures(msgspec.Struct, frozen=True):
    """None for a figure that is not known in full."""

    parameters_m: float | None = None
    gflops_224: float | None = None
    peak_memory_gb: float | None = None
    device: str | None = None


class Agreement(msgspec.Struct, frozen=True):
    """Of the images compared, those on which the rerun gave what was submitted."""

    compared: int
    whole: int
    tags: int
    boxes: int
    captions: int


class ScoreChange(msgspec.Struct, frozen=True):
    submitted: float
    rerun: float
    allowed: float

    @property
    def is_allowed(self) -> bool:
        return round(abs(self.rerun - self.submitted), 9) <= round(self.allowed, 9)


class Run(msgspec.Struct, frozen=True):
    submitted_images: int
    planned_images: int
    answered_images: int
    seed: int
    python: str
    predictor: str | None
    isolation: Isolation


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = VERDICT_FORMAT
    verdict: Outcome
    reasons: list[Reason]
    notes: list[str] = []
    advisory: bool = False
    """True if it rests on a record that the team's own code could have written, as on Codabench."""
    submission_sha256: str | None = None
    declared: Figures = Figures()
    measured: Figures = Figures()
    run: Run | None = None
    agreement: Agreement | None = None
    scores: dict[str, ScoreChange] = {}
    measurements: Measurements | None = None


def outcome_of(reasons: Iterable[Reason]) -> Outcome:
    levels = {reason.level for reason in reasons}
    return "fail" if "fail" in levels else "review" if levels else "pass"


def write_verdict(verdict: Verdict, folder: Path) -> None:
    write_json(folder / VERDICT_FILE, msgspec.to_builtins(verdict))


def read_verdict(path: Path | str) -> Verdict:
    """Read a verdict.json, or the one in a folder."""
    path = Path(path) / VERDICT_FILE if Path(path).is_dir() else Path(path)
    content = read_json(path)
    if not isinstance(content, dict) or "verdict" not in content:
        raise MumuError(f"{path} is not a {VERDICT_FILE}. `mumu reproduce` writes one.")
    check_format_version(content.get("format_version"), VERDICT_FORMAT, path)
    return convert(content, Verdict, path)
