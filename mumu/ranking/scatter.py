"""Where the points and their labels go in a plot of the final score against a cost."""

from collections.abc import Sequence
from typing import NamedTuple

from mumu.ranking.results import Standing

LEFT, WIDTH, BOTTOM, HEIGHT = 40, 260, 190, 170
_DOT, _LETTER, _LINE = 5, 7.5, 14


class Point(NamedTuple):
    row: Standing
    x: float
    y: float
    low: float
    high: float
    label: tuple[float, float] | None
    """The middle of its label. A label that has no free place is left out, the lowest rank's first."""


def place_points(rows: Sequence[Standing], cost: str, right: float, top: float) -> list[Point]:
    def height(score: float) -> float:
        return round(BOTTOM - HEIGHT * score / top, 1)

    spots = [(round(LEFT + WIDTH * row.scores[cost] / right, 1), height(row.scores["final"])) for row in rows]
    taken: list[tuple[float, ...]] = [(x, y, _DOT, _DOT) for x, y in spots]  # middle, half width and height
    points = []
    for row, (x, y) in zip(rows, spots, strict=True):
        wide, high = _LETTER * len(str(row.rank)) / 2, _LINE / 2
        places = (
            (x + side * (_DOT + wide + 1), y + lines * _LINE) for lines in (0, -1, 1) for side in (1, -1)
        )
        free = (
            (a, b)
            for a, b in places
            if a - wide > LEFT
            and b + high < BOTTOM + _DOT
            and all(abs(a - c) >= wide + w or abs(b - d) >= high + h for c, d, w, h in taken)
        )
        if label := next(free, None):
            taken.append((*label, wide, high))
        low, upper = map(height, row.intervals["final"])
        points.append(Point(row, x, y, low, upper, label))
    return points
