"""A prediction drawn on its image."""

import colorsys
import textwrap
import zlib

from PIL import Image, ImageDraw, ImageFont

from mumu_baseline.runtime.images import ImageSource, load_image
from mumu_scoring.predictions import Prediction
from mumu_scoring.report.gallery import surest
from mumu_scoring.rules import NAMESPACES


def _colour(label: str) -> tuple[int, ...]:
    return tuple(
        round(255 * part) for part in colorsys.hsv_to_rgb(zlib.crc32(label.encode()) / 2**32, 0.7, 1)
    )


def tag_line(prediction: Prediction) -> str:
    groups = ((name, getattr(prediction.tags, name)) for name in NAMESPACES)
    return "; ".join(f"{name}: {', '.join(labels)}" for name, labels in groups if labels) or "none"


def draw_prediction(
    image: ImageSource, prediction: Prediction, *, min_score: float | None = None, side: int = 960
) -> Image.Image:
    """The upright image, `side` pixels long, with its surest boxes, and its caption and tags below."""
    photo, geometry = load_image(image)
    width, height = (max(1, round(each * side / max(photo.size))) for each in photo.size)
    letter, wide = side // 48 + 4, max(width, side // 2)
    font, columns = ImageFont.load_default(letter), int(wide / (0.56 * letter))
    texts = prediction.caption, f"Tags: {tag_line(prediction)}"
    lines = [line for text in texts for line in textwrap.wrap(text, columns)]
    canvas = Image.new("RGB", (wide, height + round(letter * (1.3 * len(lines) + 0.7))), "white")
    canvas.paste(photo.resize((width, height), reducing_gap=3))
    draw = ImageDraw.Draw(canvas)
    for found in reversed(surest(prediction.detections, min_score)):
        corners = zip(geometry.to_unit(found.bbox_xyxy), (width, height) * 2, strict=True)
        x1, y1, x2, y2 = (min(max(value, 0), 1) * (length - 1) for value, length in corners)
        colour, label = _colour(found.label), " ".join(f"{found.label} {found.score:.2f}".split())
        draw.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=colour, width=max(2, side // 320))
        length = draw.textlength(label, font) + 4
        left, top = max(0, min(x1, wide - length)), max(0, y1 - 1.2 * letter)
        draw.rectangle((left, top, left + length, top + 1.2 * letter), colour)
        draw.text((left + 2, top), label, "black", font)
    for number, line in enumerate(lines):
        draw.text((letter / 3, height + letter * (0.3 + 1.3 * number)), line, "black", font)
    return canvas
