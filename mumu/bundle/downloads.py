"""What participants get of each split: images, an id list and checksums, and labels only where public."""

import hashlib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from mumu.bundle.archive import under
from mumu_data.challenge import SECRET_SPLITS, Challenge
from mumu_scoring.common.archives import Files
from mumu_scoring.common.codabench_worker import storage_name
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.files import file_digest
from mumu_scoring.common.images import CHECKSUMS, ID_LIST
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.split import ANNOTATIONS_FILE, CATEGORIES_FILE, INFO_FILE, Record, Split

_UNFIT_FOR_A_FILE_NAME = re.compile(r'[\x00-\x1f<>:"/\\|?*]|^\.')


@dataclass(frozen=True)
class Picture:
    image_id: str
    name: str
    """Its path within the download."""
    path: Path
    sha256: str


@dataclass(frozen=True)
class Download:
    name: str
    split: Split
    progress: Progress = no_progress

    @property
    def secret(self) -> bool:
        return self.name in SECRET_SPLITS

    @property
    def folder_name(self) -> str:
        return storage_name(self.name)

    @cached_property
    def pictures(self) -> list[Picture]:
        """In id order, which tells nothing of an image's source or task."""
        pictures = []
        for record in self.split.records():
            path = self.split.image_path(record)
            if not path.is_file():
                raise MumuError(f'The image of "{record.image_id}" is missing: {path}. Was its source moved?')
            pictures.append(Picture(record.image_id, self._file_name(record), path, file_digest(path)))
            self.progress(f"Reading {self.name}", len(pictures), 0)
        if not pictures:
            raise MumuError(f"{self.split.folder} has no images, and every phase needs some.")
        return sorted(pictures, key=lambda picture: picture.image_id)

    @cached_property
    def image_count(self) -> int:
        """Without reading the images, of which a training split has a million."""
        return sum(1 for _ in self.split.records())

    def _file_name(self, record: Record) -> str:
        stored = PurePosixPath(record.image.replace("\\", "/"))
        name = f"images/{record.image_id}{stored.suffix}"
        if _UNFIT_FOR_A_FILE_NAME.search(record.image_id):
            problem = "cannot be a file name"
        elif not self.secret and str(stored) != name:
            problem = f"has its image at {record.image}, not at {name}"
        else:
            return name
        raise MumuError(f'{self.split.folder}: the id "{record.image_id}" {problem}. Use `mumu data split`.')

    def is_smaller_than(self, limit_bytes: int) -> bool:
        total = 0
        for record in self.split.records():
            path = self.split.image_path(record)
            total += path.stat().st_size if path.is_file() else 0
            if total >= limit_bytes:
                return False
        return True

    def files(self, *, with_images: bool = True) -> Files:
        files = _listed(self.pictures, with_images)
        if not self.secret:
            labels = (self.split.folder / name for name in (ANNOTATIONS_FILE, CATEGORIES_FILE, INFO_FILE))
            files |= {path.name: path for path in labels if path.is_file()}
        return under(self.folder_name, files)

    def sample(self, count: int) -> list[Picture]:
        """The images that the reproduction phase reruns. Sorting by a hash draws the same ones each time."""
        drawn = sorted(self.pictures, key=lambda picture: hashlib.sha256(picture.sha256.encode()).digest())
        return sorted(drawn[:count], key=lambda picture: picture.image_id)

    def sample_files(self, count: int) -> Files:
        return _listed(self.sample(count), with_images=True)


def id_list(pictures: Iterable[Picture]) -> bytes:
    return "".join(f"{picture.image_id}\n" for picture in pictures).encode()


def _listed(pictures: Collection[Picture], with_images: bool) -> Files:
    checksums = "".join(f"{picture.sha256}  {picture.name}\n" for picture in pictures).encode()
    images: Files = {picture.name: picture.path for picture in pictures if with_images}
    return images | {ID_LIST: id_list(pictures), CHECKSUMS: checksums}


def downloads_of(challenge: Challenge, progress: Progress) -> dict[str, Download]:
    return {name: Download(name, challenge.split(name), progress) for name in challenge.split_names}
