"""A prediction drawn on its image."""

import colorsys
import textwrap
import zlib

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mumu_baseline.runtime.images import ImageSource, load_image
from mumu_scoring.html.box_labels import place_labels, shortened
from mumu_scoring.predictions import Prediction
from mumu_scoring.report.gallery import top_detections
from mumu_scoring.rules import NAMESPACES

_FONT_SHARE = 1 / 32  # Of the width, which is 12 pixels on a phone.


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
    font, margin = ImageFont.load_default(size), size / 5
    texts = prediction.caption, f"Tags: {tag_line(prediction)}"
    lines = [line for text in texts for line in textwrap.wrap(text, int(canvas_width / (0.56 * size)))]
    canvas = Image.new("RGB", (canvas_width, height + round(size * (1.3 * len(lines) + 0.7))), "white")
    canvas.paste(photo.resize((width, height), reducing_gap=3))
    draw = ImageDraw.Draw(canvas)
    for number, line in enumerate(lines):
        draw.text((margin, height + size * (0.3 + 1.3 * number)), line, "black", font)

    detections = top_detections(prediction.detections, min_score)
    unit_boxes = np.reshape([geometry.to_unit(detection.bbox_xyxy) for detection in detections], (-1, 4))
    boxes = (unit_boxes.clip(0, 1) * ((width - 1, height - 1) * 2)).tolist()
    for detection, (x1, y1, x2, y2) in zip(detections[::-1], boxes[::-1], strict=True):
        outline = _colour(detection.label)
        draw.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=outline, width=max(2, size // 7))
    labels = [shortened(f"{detection.label} {detection.score:.2f}") for detection in detections]
    widths = [font.getlength(label) + 2 * margin for label in labels]
    places = place_labels(boxes, widths, size, (canvas_width, height))
    for detection, label, place in zip(detections, labels, places, strict=True):
        if place:
            draw.rectangle(place, _colour(detection.label))
            draw.text((place.left + margin, place.top), label, "black", font)
    return canvas
