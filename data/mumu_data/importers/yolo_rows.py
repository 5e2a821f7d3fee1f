"""What the numbers of YOLO's rows mean. It is decided once for a data set, since one row cannot tell.

A row is a class, then a box, a polygon, or a box with keypoints, then perhaps a confidence and a track id.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from mumu_data.importers.boxes import box_around
from mumu_data.tables import parse_number
from mumu_scoring.common.errors import MumuError
from mumu_scoring.predictions import Box

RowKind = Literal["box", "polygon", "tracked-polygon"]
Numbers = Sequence[float]

_MAX_COORDINATE = 1.5
"""Shares of the image may reach a little past its edge."""
_MIN_AGREEMENT = 0.9
_MAX_ROWS_SAMPLED = 5000
_log = logging.getLogger(__name__)


def parse_row(line: str) -> list[float] | None:
    """The class and at least four numbers."""
    cells = line.split() if len(line.split()) >= 5 else line.split(",")
    try:
        values = list(map(float, cells))
    except ValueError:
        values = [math.nan if (value := parse_number(cell.rstrip(","))) is None else value for cell in cells]
    return values if len(values) >= 5 and math.isfinite(sum(values)) and values[0].is_integer() else None


def _are_shares(numbers: Numbers) -> bool:
    return min(numbers) >= 1 - _MAX_COORDINATE and max(numbers) <= _MAX_COORDINATE


def _centred_box(numbers: Numbers) -> Box:
    x, y, width, height = numbers[:4]
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


class RowLayout(NamedTuple):
    description: str
    trailing: int | None
    """How many numbers follow the box or polygon. None takes the first four as a box, whatever follows."""

    def box(self, numbers: Numbers) -> Box | None:
        """None if the numbers after the class do not fit. Four are always a box."""
        end = 4 if self.trailing is None or len(numbers) == 4 else len(numbers) - self.trailing
        shape, extra = numbers[:end], numbers[end:] if self.trailing else ()
        if end < 4 or end % 2 or not _are_shares(shape):
            return None
        if len(extra) == 1 and not (0 <= extra[0] <= 1 or extra[0].is_integer()):
            return None
        if len(extra) == 2 and not (0 <= extra[0] <= 1 and extra[1].is_integer()):
            return None
        return _centred_box(shape) if end == 4 else box_around(shape)


_BOX_FIRST = RowLayout("a box, followed by keypoints or other numbers", None)
_PLAIN, _SCORED, _TRACKED = _SHAPES = (
    RowLayout("a polygon", 0),
    RowLayout("a box or polygon, followed by a confidence or a track id", 1),
    RowLayout("a box or polygon, followed by a confidence and a track id", 2),
)
_LAYOUTS_OF_KIND = {"box": (_BOX_FIRST,), "polygon": (_PLAIN, _SCORED), "tracked-polygon": (_TRACKED,)}


def _has_keypoints(numbers: Numbers) -> bool:
    """Whether a box is followed by points with visibility flags, or lies in the image around its points."""
    flags = numbers[6 : len(numbers) - (len(numbers) - 4) % 3 : 3]
    if 2 in flags and set(flags) <= {0, 1, 2}:
        return True
    x1, y1, x2, y2 = _centred_box(numbers)
    if min(x1, y1) < -0.01 or max(x2, y2) > 1.01:
        return False
    for step in (2, 3):
        points = [point for point in zip(numbers[4::step], numbers[5::step], strict=False) if any(point)]
        inside = sum(x1 - 0.01 <= x <= x2 + 0.01 and y1 - 0.01 <= y <= y2 + 0.01 for x, y in points)
        if points and inside >= 0.75 * len(points):
            return True
    return False


def choose_layout(rows: Iterable[tuple[str, Numbers]], kind: RowKind | None) -> RowLayout:
    """From each row's place and its numbers after the class. Raises unless one layout fits best."""
    long_rows: list[tuple[str, Numbers]] = []
    is_pixels: Counter[bool] = Counter()
    examples: dict[bool, str] = {}
    for place, numbers in rows:
        is_pixels[in_pixels := not _are_shares(numbers[:4])] += 1
        examples.setdefault(in_pixels, place)
        if len(numbers) > 4:
            long_rows.append((place, numbers))
            if len(long_rows) == _MAX_ROWS_SAMPLED:
                break
    if is_pixels[True] > is_pixels[False]:
        raise MumuError(
            f"The numbers of {examples[True]} and most other rows look like pixels. YOLO's are shares of the "
            "image, from 0 to 1. Divide them by its width and height, or export the labels as COCO or VOC."
        )
    if not long_rows or kind == "box":
        return _BOX_FIRST if kind == "box" else _PLAIN
    lengths = Counter(len(numbers) for _, numbers in long_rows)
    [(usual_length, _)] = lengths.most_common(1)
    fits = {
        layout: sum(layout.box(numbers) is not None for _, numbers in long_rows)
        for layout in (_LAYOUTS_OF_KIND[kind] if kind else _SHAPES)
    }
    fitting = [
        layout for layout in fits if fits[layout] == max(*fits.values(), _MIN_AGREEMENT * len(long_rows))
    ]
    posed = sum(len(numbers) == usual_length and _has_keypoints(numbers) for _, numbers in long_rows)
    is_posed = usual_length > 6 or _TRACKED not in fitting
    # Nobody outlines every object with a triangle.
    is_triangles = lengths.keys() == {6} and fitting == [_PLAIN]
    if not kind and (is_triangles or (is_posed and posed >= _MIN_AGREEMENT * len(long_rows))):
        fitting.append(_BOX_FIRST)
    if len(fitting) != 1:
        readings = ", or ".join(layout.description for layout in fitting)
        problem = f"may be {readings}" if fitting else "are not all of one kind"
        raise MumuError(
            f"The rows of more than five numbers, such as {long_rows[0][0]}, {problem}. Say what they start "
            "with: --rows box, --rows polygon, or --rows tracked-polygon if a confidence and an id follow."
        )
    _log.info("Each row of more than five numbers is read as %s.", fitting[0].description)
    return fitting[0]
