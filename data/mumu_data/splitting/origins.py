"""Finds the photos of a challenge again in its sources, whatever their files are called now."""

import filecmp
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from mumu_data.fingerprints import Fingerprint, take_fingerprint
from mumu_data.splitting.image_files import same_pixels
from mumu_data.splitting.organizer_files import ORIGINS, plain_cell
from mumu_data.splitting.pool import Pool
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.images import open_image
from mumu_scoring.common.progress import Progress
from mumu_scoring.split import Record, Split


class _Origin(NamedTuple):
    source: str
    source_id: str
    file: str
    content: str
    """Empty in a challenge of version 1."""


class Origins:
    def __init__(self, pool: Pool, challenge: Path, progress: Progress) -> None:
        self._pool = pool
        self._problems: dict[str, str] = {}
        pool.fill(
            lambda problem, file, _: self._problems.update({plain_cell(str(file)): problem}),
            progress,
            keep_unlabelled=True,
        )
        self._by_content: dict[str, list[int]] = defaultdict(list)
        self._by_id: dict[tuple[str, str], list[int]] = defaultdict(list)
        for image in range(len(pool)):
            record = pool.record(image)
            self._by_content[pool.content(image).hex()].append(image)
            self._by_id[plain_cell(record.source or ""), plain_cell(record.image_id)].append(image)
        self._origins: dict[tuple[str, str], list[_Origin]] = defaultdict(list)
        self._copies: set[tuple[str, str]] = set()
        self._originals: set[_Origin] = set()
        for split, image_id, source, source_id, file, fault, content in ORIGINS.rows(challenge):
            origin = _Origin(*map(plain_cell, (source, source_id, file, content)))
            self._origins[split, image_id].append(origin)
            if fault:
                self._copies.add((split, image_id))
                self._originals.add(origin)

    def is_degraded_copy(self, split: Split, record: Record) -> bool:
        return (split.folder.name, record.image_id) in self._copies

    def has_degraded_copy(self, split: Split, record: Record) -> bool:
        return self._origins[split.folder.name, record.image_id][0] in self._originals

    def source_records(self, split: Split, record: Record) -> list[Record]:
        """What the sources now say of a photo. The first record is that of the file which the split has."""
        origins = self._origins.get((split.folder.name, record.image_id))
        if not origins:
            raise MumuError(
                f'{ORIGINS.name} does not tell where "{record.image_id}" of {split.folder} is from.'
            )
        images: list[int] = []
        for origin in origins:
            images += self._by_content.get(origin.content) or [
                self._by_name(origin, split.image_path(record), is_first=not images)
            ]
        return [self._pool.record(image) for image in dict.fromkeys(images)]

    def _by_name(self, origin: _Origin, photo: Path, *, is_first: bool) -> int:
        """For a file whose bytes are unknown or have changed. Its picture must be the challenge's."""
        # Two imports of one data set have one name, and may use the same ids.
        named = self._by_id.get(origin[:2], [])
        for image in sorted(
            named, key=lambda image: plain_cell(self._pool.record(image).image) != origin.file
        ):
            file = Path(self._pool.record(image).image)
            # A link to a file whose content has changed shows the new content too.
            is_link = bool(origin.content) and photo.exists() and photo.samefile(file)
            if not is_link and (same_picture if is_first else _looks_alike)(file, photo):
                return image
        problem = "it shows another picture" if named else self._problems.get(origin.file, "it is not there")
        raise MumuError(
            f'The challenge has the image "{origin.source_id}" of {origin.source}, but in the source: '
            f"{problem}. Its images are frozen, so put {origin.file} back. To stop scoring an image, "
            "remove only its labels."
        )


def same_picture(file: Path, photo: Path) -> bool:
    """Whether a source's file has the pixels of a challenge's photo."""
    if not photo.exists():
        return False
    if file.samefile(photo) or filecmp.cmp(file, photo, shallow=False):
        return True
    with open_image(file) as image:
        return same_pixels(photo.read_bytes(), image)


def _looks_alike(file: Path, photo: Path) -> bool:
    ours, theirs = take_fingerprint(str(file)), take_fingerprint(str(photo))
    return isinstance(ours, Fingerprint) and isinstance(theirs, Fingerprint) and ours.looks_like(theirs)
