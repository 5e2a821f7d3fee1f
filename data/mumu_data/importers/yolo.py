"""YOLO: a text file for each image, with a class number and a centred box or a polygon on each line."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from mumu_data.importers.boxes import box_around
from mumu_data.importers.image_folder import ImageFolder, is_image
from mumu_data.importers.lines import UNREADABLE_ROW, numbered_lines
from mumu_data.importers.mappings import set_categories
from mumu_data.importers.source import MISSING_IMAGE, UNKNOWN_LICENCE, BoxGrid, Entry, Report, Source
from mumu_data.tables import parse_number
from mumu_scoring.category_lists import read_numbered_categories
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import read_text
from mumu_scoring.split import LabelledObject

_log = logging.getLogger(__name__)
_NAME_FILES = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names", "_darknet.labels")


def read_yolo(
    report: Report,
    images: ImageFolder,
    labels: Path | None,
    categories: Path | None,
    mapping: Path | None = None,
    box_grid: BoxGrid | None = None,
) -> Source:
    """Boxes are taken to be on the upright photo, as Ultralytics reads them."""
    label_folder = ImageFolder(labels or _usual_label_folder(images.given), "--labels")
    categories = categories or _usual_name_file(label_folder.folder, images.given)
    source = Source("yolo", UNKNOWN_LICENCE, (), relative_boxes=True, box_grid=box_grid or "upright")
    names = set_categories(source, read_numbered_categories(categories), mapping, "coco")
    listing = read_text(categories)
    has_keypoints = "kpt_shape" in listing
    if re.search(r"\S\s*\n\s*\n\s*\S", listing) and not re.search(r"[\d\[]", listing):
        _log.warning("The blank lines of %s get no class number. Check that your tool agrees.", categories)
    files = {
        _without_suffix(file): file
        for file in label_folder.files()
        if file.lower().endswith(".txt") and label_folder.folder / file != categories.resolve()
    }
    photos = list(filter(is_image, images.files()))
    if files.keys().isdisjoint(map(_without_suffix, photos)):
        raise MumuError(
            f"No image in {images.folder} has a .txt file of its name in {label_folder.folder}. "
            "Name the folder of labels with --labels. Its subfolders must be those of --images."
        )

    def entries() -> Iterator[Entry]:
        long_rows: Counter[str] = Counter()
        for photo in photos:
            entry = Entry([photo], objects=[], covers=source.name)
            if file := files.get(_without_suffix(photo)):
                path = label_folder.folder / file
                entry.objects = list(_objects(path, names, has_keypoints, report, long_rows))
            else:
                report("no label file, taken as empty", photo, "YOLO counts such an image as background")
            yield entry
        for reading, count in long_rows.items():
            _log.info("Rows with more than five numbers: %d, read as %s.", count, reading)
        for key in sorted(files.keys() - set(map(_without_suffix, photos))):
            if Path(key).name not in ("classes", "train", "val", "valid", "test") and "readme" not in key:
                report(MISSING_IMAGE, files[key], f"not under {images.folder}")

    source.entries = entries()
    return source


def _without_suffix(file: str) -> str:
    """The same for `train/images/a.jpg` and `train/labels/a.txt`."""
    *folders, name = file.casefold().split("/")
    return "/".join([*(part for part in folders if part not in ("images", "labels")), Path(name).stem])


def _usual_label_folder(images: Path) -> Path:
    """`labels` in place of the path's last `images`, or else the images' own folder."""
    before, found, after = f"{images.as_posix()}/".rpartition("/images/")
    beside = Path(f"{before}/labels/{after}")
    return beside if found and beside.is_dir() else images


def _usual_name_file(labels: Path, images: Path) -> Path:
    for folder in (labels, images, *labels.parents[:2], *images.parents[:2]):
        if found := next((folder / name for name in _NAME_FILES if (folder / name).is_file()), None):
            _log.info("The class names come from %s.", found)
            return found
    raise MumuError(f"There is no data.yaml or classes.txt near {labels}. Name it with --categories.")


def _objects(
    path: Path, names: Mapping[int, str], has_keypoints: bool, report: Report, long_rows: Counter[str]
) -> Iterator[LabelledObject]:
    for number, line in numbered_lines(path):
        place = f"{path.name}, line {number}"
        cells = line.split() if len(line.split()) >= 5 else line.split(",")
        values = [value for cell in cells if (value := parse_number(cell.rstrip(","))) is not None]
        if len(values) < max(5, len(cells)) or not values[0].is_integer():
            report(UNREADABLE_ROW, place, f"not `class x y width height`: {line[:80]}")
        elif int(values[0]) not in names:
            if not values[0]:
                raise MumuError(f"{path} has the class 0, but the list of names starts at {min(names)}.")
            report("box of an unlisted category, left out", place, f"class {values[0]:g}")
        elif len(values) > 6 and not has_keypoints and max(values[1:]) < 2:  # 2 marks a visible keypoint.
            long_rows["polygons, since no data.yaml gives a kpt_shape for keypoints"] += 1
            points = values[1:] if len(values) % 2 else values[1:-1]
            yield LabelledObject(names[int(values[0])], box_around(points))
        else:  # A confidence or keypoints may follow the box.
            long_rows.update(["a box, without the numbers after it"] * (len(values) > 5))
            x, y, width, height = values[1:5]
            box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            yield LabelledObject(names[int(values[0])], box)
