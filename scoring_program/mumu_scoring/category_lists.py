"""Lists of category names, as people type them and as other tools write them."""

import csv
import logging
import re
from pathlib import Path
from typing import Any

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import convert, parse_yaml, read_json, read_text
from mumu_scoring.split import Category
from mumu_scoring.text_rules import single_line

_log = logging.getLogger(__name__)

_LIST_KEYS = ("names", "categories", "classes", "labels", "id2label")
_NAME_HEADING = re.compile(r"((category|class|label|display)[ _]?)?names?|category|class|label", re.I)
_NUMBERED = re.compile(r"(\d+)(?:\s*[:：,;、)]\s*|\.(?!\d)\s*|\s+-\s+|\s+)(\S.*)")
_SEPARATOR = r"[,，、;；\t]|\s\.(?=\s|$)"
_NAME = re.compile(rf"""\s*(?:"([^"]*)"|'([^']*)'|“([^”]*)”|(.*?))\s*(?:{_SEPARATOR}|$)""")
_TITLE_ROWS = 5
_ONE_A_LINE = "Write one name a line."


def read_category_list(path: Path) -> tuple[Category, ...]:
    """Read categories from JSON, YAML, CSV or text. A repeated entry counts once."""
    return tuple(dict.fromkeys(read_numbered_categories(path).values()))


def read_numbered_categories(path: Path) -> dict[int, Category]:
    """The categories by the numbers that the file gives them, or else by their position from 0."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods"):
        raise MumuError(f'Categories cannot come from {suffix} files. Save {path} as "CSV UTF-8" or as text.')
    if suffix == ".json":
        categories = _from_values(read_json(path), path)
    else:
        text = read_text(path).replace("\ufeff", "")
        if suffix in (".yaml", ".yml") or re.search(r"^(\[|names\s*:)", text, re.M):
            categories = _from_values(parse_yaml(text, path, as_text=True), path)
        else:
            categories = _from_text(text, path)
    if not categories:
        raise MumuError(f"{path} names no category. {_ONE_A_LINE}")
    if all(category.name.lower() == "id" or category.name.isdecimal() for category in categories.values()):
        _log.warning("The categories of %s are numbers. A model finds objects by their names.", path)
    return categories


def _from_values(values: Any, path: Path) -> dict[int, Category]:
    if isinstance(values, dict):
        values = next((values[key] for key in _LIST_KEYS if key in values), values)
    if isinstance(values, list):
        numbered = dict(enumerate(values))
    elif isinstance(values, dict) and all(str(key).isdecimal() for key in values):
        numbered = {int(key): entry for key, entry in values.items()}
    else:
        raise MumuError(f"{path} must hold a list of names, alone or under `names` or `categories`.")
    return {
        number: _category(entry, f"{path}, entry {number}")
        for number, entry in numbered.items()
        if not isinstance(entry, str) or single_line(entry)
    }


def _category(entry: Any, source: str) -> Category:
    if isinstance(entry, str):
        return Category(single_line(entry))
    if isinstance(entry, dict) and "id" in entry:  # COCO's and LVIS's entries have fields of their own.
        entry = {key: entry[key] for key in ("name", "synonyms") if key in entry}
    return convert(entry, Category, source)


def _from_text(text: str, path: Path) -> dict[int, Category]:
    lines = [
        re.sub(r"(^\s*|\s)#(\s.*)?$|^\s*(#|//|```).*|^\s*[-*•]\s+", "", line) for line in text.split("\n")
    ]
    lines = [line for line in lines if any(_names(line))]
    if not lines or (names := _name_column(lines, path)) is not None:
        return _from_values(names if lines else [], path)
    lines = [line.strip() for line in lines]
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    # One "35 mm camera" in a list is a name. A number with a mark after it never is.
    if len(numbered) == len(lines) > 1 or any(re.match(r"\d+(\s*[:：)\t]|\.\s)", line) for line in lines):
        if len({int(match[1]) for match in numbered}) < len(lines):
            raise MumuError(f"{path}: give every line a number of its own, or number none.")
        if len(lines) == 1 and len(parts := _names(lines[0])) > 1 and all(map(_NUMBERED.fullmatch, parts)):
            return _from_text("\n".join(parts), path)
        rows = {int(match[1]): _names(match[2]) for match in numbered}
        return {number: Category(row[0], tuple(row[1:])) for number, row in rows.items() if row}
    wrapped = all(re.search(rf"({_SEPARATOR})$", line) for line in lines[:-1])
    if not wrapped and (several := next((line for line in lines if len(_names(line)) > 1), None)):
        raise MumuError(
            f'{path}: "{several}" may be several categories, or one with a comma in its name. '
            f"{_ONE_A_LINE} Put quotes around a name that has a comma."
        )
    return _from_values([name for line in lines for name in _names(line)], path)


def _names(line: str) -> list[str]:
    return [name for parts in _NAME.findall(line) if (name := " ".join("".join(parts).split()))]


def _name_column(lines: list[str], path: Path) -> Any:
    """The names of a table with a heading such as `name`, by the numbers of its first column if it has any."""
    is_table = path.suffix.lower() in (".csv", ".tsv")
    delimiter = max(",;\t", key=lines[-1].count)
    rows = list(csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True))
    for position, header in enumerate(rows[: _TITLE_ROWS if is_table else 1]):
        headings = [cell.strip().lower() for cell in header]
        named = [at for at, heading in enumerate(headings) if _NAME_HEADING.fullmatch(heading)]
        # In a text file, "label" may well be the first category, and under a title it may be any.
        if named and ("id" in headings or "name" in headings or (is_table and not position)):
            body = [row for row in rows[position + 1 :] if len(row) > named[-1] and row != header]
            numbers, names = [row[0].strip() for row in body], [row[named[-1]] for row in body]
            has_numbers = named[-1] > 0 and len(set(filter(str.isdecimal, numbers))) == len(body)
            return dict(zip(numbers, names, strict=True)) if has_numbers else names
    return None
