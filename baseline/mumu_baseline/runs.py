"""A run: the folder that training writes."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from mumu_baseline.config import Config
from mumu_baseline.runtime.settings import Category
from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.files import value_digest
from mumu_scoring.common.textfiles import check_format_version, convert, read_json
from mumu_scoring.rules import Rules, rules_with

if TYPE_CHECKING:
    from mumu_baseline.families.checkpoints import Checkpoint

RUN_FORMAT = 1
RUN_FILE = "run.json"
BEST_FILE = "best.safetensors"
CHECKPOINT_FILE = "checkpoint.pt"
INHERITED_FILE = "inherited.safetensors"
"""Weights of the base model that an earlier run changed, in a way that this one cannot go on with."""
BASE_FOLDER = "base"
BOARD_FOLDER = "tensorboard"
WORK_FOLDER = ".work"
"""What tasks keep between steps, until the run finishes."""
TRAINING_FILE = "training.yaml"
"""In a package: the config of its run."""
OUTPUTS = Path("outputs")


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that decides a run's weights. A run resumes only under the same plan."""

    config: Config
    rules: dict[str, Any]
    data_digest: str | None
    validation_digest: str | None
    steps: int
    images_per_step: int
    init_digest: str | None = None


class Validated(msgspec.Struct, frozen=True):
    step: int
    score: float
    scores: dict[str, float]
    box_sources: dict[str, float] = {}
    """B from each source of boxes that there was to choose from."""


class RunInfo(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = RUN_FORMAT
    plan: Plan
    base_model: str | None
    """None for a model from scratch, whose first weights are in base/."""
    base_revision: str | None
    data: str | None
    validation: str | None
    generated: bool
    categories: tuple[Category, ...]
    heads: dict[str, dict[str, Any]] = {}
    """What each head other than the tag head is built from."""
    more_data: tuple[str, ...] = ()
    """The training splits after the first."""
    init: str | None = None
    """The run that this one started from."""
    teacher: str | None = None
    """The run that labelled the training images that lacked boxes or captions."""
    inherited_thresholds: dict[str, float] = {}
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
        return [Path(folder) for folder in (self.info.data, *self.info.more_data) if folder]

    @property
    def best_file(self) -> Path:
        if not (self.folder / BEST_FILE).is_file():
            raise MumuError(
                f"{self.folder} has no weights yet. Go on with: mumu train --resume --out {self.folder}"
            )
        return self.folder / BEST_FILE

    @property
    def checkpoint(self) -> "Checkpoint":
        from mumu_baseline.families.checkpoints import Checkpoint

        own = str((self.folder / BASE_FOLDER).resolve())
        return Checkpoint(self.info.base_model or own, self.info.base_revision)

    @property
    def model_name(self) -> str:
        """Without the path of a local folder, which has no place in a submission."""
        name = self.info.base_model
        if name is None:
            return f"{self.config.name} (from scratch)"
        return Path(name).name if Path(name).is_absolute() else name

    @property
    def portable_config(self) -> dict[str, Any]:
        """The config without local paths, and without the length that does not count."""

        def portable(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: portable(each) for key, each in value.items()}
            is_path = isinstance(value, str) and (Path(value).is_absolute() or value.startswith((".", "~")))
            return Path(value).name if is_path else value

        values = portable(msgspec.to_builtins(self.config))
        del values["train"]["steps" if self.config.train.steps is None else "epochs"]
        return values

    def save(self) -> None:
        write_json(self.folder / RUN_FILE, msgspec.to_builtins(self.info))


def digest_of(*values: Any) -> str:
    return value_digest(values)[:32]


def load_run(folder: Path | str) -> Run:
    folder = Path(folder)
    path = folder / RUN_FILE
    if not path.is_file():
        raise MumuError(
            f"{folder} is not a run: it has no {RUN_FILE}. `mumu train` makes one. "
            "A model of your own is packed by the starting kit's make_submission.py."
        )
    content = read_json(path)
    check_format_version(
        content.get("format_version") if isinstance(content, dict) else None, RUN_FORMAT, folder
    )
    with suppress(KeyError, TypeError, AttributeError):
        # A run from before this option goes on predicting what it did.
        content["plan"]["config"]["predict"].setdefault("consistent_tags", False)
    return Run(folder, convert(content, RunInfo, path))


def latest_run(*, finished: bool = True) -> Run:
    """The newest finished run under outputs/, or the newest unfinished one."""
    files = [path for pattern in ("*", "*/*") for path in OUTPUTS.glob(f"{pattern}/{RUN_FILE}")]
    for path in sorted(files, key=lambda path: path.stat().st_mtime_ns, reverse=True):
        try:
            run = load_run(path.parent)
        except MumuError:
            continue  # Other tools write files of this name too.
        if run.info.finished == finished and not any(part.startswith(".") for part in path.parts):
            return run
    advice = "Train one with `mumu train`, or name one with --run." if finished else "Name it with --out."
    raise MumuError(f"There is no {'finished' if finished else 'unfinished'} run under {OUTPUTS}/. {advice}")
