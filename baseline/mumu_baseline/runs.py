"""A run: the folder that training writes. Its `model/` is the checkpoint of the best step."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from mumu_baseline.config import Config
from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.errors import MumuError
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


def load_run(folder: Path | str) -> Run:
    from mumu_baseline.migrate import upgrade_run_info

    folder = Path(folder)
    path = folder / RUN_FILE
    if not path.is_file():
        raise MumuError(f"{folder} is not a run: it has no {RUN_FILE}. `mumu train` makes one.")
    content = read_json(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    check_format_version(version, RUN_FORMAT, folder)
    return Run(folder, convert(upgrade_run_info(content) if version == 1 else content, RunInfo, path))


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
