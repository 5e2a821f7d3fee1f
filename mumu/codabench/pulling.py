"""A pulled folder: `<id>.zip` for each submission, and beside it `<id>.json` with its fact sheet."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from mumu.codabench.client import Platform, Upload
from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.outputs import SharedFolderKind, claim_output, head_has, ignore_in_git
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.common.textfiles import check_format_version, read_json

logger = logging.getLogger(__name__)

RECORD_FORMAT = 1
FACT_SHEET_KEYS = ("team_name", "codabench_username", "affiliation")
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


def pull_phase(platform: Platform, phase: int, out: Path, *, progress: Progress = no_progress) -> PulledPhase:
    """Bring `out` up to date. A ZIP that is there is kept, and every record is written anew."""
    is_new = not out.exists()
    with claim_output(out, _PULLED):
        if is_new:  # A folder of the user's may hold files that belong in git.
            ignore_in_git(out)
        return _pull(platform, phase, out, progress)


def _pull(platform: Platform, phase: int, out: Path, progress: Progress) -> PulledPhase:
    earlier = _records_in(out, phase)
    # A phase with several tasks has a child for each, with the same ZIP as its parent.
    listed = {
        upload.id: upload
        for upload in platform.uploads(phase)
        if upload.phase == phase and upload.parent is None and not upload.is_soft_deleted
    }
    pulled = _without_reruns(platform, [listed[number] for number in sorted(listed)])
    for done, upload in enumerate(pulled.uploads, start=1):
        try:
            if not (out / f"{upload.id}.zip").is_file():
                platform.download(upload, out / f"{upload.id}.zip")
                pulled.downloaded.append(upload.id)
            write_json(out / f"{upload.id}.json", _record(upload))
        except MumuError as error:
            pulled.failed[upload.id] = str(error)
        progress("Downloading submissions", done, len(pulled.uploads))
    if gone := sorted(earlier - set(listed)):
        logger.warning(
            "Codabench no longer lists these submissions: %s. They stay in %s until you remove them.",
            ", ".join(map(str, gone)),
            out,
        )
    return pulled


def _without_reruns(platform: Platform, rows: list[Upload]) -> PulledPhase:
    """An upload keeps its first id and time, and has finished if any run of it has."""
    pulled, counts = PulledPhase([]), Counter(row.owner for row in rows)
    originals: dict[tuple[str, str], Upload] = {}
    for row in rows:
        try:
            key = row.owner, platform.stored_name(row) if counts[row.owner] > 1 else ""
        except MumuError as error:
            pulled.failed[row.id] = str(error)
            continue
        if (first := originals.setdefault(key, row)) is not row:
            pulled.reruns[row.id] = first.id
            originals[key] = (
                first if first.status == "Finished" else msgspec.structs.replace(first, status=row.status)
            )
    pulled.uploads += originals.values()
    return pulled


def _records_in(out: Path, phase: int) -> set[int]:
    numbers = set()
    for path in out.glob("*.json"):
        if path.stem.isdecimal():
            try:
                record = read_json(path)
            except MumuError:
                continue  # A damaged record is written anew.
            record = record if isinstance(record, dict) else {}
            check_format_version(record.get("format_version"), RECORD_FORMAT, path)
            if record.get("phase") != phase:
                raise MumuError(
                    f"{out} holds submissions of phase {record.get('phase')}. Name another folder."
                )
            numbers.add(int(path.stem))
    return numbers


def _record(upload: Upload) -> dict[str, Any]:
    answers = upload.fact_sheet_answers
    # An upload through the API can omit the answers, and a later edit can put any JSON there.
    answered = isinstance(answers, dict) and any(answers.get(key) for key in FACT_SHEET_KEYS)
    return {
        "format_version": RECORD_FORMAT,
        "id": upload.id,
        "owner": upload.owner,
        "created_when": upload.created_when.isoformat(),
        "status": upload.status,
        "phase": upload.phase,
        "fact_sheet": {key: str(answers.get(key) or "") for key in FACT_SHEET_KEYS} if answered else None,
    }
