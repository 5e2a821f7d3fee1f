"""The files of a cut challenge beside its splits."""

import csv
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from mumu_data.challenge import CHALLENGE_FILE, ORGANIZER_FOLDER, SECRET_SPLITS, split_files
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.outputs import FolderKind
from mumu_scoring.common.tables import csv_writer

CARD_FILE = "DATA_CARD.md"
REPORT_FILE = "REPORT.md"
RECIPE_FILE = "recipe.json"


class OrganizerTable(NamedTuple):
    name: str
    header: tuple[str, ...]

    def path(self, challenge: Path) -> Path:
        return challenge / ORGANIZER_FOLDER / self.name

    def writer(self, path: Path) -> AbstractContextManager[Callable[..., None]]:
        return csv_writer(path, self.header)

    def rows(self, challenge: Path) -> Iterator[list[str]]:
        if not (path := self.path(challenge)).is_file():
            return
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            for number, row in enumerate(filter(None, csv.reader(file))):
                if len(row) != len(self.header) or (not number and tuple(row) != self.header):
                    raise MumuError(f"{path} was changed in row {number + 1}. Put the original back.")
                if number:
                    yield row


PROBLEMS, ORIGINS, MENTIONS, CATEGORIES, CORRECTIONS = TABLES = (
    OrganizerTable("problems.csv", ("problem", "image", "details")),
    OrganizerTable("origins.csv", ("split", "image_id", "source", "source_id", "file", "degradation")),
    OrganizerTable("caption-mentions.csv", ("split", "image_id", "hidden categories", "caption")),
    OrganizerTable("categories.csv", ("category", "source", "name there", "synset there")),
    OrganizerTable("corrections.csv", ("date", "split", "image_id", "field", "removed", "added")),
)


def _own_files(folder: Path) -> Iterator[str]:
    yield from (CHALLENGE_FILE, CARD_FILE, *split_files(folder))
    yield from (f"{name}/.gitignore".lstrip("/") for name in ("", ORGANIZER_FOLDER, *SECRET_SPLITS))
    yield from (
        f"{ORGANIZER_FOLDER}/{name}" for name in (REPORT_FILE, RECIPE_FILE, *(t.name for t in TABLES))
    )


CUT_CHALLENGE = FolderKind("challenge", _own_files)
