"""Finding the images of a folder, and opening them."""

import logging
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, TYPE_CHECKING

from mumu_scoring.common.errors import MumuError, listed
from mumu_scoring.common.files import is_concealed, is_litter, walk_files

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

logger = logging.getLogger(__name__)

ID_LIST, CHECKSUMS = "image_ids.txt", "SHA256SUMS"
"""Beside the images of a phase's download."""

_PHONE_SUFFIXES = {".avif", ".heic", ".heif", ".jfif", ".webp"}
IMAGE_SUFFIXES = frozenset(
    {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", *_PHONE_SUFFIXES}
)


@cache
def _register_heif() -> None:
    # A worker or a kit without the plugin still reads every other format.
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()


def open_image(source: Path | str | IO[bytes]) -> "ImageFile":
    """Pillow's `Image.open`, for every format of IMAGE_SUFFIXES."""
    from PIL import Image

    _register_heif()
    return Image.open(source)


def is_turned(path: Path) -> bool:
    """Whether an image's EXIF orientation turns or mirrors it. One that cannot be read is not turned."""
    from PIL import ExifTags

    with suppress(Exception), open_image(path) as image:  # Pillow's decoders raise more than OSError.
        return image.getexif().get(ExifTags.Base.Orientation) in range(2, 9)
    return False


def list_images(folder: Path) -> list[Path]:
    """The images in a folder and below it. A warning names all other files."""
    found, passed_over = [], []

    def skip(name: str) -> bool:
        if is_concealed(name) and not is_litter(name):
            passed_over.append(name)
        return is_concealed(name)

    for name in walk_files(folder, skip=skip):
        if (path := folder / name).suffix.lower() in IMAGE_SUFFIXES:
            found.append(path)
        elif path.name not in (ID_LIST, CHECKSUMS):
            passed_over.append(name)
    if passed_over:
        logger.warning("Passed over in %s, as hidden or not an image: %s.", folder, listed(passed_over))
    if not found:
        raise MumuError(f"{folder} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))}).")
    return found


def find_images(folder: Path) -> dict[str, Path]:
    """Map ids to the images in a folder and below it, sorted by id.

    An id is the file name without its suffix. In a split, the annotations give the ids instead.
    """
    from mumu_scoring.split import ANNOTATIONS_FILE, load_split

    if not folder.is_dir():
        raise MumuError(f"{folder} is not a folder of images.")
    found: dict[str, Path] = {}
    if (folder / ANNOTATIONS_FILE).is_file():
        split = load_split(folder)
        if not (found := {record.image_id: split.image_path(record) for record in split.records()}):
            raise MumuError(f"{folder / ANNOTATIONS_FILE} holds no images.")
    else:
        for path in list_images(folder):
            if found.setdefault(path.stem, path) != path:
                raise MumuError(
                    f'{found[path.stem]} and {path} would both have the id "{path.stem}". Rename one.'
                )
    return dict(sorted(found.items()))
