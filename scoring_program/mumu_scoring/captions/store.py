"""The caption files of a reference. Row i of each belongs to the i-th captioned image."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from mumu_scoring.common.errors import MumuError, OrganizerError
from mumu_scoring.common.files import file_digest
from mumu_scoring.common.images import is_turned
from mumu_scoring.common.textfiles import check_format_version

T = TypeVar("T")

FORMAT_VERSION = 1
INDEX_FILE = "index.json"
CAPTIONS_FILE = "captions.json"
TOKENS_FILE = "tokens.json"
TUPLES_FILE = "scene_tuples.json"
EMBEDDINGS_FILE = "image_embeddings.npy"


@dataclass(frozen=True)
class CaptionedImage:
    image_id: str
    path: Path
    captions: Sequence[str]

    @cached_property
    def digest(self) -> str:
        """Stands for the image's embedding. Older references embedded turned photos as they are stored."""
        try:
            return file_digest(self.path) + "-upright" * is_turned(self.path)
        except OSError as error:
            problem = f'Cannot read {self.path} (image "{self.image_id}"): {error.strerror}.'
            raise MumuError(f"{problem} CLIPScore needs every captioned image.") from error


class Index(msgspec.Struct, frozen=True, omit_defaults=True):
    format_version: int
    images: int
    spice: bool
    clip_fingerprint: str | None
    image_digests: list[str] = []
    """Tells a later `prepare` which embeddings still hold. The first release wrote none."""


class _Versioned(msgspec.Struct):
    format_version: object = None


def read_index(folder: Path) -> Index:
    path = folder / INDEX_FILE
    try:
        check_format_version(_read(path, _Versioned).format_version, FORMAT_VERSION, path)
    except MumuError as error:
        raise OrganizerError(str(error)) from None
    return _read(path, Index)


def read_reference_captions(folder: Path) -> list[list[str]]:
    """Each image's reference captions, as they were given."""
    return _read_rows(folder, CAPTIONS_FILE, list[list[str]])


def read_tokens(folder: Path) -> list[list[str]]:
    return _read_rows(folder, TOKENS_FILE, list[list[str]])


def read_tuples(folder: Path) -> list[msgspec.Raw]:
    """Each image's scene-graph tuples. They stay JSON, since only Java reads them."""
    return _read_rows(folder, TUPLES_FILE, list[msgspec.Raw])


def read_embeddings(folder: Path) -> np.ndarray:
    path = folder / EMBEDDINGS_FILE
    try:
        embeddings = np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError):
        raise _damaged(path) from None
    if (
        embeddings.ndim != 2
        or len(embeddings) != read_index(folder).images
        or not np.isfinite(embeddings).all()
    ):
        raise _damaged(path)
    return embeddings


def _read_rows(folder: Path, name: str, kind: type[list[T]]) -> list[T]:
    images = read_index(folder).images
    rows = _read(folder / name, kind)
    if len(rows) != images or not all(rows):
        raise _damaged(folder / name)
    return rows


def _read(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, ValueError, msgspec.DecodeError):
        # The cause is left out, because it may quote the file.
        raise _damaged(path) from None


def _damaged(path: Path) -> OrganizerError:
    return OrganizerError(f"{path} is missing or damaged. Make the reference again with `mumu prepare`.")
