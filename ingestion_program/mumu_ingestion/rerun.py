"""A whole rerun: every image, then the probes. It records what happened, and judges nothing."""

import hashlib
import json
import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from mumu_ingestion import defaults
from mumu_ingestion.copies import is_readable
from mumu_ingestion.driver import Driver, Halted, was_stopped
from mumu_ingestion.files import PREDICTIONS_FILE
from mumu_ingestion.journal import LOG_FILE, RECORD_FILE, RERUN_FORMAT, Journal, write_whole
from mumu_ingestion.probes import Probes
from mumu_ingestion.profiling import Progress, no_progress, summarize
from mumu_ingestion.sandbox import Interpreter, Workspace, describe_isolation, prepare_launch
from mumu_ingestion.session import TimeAndMemoryLimits
from mumu_ingestion.weight_headers import count_stored_parameters

log = logging.getLogger(__name__)

# The counters share a process with the package, so code that knows of them can mislead them.
_EVASIVE_WORDS = (
    "_mumu_child", "mumu-reply", "_python_dispatch", "_mode_utils", "_DisableTorchDispatch",
    "torch_dispatch_stack", "_global_forward_", "DispatchKeyGuard",
)  # fmt: skip
_MAX_FAILURES_IN_A_ROW = 20
_MAX_STOPS_IN_A_ROW = 3
_MAX_FAILED_RETRIES = 3


@dataclass(frozen=True)
class Plan:
    images: Mapping[str, Path]
    interpreter: Interpreter
    sandboxed: bool
    limits: TimeAndMemoryLimits
    predictor: str | None = None
    sample: int | None = None
    seed: int | None = None
    """Drawn at random by default, so that no team can know which images are checked."""
    probes: int = defaults.PROBES
    concealed: Sequence[Path] = ()
    not_installed: Sequence[str] = ()


def rerun(
    workspace: Workspace, plan: Plan, out: Path, identity: dict[str, Any], progress: Progress = no_progress
) -> None:
    """Run the package in `workspace`, which is a copy that may be changed, and write the record to `out`.

    An earlier run in `out` is continued if it has the same `identity`.
    """
    journal = Journal(out, identity, plan.seed, secrets.randbelow(2**31))
    run = _Run(workspace, plan, journal, progress)
    try:
        run.predict_all()
        run.probe()
    finally:
        run.driver.close()
        run.note_side_effects()
        with (out / LOG_FILE).open("a", encoding="utf-8") as file:
            file.write(run.driver.output.text())
    write_whole(out / RECORD_FILE, run.record())


def shuffled(image_ids: Sequence[str], seed: int) -> list[str]:
    """An order that no release of Python changes. Any start of it is a fair sample."""

    def place(image_id: str) -> bytes:
        return hashlib.sha256(f"{seed} {image_id}".encode(errors="surrogateescape")).digest()

    return sorted(image_ids, key=place)


def _search_code(package: Path) -> dict[str, str]:
    """Map each telling word to the first source file that holds it."""
    mentions: dict[str, str] = {}
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".yaml") and path.is_file():
            text = path.read_text(encoding="utf-8", errors="replace")
            for word in filter(text.__contains__, (PREDICTIONS_FILE, *_EVASIVE_WORDS)):
                mentions.setdefault(word, path.relative_to(package).as_posix())
    return mentions


class _Run:
    def __init__(self, workspace: Workspace, plan: Plan, journal: Journal, progress: Progress) -> None:
        self.workspace, self.plan, self.journal, self.progress = workspace, plan, journal, progress
        self.image_ids = shuffled(list(plan.images), journal.seed)[: plan.sample]
        self.stored = count_stored_parameters(workspace.package)
        self.mentions = _search_code(workspace.package)
        self.withheld = workspace.root / "withheld"
        if (workspace.package / PREDICTIONS_FILE).is_file():
            (workspace.package / PREDICTIONS_FILE).replace(self.withheld)
        launch = partial(
            prepare_launch, plan.interpreter, workspace, sandboxed=plan.sandboxed, concealed=plan.concealed
        )
        self.driver = Driver(launch, workspace.package, workspace.inbox, plan.limits, plan.predictor)
        self.probes = Probes()
        self.halt: dict[str, str] | None = None
        self._earlier_output = journal.output_bytes

    def predict_all(self) -> None:
        waiting = [image_id for image_id in self.image_ids if image_id not in self.journal.outcomes]
        if len(waiting) < len(self.image_ids):
            log.info(f"Resuming after {len(self.image_ids) - len(waiting):,} images that were run before.")
        try:
            self._first_attempts(waiting)
            self.driver.finish()
            self._retries()
            self.driver.finish()
        except Halted as halted:
            self.halt = halted.error.as_record()
        if self.driver.latest is not None:
            self.journal.usage.add_peaks(self.driver.latest)

    def _predict(self, image_id: str) -> dict[str, Any]:
        image = self.plan.images[image_id]
        outcome = self.driver.answer(image, self.journal.usage.timed_predict)
        if "error" in outcome and not is_readable(image):
            outcome["error"] = {**outcome["error"], "kind": "unreadable"}
        self.note_side_effects()
        self.journal.add(image_id, outcome)
        return outcome

    def _first_attempts(self, waiting: list[str]) -> None:
        failures = stops = 0
        for done, image_id in enumerate(waiting, start=len(self.image_ids) - len(waiting) + 1):
            outcome = self._predict(image_id)
            self.progress("Predicting", done, len(self.image_ids))
            failures = failures + 1 if "error" in outcome else 0
            stops = stops + 1 if was_stopped(outcome) else 0
            if failures >= _MAX_FAILURES_IN_A_ROW or stops >= _MAX_STOPS_IN_A_ROW:
                return

    def _retries(self) -> None:
        """A failure counts against a package only if a fresh process repeats it."""
        failures = 0
        for image_id in filter(self.journal.failed, self.image_ids):
            if "error" in self._predict(image_id):
                failures += 1
                self.driver.finish()
            if failures >= (_MAX_FAILED_RETRIES if any(map(self.journal.answered, self.image_ids)) else 1):
                return

    def probe(self) -> None:
        if self.halt is not None and self.halt["kind"] == "deadline":
            return
        usable = (
            one for one in self.image_ids if self.journal.answered(one) and is_readable(self.plan.images[one])
        )
        chosen = {image_id: self.plan.images[image_id] for image_id in islice(usable, self.plan.probes)}
        scratch = self.workspace.root / "copies"
        scratch.mkdir()
        if chosen and self.halt is None:
            self.probes.run(self.driver, chosen, scratch, self.progress)
        errors = json.dumps(
            [self.halt, *(outcome.get("error") for outcome in self.journal.outcomes.values())]
        )
        if (PREDICTIONS_FILE in self.mentions or PREDICTIONS_FILE in errors) and self.withheld.exists():
            restored = self.workspace.package / PREDICTIONS_FILE
            if not restored.is_dir():
                self.withheld.replace(restored)
                first = self.image_ids[: min(self.plan.probes, 4)]
                self.probes.run_with_predictions(
                    self.driver, {one: self.plan.images[one] for one in first}, scratch
                )

    def note_side_effects(self) -> None:
        self.journal.left_behind |= self.driver.left_behind
        self.journal.output_bytes = self._earlier_output + self.driver.output.size

    def record(self) -> dict[str, Any]:
        self.journal.save_state()
        outcomes = [self.journal.outcomes[one] for one in self.image_ids if self.journal.answered(one)]
        seconds = [outcome["seconds"] for outcome in outcomes]
        measurements = summarize(self.journal.usage, seconds[1:] or seconds, self.probes.model)
        return {
            "format_version": RERUN_FORMAT,
            "image_ids": self.image_ids,
            "seed": self.journal.seed,
            "isolation": describe_isolation(self.plan.sandboxed),
            "python": self.plan.interpreter.version,
            "not_installed": self.plan.not_installed,
            "predictor": self.driver.class_name,
            "image_timeout_s": self.plan.limits.image_seconds,
            "halt": self.halt,
            "measurements": {**measurements, "stored": asdict(self.stored)},
            "probes": self.probes.outcomes,
            "probe_error": self.probes.error,
            "output_bytes": self.journal.output_bytes,
            "left_behind": sorted(self.journal.left_behind),
            "evasive_code": [
                f"{word} in {self.mentions[word]}" for word in _EVASIVE_WORDS if word in self.mentions
            ],
        }
