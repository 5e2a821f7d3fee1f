"""The last step of every bundle: write it, and keep it only if Codabench would accept it."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mumu.bundle.archive import Content, write_zip
from mumu.bundle.check import check_bundle
from mumu.bundle.manifest import MANIFEST
from mumu_scoring.common.atomic import atomic_file
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress, no_progress

logger = logging.getLogger(__name__)


def manifest_bytes(competition: Mapping[str, Any]) -> bytes:
    return yaml.safe_dump(dict(competition), sort_keys=False, allow_unicode=True, width=110).encode()


def write_bundle(
    out: Path, competition: Mapping[str, Any], files: Mapping[str, Content], progress: Progress = no_progress
) -> Path:
    """Write `competition` as competition.yaml beside `files`. Warnings of the check are logged."""
    with atomic_file(out) as scratch:
        write_zip(scratch, {**files, MANIFEST: manifest_bytes(competition)}, progress)
        check = check_bundle(scratch)
        if not check.ok:
            raise MumuError("\n  ".join(("Codabench would not accept this bundle:", *check.faults)))
    for warning in check.warnings:
        logger.warning(warning)
    return out
