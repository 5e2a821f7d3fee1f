"""The parts of Codabench's answers that MUMU reads."""

from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

import msgspec

from mumu.bundle.settings import platform_date
from mumu.codabench.records import FINISHED
from mumu_scoring.common.codabench_worker import LEADERBOARD_COLUMNS


class Score(msgspec.Struct, frozen=True):
    id: int
    column_key: str
    score: Decimal


class Upload(msgspec.Struct, frozen=True):
    """A row of /api/submissions/."""

    id: int
    owner: str
    created_when: datetime
    status: str
    phase: int
    fact_sheet_answers: Any = None
    parent: int | None = None
    is_soft_deleted: bool = False
    filename: str = ""
    status_details: str | None = None
    scores: list[Score] = []
    on_leaderboard: bool = False

    @property
    def has_scores(self) -> bool:
        """The worker sends them a moment after the status."""
        keys = {score.column_key for score in self.scores}
        return self.status == FINISHED and keys >= set(LEADERBOARD_COLUMNS)

    @property
    def is_running(self) -> bool:
        return not self.has_scores and self.status not in ("Failed", "Cancelled")


class Log(msgspec.Struct, frozen=True):
    name: str
    data_file: str


class Details(msgspec.Struct, frozen=True):
    """Signed links to a submission's files."""

    data_file: str
    prediction_result: str | None = None
    logs: list[Log] = []


class DataSet(msgspec.Struct, frozen=True):
    id: int
    key: str
    type: str
    description: str | None = None
    was_created_by_competition: bool = False


class TaskInfo(msgspec.Struct, frozen=True):
    id: int
    key: str
    public_datasets: list[DataSet] = []


class PhaseInfo(msgspec.Struct, frozen=True):
    id: int
    name: str
    status: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    max_submissions_per_day: int | None = None
    max_submissions_per_person: int | None = None
    tasks: list[TaskInfo] = []
    public_data: DataSet | None = None
    starting_kit: DataSet | None = None

    @property
    def data_sets(self) -> dict[str, DataSet]:
        """By their key in competition.yaml. MUMU's phases have one task."""
        of_tasks = {data.type: data for task in self.tasks for data in task.public_datasets}
        downloads = {"public_data": self.public_data, "starting_kit": self.starting_kit}
        return of_tasks | {role: data for role, data in downloads.items() if data}

    def differences(self, wanted: Mapping[str, Any]) -> list[str]:
        """Where its dates and caps are not those of a phase in competition.yaml."""
        shown = {
            "start": self.start and platform_date(self.start),
            "end": self.end and platform_date(self.end),
            "max_submissions_per_day": self.max_submissions_per_day,
            "max_submissions": self.max_submissions_per_person,
        }
        return [
            f"{self.name}: {key} is {value}, and the bundle has {wanted[key]}."
            for key, value in shown.items()
            if value != wanted[key]
        ]


class Page(msgspec.Struct, frozen=True):
    id: int
    title: str
    content: str


class Column(msgspec.Struct, frozen=True):
    id: int
    key: str


class Leaderboard(msgspec.Struct, frozen=True):
    id: int
    submission_rule: str
    columns: list[Column]


class Queue(msgspec.Struct, frozen=True):
    broker_url: str | None = None


class Competition(msgspec.Struct, frozen=True):
    id: int
    phases: list[PhaseInfo]
    title: str = ""
    terms: str | None = None
    docker_image: str | None = None
    pages: list[Page] = []
    leaderboards: list[Leaderboard] = []
    queue: Queue | None = None
    secret_key: str | None = None
    """Only organizers get this and the next. The key shows a visitor the unpublished competition."""
    whitelist_emails: list[str] = []


class Participant(msgspec.Struct, frozen=True):
    id: int
    username: str
    status: str
