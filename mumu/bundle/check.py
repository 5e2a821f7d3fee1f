"""Codabench's rules for bundles, one function a topic, after its unpacker at commit c7dbc75."""

import datetime
import io
import re
import shlex
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any
from uuid import UUID

from mumu.bundle.archive import open_zip
from mumu.bundle.manifest import (
    PHASE_FILES,
    TASK_FILES,
    Manifest,
    entry_name,
    folder_entries,
    program_command,
    read_manifest,
)
from mumu.bundle.settings import DOCKER_IMAGE, EMAIL, is_sample
from mumu_scoring.common.codabench_worker import REPRODUCTION_MARKER, storage_name_problem
from mumu_scoring.common.errors import MumuError

DEFAULT_TIME_LIMIT_S = 600
SAFE_UPLOAD_BYTES = 10**9
_QUOTA_BYTES = 15 * 10**9
_SHELL_OPERATORS = frozenset({"&&", "||", "|", ";", ">", ">>", "<", "&", "2>&1"})
METADATA_NAMES = ("metadata.yaml", "metadata")


@dataclass(frozen=True)
class BundleCheck:
    faults: tuple[str, ...]
    """Codabench would refuse the bundle, or run it in another way than it reads."""
    warnings: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.faults


def check_bundle(path: Path | str) -> BundleCheck:
    with open_zip(Path(path)) as bundle:
        try:
            manifest = read_manifest(bundle)
        except MumuError as error:
            return BundleCheck((str(error),), ())
        faults = [
            *_archive_faults(bundle),
            *_name_faults(manifest),
            *_page_faults(manifest, bundle),
            *_setting_faults(manifest),
            *_task_faults(manifest, bundle),
            *_phase_faults(manifest, bundle),
            *_secrecy_faults(manifest, bundle),
            *_date_faults(manifest),
            *_leaderboard_faults(manifest),
        ]
    faults += filter(None, [storage_name_problem(Path(path).name)])
    warnings = [*_sample_warnings(manifest), *_platform_warnings(manifest, Path(path).stat().st_size)]
    return BundleCheck(tuple(dict.fromkeys(faults)), tuple(warnings))


def require_acceptable(bundle: Path) -> None:
    if faults := check_bundle(bundle).faults:
        raise MumuError("\n  ".join((f"Codabench would not accept {bundle}:", *faults)))


def _repeated(values: Iterable[Any]) -> list[Any]:
    return [value for value, count in Counter(values).items() if count > 1]


def _archive_faults(bundle: zipfile.ZipFile) -> Iterator[str]:
    for name in _repeated(bundle.namelist()):
        yield f"The ZIP holds {name} twice."
    if damaged := bundle.testzip():
        yield f"{damaged} is damaged. Build the bundle again."


def _name_faults(manifest: Manifest) -> Iterator[str]:
    """Codabench stores each of these under the last part of its path."""
    paths = [getattr(task, role) for task in manifest.tasks for role in TASK_FILES]
    paths += [getattr(phase, role) for phase in manifest.phases for role in PHASE_FILES]
    for path in filter(None, paths):
        if problem := storage_name_problem(PurePosixPath(path).name):
            yield problem


def _read(bundle: zipfile.ZipFile, path: str) -> bytes | None:
    try:
        return bundle.read(entry_name(path))
    except KeyError:
        return None


def _page_faults(manifest: Manifest, bundle: zipfile.ZipFile) -> Iterator[str]:
    for path in (*(page.file for page in manifest.pages), manifest.terms):
        content = _read(bundle, path)
        if content is None:
            yield f"The page {path} is not in the ZIP."
        elif not content.strip():
            yield f"The page {path} is empty."
        elif b"\0" in content or content.decode(errors="replace").encode() != content:
            yield f"The page {path} is not UTF-8 text."
    logo = _read(bundle, manifest.image)
    if logo is None:
        yield f"The logo {manifest.image} is not in the ZIP."
    elif not _is_picture(logo):
        yield f"The logo {manifest.image} is not a PNG, JPEG, GIF or WebP image."


def _is_picture(content: bytes) -> bool:
    from PIL import Image

    try:
        Image.open(io.BytesIO(content), formats=("PNG", "JPEG", "GIF", "WEBP")).load()
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return True


def _setting_faults(manifest: Manifest) -> Iterator[str]:
    if manifest.docker_image is None:
        yield "docker_image is not set. Codabench's default image has Python 3.7, which cannot run MUMU."
    elif not DOCKER_IMAGE.fullmatch(manifest.docker_image):
        yield f'docker_image "{manifest.docker_image}" is no image name of up to 128 characters.'
    if manifest.contact_email and not EMAIL.fullmatch(manifest.contact_email):
        yield f'contact_email "{manifest.contact_email}" is no e-mail address.'
    if manifest.queue and not is_uuid(manifest.queue):
        yield f'queue "{manifest.queue}" is not the vhost of a queue, which is a UUID.'
    for key, question in (manifest.fact_sheet or {}).items():
        if question.key != key:
            yield f'The fact sheet\'s entry "{key}" has the key "{question.key}". The two must be equal.'


def is_uuid(text: str) -> bool:
    try:
        UUID(text)
    except ValueError:
        return False
    return True


def _data_faults(bundle: zipfile.ZipFile, owner: str, **paths: str | None) -> Iterator[str]:
    for role, path in paths.items():
        if path is None or is_uuid(path):
            continue
        if entry_name(path) not in bundle.namelist() and not folder_entries(bundle, path):
            yield f'{owner}: {role} "{path}" is neither in the ZIP nor a UUID.'
        elif role.endswith("_program"):
            yield from _program_faults(bundle, path)


def _program_faults(bundle: zipfile.ZipFile, path: str) -> Iterator[str]:
    zipped = _read(bundle, path)
    if zipped is not None and not zipfile.is_zipfile(io.BytesIO(zipped)):
        yield f"The program {path} is neither a folder nor a ZIP."
        return
    source = bundle if zipped is None else zipfile.ZipFile(io.BytesIO(zipped))
    files = folder_entries(bundle, path) if zipped is None else {e.filename: e for e in source.infolist()}
    metadata = next((files[name] for name in METADATA_NAMES if name in files), None)
    command = program_command(source.read(metadata)) if metadata else None
    if command is None:
        yield f"The program {path} needs a metadata.yaml with `command:` at its root."
        return
    try:
        words = shlex.split(command)
    except ValueError as error:
        yield f"The command of {path} cannot be split into words: {error}."
        return
    if operators := _SHELL_OPERATORS.intersection(words):
        yield f"The command of {path} uses {min(operators)}, but no shell runs it."
    for word in words:
        script = word.removeprefix("/app/program/").removeprefix("$program/")
        if script.endswith(".py") and not script.startswith(("/", "$")) and entry_name(script) not in files:
            yield f"The command of {path} runs {word}, which the program does not hold."


def _task_faults(manifest: Manifest, bundle: zipfile.ZipFile) -> Iterator[str]:
    for index in _repeated(task.index for task in manifest.tasks):
        yield f"Two tasks have the index {index}."
    for task in manifest.tasks:
        if task.key is not None:
            continue
        if task.name is None or task.scoring_program is None:
            yield f"Task {task.index} needs a name and a scoring_program."
        yield from _data_faults(
            bundle, f"Task {task.index}", **{role: getattr(task, role) for role in TASK_FILES}
        )


def _phase_faults(manifest: Manifest, bundle: zipfile.ZipFile) -> Iterator[str]:
    if manifest.phases[0].auto_migrate_to_this_phase:
        yield "The first phase cannot have auto_migrate_to_this_phase."
    for phase in manifest.phases:
        owner = f'Phase "{phase.name}"'
        for index in sorted(set(phase.tasks) - {task.index for task in manifest.tasks}):
            yield f"{owner} names task {index}, which does not exist."
        yield from _data_faults(bundle, owner, public_data=phase.public_data, starting_kit=phase.starting_kit)


def _secrecy_faults(manifest: Manifest, bundle: zipfile.ZipFile) -> Iterator[str]:
    """Codabench accepts these, and then shows participants the labels."""
    offered = (path for phase in manifest.phases for path in (phase.public_data, phase.starting_kit) if path)
    downloads = tuple(f"{entry_name(path)}/" for path in offered)
    for task in manifest.tasks:
        if task.reference_data is None:
            continue
        folder = f"{entry_name(task.reference_data)}/"
        if folder.startswith(downloads):
            yield f"Task {task.index}: a phase's download holds reference data, {folder}."
        if task.ingestion_program and task.ingestion_only_during_scoring:
            yield f"Task {task.index}: ingestion_only_during_scoring lets an upload's code read the labels."
        is_open = re.search(rb'"hidden":\s*false', _read(bundle, f"{folder}reference.json") or b"")
        reruns = _read(bundle, f"{folder}{REPRODUCTION_MARKER}") is not None
        if is_open and not reruns and any(task.index in phase.tasks for phase in manifest.phases[1:]):
            yield f"Task {task.index}: {folder} is in a test phase, but was not prepared with --hidden."


def _moment(value: object) -> datetime.datetime | None:
    try:
        return datetime.datetime.fromisoformat(str(value)).replace(tzinfo=None)
    except ValueError:
        return None


def _date_faults(manifest: Manifest) -> Iterator[str]:
    for phase in manifest.phases:
        for key, value in (("start", phase.start), ("end", phase.end)):
            if (key == "start" or value is not None) and (problem := _date_problem(value)):
                yield f'Phase "{phase.name}": {key} {problem}.'
        start, end = _moment(phase.start), _moment(phase.end)
        if start and end and end <= start:
            yield f'Phase "{phase.name}" ends before it starts.'
    for earlier, later in pairwise(manifest.phases):
        end, start = _moment(earlier.end), _moment(later.start)
        if earlier.end is None:
            yield f'Phase "{earlier.name}" needs an end, because another phase follows it.'
        elif end and start and start <= end:
            yield f'Phase "{later.name}" must start at least a second after "{earlier.name}" ends.'


def _date_problem(value: object) -> str | None:
    if isinstance(value, datetime.datetime):
        return "is not quoted, so Codabench would turn it into midnight"
    if _moment(value) is None:
        return f'is "{value}", not a date such as "2027-03-01 12:00:00"'
    if datetime.datetime.fromisoformat(str(value)).utcoffset():
        return "has an offset, which Codabench would drop. Write it in UTC"
    return None


def _leaderboard_faults(manifest: Manifest) -> Iterator[str]:
    for board in manifest.leaderboards:
        for field in ("index", "key"):
            for value in _repeated(getattr(column, field) for column in board.columns):
                yield f'Leaderboard "{board.title}": two columns have the {field} {value}.'
        if board.primary_index not in (column.index for column in board.columns):
            yield f'Leaderboard "{board.title}" has no column {board.primary_index} to rank by.'


def _sample_warnings(manifest: Manifest) -> Iterator[str]:
    for key, value in (("contact_email", manifest.contact_email), ("docker_image", manifest.docker_image)):
        if value and is_sample(value):
            yield f"{key} still has its sample value, {value}. Set it in a --settings file."
    undated = [
        phase.name
        for phase in manifest.phases
        if any(is_sample(moment) for moment in (_moment(phase.start), _moment(phase.end)) if moment)
    ]
    if undated:
        yield f"These phases still have sample dates: {', '.join(undated)}. Set them in a --settings file."


def _platform_warnings(manifest: Manifest, size: int) -> Iterator[str]:
    longest = max(phase.execution_time_limit or 0 for phase in manifest.phases)
    if longest > DEFAULT_TIME_LIMIT_S and not manifest.queue:
        yield (
            f"Codabench's default queue stops a job at {DEFAULT_TIME_LIMIT_S} s, "
            f"whatever the phase allows (up to {longest} s)."
        )
    if manifest.queue:
        yield "Codabench shows every visitor the password of a competition's own queue. Remove `queue`."
    if len(manifest.leaderboards) > 1:
        yield "Codabench uses only the first leaderboard."
    if manifest.accepts_only_result_submissions is not None:
        yield "Codabench does not read accepts_only_result_submissions."
    if size > SAFE_UPLOAD_BYTES:
        trouble = "passes an account's 15 GB, as it counts twice" if 2 * size > _QUOTA_BYTES else "may hang"
        yield f"An upload of {size / 1e9:.1f} GB {trouble}. Move images out with images_url or images_uuid."
