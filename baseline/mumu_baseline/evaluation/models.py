"""One view of all that can be looked at and evaluated: a run, a submission, or predictions in a file."""

import logging
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

import mumu_baseline
from mumu_baseline.config import flattened
from mumu_baseline.runs import BASE_FOLDER, RUN_FILE, TRAINING_FILE, Run, load_run
from mumu_baseline.runtime.settings import SETTINGS_FILE, read_settings
from mumu_ingestion.errors import PredictorError
from mumu_ingestion.session import BOOT_SCRIPT, Launch, Output, Session, TimeAndMemoryLimits
from mumu_scoring.common.errors import MumuError, SubmissionError, require
from mumu_scoring.common.files import file_stamp, walk_files
from mumu_scoring.common.textfiles import parse_yaml
from mumu_scoring.predictions import ModelInfo, Prediction
from mumu_scoring.rules import Rules, load_rules
from mumu_scoring.submission.findings import Findings
from mumu_scoring.submission.package import PREDICTIONS_FILE, open_package, unpack
from mumu_scoring.submission.predicting import checked_image
from mumu_scoring.submission.shapes import salvage_prediction
from mumu_scoring.submission.validation import read_submission, validate_submission

logger = logging.getLogger(__name__)

Answers = Generator[Prediction | str, None, None]
"""For each image in turn, its prediction, or why it cannot be read."""


def _stamps(path: Path) -> list[tuple[str, int, int]]:
    return [file_stamp(path / name) for name in walk_files(path)] if path.is_dir() else [file_stamp(path)]


def _own_code() -> list[tuple[str, int, int]]:
    """In a checkout, a participant changes it between two evaluations."""
    folder = Path(mumu_baseline.__file__).parent
    names = (name for name in walk_files(folder) if not name.startswith(("training/", "evaluation/")))
    return [file_stamp(folder / name) for name in names]


def _baseline() -> Any:
    return require("mumu_baseline.evaluation.running", "baseline")


@dataclass(frozen=True)
class Model(ABC):
    path: Path
    changes: dict[str, Any]
    """To the `predict` section of its config."""

    @property
    def rules(self) -> Rules | None:
        """Those that it was trained under, if it says."""
        return None

    @property
    def config(self) -> dict[str, Any]:
        """How it was made, by dotted keys."""
        return {}

    def stamps(self) -> object:
        """Changes when its predictions may."""
        return _stamps(self.path)

    @abstractmethod
    def predict(self, images: Mapping[str, Path]) -> Answers: ...

    def declared_costs(self, rules: Rules) -> ModelInfo | None:
        submission = validate_submission(self.path, rules=rules).submission
        return submission.model_info if submission else None

    def package(self) -> Any:
        """A context that gives its folder with inference.py."""
        raise MumuError(f"{self.path} holds no model.")


class RunModel(Model):
    @cached_property
    def run(self) -> Run:
        return load_run(self.path)

    @property
    def rules(self) -> Rules:
        return self.run.rules

    @property
    def config(self) -> dict[str, Any]:
        info = self.run.info
        data = {"training": list(map(str, self.run.splits)), "validation": info.validation, "init": info.init}
        data["teacher"] = info.teacher
        return flattened(self.run.portable_config | {"data": data}) | flattened({"predict": self.changes})

    def stamps(self) -> object:
        run = self.run
        folders = (Path(folder) for folder in (run.folder / BASE_FOLDER, run.info.base_model) if folder)
        bases = [_stamps(folder) for folder in folders if folder.is_dir()]
        return file_stamp(run.best_file), run.info.plan, bases, _own_code()

    def predict(self, images: Mapping[str, Path]) -> Answers:
        if not self.run.info.finished:
            logger.warning("%s is not finished. Taking its best step so far.", self.path)
        yield from _baseline().answers(_baseline().run_pipeline(self.run, self.changes), images)

    def declared_costs(self, rules: Rules) -> None:
        return None

    @contextmanager
    def package(self) -> Iterator[Path]:
        with TemporaryDirectory(prefix="mumu-package-") as scratch:
            yield _baseline().package_of(self.run, self.changes, Path(scratch))


class PackagedModel(Model):
    """A submission, as a folder or a ZIP. Its code runs in a process of its own."""

    @cached_property
    def config(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        with open_package(self.path, load_rules().upload, Findings()) as package:
            name = TRAINING_FILE if TRAINING_FILE in package.files else f"model/{SETTINGS_FILE}"
            # A team's config.yaml may hold anything.
            with suppress(KeyError, AttributeError, TypeError, ValueError, MumuError):
                found = flattened(parse_yaml(package.read(name).decode(), name))
        return found | flattened({"predict": self.changes})

    def stamps(self) -> object:
        return _stamps(self.path), _own_code() if self.changes else None

    @contextmanager
    def package(self) -> Iterator[Path]:
        with TemporaryDirectory(prefix="mumu-package-") as scratch:
            if self.path.is_file():
                unpack(self.path, Path(scratch), load_rules())
            folder = Path(scratch) if self.path.is_file() else self.path.resolve()
            if not (folder / "inference.py").is_file():
                raise SubmissionError(
                    f"{self.path} has no inference.py at its root. `mumu validate` says more."
                )
            yield folder

    def predict(self, images: Mapping[str, Path]) -> Answers:
        with self.package() as folder:
            yield from self._with_changes(folder, images) if self.changes else self._own(folder, images)

    def _with_changes(self, folder: Path, images: Mapping[str, Path]) -> Answers:
        try:
            settings = read_settings(folder / "model" / SETTINGS_FILE)
        except (OSError, ValueError, msgspec.MsgspecError):
            settings = None
        if settings is None or not (folder / "model" / "tag_head.safetensors").is_file():
            raise MumuError(
                f"--set and --categories change a run, or a package made of one. {self.path} is neither."
            )
        logger.info("For these changes, MUMU's code runs the weights of %s in place of its own.", self.path)
        return _baseline().answers(_baseline().package_pipeline(folder, settings, self.changes), images)

    def _own(self, folder: Path, images: Mapping[str, Path]) -> Answers:
        logger.info("Running the package's own code, inference.py of %s, with your rights.", self.path)
        launch = Launch([sys.executable, str(BOOT_SCRIPT)], {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"})
        session, step = Session(launch, TimeAndMemoryLimits(), Output()), "could not be loaded"
        try:
            session.load(folder, None)
            for name, path in images.items():
                step = f"failed on {path}"
                try:
                    checked_image(path)
                except MumuError as error:
                    yield str(error)
                else:
                    yield self._read(session.predict(path.absolute()), name, path)
        except PredictorError as error:
            raise SubmissionError(f"The predictor in {self.path} {step}: {error}") from error
        finally:
            session.close()

    def _read(self, answer: Any, name: str, path: Path) -> Prediction:
        findings = Findings()
        answer = answer | {"image_id": name} if isinstance(answer, dict) else answer
        prediction, _ = salvage_prediction(answer, f"predict() on {path}", findings)
        if findings.faults:
            raise SubmissionError("\n".join([f"In {self.path}:", *map(str, findings.faults.values())]))
        return prediction


class PredictionsFile(Model):
    """What a model predicted elsewhere."""

    def predict(self, images: Mapping[str, Path]) -> Answers:
        if self.changes:
            raise MumuError(
                f"{self.path} holds only predictions, which --set and --categories cannot change."
            )
        submission = read_submission(self.path)
        positions = {name: position for position, name in enumerate(submission.image_ids)}
        if missing := [name for name in images if name not in positions]:
            raise SubmissionError(
                f'{self.path} lacks {len(missing):,} of the images, such as "{missing[0]}".'
            )
        yield from (submission.prediction(positions[name]) for name in images)


def open_model(path: Path | str, changes: dict[str, Any] | None = None) -> Model:
    path, changes = Path(path), changes or {}
    if (path / "inference.py").is_file() or (path.is_file() and path.suffix.lower() == ".zip"):
        return PackagedModel(path, changes)
    if (path / RUN_FILE).is_file():
        return RunModel(path, changes)
    if path.is_file() and path.suffix.lower() == ".json":
        return PredictionsFile(path, changes)
    problem = f"{path} is no model." if path.exists() else f"There is nothing at {path}."
    raise MumuError(
        f"{problem} Name a run (with {RUN_FILE}), a submission's folder (with inference.py), its ZIP, "
        f"or a {PREDICTIONS_FILE}."
    )
