"""A challenge: a folder with challenge.json, four splits and perhaps an audit set."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.outputs import FolderKind, json_has
from mumu_scoring.common.textfiles import check_format_version, convert, did_you_mean, read_json
from mumu_scoring.split import ANNOTATIONS_FILE, CATEGORIES_FILE, INFO_FILE, Split, load_split

CHALLENGE_FORMAT = 2
"""Version 2 added the column `content` to organizer/origins.csv."""
CHALLENGE_FILE = "challenge.json"
COMPETITION_FILE = "competition.json"
"""What `mumu bundle` records with a challenge."""
ORGANIZER_FOLDER = "organizer"
"""The secret reports of a cut challenge."""
TRAIN, VALIDATION, PUBLIC_TEST, PRIVATE_TEST = SPLIT_NAMES = (
    "train",
    "validation",
    "public_test",
    "private_test",
)
TEST_SPLITS = (PUBLIC_TEST, PRIVATE_TEST)
AUDIT = "audit"
"""A part of the private test's draw that nobody receives."""
SECRET_SPLITS = (*TEST_SPLITS, AUDIT)


class ChallengeInfo(msgspec.Struct, frozen=True):
    """challenge.json. It holds no secret."""

    format_version: int
    generated: bool = False
    description: str = ""
    images: dict[str, int] = {}
    """The number of images in each split."""


@dataclass(frozen=True)
class Challenge:
    folder: Path
    info: ChallengeInfo

    @property
    def generated(self) -> bool:
        """True for drawn images, whose scores say nothing about photos."""
        return self.info.generated

    @property
    def split_names(self) -> tuple[str, ...]:
        return (*SPLIT_NAMES, AUDIT) if AUDIT in self.info.images else SPLIT_NAMES

    def split(self, name: str) -> Split:
        if name not in self.split_names:
            raise MumuError(f'A challenge has no split "{name}".{did_you_mean(name, SPLIT_NAMES)}')
        if not (self.folder / name / ANNOTATIONS_FILE).is_file():
            reason = " Only the organizer has the test labels." if name in SECRET_SPLITS else ""
            raise MumuError(f"{self.folder / name} has no {ANNOTATIONS_FILE}.{reason}")
        return load_split(self.folder / name)


class ChallengeKind(FolderKind):
    def foreign(self, path: Path) -> list[str]:
        names = super().foreign(path)
        with suppress(OSError, ValueError, AttributeError):
            if json_has(path / COMPETITION_FILE, "format_version", "settings", "rules"):
                names.remove(COMPETITION_FILE)
        return names


def load_challenge(folder: Path | str) -> Challenge:
    path = Path(folder) / CHALLENGE_FILE
    if not path.is_file():
        raise MumuError(
            f"{folder} is not a challenge: it has no {CHALLENGE_FILE}. "
            "`mumu data split` cuts one from imported splits, and `mumu data demo` generates one."
        )
    stored = read_json(path)
    check_format_version(
        stored.get("format_version") if isinstance(stored, dict) else None, CHALLENGE_FORMAT, path
    )
    return Challenge(path.parent, convert(stored, ChallengeInfo, path))


def write_challenge_info(folder: Path, *, generated: bool, description: str, images: dict[str, int]) -> None:
    info = ChallengeInfo(CHALLENGE_FORMAT, generated, description, images)
    write_json(folder / CHALLENGE_FILE, msgspec.to_builtins(info))


def split_files(folder: Path) -> Iterator[str]:
    """The label files and images of a challenge's splits, as paths within its folder."""
    challenge = load_challenge(folder)
    for name in challenge.split_names:
        yield from (f"{name}/{file}" for file in (ANNOTATIONS_FILE, CATEGORIES_FILE, INFO_FILE))
        yield from (f"{name}/{record.image}" for record in challenge.split(name).records())
