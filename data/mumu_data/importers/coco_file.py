"""One pass over a COCO-format file. Boxes go into flat arrays, so ten million take half a gigabyte."""

from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mumu_data.importers.boxes import BAD_BOX, box_around, rotated_box
from mumu_data.importers.source import Report
from mumu_data.json_stream import stream_items
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress
from mumu_scoring.split import Name

Id = int | str
_DETECTRON_CORNERS = 0
_MIN_BOXES_TO_JUDGE = 10
_Xywh = tuple[float, float, float, float]


class CocoImage(msgspec.Struct, gc=False):
    id: Id
    file_name: str | None = None
    # Karpathy and Fei-Fei's files have these three instead.
    filename: str | None = None
    filepath: str | None = None
    cocoid: Id | None = None
    coco_url: str | None = None
    width: float | None = None
    height: float | None = None
    neg_category_ids: tuple[Id, ...] | None = None
    not_exhaustive_category_ids: tuple[Id, ...] | None = None


class CocoCategory(msgspec.Struct):
    id: Id
    name: Name
    synonyms: tuple[str, ...] | None = None
    synset: str | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id | None = None
    bbox: Any = None
    bbox_mode: Any = None
    rotation: float | None = None
    segmentation: Any = None
    attributes: Any = None
    iscrowd: float | bool | None = None
    ignore: float | bool | None = None
    caption: str | None = None


class _Sentence(msgspec.Struct):
    raw: str


def _box_xywh(annotation: _Annotation) -> _Xywh:
    """The bbox, turned by CVAT's rotation, or else the box around the polygons or the mask."""
    outline, attributes = annotation.segmentation, annotation.attributes
    if outline and annotation.bbox in (None, [], [0, 0, 0, 0]):
        if isinstance(outline, dict):
            from hotcoco import mask

            if isinstance(outline["counts"], list):
                outline = mask.frPyObjects(outline, *outline["size"])
            x, y, width, height = map(float, mask.toBbox(outline))
            return x, y, width, height
        x1, y1, x2, y2 = box_around(_points(outline))
        return x1, y1, x2 - x1, y2 - y1
    x, y, width, height = msgspec.convert(annotation.bbox, _Xywh, strict=False)
    if annotation.bbox_mode == _DETECTRON_CORNERS:
        width, height = width - x, height - y
    degrees = float((isinstance(attributes, dict) and attributes.get("rotation")) or annotation.rotation or 0)
    # The box of a mask, or of a polygon other than the plain rectangle, has been turned already.
    if degrees and (not outline or (isinstance(outline, list) and len(set(_points(outline))) <= 4)):
        x1, y1, x2, y2 = rotated_box((x, y, x + width, y + height), degrees)
        return x1, y1, x2 - x1, y2 - y1
    return x, y, width, height


def _points(polygons: list[Any]) -> list[float]:
    """x1, y1, x2, y2 and so on, from one polygon or several, flat or in pairs."""
    parts = [
        np.asarray(part, float).ravel()
        for part in (polygons if isinstance(polygons[0], list) else [polygons])
    ]
    return np.concatenate([part.reshape(-1, 2) for part in parts]).ravel().tolist()


def plain_id(value: Id) -> Id:
    """Some exporters write an id as 7 in one place and as "7" in another."""
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 40 else value


@dataclass
class CocoFile:
    path: Path
    images: dict[Id, CocoImage] = field(default_factory=dict)
    categories: dict[Id, CocoCategory] = field(default_factory=dict)
    captions: dict[Id, list[str]] = field(default_factory=dict)
    # Annotations may come before the images and categories, so ids get a slot when they are first seen.
    image_slots: dict[Id, int] = field(default_factory=dict)
    category_slots: dict[Id, int] = field(default_factory=dict)
    box_images: "array[int]" = field(default_factory=lambda: array("i"))
    box_categories: "array[int]" = field(default_factory=lambda: array("i"))
    box_crowds: bytearray = field(default_factory=bytearray)
    boxes_xywh: "array[float]" = field(default_factory=lambda: array("d"))
    unreadable_boxes: dict[Id, list[Id]] = field(default_factory=dict)
    """The categories, for each image, of annotations without a usable bbox."""
    incomplete_images: set[Id] = field(default_factory=set)
    """Those with an annotation of which not even the category could be read."""
    has_cvat_masks: bool = False

    def has_relative_boxes(self) -> bool:
        """Azure Machine Learning exports shares of the image's size, and dstoolkit expects them."""
        values = np.frombuffer(self.boxes_xywh)
        return bool(len(values)) and bool(np.mean(values <= 1) > 0.99)

    def may_be_corners(self) -> bool:
        boxes = np.frombuffer(self.boxes_xywh).reshape(-1, 4)
        return len(boxes) >= _MIN_BOXES_TO_JUDGE and bool(
            np.mean((boxes[:, :2] < boxes[:, 2:]).all(1)) > 0.99
        )

    def add(self, section: str, item: Any, report: Report) -> None:
        if section == "annotations":
            self._add_annotation(msgspec.convert(item, _Annotation, strict=False), report)
        elif section == "images":
            if isinstance(item, dict) and "sentences" in item:
                item["id"] = len(self.images)
                sentences = msgspec.convert(item["sentences"], list[_Sentence])
                self.captions[item["id"]] = [sentence.raw for sentence in sentences]
            self._add_once(self.images, msgspec.convert(item, CocoImage, strict=False), section)
        elif section == "categories":
            self._add_once(self.categories, msgspec.convert(item, CocoCategory, strict=False), section)

    def _add_once(self, known: dict[Id, Any], item: CocoImage | CocoCategory, section: str) -> None:
        if known.setdefault(plain_id(item.id), item) != item:
            raise MumuError(
                f"{self.path}: two different {section} have the id {item.id}, so their annotations cannot be "
                "told apart. If the file was joined from several, import each of those instead."
            )

    def _add_annotation(self, annotation: _Annotation, report: Report) -> None:
        image = plain_id(annotation.image_id)
        if annotation.caption is not None:
            self.captions.setdefault(image, []).append(annotation.caption)
        if annotation.category_id is None:
            if annotation.caption is None:
                self.incomplete_images.add(image)
                report(
                    "bad annotation, left out", f"image id {image}", "it has no category_id and no caption"
                )
            return
        category = plain_id(annotation.category_id)
        try:
            box = _box_xywh(annotation)
        except (ValueError, TypeError, LookupError, msgspec.ValidationError):
            report(BAD_BOX, f"image id {image}", f"bbox is {str(annotation.bbox)[:80]}, not four numbers")
            self.unreadable_boxes.setdefault(image, []).append(category)
            return
        self.boxes_xywh.extend(box)
        self.box_images.append(self.image_slots.setdefault(image, len(self.image_slots)))
        self.box_categories.append(self.category_slots.setdefault(category, len(self.category_slots)))
        self.box_crowds.append(bool(annotation.iscrowd or annotation.ignore))
        if annotation.iscrowd and isinstance(annotation.attributes, dict):
            self.has_cvat_masks |= "occluded" in annotation.attributes


def read_coco_file(path: Path, report: Report, progress: Progress) -> CocoFile:
    file = CocoFile(path)
    for section, item in stream_items(path, progress):
        try:
            file.add(section, item, report)
        except msgspec.ValidationError as error:
            if section != "annotations":
                raise MumuError(f"{path}: one of the {section} is not in COCO format: {error}.") from error
            report("bad annotation, left out", str(item)[:120], str(error))
            if isinstance(item, dict) and isinstance(item.get("image_id"), Id):
                file.incomplete_images.add(plain_id(item["image_id"]))
    if not file.images:
        raise MumuError(f'{path} is not in COCO format: it has no list of "images". Export it as COCO.')
    for image in (file.image_slots.keys() | file.captions.keys()) - file.images.keys():
        report(
            "annotations of an unlisted image, left out",
            f"image id {image}",
            f'not in "images" of {path.name}',
        )
    return file
