"""The companion bundle, which grades the QA tracks on Codabench apart from the challenge."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from mumu.bundle.archive import under
from mumu.bundle.check import DEFAULT_TIME_LIMIT_S
from mumu.bundle.programs import package_files
from mumu.bundle.settings import Settings, competition_template, platform_date
from mumu.bundle.writer import TRACKS_BUNDLE, write_bundle
from mumu_scoring.common.archives import Files
from mumu_scoring.common.outputs import claim_output
from mumu_scoring.common.project_files import project_file
from mumu_tracks import SAMPLES, codabench
from mumu_tracks.codabench.key import KEY_FILE, Column, build_key, parse_key
from mumu_tracks.codabench.program import UPLOAD_BYTE_LIMIT

logger = logging.getLogger(__name__)

_SOURCES = Path(codabench.__file__).parent
_KEYS_OF_THE_CHALLENGE = (
    "version",
    "registration_auto_approve",
    "enable_detailed_results",
    "make_programs_available",
    "make_input_data_available",
    "can_participants_make_submissions_public",
    "fact_sheet",
)
_NAME = "QA tracks"
_MAX_TITLE_LENGTH = 255


def build_tracks_bundle(out: Path, *, answers: Path | None, settings: Settings) -> Path:
    """`answers` is a folder with the organizer's copy of each benchmark, or None for the samples."""
    with claim_output(out, TRACKS_BUNDLE, [answers]) as output:
        write_bundle(output, *_contents(answers, settings))
    return out


def _contents(answers: Path | None, settings: Settings) -> tuple[dict[str, Any], Files]:
    key = build_key(answers or SAMPLES)
    columns = parse_key(json.loads(key))
    samples = any(column.is_samples for column in columns)
    if samples:
        logger.warning("This bundle grades the sample questions. Pass the benchmarks' data with --answers.")
    overview = jinja2.Template(
        (_SOURCES / "overview.md").read_text(encoding="utf-8"), trim_blocks=True
    ).render(columns=columns, samples=samples, limit_mb=UPLOAD_BYTE_LIMIT >> 20)
    files: Files = {
        "pages/logo.png": project_file("pages/logo.png"),
        "pages/overview.md": overview.encode(),
        "pages/terms.md": _SOURCES / "terms.md",
        f"reference_data/{KEY_FILE}": key,
        **under("scoring_program", _scoring_program()),
    }
    return _competition(columns, settings, samples), files


def _scoring_program() -> Files:
    # The samples hold right answers, and those belong in the reference data alone.
    tracks = package_files("mumu_tracks")
    return {
        "score.py": _SOURCES / "score.py",
        "metadata.yaml": b"command: python3 /app/program/score.py /app/input /app/output\n",
        **{name: file for name, file in tracks.items() if not name.startswith("mumu_tracks/samples/")},
        **package_files("mumu_scoring"),
    }


def _competition(columns: Sequence[Column], settings: Settings, samples: bool) -> dict[str, Any]:
    template = competition_template()
    subtitle = f": {_NAME}" + (" (samples)" if samples else "")
    description = "Grades answers to MMMU-Pro, CMMU and MMLU-Pro. They never enter the MUMU score."
    task = {"index": 0, "name": _NAME, "description": description}
    phase = settings.phases.validation.platform_keys() | {
        "end": platform_date(settings.phases.private_test.end),
        "execution_time_limit": DEFAULT_TIME_LIMIT_S,
        "tasks": [0],
    }
    board = [
        {"index": index, "key": column.key, "title": column.title, "sorting": "desc", "precision": 2}
        for index, column in enumerate(columns)
    ]
    return {
        **{key: template[key] for key in _KEYS_OF_THE_CHALLENGE},
        **settings.platform_keys(),
        "title": settings.title[: _MAX_TITLE_LENGTH - len(subtitle)] + subtitle,
        "description": description,
        "image": "pages/logo.png",
        "terms": "pages/terms.md",
        "pages": [{"title": "Overview", "file": "pages/overview.md"}],
        "tasks": [task | {"scoring_program": "scoring_program/", "reference_data": "reference_data/"}],
        "phases": [task | phase],
        # The last upload, because the best by the first column would hide a team's gains in the others.
        "leaderboards": [
            {"title": _NAME, "key": "qa_tracks", "submission_rule": "Force_Last", "columns": board}
        ],
    }
