"""What training records: a run's run.json, and the provenance in its checkpoint, which is `model/`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from mumu_baseline.config import Config
from mumu_baseline.runtime.settings import SETTINGS_FORMAT
from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.files import value_digest
from mumu_scoring.common.textfiles import check_format_version, convert, read_json
from mumu_scoring.rules import Rules, rules_with

RUN_FORMAT = 2
RUN_FILE = "run.json"
MODEL_FOLDER = "model"
RESUME_FILE = "checkpoint.pt"
TENSORBOARD_FOLDER = "tensorboard"
WORK_FOLDER = ".work"
"""What training needs until the run finishes."""
INITIAL_FOLDER = f"{WORK_FOLDER}/initial"
"""The checkpoint before the first step."""
PROVENANCE_FILE = "training.json"
RUNTIME_NAME = "unified_runtime"
PACKAGE_MARKER = f"{RUNTIME_NAME}/predictor.py"
OUTPUTS = Path("outputs")
UNRECORDED = "unrecorded"
"""In place of a digest that an older run does not have."""


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that decides a run's weights. A run resumes only under the same plan."""

    config: Config
    rules: dict[str, Any]
    steps: int
    images_per_step: int
    data_digest: str | None = None
    validation_digest: str | None = None
    images_digest: str | None = None
    init_digest: str | None = None
    teacher_digest: str | None = None


class Validated(msgspec.Struct, frozen=True):
    step: int
    score: float
    scores: dict[str, float]
    box_sources: dict[str, float] = {}
    """B from each source of boxes that there was to choose from."""


class RunInfo(msgspec.Struct, frozen=True, kw_only=True):
    """The paths are where this machine had its inputs. Only --resume and the defaults of --init use them."""

    format_version: int = RUN_FORMAT
    plan: Plan
    base_model: str | None = None
    base_revision: str | None = None
    splits: tuple[str, ...] = ()
    validation: str | None = None
    init: str | None = None
    teacher: str | None = None
    finished: bool = False
    best: Validated | None = None


@dataclass(frozen=True)
class Run:
    folder: Path
    info: RunInfo

    @property
    def config(self) -> Config:
        return self.info.plan.config

    @property
    def rules(self) -> Rules:
        return rules_with(self.info.plan.rules, self.folder / RUN_FILE)

    @property
    def splits(self) -> list[Path]:
        return list(map(Path, self.info.splits))

    def updated(self, **changes: Any) -> "Run":
        """Write run.json with these changes."""
        run = Run(self.folder, msgspec.structs.replace(self.info, **changes))
        write_json(self.folder / RUN_FILE, msgspec.to_builtins(run.info))
        return run


def digest_of(*values: Any) -> str:
    return value_digest(values)[:32]


class Stage(msgspec.Struct, frozen=True, kw_only=True):
    """One run in a model's history."""

    steps: int
    images_per_step: int
    lora_rank: int = 0
    """0 if no LoRA was merged into the weights."""
    generated_data: bool = False
    teacher: str | None = None
    """The names of the models that gave labels."""


class Provenance(msgspec.Struct, frozen=True, kw_only=True):
    """training.json: how the weights came about."""

    format_version: int = SETTINGS_FORMAT
    config: dict[str, Any] | None = None
    rules: dict[str, Any]
    stages: tuple[Stage, ...] = ()
    """The first run, and then each that started from it with --init."""
    train_digests: tuple[str, ...] = ()
    validation_digests: tuple[str, ...] = ()
    """Of the labels of each split that any stage used."""
    description: str = ""
    """In place of `stages`, where an older package did not record them."""

    def save(self, folder: Path) -> None:
        write_json(folder / PROVENANCE_FILE, msgspec.to_builtins(self))


def read_provenance(folder: Path) -> Provenance:
    content = read_json(path := folder / PROVENANCE_FILE)
    check_format_version(
        content.get("format_version") if isinstance(content, dict) else None, SETTINGS_FORMAT, path
    )
    return convert(content, Provenance, path)
