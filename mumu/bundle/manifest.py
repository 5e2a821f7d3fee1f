"""A bundle's competition.yaml, read as Codabench reads it. Lengths are those of its database columns."""

import zipfile
from typing import Annotated, Any, Literal

import msgspec
import yaml

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import convert

MANIFEST = "competition.yaml"
TASK_FILES = ("scoring_program", "ingestion_program", "input_data", "reference_data")
PHASE_FILES = ("public_data", "starting_kit")

Text = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
Label = Annotated[str, msgspec.Meta(min_length=1, max_length=36)]
Natural = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Page(msgspec.Struct):
    title: Annotated[str, msgspec.Meta(min_length=1, max_length=255)]
    file: str


class Task(msgspec.Struct):
    index: int
    key: str | None = None
    """Names a task that is on the platform already."""
    name: Text | None = None
    scoring_program: str | None = None
    ingestion_program: str | None = None
    input_data: str | None = None
    reference_data: str | None = None
    ingestion_only_during_scoring: bool = False


class Phase(msgspec.Struct):
    name: Text
    start: Any
    tasks: Annotated[list[int], msgspec.Meta(min_length=1)]
    index: int = 0
    end: Any = None
    max_submissions_per_day: Natural | None = 5
    max_submissions: Natural | None = 100
    execution_time_limit: Natural | None = None
    auto_migrate_to_this_phase: bool = False
    hide_output: bool = False
    public_data: str | None = None
    starting_kit: str | None = None


class Column(msgspec.Struct):
    title: Label
    key: Label
    index: Natural
    sorting: Literal["asc", "desc"] = "desc"
    precision: int = 2
    hidden: bool = False
    computation: Literal["avg", "sum", "min", "max"] | None = None


class Leaderboard(msgspec.Struct):
    title: Annotated[str, msgspec.Meta(min_length=1, max_length=64)]
    key: Label
    columns: Annotated[list[Column], msgspec.Meta(min_length=1)]
    primary_index: Natural = 0
    submission_rule: Literal[
        "Add",
        "Add_And_Delete",
        "Add_And_Delete_Multiple",
        "Force_Last",
        "Force_Latest_Multiple",
        "Force_Best",
    ] = "Add"


class Question(msgspec.Struct, forbid_unknown_fields=True):
    key: str
    type: Literal["checkbox", "text", "select"]
    title: str
    selection: str | list[Any]
    is_required: Literal["true", "false"]
    is_on_leaderboard: Literal["true", "false"]


class Manifest(msgspec.Struct):
    version: Literal[2, "2"]
    title: Text
    image: str
    terms: str
    pages: Annotated[list[Page], msgspec.Meta(min_length=1)]
    tasks: Annotated[list[Task], msgspec.Meta(min_length=1)]
    phases: Annotated[list[Phase], msgspec.Meta(min_length=1)]
    leaderboards: Annotated[list[Leaderboard], msgspec.Meta(min_length=1)]
    docker_image: str | None = None
    contact_email: Text | None = None
    reward: Text | None = None
    queue: str | None = None
    fact_sheet: dict[str, Question] | None = None
    accepts_only_result_submissions: Any = None

    def __post_init__(self) -> None:
        self.phases.sort(key=lambda phase: phase.index)


def read_manifest(bundle: zipfile.ZipFile) -> Manifest:
    names = bundle.namelist()
    if MANIFEST not in names:
        inner = [name for name in names if name.endswith(f"/{MANIFEST}")]
        advice = f" It is at {inner[0]}: zip that folder's content, not the folder." if inner else ""
        raise MumuError(f"{MANIFEST} is not at the root of the ZIP.{advice}")
    try:
        value = yaml.safe_load(bundle.read(MANIFEST).decode())
    except (yaml.YAMLError, ValueError) as error:
        raise MumuError(f"{MANIFEST} is not valid YAML in UTF-8: {' '.join(str(error).split())}.") from error
    return convert(value, Manifest, MANIFEST)


def folder_entries(bundle: zipfile.ZipFile, folder: str) -> dict[str, zipfile.ZipInfo]:
    """The files below a folder of the bundle, by their names within it."""
    prefix = entry_name(folder) + "/"
    inside = (entry for entry in bundle.infolist() if entry.filename.startswith(prefix))
    return {entry.filename.removeprefix(prefix): entry for entry in inside if not entry.is_dir()}


def entry_name(path: str) -> str:
    return path.removeprefix("./").rstrip("/")


def program_command(metadata: bytes) -> str | None:
    """The command in a program's metadata file, if it has one."""
    try:
        value = yaml.safe_load(metadata.decode())
    except (yaml.YAMLError, ValueError):
        return None
    command = value.get("command") if isinstance(value, dict) else None
    return command if isinstance(command, str) and command.strip() else None
