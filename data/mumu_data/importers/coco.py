"""COCO format: COCO itself, COCO Captions, LVIS, Objects365, and what labelling tools export."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mumu_data.importers.coco_file import CocoFile, CocoImage, Id, plain_id, read_coco_file
from mumu_data.importers.image_folder import path_parts
from mumu_data.importers.mappings import set_categories
from mumu_data.importers.source import UNKNOWN_LICENCE, BoxGrid, Entry, Report, Source
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.split import Category, LabelledObject

_log = logging.getLogger(__name__)
# The labels say images/v1/patch8/x.jpg, and the download is train/patch8/x.jpg.
_OBJECTS365_FOLDER = re.compile(r"^images/v\d/(?=patch\d)")
LICENCES = {
    "coco": "COCO Consortium (Lin et al. 2014, Chen et al. 2015). "
    "Labels CC BY 4.0; photos keep their Flickr licences.",
    "lvis": "LVIS (Gupta, Dollár and Girshick 2019). Labels CC BY 4.0; photos keep their Flickr licences.",
    "objects365": "Objects365 (Shao et al. 2019). Labels CC BY 4.0; photos keep their Flickr licences.",
}


def read_coco(
    report: Report,
    *,
    instances: Path | None = None,
    captions: Path | None = None,
    name: str = "coco",
    mapping: Path | None = None,
    box_grid: BoxGrid | None = None,
    crowds_as_objects: bool = False,
    progress: Progress = no_progress,
) -> Source:
    """`name` is coco, lvis or objects365, and picks the built-in mapping of category names."""
    if not instances and not captions:
        raise MumuError("Name the labels with --instances FILE, --captions FILE or both.")
    boxes = read_coco_file(instances, report, progress) if instances else None
    texts = read_coco_file(captions, report, progress) if captions else None
    if boxes and not (boxes.box_images and boxes.categories):
        hint = "It holds captions: give it as --captions." if boxes.captions else "Is it a file of labels?"
        if boxes.unreadable_boxes:
            hint = "A bbox must be four numbers: x, y, width and height."
        raise MumuError(
            f'{instances} has no annotations with a bbox or a segmentation, or no "categories". {hint}'
        )
    if texts and not texts.captions:
        hint = " It holds boxes: give it as --instances." if texts.box_images else ""
        raise MumuError(f"{captions} has no annotations with a caption.{hint}")
    files = [file for file in (boxes, texts) if file]
    firsts = (next(iter(file.images.values())) for file in files)
    from_coco = any("cocodataset.org" in (image.coco_url or "") or image.cocoid for image in firsts)
    source = Source(name, LICENCES[name] if from_coco or name != "coco" else UNKNOWN_LICENCE, ())
    source.box_grid = box_grid
    entries: Iterator[Entry] = iter(())
    if boxes:
        given = {
            key: Category(category.name, category.synonyms or (), synset=category.synset)
            for key, category in boxes.categories.items()
        }
        labels = set_categories(source, given, mapping, name)
        _settle_crowds(boxes, crowds_as_objects)
        entries = _box_entries(boxes, labels, name, report)
        source.may_be_corners = boxes.may_be_corners()
        if boxes.has_relative_boxes():
            # Azure's labelling tool shows photos upright, and dstoolkit trains on them that way.
            source.relative_boxes, source.box_grid = True, box_grid or "upright"
            _log.info(
                "The boxes lie from 0 to 1, so they are read as shares of the %s image.", source.box_grid
            )
    source.entries = _with_captions(entries, texts) if texts else entries
    return source


def _settle_crowds(file: CocoFile, as_objects: bool) -> None:
    crowds, total = file.box_crowds.count(1), len(file.box_crowds)
    if as_objects:
        file.box_crowds = bytearray(total)
    elif file.has_cvat_masks or crowds > total / 2:
        _log.warning(
            "%s marked as a crowd, which is neither trained on nor scored. CVAT marks all masks so. "
            "If they are single objects, import with --crowds-as-objects.",
            "Every box is" if crowds == total else f"Of {total:,} boxes, {crowds:,} are",
        )


def _entry(image: CocoImage, file: CocoFile) -> Entry:
    # LVIS v1 has only the URL, and v0.5 the 2014 name of a photo that users hold under its 2017 name.
    names = [image.file_name] if image.file_name else []
    if image.filename and not names:
        names = ["/".join(filter(None, (image.filepath, image.filename)))]
    if names and _OBJECTS365_FOLDER.match(names[0]):
        names.append(_OBJECTS365_FOLDER.sub("", names[0]))
    if image.coco_url and (not names or image.neg_category_ids is not None):
        names.append("/".join(path_parts(image.coco_url)[-2:]))
    if not names:
        raise MumuError(f"{file.path}: the image {image.id} has neither file_name nor coco_url.")
    width, height = (round(side) if 0 < side < 1e9 else 0 for side in (image.width or 0, image.height or 0))
    return Entry(names, (width, height) if width and height else None)


def _box_entries(file: CocoFile, labels: dict[Id, str], covers: str, report: Report) -> Iterator[Entry]:
    owners = np.frombuffer(file.box_images, np.intc)
    order = np.argsort(owners, kind="stable")
    starts = np.concatenate(([0], np.cumsum(np.bincount(owners))))
    boxes = np.frombuffer(file.boxes_xywh).reshape(-1, 4)
    category_ids = list(file.category_slots)
    # LVIS checks only some categories in each photo, whichever command it is imported with.
    federated = any(image.neg_category_ids is not None for image in file.images.values())

    def named(ids: list[Id] | tuple[Id, ...] | None) -> set[str]:
        return {labels[key] for key in map(plain_id, ids or ()) if key in labels}

    for image_id, image in file.images.items():
        entry, objects = _entry(image, file), []
        slot = file.image_slots.get(image_id)
        rows = order[:0] if slot is None else order[starts[slot] : starts[slot + 1]]
        for row, (x, y, width, height) in zip(rows.tolist(), boxes[rows].tolist(), strict=True):
            category = category_ids[file.box_categories[row]]
            if category in labels:
                crowd = bool(file.box_crowds[row])
                objects.append(LabelledObject(labels[category], (x, y, x + width, y + height), crowd))
            else:
                report("box of an unlisted category, left out", entry.names[0], f"category_id {category}")
        entry.objects = objects
        entry.partial = sorted(
            named(image.not_exhaustive_category_ids) | named(file.unreadable_boxes.get(image_id))
        )
        if federated:
            entry.absent = sorted(named(image.neg_category_ids) - {box.label for box in objects})
        else:
            entry.covers = covers
        if image_id in file.incomplete_images:
            entry.mark_incomplete()
        yield entry


def _with_captions(entries: Iterator[Entry], file: CocoFile) -> Iterator[Entry]:
    """Join by file name, since two exports of the same photos may number them differently."""
    captioned: dict[str, Entry] = {}
    for image_id, image in file.images.items():
        entry = _entry(image, file)
        entry = captioned.setdefault(entry.names[0], entry)
        entry.captions = (entry.captions or []) + file.captions.get(image_id, [])
    for entry in entries:
        names = (
            (*entry.names, entry.names[-1].rpartition("/")[2]) if entry.absent is not None else entry.names
        )
        if name := next((name for name in names if name in captioned), None):
            entry.captions = captioned.pop(name).captions
        yield entry
    yield from captioned.values()
