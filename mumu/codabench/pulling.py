"""A pulled folder: `<id>.zip` for each submission, and beside it `<id>.json` with its fact sheet."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from mumu.codabench.client import Platform
from mumu.codabench.records import (
    CLOCK_STEP,
    FINISHED,
    FactSheet,
    PlatformRecord,
    parse_record,
    write_pull_time,
    write_record,
)
from mumu.codabench.resources import Upload
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.outputs import SharedFolderKind, claim_output, head_has, ignore_in_git
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.common.textfiles import read_json

# The server puts the time and a random part into each key. A key that it has cut lacks both.
_WHOLE_KEY = re.compile(r"/\d{4}-\d\d-\d\d-(?P<epoch>\d+)/[0-9a-f]{12}/[^/]*$")
_RENAME = 'The team must upload it again, without "private" in its name.'
_PULLED = SharedFolderKind(
    "pulled phase",
    lambda folder: any(
        head_has(path, '"fact_sheet"', '"created_when"') for path in folder.glob("[0-9]*.json")
    ),
    members=("[0-9]*.json", "[0-9]*.zip"),
)


@dataclass
class PulledPhase:
    uploads: list[Upload]
    downloaded: list[int] = field(default_factory=list)
    """The others were in the folder already, or failed."""
    failed: dict[int, str] = field(default_factory=dict)
    reruns: dict[int, int] = field(default_factory=dict)
    """For each row that only reran an upload, the id of that upload. These rows are not in `uploads`."""
    records: dict[int, PlatformRecord] = field(default_factory=dict)
    """All that the folder holds, with the uploads that Codabench no longer lists."""
    rows: list[Upload] = field(default_factory=list)
    """All that Codabench lists."""


def pull_phase(platform: Platform, phase: int, out: Path, *, progress: Progress = no_progress) -> PulledPhase:
    """Bring `out` up to date. A ZIP that is there is kept, and so is the evidence of its time."""
    is_new = not out.exists()
    with claim_output(out, _PULLED):
        if is_new:  # A folder of the user's may hold files that belong in git.
            ignore_in_git(out)
        records = _records_in(out, phase)
        pulled = PulledPhase([], records=records, rows=listed_rows(platform, phase))
        pull = _Pull(platform, out, pulled, listed_when=platform.clock)
        for done, row in enumerate(pulled.rows, start=1):
            try:
                pull.update(row)
            except MumuError as error:
                pulled.failed[row.id] = str(error)
            progress("Downloading submissions", done, len(pulled.rows))
        if not pulled.failed:
            write_pull_time(out, pull.listed_when)
    pulled.uploads += (row for row in pulled.rows if row.id in records and row.id not in pulled.reruns)
    return pulled


def listed_rows(platform: Platform, phase: int) -> list[Upload]:
    """By id. A phase with several tasks has a child for each, with the same ZIP as its parent."""
    rows = {
        row.id: row
        for row in platform.uploads(phase)
        if row.phase == phase and row.parent is None and not row.is_soft_deleted
    }
    return [rows[number] for number in sorted(rows)]


@dataclass
class _Pull:
    platform: Platform
    out: Path
    pulled: PulledPhase
    listed_when: datetime

    def update(self, row: Upload) -> None:
        records = self.pulled.records
        original = next((record for record in records.values() if row.id in record.reruns), None)
        known = records.get(row.id)
        if original:
            self._note_rerun(original, row)
        elif known and known.seen_when and (known.storage_fault or self._zip(row.id).is_file()):
            self._save(replace(known, status=_status(known, row), fact_sheet=_fact_sheet(row)))
        else:
            self._add(row, known)

    def _add(self, row: Upload, known: PlatformRecord | None) -> None:
        record = PlatformRecord(
            id=row.id,
            owner=row.owner,
            created_when=row.created_when,
            status=_status(known, row),
            phase=row.phase,
            fact_sheet=_fact_sheet(row),
            seen_when=(known and known.seen_when) or self._seen_when(row),
            storage_key=(key := self.platform.stored_name(row)),
            reruns=known.reruns if known else (),
        )
        sharers = [
            other for other in self.pulled.records.values() if other.storage_key == key and other.id != row.id
        ]
        if not _WHOLE_KEY.search(key):
            self._add_under_cut_key(row, record, sharers)
        elif not sharers:
            # A ZIP that an earlier pull saved stays, and needs only its time.
            target = None if self._zip(row.id).is_file() else self._zip(row.id)
            self._save(replace(record, stored_when=self.platform.download(row, target)))
            self.pulled.downloaded += [row.id] if target else []
        elif sharers[0].owner == row.owner:
            self._note_rerun(sharers[0], row)
        else:
            self._withhold(record, f"It names the file of {_named(sharers[:1])}.")

    def _add_under_cut_key(self, row: Upload, record: PlatformRecord, sharers: list[PlatformRecord]) -> None:
        """All files whose names end alike share this key, and it holds the one that came last."""
        arrived = self.out / f".{row.id}.zip.partial"
        stored_when = self.platform.download(row, arrived)
        record = replace(record, stored_when=stored_when)
        claimants = [other for other in sharers if other.stored_when == stored_when and _may_own(other)]
        rivals = [other for other in claimants if other.owner != row.owner]
        if not _may_own(record):
            self._withhold(record, f"A later upload replaced its file in Codabench's storage. {_RENAME}")
        elif rivals:
            for party in (*claimants, record):
                others = _named(other for other in (*claimants, record) if other is not party)
                self._withhold(party, f"Its file in Codabench's storage may be that of {others}. {_RENAME}")
        elif claimants:
            self._note_rerun(claimants[0], row)
        else:
            self._set_aside(row.id)  # A pull that kept no evidence may have saved another team's.
            arrived.replace(self._zip(row.id))
            self._save(record)
            self.pulled.downloaded.append(row.id)
        arrived.unlink(missing_ok=True)

    def _seen_when(self, row: Upload) -> datetime:
        """The server names the file for an upload's output when it queues the upload."""
        link = self.platform.details(row.id).prediction_result or ""
        stamp = _WHOLE_KEY.search(link.partition("?")[0])
        queued = datetime.fromtimestamp(int(stamp["epoch"]), UTC) if stamp else self.listed_when
        return min(queued, self.listed_when)

    def _note_rerun(self, original: PlatformRecord, row: Upload) -> None:
        assert original.id is not None
        self.pulled.reruns[row.id] = original.id
        reruns = tuple(sorted({*original.reruns, row.id}))
        self._save(
            replace(original, reruns=reruns, status=FINISHED if row.status == FINISHED else original.status)
        )

    def _withhold(self, record: PlatformRecord, fault: str) -> None:
        self._set_aside(record.id)
        self._save(replace(record, storage_fault=fault))

    def _set_aside(self, number: int | None) -> None:
        if self._zip(number).is_file():
            self._zip(number).replace(self.out / f".{number}.disputed")

    def _zip(self, number: int | None) -> Path:
        return self.out / f"{number}.zip"

    def _save(self, record: PlatformRecord) -> None:
        assert record.id is not None
        if self.pulled.records.get(record.id) != record:
            write_record(self.out / f"{record.id}.json", record)
            self.pulled.records[record.id] = record


def _may_own(record: PlatformRecord) -> bool:
    """Whether the stored bytes were there when the upload was."""
    stored, seen = record.stored_when, record.seen_when
    return bool(stored and seen and stored <= seen + CLOCK_STEP)


def _named(records: Iterable[PlatformRecord]) -> str:
    return ", ".join(f"submission {record.id} by {record.owner}" for record in records)


def _status(known: PlatformRecord | None, row: Upload) -> str:
    """An upload that has finished once keeps its place under the cap, whatever its status becomes."""
    return FINISHED if known and known.status == FINISHED else row.status


def _records_in(out: Path, phase: int) -> dict[int, PlatformRecord]:
    records = {}
    for number in sorted(int(path.stem) for path in out.glob("*.json") if path.stem.isdecimal()):
        path = out / f"{number}.json"
        try:
            content = read_json(path)
        except MumuError:
            continue  # A damaged record is written anew.
        records[number] = record = replace(parse_record(content, path), id=number)
        if record.phase != phase:
            raise MumuError(f"{out} holds submissions of phase {record.phase}. Name another folder.")
    return records


def _fact_sheet(row: Upload) -> FactSheet | None:
    # An upload through the API can omit the answers, and a later edit can put any JSON there.
    answers = row.fact_sheet_answers if isinstance(row.fact_sheet_answers, dict) else {}
    values = [str(answers.get(key) or "") for key in FactSheet.__struct_fields__]
    return FactSheet(*values) if any(values) else None
