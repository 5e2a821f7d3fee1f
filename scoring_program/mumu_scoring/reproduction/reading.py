"""Reading a rerun's folder, and turning what predict() returned into predictions."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import msgspec

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import check_format_version
from mumu_scoring.predictions import Prediction
from mumu_scoring.reproduction.record import (
    ANSWERS_FILE,
    RECORD_FILE,
    RERUN_FORMAT,
    Attempt,
    Failure,
    RerunRecord,
)
from mumu_scoring.rules import Rules
from mumu_scoring.submission.autofix import fix_prediction
from mumu_scoring.submission.checks import prediction_faults
from mumu_scoring.submission.columns import Submission, collect
from mumu_scoring.submission.findings import Findings
from mumu_scoring.submission.package import MB
from mumu_scoring.submission.shapes import salvage_prediction

_MAX_RECORD_BYTES = 256 * MB
_MAX_LINE_BYTES = 8 * MB


class DamagedRerun(MumuError):
    """The record cannot be read. A package that interferes with the runner can cause that."""


class Predictions:
    """Predictions by image id, kept as arrays."""

    def __init__(self, submission: Submission) -> None:
        self._submission = submission
        self._positions = {image_id: position for position, image_id in enumerate(submission.image_ids)}

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __contains__(self, image_id: object) -> bool:
        return image_id in self._positions

    def __getitem__(self, image_id: str) -> Prediction:
        return self._submission.prediction(self._positions[image_id])


Probe = dict[str, Prediction | Failure]
"""What came of one image's copies, by their kind."""


@dataclass
class Rerun:
    record: RerunRecord
    image_ids: list[str]
    """The images that were to be run."""
    answers: Predictions = field(init=False)
    failures: dict[str, Attempt] = field(default_factory=dict)
    probes: dict[str, Probe] = field(default_factory=dict)
    fixed: int = 0
    recovered: int = 0


def read_rerun(folder: Path, rules: Rules, image_ids: Collection[str] | None = None) -> Rerun:
    """With `image_ids`, those are the images that were to be run, whatever the record says."""
    try:
        with _open_plain(folder / RECORD_FILE) as file:
            content = json.loads(file.read(_MAX_RECORD_BYTES))
        check_format_version(content["format_version"], RERUN_FORMAT, RECORD_FILE)
        record = msgspec.convert(content, RerunRecord)
        rerun = Rerun(record, list(dict.fromkeys(record.image_ids if image_ids is None else image_ids)))
        with _open_plain(folder / ANSWERS_FILE) as file:
            rerun.answers = Predictions(collect(_answers(file, rerun, rules)))
        for image_id in rerun.image_ids:
            if attempts := record.probes.get(image_id):
                rerun.probes[image_id] = {
                    kind: _settle(one, image_id, rules)[0] for kind, one in attempts.items()
                }
    except (
        OSError,
        ValueError,
        TypeError,
        KeyError,
        RecursionError,
        MumuError,
        msgspec.MsgspecError,
    ) as error:
        raise DamagedRerun(f"The record of the rerun cannot be read: {str(error)[:300]}") from error
    return rerun


def _open_plain(path: Path) -> IO[bytes]:
    """Open a regular file, and no link: on Codabench, a link could lead into the reference."""
    if path.is_symlink() or path.parent.is_symlink() or not path.is_file():
        raise OSError(f"{path.name} is missing, or is no plain file.")
    return path.open("rb")


def _answers(file: IO[bytes], rerun: Rerun, rules: Rules) -> Iterator[Prediction]:
    waiting = set(rerun.image_ids)
    while line := file.readline(_MAX_LINE_BYTES):
        attempt = msgspec.convert(json.loads(line), Attempt)
        if attempt.image_id not in waiting:
            continue
        settled, was_fixed = _settle(attempt, attempt.image_id, rules)
        if isinstance(settled, Failure):
            rerun.failures[attempt.image_id] = Attempt(None, settled, attempt.image_id, attempt.attempts)
        else:
            waiting.remove(attempt.image_id)
            rerun.recovered += rerun.failures.pop(attempt.image_id, None) is not None
            rerun.fixed += was_fixed
            yield settled


def _settle(attempt: Attempt, image_id: str, rules: Rules) -> tuple[Prediction | Failure, bool]:
    """The answer as a legal prediction, and whether it needed the fixes of `mumu validate --fix`."""
    if attempt.error is not None:
        return attempt.error, False
    if not isinstance(attempt.answer, dict):
        return Failure("invalid", f"predict() returned {type(attempt.answer).__name__}, not a dict."), False
    value: dict[str, Any] = {**attempt.answer, "image_id": image_id}
    try:
        was_faulty = bool(faults := prediction_faults(value, rules))
        if was_faulty:
            fix_prediction(value, rules)
            faults = prediction_faults(value, rules)
    except OverflowError:
        faults = ["A number is too large."]
    if faults:
        return Failure("invalid", faults[0]), False
    return salvage_prediction(value, "", Findings())[0], was_faulty
