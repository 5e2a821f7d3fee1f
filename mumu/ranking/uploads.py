"""The uploads to rank, with what the platform knows of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from mumu.codabench.records import PlatformRecord, parse_record
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import read_json
from mumu_scoring.submission.package import PREDICTIONS_FILE


@dataclass(frozen=True)
class Upload:
    path: Path
    name: str
    record: PlatformRecord
    damage: str | None = None
    """Why its record cannot be read."""

    @property
    def uploaded(self) -> datetime | None:
        return self.record.uploaded

    @property
    def place(self) -> tuple[datetime, str]:
        """Sorts by time. An upload without a time comes after all that have one."""
        return self.uploaded or datetime.max.replace(tzinfo=UTC), self.name


def find_uploads(paths: Sequence[Path]) -> list[Upload]:
    """Each path is a submission, or a folder of ZIPs. The earliest upload comes first."""
    by_target: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise MumuError(f"There is no submission at {path}.")
        is_collection = path.is_dir() and not (path / PREDICTIONS_FILE).exists()
        members = sorted(path.glob("[!.]*.[zZ][iI][pP]")) if is_collection else []
        for member in members or [path]:
            by_target.setdefault(member.resolve(), member)
    # Teams all call their file submission.zip, so a shared name gives way to the path.
    stems = [resolved.stem for resolved in by_target]
    uploads = [
        _read_upload(path, stem if stems.count(stem) == 1 else str(path))
        for stem, path in zip(stems, by_target.values(), strict=True)
    ]
    if len(phases := {upload.record.phase for upload in uploads} - {None}) > 1:
        raise MumuError(f"The uploads come from {len(phases)} phases. Rank one phase at a time.")
    return sorted(uploads, key=lambda upload: upload.place)


def lost_uploads(paths: Sequence[Path]) -> list[Upload]:
    """Those of which `mumu codabench pull` left a record, but no ZIP."""
    records = (record for path in paths for record in path.glob("*.json") if record.stem.isdecimal())
    files = (record.with_suffix(".zip") for record in records)
    uploads = (_read_upload(file, file.stem) for file in files if not file.exists())
    return [upload for upload in uploads if upload.record.owner]


def passed_over(paths: Sequence[Path], uploads: Sequence[Upload]) -> list[str]:
    """What else lies in the folders of ZIPs, such as a RAR file."""
    taken = {upload.path.resolve() for upload in uploads}
    taken |= {upload.path.with_suffix(".json").resolve() for upload in uploads if not upload.path.is_dir()}
    folders = (path for path in paths if path.is_dir() and path.resolve() not in taken)
    return sorted(str(file) for path in folders for file in path.glob("[!.]*") if file.resolve() not in taken)


def _read_upload(path: Path, name: str) -> Upload:
    if path.suffix.lower() != ".zip" or not (beside := path.with_suffix(".json")).is_file():
        return Upload(path, name, PlatformRecord())
    try:
        content = read_json(beside)
        if isinstance(content, dict) and "predictions" in content:
            return Upload(path, name, PlatformRecord())
        return Upload(path, name, parse_record(content, beside))
    except MumuError as error:
        return Upload(path, name, PlatformRecord(), str(error))
