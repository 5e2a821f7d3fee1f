"""An image's fingerprint: its size, a content hash and perceptual hashes, from one decoding."""

import hashlib
import io
import struct
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from mumu_scoring.common.degradations import eight_bit_rgb
from mumu_scoring.common.images import open_image

# The name holds the format version. A release that hashes otherwise reads the images again.
FINGERPRINTS_FILE = "fingerprints-2.bin"
CONTENT_BYTES = 16
FINGERPRINT = np.dtype(
    [
        ("content", "<u8", 2),
        ("coarse", "<u8"),
        ("upright", "<u8"),
        ("fine", "<u8", 4),
        ("width", "<u4"),
        ("height", "<u4"),
        ("orientation", "<u8"),
    ]
)
_PACKED = struct.Struct("<16s8s8s32sIIQ")
_KEY_BYTES = 8
FINE_RADIUS = 24

_SIDE = 64
_COSINES = np.cos(np.pi * np.outer(np.arange(16), np.arange(_SIDE) + 0.5) / _SIDE)
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Fingerprint(NamedTuple):
    content: bytes
    """The start of the file's SHA-256."""
    coarse: bytes
    """A 64-bit DCT hash, which finds copies."""
    upright: bytes
    """The same for the image turned by its EXIF orientation, as many tools save their copies."""
    fine: bytes
    """A 256-bit DCT hash, which confirms a copy before its labels are merged."""
    width: int
    height: int
    orientation: int

    def packed(self) -> bytes:
        """One row of the FINGERPRINT type."""
        return _PACKED.pack(*self)

    def looks_like(self, other: "Fingerprint") -> bool:
        return (int.from_bytes(self.fine) ^ int.from_bytes(other.fine)).bit_count() <= FINE_RADIUS


def take_fingerprint(path: str) -> Fingerprint | str:
    """Decode an image to its end. Returns the reason if that fails."""
    try:
        content = Path(path).read_bytes()
        with open_image(io.BytesIO(content)) as image:
            reduced = image.size, image.draft("L", (2 * _SIDE, 2 * _SIDE))
            grey = image if image.mode == "L" else eight_bit_rgb(image).convert("L")
            small = grey.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC, reduced[1] and reduced[1][1])
            orientation = exif_orientation(image)
    except Image.UnidentifiedImageError:
        return "not an image file" if content else "the file is empty"
    except Exception as error:  # Pillow's decoders raise many types for damaged files.
        return getattr(error, "strerror", None) or str(error) or type(error).__name__
    coarse, fine = _dct_hashes(small)
    upright = _dct_hashes(small.transpose(_TO_UPRIGHT[orientation]))[0] if orientation > 1 else coarse
    digest = hashlib.sha256(content).digest()[:CONTENT_BYTES]
    return Fingerprint(digest, coarse, upright, fine, *reduced[0], orientation)


def exif_orientation(image: Image.Image) -> int:
    """Of a loaded image. Pillow turns a TIFF itself while it loads, and then drops the tag."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, OSError, struct.error):  # Damaged EXIF leaves the pixels usable.
        return 1
    return int(value) if value in _TO_UPRIGHT else 1


def _dct_hashes(small: Image.Image) -> tuple[bytes, bytes]:
    # Rounding keeps the hash of a flat image from depending on the machine's arithmetic.
    spectrum = (_COSINES @ np.asarray(small, dtype=np.float64) @ _COSINES.T).round(3)
    return _above_median(spectrum[:8, :8].ravel()), _above_median(spectrum.ravel())


def _above_median(values: np.ndarray) -> bytes:
    return np.packbits(values > np.sort(values)[len(values) // 2 - 1]).tobytes()


def _path_key(image: str) -> bytes:
    return hashlib.blake2b(ascii(image).encode(), digest_size=_KEY_BYTES).digest()


def stored_row(image: str, fingerprint: Fingerprint) -> bytes:
    """A row of FINGERPRINTS_FILE. `image` is the path in the record."""
    return _path_key(image) + fingerprint.packed()


class StoredFingerprints:
    """The fingerprints that the photos of a split had when it was imported."""

    def __init__(self, folder: Path) -> None:
        path = folder / FINGERPRINTS_FILE
        self._rows = path.read_bytes() if path.is_file() else b""
        starts = range(_KEY_BYTES, len(self._rows) - _PACKED.size + 1, _KEY_BYTES + _PACKED.size)
        self._starts = {self._rows[start - _KEY_BYTES : start]: start for start in starts}

    def get(self, image: str) -> Fingerprint | None:
        start = self._starts.get(_path_key(image))
        return None if start is None else Fingerprint(*_PACKED.unpack_from(self._rows, start))

    @cached_property
    def contents(self) -> set[bytes]:
        return {self._rows[start : start + CONTENT_BYTES] for start in self._starts.values()}
