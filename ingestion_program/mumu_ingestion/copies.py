"""Copies of an image that a model cannot tell from it, and a lookup table can."""

import secrets
from contextlib import suppress
from pathlib import Path

from PIL import Image

# Decoders stop at the end marker of these formats, so bytes after it change only the file's hash.
_SELF_DELIMITING = (b"\xff\xd8", b"\x89PNG")
_UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def is_readable(image: Path) -> bool:
    try:
        with Image.open(image) as opened:
            opened.load()
    except _UNREADABLE:
        return False
    return True


def count_pixels(image: Path) -> int:
    with suppress(*_UNREADABLE), Image.open(image) as opened:
        return opened.width * opened.height
    return 0


def renamed_copy(image: Path, folder: Path) -> Path:
    """The same image data under another name, in a file with another hash."""
    content = image.read_bytes()
    copy = folder / f"{_new_name(image)}{image.suffix}"
    copy.write_bytes(content + (secrets.token_bytes(8) if content.startswith(_SELF_DELIMITING) else b""))
    return copy


def lossless_copies(image: Path, folder: Path) -> tuple[Path, Path]:
    """Two PNGs: one with the same pixels, and one with a sixteenth of them changed by one level of 255.

    The first is the control, which shows what the change of format does by itself.
    """
    with Image.open(image) as opened:
        exif = opened.getexif()
        kept = opened.mode in ("L", "RGB", "RGBA")
        pixels = opened.copy() if kept else opened.convert("RGB")
    same, altered = (folder / f"{_new_name(image)}.png" for _ in range(2))
    pixels.save(same, exif=exif, compress_level=1)
    width, height = pixels.size
    middle = (width * 3 // 8, height * 3 // 8, width * 5 // 8 + 1, height * 5 // 8 + 1)
    pixels.paste(pixels.crop(middle).point(lambda level: level + 1 if level < 255 else 254), middle)
    pixels.save(altered, exif=exif, compress_level=1)
    return same, altered


def _new_name(image: Path) -> str:
    """A number stays a number, for code that parses COCO-style names."""
    return str(10**11 + secrets.randbelow(10**11)) if image.stem.isdigit() else secrets.token_hex(8)
