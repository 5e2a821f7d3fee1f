"""A prediction drawn on its image."""

import colorsys
import logging
import textwrap
import zlib
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mumu_baseline.runtime.images import ImageSource, load_image
from mumu_scoring.html.box_labels import place_labels, shortened
from mumu_scoring.predictions import Prediction
from mumu_scoring.report.gallery import top_detections
from mumu_scoring.rules import NAMESPACES

logger = logging.getLogger(__name__)

_FONT_SHARE = 1 / 32  # Of the width, which is 12 pixels on a phone.
# Pillow's own font has little beyond ASCII. These come with Linux, macOS or Windows.
_SYSTEM_FONTS = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "arial.ttf", "msyh.ttc")


@cache
def _fonts(size: int) -> list[Any]:
    fonts = [ImageFont.load_default(size)]
    for name in _SYSTEM_FONTS:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, size))
    return fonts


@cache
def _lacks(font: Any, letter: str) -> bool:
    return not letter.isspace() and bytes(font.getmask(letter)) == bytes(font.getmask("\uffff"))


@lru_cache(maxsize=1024)  # It also keeps the warning from being repeated for each image.
def _font_for(letters: frozenset[str], size: int) -> Any:
    """The first font with the most of these letters."""
    font = min(_fonts(size), key=lambda font: sum(_lacks(font, letter) for letter in letters))
    if missing := "".join(sorted(letter for letter in letters if _lacks(font, letter))):
        logger.warning(
            'No font was found for "%s", so it is drawn as boxes. Install Noto Sans CJK or DejaVu Sans.',
            missing,
        )
    return font


def _colour(label: str) -> tuple[int, ...]:
    return tuple(
        round(255 * part) for part in colorsys.hsv_to_rgb(zlib.crc32(label.encode()) / 2**32, 0.55, 1)
    )


def tag_line(prediction: Prediction) -> str:
    groups = ((name, getattr(prediction.tags, name)) for name in NAMESPACES)
    return "; ".join(f"{name}: {', '.join(labels)}" for name, labels in groups if labels) or "none"


def draw_prediction(
    image: ImageSource, prediction: Prediction, *, min_score: float | None = None, side: int = 960
) -> Image.Image:
    """The upright image, `side` pixels long, with its top boxes, and its caption and tags below."""
    photo, geometry = load_image(image)
    width, height = (max(1, round(length * side / max(photo.size))) for length in photo.size)
    canvas_width = max(width, side // 2)
    size = max(11, round(_FONT_SHARE * canvas_width))
    detections = top_detections(prediction.detections, min_score)
    labels = [shortened(f"{detection.label} {detection.score:.2f}") for detection in detections]
    texts = " ".join(prediction.caption.split()), f"Tags: {tag_line(prediction)}"
    letters = frozenset(letter for text in (*labels, *texts) for letter in text if not letter.isascii())
    font, margin = _font_for(letters, size), size / 5
    lines = []
    for text in filter(None, texts):
        letter_width = max(0.56 * size, 1.1 * font.getlength(text) / len(text))
        lines += textwrap.wrap(text, max(1, int(canvas_width / letter_width)))
    canvas = Image.new("RGB", (canvas_width, height + round(size * (1.3 * len(lines) + 0.7))), "white")
    canvas.paste(photo.resize((width, height), reducing_gap=3))
    draw = ImageDraw.Draw(canvas)
    for number, line in enumerate(lines):
        draw.text((margin, height + size * (0.3 + 1.3 * number)), line, "black", font)

    unit_boxes = np.reshape([geometry.to_unit(detection.bbox_xyxy) for detection in detections], (-1, 4))
    boxes = (unit_boxes.clip(0, 1) * ((width - 1, height - 1) * 2)).tolist()
    for detection, (x1, y1, x2, y2) in zip(detections[::-1], boxes[::-1], strict=True):
        outline = _colour(detection.label)
        draw.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=outline, width=max(2, size // 7))
    widths = [font.getlength(label) + 2 * margin for label in labels]
    places = place_labels(boxes, widths, size, (canvas_width, height))
    for detection, label, place in zip(detections, labels, places, strict=True):
        if place:
            draw.rectangle(place, _colour(detection.label))
            draw.text((place.left + margin, place.top), label, "black", font)
    return canvas
