"""The `<id>.json` that `mumu codabench pull` writes beside `<id>.zip`."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import msgspec

from mumu_scoring.common.atomic import write_json, write_text
from mumu_scoring.common.textfiles import convert, convert_stored, read_text

RECORD_FORMAT = 2
FINISHED = "Finished"
PULL_TIME_FILE = ".pulled"
"""The server's time at the last complete pull."""

_MAX_QUEUE_DELAY = timedelta(minutes=15)
CLOCK_STEP = timedelta(seconds=1)
"""The server states its times in whole seconds."""


class FactSheet(msgspec.Struct, frozen=True):
    team_name: str = ""
    codabench_username: str = ""
    affiliation: str = ""


class PlatformRecord(msgspec.Struct, frozen=True):
    """Version 1 ends at `fact_sheet`."""

    id: int | None = None
    owner: str = ""
    created_when: datetime | None = None
    """What Codabench shows. An upload through the API can set it."""
    status: str = FINISHED
    phase: int | None = None
    fact_sheet: FactSheet | None = None
    stored_when: datetime | None = None
    """When the storage received the ZIP's bytes, by its own clock."""
    seen_when: datetime | None = None
    """When the server queued the upload or first listed it to us, by its own clock."""
    storage_key: str | None = None
    storage_fault: str | None = None
    """Why the stored bytes may be another upload's. Such a record has no ZIP."""
    reruns: tuple[int, ...] = ()
    """The ids of the rows that only ran this upload again."""

    @property
    def uploaded(self) -> datetime | None:
        """The time that counts: the stated one, as far as the server's own clocks bear it out."""
        stated = self.created_when and self.created_when.replace(tzinfo=self.created_when.tzinfo or UTC)
        if stated and self.seen_when and not -CLOCK_STEP <= self.seen_when - stated <= _MAX_QUEUE_DELAY:
            stated = self.seen_when
        # The link to write a ZIP stays valid for days, so its bytes can be newer than its row.
        written = None if self.storage_fault else self.stored_when
        return max(filter(None, (stated, written))).astimezone(UTC) if stated else None

    @property
    def time_doubt(self) -> str | None:
        """What a jury should know of `uploaded`, if it is not simply the time that Codabench shows."""
        stated, uploaded = self.created_when, self.uploaded
        if not (stated and uploaded):
            return None
        if self.seen_when is None:
            return "Its record has only a time that the uploader can set. Pull the phase again."
        if abs(uploaded - stated) <= timedelta(minutes=1):
            return None
        return (
            f"Codabench shows {stated.astimezone(UTC):%F %T} UTC, which the uploader can set. "
            f"By the server's own clocks it came at {uploaded:%F %T}."
        )


def parse_record(content: Any, path: Path) -> PlatformRecord:
    return convert_stored(content, PlatformRecord, RECORD_FORMAT, path)


def write_pull_time(folder: Path, when: datetime) -> None:
    write_text(folder / PULL_TIME_FILE, when.isoformat())


def read_pull_time(folder: Path) -> datetime | None:
    path = folder / PULL_TIME_FILE
    return convert(read_text(path).strip(), datetime, path) if path.is_file() else None


def write_record(path: Path, record: PlatformRecord) -> None:
    write_json(path, {"format_version": RECORD_FORMAT, **msgspec.json.decode(msgspec.json.encode(record))})
