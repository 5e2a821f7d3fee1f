"""Where the labels of boxes go, so that each can be read. Pages and drawn images share this rule."""

import unicodedata
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

_LINE_HEIGHT = 1.25  # Of the font size.
_MAX_COVERED_SHARE = 0.25
_MAX_CHARACTERS = 30
_PAGE_FONT_SHARE = 1 / 28  # Of the picture's width: 11 pixels in a gallery, and 13 on a phone.
_CHARACTER_WIDTH = 0.55  # Of the font size. The page fits the text to it.


class Rectangle(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: "Rectangle") -> bool:
        return (
            self.left < other.right
            and other.left < self.right
            and self.top < other.bottom
            and other.top < self.bottom
        )


def shortened(label: str) -> str:
    """On one line. The middle goes, since a confidence stands at the end."""
    text = " ".join(label.split())
    return text if len(text) <= _MAX_CHARACTERS else f"{text[: _MAX_CHARACTERS - 6]}…{text[-5:]}"


def place_labels(
    boxes: Sequence[Sequence[float]], widths: Sequence[float], font_size: float, picture: tuple[float, float]
) -> list[Rectangle | None]:
    """Each label's place inside the picture and clear of the earlier ones, or None if there is none."""
    height, free_area = _LINE_HEIGHT * font_size, _MAX_COVERED_SHARE * picture[0] * picture[1]
    places: list[Rectangle | None] = []
    for box, width in zip(boxes, widths, strict=True):
        candidates = _candidates(box, width, height, picture) if width * height <= free_area else ()
        place = next((c for c in candidates if not any(c.overlaps(p) for p in places if p)), None)
        free_area -= width * height if place else 0
        places.append(place)
    return places


def _candidates(
    box: Sequence[float], width: float, height: float, picture: tuple[float, float]
) -> Iterator[Rectangle]:
    """Above the box, below it, and then inside it. Each touches one of its corners."""
    x1, y1, x2, y2 = box
    if width <= picture[0] and height <= picture[1]:
        for top, left in product((y1 - height, y2, y1, y2 - height), (x1, x2 - width)):
            left, top = min(max(left, 0), picture[0] - width), min(max(top, 0), picture[1] - height)
            yield Rectangle(left, top, left + width, top + height)


def page_labels(
    labelled_boxes: Sequence[tuple[str, Sequence[float]]], width: float, height: float
) -> list[tuple[str, Rectangle | None, float]]:
    """The text, the place and the font size of each label on a page, in the picture's own pixels."""
    font_size, texts = _PAGE_FONT_SHARE * width, [shortened(label) for label, _ in labelled_boxes]
    cells = (sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in t) for t in texts)
    widths = [font_size * (_CHARACTER_WIDTH * count + 0.4) for count in cells]
    places = place_labels([box for _, box in labelled_boxes], widths, font_size, (width, height))
    return [(text, place, font_size) for text, place in zip(texts, places, strict=True)]
