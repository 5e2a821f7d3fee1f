"""YOLO's class names: in a data.yaml, or in a text file with one class a line."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from mumu_scoring.category_lists import read_numbered_categories
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import read_text
from mumu_scoring.split import Category
from mumu_scoring.text_rules import normalize_label, single_line

NAME_FILES = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names", "_darknet.labels")
_log = logging.getLogger(__name__)


def read_class_names(files: Sequence[Path]) -> dict[int, Category]:
    """The classes of all these files, which must agree."""
    classes: dict[int, tuple[Category, Path]] = {}
    for path in files:
        for number, category in _read_file(path).items():
            first, first_path = classes.setdefault(number, (category, path))
            if normalize_label(first.name) != normalize_label(category.name):
                raise MumuError(
                    f'Class {number} is "{first.name}" in {first_path}, but "{category.name}" in {path}. '
                    "Name the right list with --categories."
                )
    _log.info("The class names come from %s.", " and ".join(map(str, files)))
    return {number: category for number, (category, _) in classes.items()}


def _read_file(path: Path) -> dict[int, Category]:
    is_yolos = path.name.lower() == "classes.txt" or path.suffix.lower() in (".names", ".labels")
    if not is_yolos and path.suffix.lower() != ".txt":
        return read_numbered_categories(path)
    lines = [
        single_line(line) for line in read_text(path).replace("\ufeff", "").rstrip("\x1a \t\n").split("\n")
    ]
    if not any(lines):
        raise MumuError(f"{path} names no class. Write one name a line.")
    if not is_yolos:
        if all(re.fullmatch(r"[^\d:=,;]+ \d+", line) for line in lines):
            raise MumuError(
                f'In {path}, "{lines[0]}" may be a name, or a name and its class number. Call the file '
                "classes.txt if each line is a name, or put the numbers first, as in `0: cat`."
            )
        if "" not in lines or re.search(r"[\d\[]", "".join(lines)):
            return read_numbered_categories(path)
    if "" in lines:
        raise MumuError(
            f"{path}, line {lines.index('') + 1} is blank, and may or may not hold a class number. "
            "Remove it, or write a name there."
        )
    return dict(enumerate(map(Category, lines)))
