"""Create a competition from a bundle, or bring one up to date with it."""

import base64
import json
import logging
import tempfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
import yaml

from mumu.bundle.archive import DamagedZipError, open_zip
from mumu.bundle.check import is_uuid, require_acceptable
from mumu.bundle.manifest import MANIFEST, PHASE_FILES, TASK_FILES, entry_name, folder_entries
from mumu.codabench.client import POLL_S, Platform, RefusedError
from mumu.codabench.resources import Competition, DataSet, PhaseInfo
from mumu_scoring.common.archives import write_zip
from mumu_scoring.common.errors import MumuError

logger = logging.getLogger(__name__)

_MAX_UNPACKING_S = 3600
_OUR_DESCRIPTION = "Uploaded by mumu codabench upload"
_COMPETITION_KEYS = ("title", "description", "docker_image", "contact_email", "reward", "fact_sheet")
_HIDING_KEYS = ("hide_output", "hide_prediction_output", "hide_score_output")


class _Creation(msgspec.Struct):
    status: str | None
    details: str | None = None
    resulting_competition: int | None = None


def create_competition(platform: Platform, bundle: Path) -> int:
    """Return the id of the new competition, which is not published."""
    require_acceptable(bundle)
    status_id = platform.upload_data_set(bundle, "competition_bundle").status_id
    logger.info("Uploaded. Codabench is unpacking the bundle.")
    deadline = time.monotonic() + _MAX_UNPACKING_S
    while time.monotonic() < deadline:
        creation = platform.ask("GET", f"/api/competitions/{status_id}/creation_status/", _Creation)
        if creation.status == "Failed":
            raise MumuError(f"Codabench could not unpack {bundle}: {creation.details}")
        if creation.resulting_competition:
            return creation.resulting_competition
        time.sleep(POLL_S)
    raise MumuError("Codabench has not unpacked the bundle after an hour. Look under Benchmarks, Management.")


def update_competition(platform: Platform, number: int, bundle: Path) -> list[str]:
    """Keep the teams, the uploads and the scores, and return the names of the files that were replaced."""
    require_acceptable(bundle)
    competition = platform.organized_competition(number)
    with open_zip(bundle) as archive, tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
        cleanup.callback(_delete_unused, platform, competition)
        manifest = yaml.safe_load(archive.read(MANIFEST))
        files = _Files(platform, archive, Path(scratch))
        phases = []
        for phase, wanted, paths in paired_phases(competition, manifest):
            keys = {role: files.key_of(role, paths.get(role), phase) for role in (*TASK_FILES, *PHASE_FILES)}
            # Without is_public, Codabench clears some of a task's files before it saves the new ones.
            task = {role: keys[role] for role in TASK_FILES} | {"is_public": False}
            platform.ask("PATCH", f"/api/tasks/{phase.tasks[0].id}/", dict, json=task)
            phases.append(_phase_change(phase, wanted, keys))
        change = _competition_change(competition, manifest, archive) | {"phases": phases}
        platform.ask("PATCH", f"/api/competitions/{number}/", dict, json=change)
    return files.replaced


def paired_phases(
    competition: Competition, manifest: dict[str, Any]
) -> list[tuple[PhaseInfo, dict[str, Any], dict[str, str]]]:
    """Each phase on the server, with its entry in competition.yaml and the paths of its files by role."""
    ours, theirs = (
        [phase["name"] for phase in manifest["phases"]],
        [phase.name for phase in competition.phases],
    )
    if ours != theirs or any(len(phase.tasks) != 1 for phase in competition.phases):
        raise MumuError(
            f"The bundle's phases are {', '.join(ours)}, each with one task. Competition {competition.id} "
            f"has {', '.join(theirs)}. Check the id, or change the settings. Removing a phase deletes its "
            "uploads, so that is left to Codabench's editor."
        )
    tasks, pairs = {task["index"]: task for task in manifest["tasks"]}, []
    for phase, wanted in zip(competition.phases, manifest["phases"], strict=True):
        entries = tasks[wanted["tasks"][0]] | wanted
        paths = {role: entries[role] for role in (*TASK_FILES, *PHASE_FILES) if entries.get(role)}
        pairs.append((phase, wanted, paths))
    return pairs


def same_content(bundle: zipfile.ZipFile, folder: str, download: Path) -> bool:
    """Whether a ZIP from the server holds exactly what a folder of the bundle does."""
    with open_zip(download) as stored:
        theirs = {entry.filename: entry for entry in stored.infolist() if not entry.is_dir()}
        sums = [
            {name: (entry.CRC, entry.file_size) for name, entry in entries.items()}
            for entries in (theirs, folder_entries(bundle, folder))
        ]
        return sums[0] == sums[1] and stored.testzip() is None


class _Files:
    def __init__(self, platform: Platform, bundle: zipfile.ZipFile, scratch: Path) -> None:
        self._platform, self._bundle, self._scratch = platform, bundle, scratch
        self.replaced: list[str] = []

    def key_of(self, role: str, path: str | None, phase: PhaseInfo) -> str | None:
        """The data set that holds what the bundle has at `path`, which is uploaded unless it is there."""
        if path is None or is_uuid(path):
            return path
        file = self._scratch / f"{PurePosixPath(path).name}.zip"
        if stored := phase.data_sets.get(role):
            with suppress(RefusedError, DamagedZipError):
                self._platform.download_data_set(stored, file)
                if same_content(self._bundle, path, file):
                    return stored.key
        entries = folder_entries(self._bundle, path)
        write_zip(file, {name: _content(self._bundle, entry) for name, entry in entries.items()})
        self.replaced.append(f"{phase.name}: {role}")
        return self._platform.upload_data_set(file, role, description=_OUR_DESCRIPTION).key


def _content(bundle: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Iterator[bytes]:
    yield bundle.read(entry)


def _phase_change(phase: PhaseInfo, wanted: dict[str, Any], keys: dict[str, str | None]) -> dict[str, Any]:
    return {
        "id": phase.id,
        **{key: wanted[key] for key in ("index", "name", "description", "execution_time_limit")},
        **{key: f"{wanted[key]}Z" for key in ("start", "end")},
        "max_submissions_per_day": wanted["max_submissions_per_day"],
        "max_submissions_per_person": wanted["max_submissions"],
        **{key: wanted.get(key, False) for key in _HIDING_KEYS},
        **{role: keys[role] and {"value": keys[role]} for role in PHASE_FILES},
        "tasks": [{"task": phase.tasks[0].key, "phase": phase.id, "order_index": 0}],
    }


def _competition_change(
    competition: Competition, manifest: dict[str, Any], bundle: zipfile.ZipFile
) -> dict[str, Any]:
    """An entry with an id is changed, one without is added, and one that is left out is deleted."""
    board, stored_board = manifest["leaderboards"][0], competition.leaderboards[0]
    column_ids = {column.key: {"id": column.id} for column in stored_board.columns}
    page_ids = {page.title: {"id": page.id} for page in competition.pages}
    pages = [
        {"title": page["title"], "content": bundle.read(entry_name(page["file"])).decode(), "index": index}
        for index, page in enumerate(manifest["pages"])
    ]
    titles = {page["title"] for page in pages}
    # Pages that the organizer added in the editor stay.
    added = [page for page in competition.pages if page.title not in titles]
    pages += [{"title": page.title, "index": index} for index, page in enumerate(added, len(pages))]
    logo = base64.b64encode(bundle.read(entry_name(manifest["image"]))).decode()
    columns = [column | column_ids.get(column["key"], {}) for column in board["columns"]]
    return {
        **{key: manifest.get(key) for key in _COMPETITION_KEYS},
        "logo": json.dumps({"file_name": PurePosixPath(manifest["image"]).name, "data": logo}),
        "terms": bundle.read(entry_name(manifest["terms"])).decode(),
        "pages": [page | page_ids.get(page["title"], {}) for page in pages],
        "leaderboards": [board | {"id": stored_board.id, "columns": columns}],
        "whitelist_emails": competition.whitelist_emails,
    }


def _delete_unused(platform: Platform, before: Competition) -> None:
    """A replaced data set can still be downloaded by its key, and may hold labels."""

    def data_sets(competition: Competition) -> set[DataSet]:
        return {data for phase in competition.phases for data in phase.data_sets.values()}

    for data in data_sets(before) - data_sets(platform.competition(before.id)):
        if data.was_created_by_competition or data.description == _OUR_DESCRIPTION:
            platform.ask("DELETE", f"/api/datasets/{data.id}/", dict)
        else:
            logger.warning(
                "Your data set %s is no longer used, but anyone with its key can download it.", data.key
            )


def publish_competition(platform: Platform, number: int) -> None:
    change = {"published": True, "whitelist_emails": platform.organized_competition(number).whitelist_emails}
    platform.ask("PATCH", f"/api/competitions/{number}/", dict, json=change)
