"""The files of a cut challenge beside its splits."""

import csv
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from mumu_data.challenge import CHALLENGE_FILE, ORGANIZER_FOLDER, SECRET_SPLITS, ChallengeKind, split_files
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.tables import csv_writer
from mumu_scoring.split import Split

CARD_FILE = "DATA_CARD.md"
REPORT_FILE = "REPORT.md"
RECIPE_FILE = "recipe.json"


class OrganizerTable(NamedTuple):
    name: str
    header: tuple[str, ...]
    added_in_version_2: int = 0
    """The number of last columns that an older table lacks. They read as empty."""

    def path(self, challenge: Path) -> Path:
        return challenge / ORGANIZER_FOLDER / self.name

    def writer(self, path: Path) -> AbstractContextManager[Callable[..., None]]:
        return csv_writer(path, self.header)

    def rows(self, challenge: Path) -> Iterator[list[str]]:
        if not (path := self.path(challenge)).is_file():
            return
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            rows = filter(None, csv.reader(file))
            header = tuple(next(rows, ()))
            added = [""] * (len(self.header) - len(header))
            if header not in (self.header, self.header[: len(self.header) - self.added_in_version_2]):
                raise MumuError(f"The header of {path} was changed. Put the original back.")
            for number, row in enumerate(rows, start=2):
                if len(row) != len(header):
                    raise MumuError(f"{path} was changed in row {number}. Put the original back.")
                yield row + added


PROBLEMS, ORIGINS, MENTIONS, CATEGORIES, CORRECTIONS = TABLES = (
    OrganizerTable("problems.csv", ("problem", "image", "details")),
    OrganizerTable(
        "origins.csv", ("split", "image_id", "source", "source_id", "file", "degradation", "content"), 1
    ),
    OrganizerTable("caption-mentions.csv", ("split", "image_id", "hidden categories", "caption")),
    OrganizerTable("categories.csv", ("category", "source", "name there", "synset there")),
    OrganizerTable("corrections.csv", ("date", "split", "image_id", "field", "removed", "added")),
)


def plain_cell(cell: str) -> str:
    """Drop apostrophes, so that a text equals its cell in a CSV file, where formulas get one."""
    return cell.replace("'", "").encode(errors="backslashreplace").decode()


def file_names(split: Split) -> dict[str, str]:
    """The name that each image of a cut split had in its source. Only the organizer's folder knows them."""
    folder = split.folder.resolve()
    names: dict[str, str] = {}
    for split_name, image_id, _, _, file, fault, _ in ORIGINS.rows(folder.parent):
        if split_name == folder.name:
            names.setdefault(image_id, file.rpartition("/images/")[2] + (f" ({fault})" if fault else ""))
    return names


def _own_files(folder: Path) -> Iterator[str]:
    yield from (CHALLENGE_FILE, CARD_FILE, *split_files(folder))
    yield from (f"{name}/.gitignore".lstrip("/") for name in ("", ORGANIZER_FOLDER, *SECRET_SPLITS))
    yield from (
        f"{ORGANIZER_FOLDER}/{name}" for name in (REPORT_FILE, RECIPE_FILE, *(t.name for t in TABLES))
    )


CUT_CHALLENGE = ChallengeKind("challenge", _own_files)
