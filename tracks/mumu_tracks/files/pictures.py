"""A question's images. They are read only when the question is asked."""

import base64
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.images import open_image

if TYPE_CHECKING:
    from PIL import Image

_EXIF_ORIENTATION = 0x0112
_MAX_FILE_NAME_LENGTH = 255


def is_image_column(name: str) -> bool:
    return re.fullmatch(r"images?|image_\d+", name) is not None


class UnreadablePicture(MumuError):
    """The data names an image that is missing or damaged."""


@dataclass(frozen=True)
class Picture:
    cell: Any
    """A path, base64, a data URI, bytes, a `{"bytes", "path"}` mapping, or a function that gives one."""
    folder: Path
    where: str

    def image(self) -> "Image.Image":
        """The image in RGB, upright, with white behind what is transparent. A GIF gives its first frame."""
        return _flatten(self._open(self._content()))

    def data_uri(self) -> str:
        """Plain JPEG and PNG files go as they are. Not every server takes the rest, so it goes as PNG."""
        content = self._content()
        stored = self._open(content)
        kind = stored.format
        plain = stored.mode in ("RGB", "L") and not stored.has_transparency_data
        if kind not in ("JPEG", "PNG") or not plain or stored.getexif().get(_EXIF_ORIENTATION, 1) != 1:
            encoded = io.BytesIO()
            _flatten(stored).save(encoded, "PNG", compress_level=3)
            kind, content = "PNG", encoded.getvalue()
        return f"data:image/{kind.lower()};base64,{base64.b64encode(content).decode()}"

    def _open(self, content: bytes) -> "Image.Image":
        from PIL import Image

        try:
            image = open_image(io.BytesIO(content))
            image.load()
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise UnreadablePicture(f"{self.where} is not an image that can be read.") from error
        return image

    def _content(self) -> bytes:
        cell = self.cell() if callable(self.cell) else self.cell
        if isinstance(cell, list):
            cell = cell[0] if cell else None
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return cell
        if not cell or not isinstance(cell, str):
            raise UnreadablePicture(f"{self.where} is empty, but the question needs it.")
        if cell.startswith("data:") or "." not in cell:
            try:
                return base64.b64decode(cell.rpartition(",")[2])
            except ValueError as error:
                raise UnreadablePicture(f"{self.where} is neither a file name nor base64.") from error
        return self._file(cell.replace("\\", "/"))

    def _file(self, name: str) -> bytes:
        # The original CMMU gives paths from the root of its repository, one level above its JSON Lines.
        for folder in (self.folder, self.folder.parent):
            try:
                return (folder / name).read_bytes()
            except (OSError, ValueError):
                continue
        raise UnreadablePicture(
            f'{self.where}: there is no file "{name[:_MAX_FILE_NAME_LENGTH]}" in {self.folder}.'
        )


def _flatten(image: "Image.Image") -> "Image.Image":
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        image = image.point(lambda value: value / 256)
    if not image.has_transparency_data:
        return image.convert("RGB")
    # Black line drawings on a transparent ground are common, and would turn all black without this.
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
