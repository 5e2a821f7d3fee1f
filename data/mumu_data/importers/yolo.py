"""YOLO: a text file for each image, with one object on each line."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from mumu_data.importers.image_folder import ImageFolder, behind_url, folded, is_image, path_parts
from mumu_data.importers.lines import UNREADABLE_ROW, numbered_lines
from mumu_data.importers.mappings import set_categories
from mumu_data.importers.source import MISSING_IMAGE, UNKNOWN_LICENCE, BoxGrid, Entry, Report, Source
from mumu_data.importers.yolo_names import NAME_FILES, read_class_names
from mumu_data.importers.yolo_rows import RowKind, RowLayout, choose_layout, parse_row
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import read_text
from mumu_scoring.split import LabelledObject

_log = logging.getLogger(__name__)
_MAX_SURE_BACKGROUNDS = 10
_LIST_FILES = ("train.txt", "val.txt", "valid.txt", "test.txt")


def read_yolo(
    report: Report,
    images: ImageFolder,
    labels: Path | None,
    categories: Path | None,
    mapping: Path | None = None,
    box_grid: BoxGrid | None = None,
    image_lists: Sequence[Path] = (),
    row_kind: RowKind | None = None,
) -> Source:
    """Boxes are taken to be on the upright photo, as Ultralytics reads them."""
    folder = ImageFolder(labels or _usual_label_folder(images.given), "--labels")
    name_files = _nearby(NAME_FILES, folder.folder, images.given)
    if not (categories or name_files):
        raise MumuError(
            f"There is no data.yaml or classes.txt near {folder.folder}. Name it with --categories."
        )
    source = Source("yolo", UNKNOWN_LICENCE, (), relative_boxes=True, box_grid=box_grid or "upright")
    classes = read_class_names([categories] if categories else name_files)
    names = set_categories(source, classes, mapping, "coco")
    if categories:
        name_files.append(categories.resolve())
    if not row_kind and any("kpt_shape" in read_text(path) for path in name_files):
        row_kind = "box"

    photos = list(filter(is_image, images.files()))
    texts = [file for file in folder.files() if file.lower().endswith(".txt")]
    texts = [file for file in texts if folder.folder / file not in name_files]
    files, unmatched = _match_files(photos, texts)
    if not files:
        raise MumuError(
            f"No image in {images.folder} has a .txt file of its name in {folder.folder}. "
            "Name the folder of labels with --labels. Its subfolders must be those of --images."
        )
    for file in unmatched:
        if (name := Path(file).name.lower()) not in (*_LIST_FILES, "classes.txt") and "readme" not in name:
            report(MISSING_IMAGE, file, f"not under {images.folder}")
    label_paths = {folder.folder / file for match in files.values() for file in match[1]}
    usual_lists = [
        path for path in _nearby(_LIST_FILES, folder.folder, images.given) if path not in label_paths
    ]
    paths: dict[str, Path | None] = {}
    for photo in _listed_photos(photos, images, image_lists, usual_lists, report):
        sharing, candidates = files.get(photo, ([], []))
        if len(sharing) > 1 or len(candidates) > 1:
            details = f"{' and '.join(sharing)} share {' and '.join(candidates)}. Rename one"
            report("label file fits several images, left out", photo, details)
        else:
            paths[photo] = folder.folder / candidates[0] if candidates else None
    unlabelled = list(paths.values()).count(None)
    if unlabelled > max(_MAX_SURE_BACKGROUNDS, len(paths) / 2) and not image_lists:
        raise MumuError(
            f"{unlabelled:,} of the {len(paths):,} photos have no label file, so they may never have been "
            "labelled. Name the photos that were with --image-list, or give each background an empty .txt."
        )
    rows = (
        (f"{path}, line {number}", values[1:])
        for path in filter(None, paths.values())
        for number, line in numbered_lines(path)
        if (values := parse_row(line))
    )
    source.entries = _entries(paths, names, choose_layout(rows, row_kind), report)
    return source


def _usual_label_folder(images: Path) -> Path:
    """`labels` in place of the path's last `images`, or else the images' own folder."""
    before, separator, after = f"{images.as_posix()}/".rpartition("/images/")
    beside = Path(f"{before}/labels/{after}")
    return beside if separator and beside.is_dir() else images


def _nearby(names: Sequence[str], labels: Path, images: Path) -> list[Path]:
    folders = labels, images, *labels.parents[:2], *images.parents[:2]
    paths = (folder / name for name in names for folder in folders)
    return list(dict.fromkeys(path.parent.resolve() / path.name for path in paths if path.is_file()))


def _stem(file: str) -> str:
    """The same for `train/images/a.jpg` and `train/labels/a.txt`."""
    *folders, name = file.split("/")
    return "/".join(
        [*(part for part in folders if part.lower() not in ("images", "labels")), Path(name).stem]
    )


def _match_files(
    photos: list[str], texts: list[str]
) -> tuple[dict[str, tuple[list[str], list[str]]], list[str]]:
    """For each photo, all the photos and label files of its name. Also the label files that are left over."""
    keys: tuple[Callable[[str], str], ...] = (
        _stem,
        lambda file: folded(_stem(file)),
        lambda file: folded(_stem(behind_url(file)[-1])),
    )
    matches: dict[str, tuple[list[str], list[str]]] = {}
    for key in keys:
        groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, files in enumerate((photos, texts)):
            for file in files:
                groups[key(file)][side].append(file)
        matches |= {photo: group for group in groups.values() if all(group) for photo in group[0]}
        photos = [photo for photo in photos if photo not in matches]
        texts = [text for named, labels in groups.values() if not named for text in labels]
    return matches, texts


def _listed_photos(
    photos: list[str], images: ImageFolder, given: Sequence[Path], usual: Sequence[Path], report: Report
) -> list[str]:
    """Those of the given lists, or else of the first usual list that names any photo here."""
    for lists in [given] if given else ([path] for path in usual):
        listed = {photo for path in lists for photo in _read_image_list(path, images)}
        names = " or ".join(path.name for path in lists)
        if listed:
            _log.info("Only the photos of %s are imported. --image-list names other lists.", names)
            for photo in (photo for photo in photos if photo not in listed):
                report(f"not in {names}, left out", photo, "")
            return [photo for photo in photos if photo in listed]
        if given:
            raise MumuError(f"No line of {names} names an image in {images.folder}.")
        _log.info("%s names no image in %s, so it is not used.", lists[0], images.folder)
    return photos


def _read_image_list(path: Path, images: ImageFolder) -> Iterator[str]:
    for _, line in numbered_lines(path):
        places = (Path(line), *(parent.joinpath(*path_parts(line)) for parent in path.parents[:2]))
        # A line that leads to a file elsewhere does not mean its namesake here.
        if file := next((place for place in places if place.is_absolute() and os.path.isfile(place)), None):  # noqa: PTH113
            if (file := file.parent.resolve() / file.name).is_relative_to(images.folder):
                yield file.relative_to(images.folder).as_posix()
        else:
            yield from images.find([line])


def _entries(
    paths: Mapping[str, Path | None], names: Mapping[int, str], layout: RowLayout, report: Report
) -> Iterator[Entry]:
    used: dict[int, str] = {}
    for photo, path in paths.items():
        objects: list[LabelledObject] = []
        entry, has_unreadable_row, rows = Entry([photo], objects=objects, covers="yolo"), False, 0
        if not path:
            report("no label file, taken as empty", photo, "YOLO counts such an image as background")
        for number, line in numbered_lines(path) if path else ():
            place, values, rows = f"{path}, line {number}", parse_row(line), rows + 1
            if not values or not (box := layout.box(values[1:])):
                report(
                    UNREADABLE_ROW,
                    place,
                    f"not `class x y width height`, or {layout.description}: {line[:80]}",
                )
                has_unreadable_row = True
                continue
            used.setdefault(class_number := int(values[0]), place)
            if class_number in names:
                objects.append(LabelledObject(names[class_number], box))
            else:
                report("box of an unlisted category, left out", place, f"class {class_number}")
        if has_unreadable_row or (rows and not objects):
            entry.mark_incomplete()
        yield entry
    first, last = min(names), max(names)
    if first and 0 in used:
        raise MumuError(f"{used[0]} has the class 0, but the list of names starts at {first}.")
    if last + 1 in used and first not in used:
        raise MumuError(
            f"{used[last + 1]} has the class {last + 1}, and no row has the class {first}, but the list of "
            f"names goes from {first} to {last}. If the rows count from 1, give --categories a numbered "
            "list, with lines such as `1: cat`."
        )
