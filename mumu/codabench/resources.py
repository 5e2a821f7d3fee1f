"""The parts of Codabench's answers that MUMU reads."""

from datetime import datetime
from decimal import Decimal
from typing import Any

import msgspec

from mumu.codabench.records import FINISHED
from mumu_scoring.common.codabench_worker import LEADERBOARD_COLUMNS


class _Resource(msgspec.Struct, frozen=True):
    pass


class Score(_Resource, frozen=True):
    id: int
    column_key: str
    score: Decimal


class Upload(_Resource, frozen=True):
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


class Log(_Resource, frozen=True):
    name: str
    data_file: str


class Details(_Resource, frozen=True):
    """Signed links to a submission's files."""

    data_file: str
    prediction_result: str | None = None
    logs: list[Log] = []


class DataSet(_Resource, frozen=True):
    id: int
    key: str
    type: str
    description: str | None = None
    was_created_by_competition: bool = False


class TaskInfo(_Resource, frozen=True):
    id: int
    key: str
    public_datasets: list[DataSet] = []


class PhaseInfo(_Resource, frozen=True):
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


class Page(_Resource, frozen=True):
    id: int
    title: str
    content: str


class Column(_Resource, frozen=True):
    id: int
    key: str


class Leaderboard(_Resource, frozen=True):
    id: int
    submission_rule: str
    columns: list[Column]


class Queue(_Resource, frozen=True):
    broker_url: str | None = None


class Competition(_Resource, frozen=True):
    id: int
    phases: list[PhaseInfo]
    title: str = ""
    published: bool = False
    terms: str | None = None
    docker_image: str | None = None
    pages: list[Page] = []
    leaderboards: list[Leaderboard] = []
    queue: Queue | None = None
    secret_key: str | None = None
    """Only organizers get this and the next. The key shows a visitor the unpublished competition."""
    whitelist_emails: list[str] = []


class Participant(_Resource, frozen=True):
    id: int
    username: str
    status: str
