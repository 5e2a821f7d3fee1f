"""Puts an image into a split: as a link, as a copy without metadata, or as a degraded copy."""

import io
import os
import re
import shutil
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin

from mumu_data.fingerprints import exif_orientation
from mumu_scoring.common.degradations import degrade, eight_bit_rgb
from mumu_scoring.common.images import open_image

_JPEG_FORMATS = ("JPEG", "MPO")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
_PLAIN_JFIF = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"
_STANDARD_HUFFMAN_TABLE = bytes((0, 2, 1, 3, 3, 2, 4, 3, 5, 5, 4, 4, 0, 0, 1, 125))
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_START_OF_SCAN, _END_OF_IMAGE, _ADOBE, _COMMENT = 0xDA, 0xD9, 0xEE, 0xFE
_SAME_TIME = (1_767_225_600, 1_767_225_600)
"""1 January 2026. Real times would tell which images were written together."""


def link_image(source: str, target: str) -> None:
    """A hard link survives archiving and names no path. Across file systems, a symbolic one must do."""
    try:
        os.link(os.path.realpath(source) if os.path.islink(source) else source, target)  # noqa: PTH114
    except OSError:
        try:
            Path(target).symlink_to(Path(source).resolve(strict=True))
        except OSError:
            shutil.copyfile(source, target)


def write_anonymous(content: bytes, stem: str) -> str:
    """Write an image's pixels and orientation and nothing else, and return the suffix that the file got."""
    with open_image(io.BytesIO(content)) as image:
        exif = _orientation_only(image)
        bare = _bare_jpeg(content, exif) if image.format in _JPEG_FORMATS else None
        is_jpeg = bare is not None and same_pixels(bare, image)
        path = Path(stem + (".jpg" if is_jpeg else ".png"))
        path.write_bytes(bare if bare and is_jpeg else _bare_png(image, exif))
    os.utime(path, _SAME_TIME)
    return path.suffix


def degraded_file(source: str, tag: str, seed: bytes) -> bytes:
    """Encode the copy as its original is encoded, so that the header does not tell that it is one."""
    content = Path(source).read_bytes()
    with open_image(io.BytesIO(content)) as image:
        copy = degrade(image, tag, np.random.default_rng(list(seed)))
        exif = _orientation_only(image)
        if not isinstance(image, JpegImagePlugin.JpegImageFile) or image.mode not in ("L", "RGB"):
            return _bare_png(copy, exif)
        encoded = io.BytesIO()
        copy.convert(image.mode).save(
            encoded,
            "JPEG",
            exif=exif,
            qtables=image.quantization,
            subsampling=JpegImagePlugin.get_sampling(image),
            progressive="progressive" in image.info,
            optimize=_STANDARD_HUFFMAN_TABLE not in content,
        )
    return encoded.getvalue()


def _orientation_only(image: Image.Image) -> bytes:
    """EXIF with no other tag, so that a photo stands upright in every split. Empty if none is needed."""
    image.load()
    if (orientation := exif_orientation(image)) == 1:
        return b""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def _bare_jpeg(content: bytes, exif: bytes) -> bytes | None:
    """Copy the segments that decoding needs. The compressed data is not touched."""
    kept = [b"\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif] if exif else []
    header, at = _PLAIN_JFIF, 2
    while match := _MARKER.search(content, at):
        start, marker = match.start(), match[0][1]
        if marker == _END_OF_IMAGE:  # What follows can be a thumbnail or a whole video.
            return b"".join((b"\xff\xd8", header, *kept, b"\xff\xd9"))
        at = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        if marker == _START_OF_SCAN:
            following = _MARKER.search(content, at)
            at = following.start() if following else len(content)
        if marker == _ADOBE and content[start + 4 : start + 9] == b"Adobe":
            # It names the colour space, which matters unless that is JFIF's own YCbCr.
            if content[start + 15 : start + 16] != b"\x01":
                header = b"\xff\xee\x00\x0e" + content[start + 4 : start + 16]
        elif not (0xE0 <= marker <= 0xEF or marker == _COMMENT):
            kept.append(content[start:at])
    return None


def same_pixels(content: bytes, original: Image.Image) -> bool:
    try:
        with open_image(io.BytesIO(content)) as image:
            return eight_bit_rgb(image).tobytes() == eight_bit_rgb(original).tobytes()
    except OSError:
        return False


def _bare_png(image: Image.Image, exif: bytes) -> bytes:
    bare = image.copy() if image.mode in _PNG_MODES else eight_bit_rgb(image)
    bare.info = {key: value for key, value in bare.info.items() if key == "transparency"}
    encoded = io.BytesIO()
    bare.save(encoded, "PNG", exif=exif)
    return encoded.getvalue()
