"""What can be packed: a run, or the folder that `mumu export` made of one."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from mumu_baseline.config import changed_options
from mumu_baseline.runs import TRAINING_FILE, digest_of, load_run
from mumu_baseline.submission.exporting import MODEL_FOLDER, RUNTIME_NAME, describe_run, write_package
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.files import file_stamp, walk_files
from mumu_scoring.common.textfiles import check_format_version, convert, read_json
from mumu_scoring.rules import Rules, rules_with

EXPORT_FILE = "export.json"
EXPORT_FORMAT = 1


class ExportInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What an export keeps of its run, so that it can be packed without it."""

    format_version: int = EXPORT_FORMAT
    rules: dict[str, Any]
    description: str


@dataclass(frozen=True)
class Source:
    folder: Path
    rules: Rules
    description: str
    finished: bool
    digest: str
    """Changes whenever the package would."""
    write: Callable[[Path], None]
    """Fills an empty folder with the package."""


def open_source(folder: Path, changes: dict[str, Any]) -> Source:
    """`changes` are laid over the config's `predict` section."""
    if (folder / EXPORT_FILE).is_file():
        return _open_export(folder, changes)
    run = load_run(folder)
    options = changed_options(run.config.predict, changes)
    digest, write = digest_of(file_stamp(run.best_file), options), partial(write_package, run, options)
    return Source(run.folder, run.rules, describe_run(run), run.info.finished, digest, write)


def _open_export(folder: Path, changes: dict[str, Any]) -> Source:
    if changes:
        raise MumuError(
            f"{folder} is an export, whose options are fixed. Give them to `mumu export` instead."
        )
    path = folder / EXPORT_FILE
    content = read_json(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    check_format_version(version, EXPORT_FORMAT, folder)
    info = convert(content, ExportInfo, path)
    names = ["inference.py", "requirements.txt", TRAINING_FILE]
    names += [f"{part}/{name}" for part in (MODEL_FOLDER, RUNTIME_NAME) for name in walk_files(folder / part)]

    def write(package: Path) -> None:
        for name in names:
            (package / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, package / name)

    digest = digest_of([file_stamp(folder / name) for name in names])
    return Source(folder, rules_with(info.rules, path), info.description, True, digest, write)
