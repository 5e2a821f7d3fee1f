"""What a reader hands to the writer."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from mumu_data.tags import Verdicts
from mumu_scoring.split import Category, LabelledObject

BoxGrid = Literal["stored", "upright"]
"""Whether boxes were drawn on the pixels as stored, or on the image turned by its EXIF orientation."""
Report = Callable[[str, object, str], None]
"""Lists a problem: its kind, the image or row, and the details."""
MISSING_IMAGE = "missing image, left out"
UNKNOWN_LICENCE = "Not stated. Give it with --licence."


@dataclass(slots=True)
class Entry:
    """One image as its source describes it, before the file has been looked at."""

    names: Sequence[str]
    """The paths that its file may have, best first."""
    size: tuple[int, int] | None = None
    """The width and height that the source declares."""
    tags: Verdicts | None = None
    objects: list[LabelledObject] | None = None
    covers: str | None = None
    absent: list[str] | None = None
    partial: list[str] | None = None
    captions: list[str] | None = None

    def mark_incomplete(self) -> None:
        """An object could not be read, so the image proves no category absent and no detection wrong."""
        self.covers = None
        self.partial = sorted({box.label for box in self.objects or ()})
        self.objects, self.absent = (self.objects, []) if self.objects else (None, None)


@dataclass
class Source:
    name: str
    licence: str
    entries: Iterable[Entry]
    categories: Sequence[Category] = ()
    free_text: bool = False
    """True if the category names were typed freely, so that two of them can mean the same."""
    relative_boxes: bool = False
    """True if coordinates are shares of the image's width and height."""
    may_be_corners: bool = False
    """True if every x, y, width, height would also be a valid x1, y1, x2, y2."""
    box_grid: BoxGrid | None = None
    """None if the source does not say."""
    unlabelled: bool = False
    """True if no image is meant to get a label."""
    notes: list[str] = field(default_factory=list)
    """What a reader of the data card should know about the labels."""
