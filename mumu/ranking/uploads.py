"""The uploads to rank, with what the platform knows of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from mumu.codabench.pulling import RECORD_FORMAT
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import check_format_version, convert, read_json
from mumu_scoring.submission.package import PREDICTIONS_FILE


class FactSheet(msgspec.Struct, frozen=True):
    team_name: str = ""
    codabench_username: str = ""
    affiliation: str = ""


class PlatformRecord(msgspec.Struct, frozen=True):
    """The `<name>.json` that `mumu codabench pull` writes beside `<name>.zip`."""

    owner: str = ""
    created_when: datetime | None = None
    status: str = "Finished"
    phase: int | None = None
    fact_sheet: FactSheet | None = None


@dataclass(frozen=True)
class Upload:
    path: Path
    name: str
    record: PlatformRecord

    @property
    def uploaded(self) -> datetime:
        """An upload without a time comes after all that have one."""
        when = self.record.created_when or datetime.max
        return when if when.tzinfo else when.replace(tzinfo=UTC)


def find_uploads(paths: Sequence[Path]) -> list[Upload]:
    """Each path is a submission, or a folder of ZIPs."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise MumuError(f"There is no submission at {path}.")
        is_collection = path.is_dir() and not (path / PREDICTIONS_FILE).exists()
        members = sorted(path.glob("[!.]*.[zZ][iI][pP]")) if is_collection else []
        for member in members or [path]:
            found.setdefault(member.resolve(), member)
    # Teams all call their file submission.zip, so a shared name gives way to the path.
    stems = [resolved.stem for resolved in found]
    uploads = [
        Upload(path, stem if stems.count(stem) == 1 else str(path), _read_record(path))
        for stem, path in zip(stems, found.values(), strict=True)
    ]
    if len(phases := {upload.record.phase for upload in uploads} - {None}) > 1:
        raise MumuError(f"The uploads come from {len(phases)} phases. Rank one phase at a time.")
    return uploads


def _read_record(path: Path) -> PlatformRecord:
    if path.suffix.lower() != ".zip" or not (beside := path.with_suffix(".json")).is_file():
        return PlatformRecord()
    content = read_json(beside)
    if not isinstance(content, dict) or "predictions" in content:
        return PlatformRecord()
    check_format_version(content.get("format_version"), RECORD_FORMAT, beside)
    return convert(content, PlatformRecord, beside)
