"""The last step of every bundle: write it, and keep it only if Codabench would accept it."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mumu.bundle.check import check_bundle
from mumu.bundle.manifest import MANIFEST
from mumu_scoring.common.archives import Content, write_zip, zip_names
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.git import exclude_from_git
from mumu_scoring.common.outputs import FileKind, Output
from mumu_scoring.common.progress import Progress, no_progress

logger = logging.getLogger(__name__)


def _programs_import(bundle: Path, package: str) -> bool:
    return {MANIFEST, f"scoring_program/{package}/__init__.py"} <= zip_names(bundle)


TRACKS_BUNDLE = FileKind("bundle of the QA tracks", lambda path: _programs_import(path, "mumu_tracks"))
BUNDLE = FileKind(
    "bundle",
    lambda path: _programs_import(path, "mumu_scoring") and not _programs_import(path, "mumu_tracks"),
)


def manifest_bytes(competition: Mapping[str, Any]) -> bytes:
    return yaml.safe_dump(dict(competition), sort_keys=False, allow_unicode=True, width=110).encode()


def write_bundle(
    output: Output,
    competition: Mapping[str, Any],
    files: Mapping[str, Content],
    progress: Progress = no_progress,
) -> None:
    """Write `competition` as competition.yaml beside `files`. Warnings of the check are logged."""
    exclude_from_git(output.path)
    with output.replacing() as scratch:
        write_zip(scratch, {**files, MANIFEST: manifest_bytes(competition)}, progress)
        check = check_bundle(scratch)
        if not check.ok:
            raise MumuError("\n  ".join(("Codabench would not accept this bundle:", *check.faults)))
    for warning in check.warnings:
        logger.warning(warning)
