"""Draws the demo's scenes. They are plain on purpose: a tiny model must learn them in minutes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

Colour = tuple[int, int, int]
PixelBox = tuple[int, int, int, int]


@dataclass(frozen=True)
class Backdrop:
    tags: tuple[str, ...]
    phrase: str
    upper: Colour
    lower: Colour


BACKDROPS = (
    Backdrop(("beach", "outdoor"), "on a beach", (120, 205, 215), (225, 205, 165)),
    Backdrop(("forest", "outdoor"), "in a forest", (40, 105, 55), (85, 150, 75)),
    Backdrop(("outdoor", "snow"), "in the snow", (185, 200, 220), (238, 240, 245)),
    Backdrop(("indoor", "office"), "in an office", (150, 150, 150), (95, 98, 104)),
    Backdrop(("indoor", "kitchen"), "in a kitchen", (225, 175, 160), (130, 90, 60)),
)
EVENTS = {"party": "at a party", "concert": "at a concert", "marathon": "during a marathon"}
COLOURS = {"red": (220, 25, 30), "blue": (25, 60, 225), "yellow": (250, 220, 10), "purple": (165, 35, 195)}
_SIZES = ((128, 128), (160, 128), (128, 144))
_BAND = 0.16
"""The share of the height, at the top, that is kept for the event's motif."""


def draw_scene(
    backdrop: Backdrop, event: str | None, labels: Sequence[str], rng: np.random.Generator
) -> tuple[Image.Image, list[PixelBox]]:
    """Draw one object for each label, such as `red circle`, from left to right. Returns their boxes too."""
    width, height = _SIZES[rng.integers(len(_SIZES))]
    image = Image.new("RGB", (width, height), _jittered(backdrop.upper, rng))
    canvas = ImageDraw.Draw(image)
    canvas.rectangle((0, height * rng.uniform(0.45, 0.6), width, height), _jittered(backdrop.lower, rng))
    if event:
        _draw_motif(canvas, event, width, round(height * _BAND))
    boxes = _place(len(labels), width, height, rng)
    for label, box in zip(labels, boxes, strict=True):
        colour, shape = label.split()
        _draw_shape(canvas, shape, box, _jittered(COLOURS[colour], rng))
    return image, boxes


def _jittered(colour: Colour, rng: np.random.Generator) -> tuple[int, ...]:
    return tuple(np.clip(colour + rng.integers(-8, 9, 3), 0, 255).tolist())


def _place(count: int, width: int, height: int, rng: np.random.Generator) -> list[PixelBox]:
    """Give each object a column of its own, so that none hides another."""
    column, top = width // count, round(height * _BAND) + 2
    largest = min(column - 2, round(height * 0.62))
    boxes = []
    for position in range(count):
        side = int(rng.integers(round(largest * 0.72), largest + 1))
        x = position * column + int(rng.integers(column - side + 1))
        y = int(rng.integers(top, height - side + 1))
        boxes.append((x, y, x + side, y + side))
    return boxes


def _draw_shape(canvas: ImageDraw.ImageDraw, shape: str, box: PixelBox, fill: tuple[int, ...]) -> None:
    x1, y1, x2, y2 = box[0], box[1], box[2] - 1, box[3] - 1  # Pillow includes the far edge.
    if shape == "circle":
        canvas.ellipse((x1, y1, x2, y2), fill, "black")
    elif shape == "square":
        canvas.rectangle((x1, y1, x2, y2), fill, "black")
    else:
        canvas.polygon([(x1, y2), ((x1 + x2) / 2, y1), (x2, y2)], fill, "black")


def _draw_motif(canvas: ImageDraw.ImageDraw, event: str, width: int, band: int) -> None:
    """Bunting for a party, a rig of lamps for a concert, and a chequered banner for a marathon."""
    if event == "concert":
        canvas.rectangle((0, 0, width, band), "black")
    for step, x in enumerate(range(0, width, band)):
        if event == "party":
            flag = [(x, 0), (x + band, 0), (x + band / 2, band)]
            canvas.polygon(flag, (255, 60, 170) if step % 2 else (255, 130, 0))
        elif event == "concert":
            canvas.ellipse((x + band / 4, band / 4, x + band * 3 / 4, band * 3 / 4), (0, 255, 200))
        else:
            canvas.rectangle((x, 0, x + band, band), "white" if step % 2 else "black")
