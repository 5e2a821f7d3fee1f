"""Reading any image as upright RGB, and moving boxes between the upright and the stored pixel grid."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from .settings import Architecture

# An ONNX export does not require it, and reads HEIC only where it is installed.
with suppress(ModuleNotFoundError):
    import pillow_heif

    pillow_heif.register_heif_opener()

Box = tuple[float, float, float, float]
ImageSource = Path | str | Image.Image | np.ndarray

_JPEG = ("JPEG", "MPO")
_LARGE_PHOTO = 2_000_000
# A draft keeps at least this many pixels for each of the model's, along both sides.
_DRAFT_MARGIN = 1.5

# For each EXIF orientation, what turns the stored image upright: swap the axes, then mirror x, then mirror y.
_ORIENTATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


class UnreadableImageError(OSError):
    """The message names the file."""


def flip_box(box: Box) -> Box:
    """Flip a box in unit coordinates horizontally."""
    return 1 - box[2], box[1], 1 - box[0], box[3]


def _swapped(box: Box) -> Box:
    return box[1], box[0], box[3], box[2]


@dataclass(frozen=True)
class ImageGeometry:
    """The stored pixel grid, which submitted boxes refer to. Unit boxes span 0 to 1 of the upright image."""

    width: int
    height: int
    orientation: int = 1

    def _mirror(self, box: Box) -> Box:
        _, mirror_x, mirror_y = _ORIENTATIONS[self.orientation]
        box = flip_box(box) if mirror_x else box
        return _swapped(flip_box(_swapped(box))) if mirror_y else box

    def to_pixels(self, unit: Box) -> Box:
        unit = self._mirror(unit)
        x1, y1, x2, y2 = _swapped(unit) if _ORIENTATIONS[self.orientation][0] else unit
        return x1 * self.width, y1 * self.height, x2 * self.width, y2 * self.height

    def padded(self, unit: Box) -> Box:
        """The same box in unit coordinates of the upright image, once that is padded to a square."""
        across, down = self._covered
        return unit[0] * across, unit[1] * down, unit[2] * across, unit[3] * down

    def unpadded(self, unit: Box) -> Box:
        x1, y1, x2, y2 = (
            min(1.0, value / share) for value, share in zip(unit, self._covered * 2, strict=True)
        )
        return x1, y1, x2, y2

    @property
    def _covered(self) -> tuple[float, float]:
        side = max(self.width, self.height)
        across, down = self.width / side, self.height / side
        return (down, across) if _ORIENTATIONS[self.orientation][0] else (across, down)

    def to_unit(self, pixels: Box) -> Box:
        x1, y1, x2, y2 = pixels
        unit = x1 / self.width, y1 / self.height, x2 / self.width, y2 / self.height
        return self._mirror(_swapped(unit) if _ORIENTATIONS[self.orientation][0] else unit)


def as_rgb(image: Image.Image) -> Image.Image:
    """Convert as a viewer would: deep greys are scaled, not clipped, and what is transparent shows white."""
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
        peak = float(values.max())
        white = next((level for level in (1, 255, 65535) if peak <= level), peak)
        white = 65535 if image.mode.startswith("I;16") else white
        image = Image.fromarray(np.clip(np.rint(values * (255 / white)), 0, 255).astype(np.uint8))
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Damaged metadata raises all sorts, and the pixels may still be good.
        return 1
    return value if isinstance(value, int) and value in _ORIENTATIONS else 1


def load_image(source: ImageSource, size: int | None = None) -> tuple[Image.Image, ImageGeometry]:
    """The upright RGB image. With the `size` that it will be resized to, a large JPEG is decoded smaller."""
    if isinstance(source, np.ndarray):
        source = _from_array(source)
    try:
        if isinstance(source, Image.Image):
            return _decode(source, None)
        with Path(source).open("rb") as file:
            return _decode(Image.open(file), size)
    except Exception as error:  # Pillow's decoders raise more than OSError.
        unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = "it is not in a known image format" if unknown else getattr(error, "strerror", None) or error
        raise UnreadableImageError(f"Cannot read the image {source}: {reason}.") from error


def _from_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8 or not (array.ndim == 2 or array.shape[2:] in ((3,), (4,))):
        raise UnreadableImageError(
            "An image array must be uint8, shaped [height, width] or [height, width, 3 or 4], in RGB order. "
            f"This one is {array.dtype}, shaped {list(array.shape)}."
        )
    return Image.fromarray(array)


def _decode(stored: Image.Image, size: int | None) -> tuple[Image.Image, ImageGeometry]:
    orientation, stored_size = _orientation(stored), stored.size
    if size and stored.format in _JPEG and stored.width * stored.height > _LARGE_PHOTO:
        stored.draft(None, (round(_DRAFT_MARGIN * size),) * 2)
    stored.load()
    image, transposes = as_rgb(stored), _ORIENTATIONS[orientation]
    # Pillow turns a TIFF upright by itself while loading it.
    if stored.format == "TIFF":
        width, height = image.size[::-1] if transposes[0] else image.size
        return image, ImageGeometry(width, height, orientation)
    geometry = ImageGeometry(*(stored_size if stored.format in _JPEG else image.size), orientation)
    methods = Image.Transpose.TRANSPOSE, Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM
    for applies, method in zip(transposes, methods, strict=True):
        image = image.transpose(method) if applies else image
    return image, geometry


def to_pixels(image: Image.Image, architecture: Architecture) -> np.ndarray:
    """Resize an RGB image to the model's square. The result is uint8, [3, size, size]."""
    size = architecture.image_size
    if architecture.pads:
        image = image.crop((0, 0, max(image.size), max(image.size)))
    resized = image.resize((size, size), Image.Resampling(architecture.resample), reducing_gap=3)
    return np.array(resized).transpose(2, 0, 1)
