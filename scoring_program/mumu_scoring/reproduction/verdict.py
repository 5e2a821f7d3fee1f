"""A verdict, as verdict.json holds it."""

from bisect import bisect_left
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.files import value_digest
from mumu_scoring.common.textfiles import convert_stored, read_json
from mumu_scoring.reference.stored import Reference
from mumu_scoring.reproduction.record import BILLION, MILLION, VALUE_BYTES, Isolation, Measurements
from mumu_scoring.rules import Rules

VERDICT_FORMAT = 2
VERDICT_FILE = "verdict.json"

Outcome = Literal["pass", "fail", "review"]


class Reason(msgspec.Struct, frozen=True):
    code: str
    """A name that scripts can rely on. docs/organize/reproduction.md lists them."""
    level: Literal["fail", "review"]
    message: str


def fail(code: str, message: str) -> Reason:
    return Reason(code, "fail", message)


def review(code: str, message: str) -> Reason:
    return Reason(code, "review", message)


def fail_if(is_certain: bool, code: str, message: str) -> Reason:
    """A failure if `is_certain`. Otherwise a case for the jury, since the team may not be at fault."""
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


class Basis(msgspec.Struct, frozen=True):
    """The rules and the labels that a verdict was judged under. For an audit, those of the test set."""

    rules_sha256: str
    reference_sha256: str | None

    @classmethod
    def of(cls, rules: Rules, reference: Reference | None) -> "Basis":
        return cls(value_digest(rules), reference.digest if reference else None)


class Coverage(msgspec.Struct, frozen=True):
    """Counts of images: in the submission, answered by the rerun, and answered differently."""

    submitted: int
    rerun: int
    differing: int

    def unseen_differences(self, confidence: float = 0.95) -> int:
        """The most images outside a random sample that can differ, given those in it that did."""
        total, size, seen = self.submitted, self.rerun, self.differing
        log_factorial = np.concatenate([[0], np.log(np.arange(1, total + 1)).cumsum()])

        def log_choose(count: int, chosen: int | np.ndarray) -> np.ndarray:
            return log_factorial[count] - log_factorial[chosen] - log_factorial[count - chosen]

        def is_ruled_out(unseen: int) -> bool:
            differing = seen + unseen
            drawn = np.arange(max(0, size - (total - differing)), seen + 1)
            ways = log_choose(differing, drawn) + log_choose(total - differing, size - drawn)
            return np.exp(ways - log_choose(total, size)).sum() < 1 - confidence

        return bisect_left(range(total - size + 1), True, key=is_ruled_out) - 1


class AuditScore(msgspec.Struct, frozen=True):
    audit: float
    test: float | None = None
    allowed_drop: float | None = None
    """The largest drop from `test` to `audit` that sampling noise explains."""

    @property
    def has_dropped(self) -> bool:
        if self.test is None or self.allowed_drop is None:
            return False
        return round(self.test - self.audit, 4) > self.allowed_drop


class Audit(msgspec.Struct, frozen=True):
    """A run on labelled images that the submission has no predictions for."""

    reference_sha256: str
    scores: dict[str, AuditScore] = {}
    images: int = 0
    """The size of the whole audit set."""


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = VERDICT_FORMAT
    verdict: Outcome
    reasons: list[Reason]
    notes: list[str] = []
    advisory: bool = False
    """True if it rests on a record that the team's own code could have written, as on Codabench."""
    submission_sha256: str | None = None
    date: datetime | None = None
    basis: Basis | None = None
    coverage: Coverage | None = None
    """None if nothing was rerun, and for an audit."""
    audit: Audit | None = None
    declared: Figures = Figures()
    measured: Figures = Figures()
    estimated: Figures = Figures()
    """Estimates and lower bounds of the figures that `measured` lacks."""
    run: Run | None = None
    agreement: Agreement | None = None
    scores: dict[str, ScoreChange] = {}
    measurements: Measurements | None = None

    def mismatch(self, reference: Reference) -> str | None:
        """Why the verdict may not hold for a ranking on `reference`, or None if it does."""
        basis, now = self.basis, Basis.of(reference.rules, reference)
        if basis is None:
            return "It does not record its rules and labels."
        if basis.reference_sha256 == now.reference_sha256:
            return None
        if basis.rules_sha256 != now.rules_sha256:
            return "It was made under other rules."
        if basis.reference_sha256 is not None:
            return "It was made with other labels."
        if self.coverage and self.coverage.differing:
            return f"It was made without labels, and {self.coverage.differing:,} of its answers differ."
        return "The audit was not compared with the test set." if self.audit else None

    def stamped(self, submission_sha256: str | None, basis: Basis) -> "Verdict":
        date = datetime.now(UTC).replace(microsecond=0)
        return msgspec.structs.replace(self, submission_sha256=submission_sha256, date=date, basis=basis)


def outcome_of(reasons: Iterable[Reason]) -> Outcome:
    levels = {reason.level for reason in reasons}
    return "fail" if "fail" in levels else "review" if levels else "pass"


def estimated_figures(measurements: Measurements, measured: Figures) -> Figures:
    """What the counted part and the files suggest for the figures that are not measured."""
    model = measurements.model
    beside = max(measurements.unaccounted_bytes, model.held_bytes) / VALUE_BYTES if model else 0
    parameters = max(model.parameters + beside if model else 0, measurements.stored.at_least) / MILLION
    # Operators without a formula may do nearly all the work, so the others suggest nothing.
    gflops = model.whole_pass_macs / BILLION if model and measurements.counts_all_operators else 0
    return Figures(
        parameters_m=parameters if parameters and measured.parameters_m is None else None,
        gflops_224=gflops if gflops and measured.gflops_224 is None else None,
    )


def write_verdict(verdict: Verdict, folder: Path) -> None:
    write_json(folder / VERDICT_FILE, msgspec.to_builtins(verdict))


def read_verdict(path: Path | str) -> Verdict:
    """Read a verdict.json, or the one in a folder."""
    path = Path(path) / VERDICT_FILE if Path(path).is_dir() else Path(path)
    content = read_json(path)
    if not isinstance(content, dict) or "verdict" not in content:
        raise MumuError(f"{path} is not a {VERDICT_FILE}. `mumu reproduce` writes one.")
    verdict = convert_stored(content, Verdict, VERDICT_FORMAT, path)
    return verdict if "coverage" in content else _upgraded(verdict)


def _upgraded(verdict: Verdict) -> Verdict:
    """Work out the fields that the first release did not store."""
    if not (verdict.run and verdict.agreement and verdict.measurements):
        return verdict
    compared, agreeing = verdict.agreement.compared, verdict.agreement.whole
    return msgspec.structs.replace(
        verdict,
        coverage=Coverage(verdict.run.submitted_images, compared, compared - agreeing),
        estimated=estimated_figures(verdict.measurements, verdict.measured),
    )
