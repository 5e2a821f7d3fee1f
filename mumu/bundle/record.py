"""What `mumu bundle` records with a challenge, so that no later command needs flags for it."""

import os
from pathlib import Path

import msgspec

from mumu.bundle.settings import Settings
from mumu_data.challenge import COMPETITION_FILE
from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.textfiles import convert_stored, read_json
from mumu_scoring.rules import Rules

_FORMAT = 1


class CompetitionRecord(msgspec.Struct, frozen=True):
    format_version: int
    settings: Settings
    rules: Rules
    references: str
    """The folder of the phases' references, relative to the challenge."""

    def reference_folder(self, challenge: Path, split: str) -> Path:
        return (challenge / self.references / split).resolve()


def write_competition_record(challenge: Path, settings: Settings, rules: Rules, references: Path) -> None:
    relative = Path(os.path.relpath(references.resolve(), challenge.resolve())).as_posix()
    record = CompetitionRecord(_FORMAT, settings, rules, relative)
    write_json(challenge / COMPETITION_FILE, msgspec.json.decode(msgspec.json.encode(record)))


def read_competition_record(challenge: Path) -> CompetitionRecord | None:
    """The settings and rules of the last bundle built from this challenge, or None if there was none."""
    path = challenge / COMPETITION_FILE
    return convert_stored(read_json(path), CompetitionRecord, _FORMAT, path) if path.is_file() else None
