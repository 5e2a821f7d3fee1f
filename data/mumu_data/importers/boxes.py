"""Puts a source's boxes on the pixel grid of the file as it is stored."""

import math
from collections.abc import Sequence

from mumu_data.fingerprints import Fingerprint
from mumu_data.importers.source import Entry, Report, Source
from mumu_scoring.common.errors import MumuError
from mumu_scoring.predictions import Box
from mumu_scoring.split import LabelledObject

BAD_BOX = "bad box, left out"
CLIPPED_BOX = "box past the edge, clipped"
_SHAPE_TOLERANCE = 0.02
_OVERHANG_PIXELS = 1.0


def same_shape(first: tuple[float, float], second: tuple[float, float]) -> bool:
    """Whether two sizes can belong to resized copies of one image."""
    return math.isclose(first[0] * second[1], first[1] * second[0], rel_tol=_SHAPE_TOLERANCE)


def box_around(points: Sequence[float]) -> Box:
    """The box around x1, y1, x2, y2, x3, y3 and so on."""
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def rotated_box(box: Box, degrees: float) -> Box:
    """The upright box around a box that is turned about its centre, as CVAT's `rotation` says."""
    x1, y1, x2, y2 = box
    if not degrees or x2 < x1 or y2 < y1:
        return box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    x, y, across, down = (x1 + x2) / 2, (y1 + y2) / 2, (x2 - x1) / 2, (y2 - y1) / 2
    across, down = across * cos + down * sin, across * sin + down * cos
    return x - across, y - down, x + across, y + down


def fit_boxes(entry: Entry, image: Fingerprint, source: Source, report: Report) -> None:
    """Check the entry's size against the file, and correct its boxes in place."""
    name, stored = entry.names[0], (image.width, image.height)
    upright = stored[::-1] if image.orientation >= 5 else stored
    turned = image.orientation > 1 and _drawn_upright(entry, stored, upright, source)
    grid = upright if turned else stored
    declared = entry.size or grid
    if turned and not same_shape(declared, grid) and same_shape(declared, stored):
        declared = declared[::-1]  # Some tools show the photo upright, yet record its stored size.
    sizes = f"declared {declared[0]}x{declared[1]}, but the file has {grid[0]}x{grid[1]}"
    if declared != grid and entry.objects is not None and not same_shape(declared, grid):
        report("wrong size, boxes left out", name, sizes)
        entry.objects = entry.covers = entry.absent = entry.partial = None
    elif declared != grid:
        report("wrong size, boxes scaled" if entry.objects else "wrong size, corrected", name, sizes)
    if entry.objects:
        units = (1, 1) if source.relative_boxes else declared
        scale = grid[0] / units[0], grid[1] / units[1]
        entry.objects = _usable_boxes(entry, scale, grid, report)
        for labelled in entry.objects if turned else ():
            labelled.bbox_xyxy = _on_stored_grid(labelled.bbox_xyxy, image)


def _drawn_upright(entry: Entry, stored: tuple[int, int], upright: tuple[int, int], source: Source) -> bool:
    if source.box_grid:
        return source.box_grid == "upright"
    if entry.size and same_shape(entry.size, upright) != same_shape(entry.size, stored):
        return same_shape(entry.size, upright)
    if entry.objects:
        raise MumuError(
            f"{entry.names[0]} has an EXIF rotation, and the labels do not tell whether its boxes were "
            "drawn on the upright photo, as most labelling tools show it, or on the pixels as stored. Import "
            "with --boxes-on upright or --boxes-on stored, and check the result with `mumu data show`."
        )
    return False


def _usable_boxes(
    entry: Entry, scale: tuple[float, float], grid: tuple[int, int], report: Report
) -> list[LabelledObject]:
    (across, down), width, height = scale, float(grid[0]), float(grid[1])
    kept = []
    for labelled in entry.objects or ():
        given = x1, y1, x2, y2 = labelled.bbox_xyxy
        x1, y1, x2, y2 = x1 * across, y1 * down, x2 * across, y2 * down
        overhang = 0.0
        if not (0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height):
            overhang = (
                max(-x1, -y1, x2 - width, y2 - height) if math.isfinite(x1 + y1 + x2 + y2) else math.inf
            )
            x1, y1, x2, y2 = max(x1, 0.0), max(y1, 0.0), min(x2, width), min(y2, height)
        # To a hundredth of a pixel. For forty million values, round() is slow.
        x1, y1 = (x1 * 100 + 0.5) // 1 / 100, (y1 * 100 + 0.5) // 1 / 100
        x2, y2 = (x2 * 100 + 0.5) // 1 / 100, (y2 * 100 + 0.5) // 1 / 100
        if overhang == math.inf or not (x1 < x2 and y1 < y2):
            report(BAD_BOX, entry.names[0], _describe(labelled.label, given, grid))
            # The object is there all the same, so finding it must not count as a mistake.
            entry.partial = sorted({*(entry.partial or ()), labelled.label})
            continue
        if overhang > _OVERHANG_PIXELS:
            report(CLIPPED_BOX, entry.names[0], _describe(labelled.label, given, grid))
        labelled.bbox_xyxy = (x1, y1, x2, y2)
        kept.append(labelled)
    return kept


def _describe(label: str, box: Box, grid: tuple[int, int]) -> str:
    return f"{label} from ({box[0]:g}, {box[1]:g}) to ({box[2]:g}, {box[3]:g}) in {grid[0]}x{grid[1]}"


def _on_stored_grid(box: Box, image: Fingerprint) -> Box:
    x1, y1, x2, y2 = box
    if image.orientation >= 5:
        x1, y1, x2, y2 = y1, x1, y2, x2
    if image.orientation in (2, 3, 7, 8):
        x1, x2 = round(image.width - x2, 2), round(image.width - x1, 2)
    if image.orientation in (3, 4, 6, 7):
        y1, y2 = round(image.height - y2, 2), round(image.height - y1, 2)
    return x1, y1, x2, y2
