"""The organizer's right answers, cut down to what grading needs, and the leaderboard's columns."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import convert_stored
from mumu_tracks.benchmarks.catalog import TRACKS
from mumu_tracks.benchmarks.mmmu_pro import standard_setting
from mumu_tracks.benchmarks.track import Question, Track
from mumu_tracks.benchmarks.variant import MODES, PROTOCOLS, SETTINGS, Variant, setting_named
from mumu_tracks.context import FORMAT_VERSION
from mumu_tracks.datasets.loading import data_files, index_questions, load_data, setting_of
from mumu_tracks.files.records import QaRecord, json_line

logger = logging.getLogger(__name__)

KEY_FILE = "qa_key.json"
_GRADING_COLUMNS = ("id", "question_id", "type", "options", "sub_questions", "answer", "src")


@dataclass(frozen=True)
class Column:
    """One variant of one track. No column is an average of others."""

    track: Track
    variant: Variant
    questions: dict[str, Question]

    @property
    def key(self) -> str:
        return column_key(self.track, self.variant)

    @property
    def title(self) -> str:
        """The column's title, within Codabench's 36 characters."""
        return f"{self.track.title} {self.variant.label.replace(' options', '')}".strip()

    @property
    def is_samples(self) -> bool:
        return any(question.is_sample for question in self.questions.values())


class _Part(msgspec.Struct):
    track: str
    setting: str | None
    rows: list[dict[str, Any]]


class _Key(msgspec.Struct):
    parts: list[_Part]


def column_key(track: Track, variant: Variant) -> str:
    """The leaderboard column of a variant. Runs with --no-tools share the tool protocol's."""
    label = msgspec.structs.replace(variant, tools=None).label.replace(" options", "")
    return re.sub(r"\W+", "_", f"{track.name} {label}".lower()).strip("_")


def build_key(folder: Path) -> bytes:
    """The content of KEY_FILE, from a folder that has a file or a folder named after each track offered."""
    if not folder.is_dir():
        raise MumuError(f"{folder} is not a folder.")
    parts = [part for track in TRACKS.values() for part in _parts(track, folder)]
    if not parts:
        raise MumuError(f"{folder} holds no file or folder named after a track: {', '.join(TRACKS)}.")
    return json_line({"format_version": FORMAT_VERSION, "parts": list(map(msgspec.structs.asdict, parts))})


def _parts(track: Track, folder: Path) -> Iterator[_Part]:
    pattern = track.name.replace("-", "[ _-]?")
    paths = [path for path in sorted(folder.iterdir()) if re.match(pattern, path.name, re.I)]
    if not paths:
        logger.warning("%s has nothing named %s, so %s is left out.", folder, track.name, track.title)
    by_setting: dict[str | None, _Part] = {}
    for path in paths:
        for setting in _settings_in(path) if track.defaults.setting else [None]:
            questions = list(load_data(track, path, Variant(setting=setting)).questions.values())
            if track.defaults.setting and not setting:
                options = [question.options for question in questions]
                setting = "vision" if "image" in questions[0].record.values else standard_setting(options)
            if setting in by_setting:
                raise MumuError(f"{folder} holds {track.title} twice; the second is {path.name}. Keep one.")
            if unanswered := [question for question in questions if not question.answer]:
                raise MumuError(f"{unanswered[0].record.where} has no right answer.")
            by_setting[setting] = _Part(track.name, setting, list(map(_grading_row, questions)))
    yield from (by_setting[setting] for setting in (None, *SETTINGS.values()) if setting in by_setting)


def _settings_in(path: Path) -> list[str | None]:
    names = [file.relative_to(path).as_posix() for file in data_files(path)] if path.is_dir() else []
    named = set(map(setting_named, names))
    return [setting for setting in SETTINGS.values() if setting in named] or [setting_of(path)]


def _grading_row(question: Question) -> dict[str, Any]:
    return {name: value for name, value in question.record.values.items() if name in _GRADING_COLUMNS}


def parse_key(values: Any) -> list[Column]:
    columns = []
    for part in convert_stored(values, _Key, FORMAT_VERSION, KEY_FILE).parts:
        track = TRACKS[part.track]
        questions = index_questions(track, (QaRecord(row, KEY_FILE) for row in part.rows))
        columns += [Column(track, variant, questions) for variant in _variants(track, part.setting)]
    return columns


def _variants(track: Track, setting: str | None) -> list[Variant]:
    if setting:
        return [Variant(setting=setting, mode=mode) for mode in MODES]
    if track.defaults.protocol:
        return [Variant(protocol=protocol) for protocol in PROTOCOLS]
    return [Variant(shift_check=False), Variant(shift_check=True)]
