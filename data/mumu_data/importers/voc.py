"""Pascal VOC: an XML file for each image, as the challenge, LabelImg, CVAT and Roboflow write it."""

import re
from pathlib import Path
from xml.etree import ElementTree

from mumu_data.importers.boxes import BAD_BOX, rotated_box
from mumu_data.importers.image_folder import ImageFolder, is_image
from mumu_data.importers.lines import numbered_lines
from mumu_data.importers.mappings import set_categories
from mumu_data.importers.source import UNKNOWN_LICENCE, BoxGrid, Entry, Report, Source
from mumu_data.tables import parse_number
from mumu_scoring.common.errors import MumuError
from mumu_scoring.split import Category, LabelledObject
from mumu_scoring.text_rules import single_line

# Python's own XML writer declares `utf8` when asked to, which its parser does not know.
_UTF8_ALIAS = re.compile(rb"(?<=encoding=['\"])utf[-_]?8([-_]sig)?", re.IGNORECASE)


def read_voc(
    report: Report,
    images: ImageFolder,
    labels: Path | None,
    image_list: Path | None = None,
    mapping: Path | None = None,
    box_grid: BoxGrid | None = None,
) -> Source:
    """Read the XML files. A `difficult` object becomes a crowd region, which is not scored."""
    beside = images.given.parent / "Annotations"
    folder = ImageFolder(labels or (beside if beside.is_dir() else images.folder), "--labels")
    files = [file for file in folder.files() if file.lower().endswith(".xml")]
    if not files:
        raise MumuError(f"{folder.folder} holds no .xml files. Name the folder of labels with --labels.")
    if image_list:
        stems = {Path(file).stem: file for file in files}
        listed = [
            line if line in stems else Path(line.split()[0]).stem for _, line in numbered_lines(image_list)
        ]
        for stem in sorted(set(listed) - stems.keys()):
            report("no label file, left out", stem, f"listed in {image_list.name}")
        files = [stems[stem] for stem in dict.fromkeys(listed) if stem in stems]
    entries = [entry for file in files if (entry := _entry(folder.folder, file, images, report))]
    if not image_list:
        labelled = {path for entry in entries for path in images.find(entry.names)}
        for photo in (file for file in images.files() if is_image(file) and file not in labelled):
            report("no label file, left out", photo, "no readable .xml file names it")
    source = Source("voc", UNKNOWN_LICENCE, entries, box_grid=box_grid)
    source.relative_boxes = all(max(box.bbox_xyxy) <= 1 for e in entries for box in e.objects or ())
    given = {name for e in entries for name in (*(box.label for box in e.objects or ()), *(e.partial or ()))}
    names = set_categories(source, {name: Category(name) for name in sorted(given)}, mapping, "coco")
    for entry in entries:
        entry.covers = source.name if names and entry.covers else None
        entry.partial = sorted({names[name] for name in entry.partial or ()})
        for box in entry.objects or ():
            box.label = names[box.label]
    return source


def _entry(folder: Path, file: str, images: ImageFolder, report: Report) -> Entry | None:
    try:
        root = ElementTree.fromstring(_UTF8_ALIAS.sub(b"utf-8", (folder / file).read_bytes(), count=1))
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>, not <annotation>")
    except (ElementTree.ParseError, ValueError, LookupError, OSError) as error:
        report("unreadable file, left out", file, f"{error}. Is it Pascal VOC's XML, saved as UTF-8?")
        return None
    # The name inside goes stale when photos are renamed, so the file's own name comes first.
    stem, inside = file.rpartition(".")[0], (root.findtext("filename") or "").strip()
    names = [stem + Path(inside).suffix, stem]
    names = [inside] if inside and not images.find(names) else names
    width, height = (round(_number(root, f"size/{side}") or 0) for side in ("width", "height"))
    # The challenge counts pixels from 1, and includes the last. Labelling tools write corners.
    first_pixel = int("VOC" in (root.findtext("source/database") or ""))
    objects = []
    unreadable: list[str] = []
    kept = (
        element for element in root.findall("object") if _number(element, "deleted") != 1
    )  # LabelMe marks those.
    for item, edges in ((element, box) for element in kept for box in element.findall("bndbox") or [element]):
        name = single_line(item.findtext("name") or "")
        x1, y1, x2, y2 = (_number(edges, edge) for edge in ("xmin", "ymin", "xmax", "ymax"))
        if not name or x1 is None or y1 is None or x2 is None or y2 is None:
            report(BAD_BOX, file, f"{name or 'an object'} lacks a name or one of xmin, ymin, xmax and ymax")
            unreadable.append(name)
            continue
        degrees = _number(item, "attributes/attribute[name='rotation']/value") or 0
        box = rotated_box((x1 - first_pixel, y1 - first_pixel, x2, y2), degrees)
        difficult = (item.findtext("difficult") or "").strip().lower() in ("1", "true")
        objects.append(LabelledObject(name, box, difficult))
    size = (width, height) if min(width, height) > 0 else None
    entry = Entry(names, size, objects=objects, covers="voc", partial=unreadable)
    if "" in unreadable:
        entry.mark_incomplete()
    return entry


def _number(parent: ElementTree.Element, path: str) -> float | None:
    return parse_number(parent.findtext(path) or "")
