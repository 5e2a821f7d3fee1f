"""Lists of category names, as people type them and as other tools write them."""

import csv
import logging
import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from mumu_scoring.common.errors import MumuError, listed
from mumu_scoring.common.textfiles import convert, parse_yaml, read_json, read_text
from mumu_scoring.split import Category
from mumu_scoring.text_rules import single_line

_log = logging.getLogger(__name__)

_LIST_KEYS = ("names", "categories", "classes", "labels", "id2label")
_NAME_HEADING = re.compile(r"((category|class|label|display)[ _]?)?names?|category|class|label", re.I)
_NUMBER_HEADING = re.compile(r"((category|class|label)[ _]?)?(id|index|idx|number|no\.?)|class|label")
_NOT_A_NAME = re.compile(r"^\s*(#|//|```).*|\s(#(?!\d)|//).*|^\s*[-*•]\s+|^\D*[:：]\s*$")
_MARK = r"\s*[:：=,;、)\t]\s*|\.(?!\d)\s*|\s+-\s+"
_NUMBER_FIRST = re.compile(rf"\(?(?P<number>\d+)(?:(?P<mark>{_MARK})|[-\s]\s*)(?P<names>\S.*)")
_NUMBER_LAST = re.compile(rf"(?P<names>\D+?)(?:{_MARK}|\s+)(?P<number>\d+)")
_SEPARATOR = r"[,，、;；\t]|\s\.(?=\s|$)"
_NAME = re.compile(rf"""\s*(?:"([^"]*)"|'([^']*)'|“([^”]*)”|(.*?))\s*(?:{_SEPARATOR}|$)""")
_ODD_NAME = re.compile(r"[{}<>|=:*]|^[\d\W]+$|(\S+ ){6}")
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
        # A Python list, tuple or dictionary, once its name is gone, is YAML too.
        text = re.sub(r"(?m)^[\w.]+\s*=\s*(?=[\[({])", "", text)
        text = re.sub(r"""(?ms)^\((\s*['"].*)\)\s*\Z""", r"[\1]", text)
        if suffix in (".yaml", ".yml") or re.search(r"^([\[{]|names\s*:)", text, re.M):
            categories = _from_values(parse_yaml(text, path, as_text=True), path)
        else:
            categories = _from_text(text, path)
    if not categories:
        raise MumuError(f"{path} names no category. {_ONE_A_LINE}")
    if odd := [c.name for c in categories.values() if _ODD_NAME.search(c.name)]:
        _log.warning("These categories of %s do not look like names: %s. %s", path, listed(odd), _ONE_A_LINE)
    return categories


def _from_values(values: Any, path: Path) -> dict[int, Category]:
    if isinstance(values, dict):
        values = next((values[key] for key in _LIST_KEYS if key in values), values)
    if isinstance(values, list):
        ids = [entry.get("id") if isinstance(entry, dict) else None for entry in values]
        numbered = dict(zip(_distinct_numbers(ids) or range(len(values)), values, strict=True))
    elif isinstance(values, dict) and all(str(key).isdecimal() for key in values):
        numbered = {int(key): entry for key, entry in values.items()}
    elif isinstance(values, dict) and len({v for v in map(str, values.values()) if v.isdecimal()}) == len(
        values
    ):
        numbered = {int(number): name for name, number in values.items()}
    else:
        raise MumuError(f"{path} must hold a list of names, alone or under `names` or `categories`.")
    return {
        number: _category(entry, f"{path}, entry {number}")
        for number, entry in numbered.items()
        if not isinstance(entry, str) or single_line(entry)
    }


def _distinct_numbers(cells: list[Any]) -> list[int]:
    """The cells as class numbers, or nothing unless each has one of its own. Data frames write 7 as 7.0."""
    numbers = [int(m[1]) for cell in cells if (m := re.fullmatch(r"\s*(\d{1,18})(\.0+)?\s*", str(cell)))]
    return numbers if len(set(numbers)) == len(cells) else []


def _category(entry: Any, source: str) -> Category:
    if isinstance(entry, str):
        return Category(single_line(entry))
    if isinstance(entry, dict) and "id" in entry:  # COCO's and LVIS's entries have fields of their own.
        entry = {key: entry[key] for key in ("name", "synonyms", "novel") if key in entry}
    category = convert(entry, Category, source)
    return replace(category, name=single_line(category.name))


def _from_text(text: str, path: Path) -> dict[int, Category]:
    lines = [line for raw in text.split("\n") if any(_names(line := _NOT_A_NAME.sub("", raw)))]
    if not lines or (column := _name_column(lines, path)) is not None:
        return _from_values(column if lines else [], path)
    lines = [line.strip() for line in lines]
    names = [name for line in lines for name in _names(line)]
    is_one_list = all(re.search(r"\d\D|\D\d", name) for name in names)
    if numbered := _numbered(names if is_one_list else [line.rstrip(",;") for line in lines], path):
        return numbered
    wrapped = all(re.search(rf"({_SEPARATOR})$", line) for line in lines[:-1])
    if not wrapped and (several := next((line for line in lines if len(_names(line)) > 1), None)):
        raise MumuError(
            f'{path}: "{several}" may be several categories, or one with a comma in its name. '
            f"{_ONE_A_LINE} Put quotes around a name that has a comma."
        )
    if wrapped:  # A list may end as a sentence does: "cat, dog, and cow."
        names[-1] = names[-1].removeprefix("and ").removesuffix(".")
    return _from_values(names, path)


def _numbered(lines: list[str], path: Path) -> dict[int, Category]:
    """The categories of lines such as `0: person` or `person 0`. Empty if the numbers are part of names."""
    first, last = (
        [m for line in lines if (m := form.fullmatch(line))] for form in (_NUMBER_FIRST, _NUMBER_LAST)
    )
    marked = any(match["mark"] for match in first)
    for matches in (first, last):
        rows = {int(match["number"]): names for match in matches if (names := _names(match["names"]))}
        whole = len(rows) == len(lines)
        if marked and not whole:
            raise MumuError(f"{path}: give every line a number of its own, or number none.")
        # In "10 euro" and "20 euro", or "boeing 737" and "airbus 320", the numbers are part of the names.
        distinct = len({names[0] for names in rows.values()}) == len(lines) > 1
        if marked or (whole and distinct and (matches is first or min(rows) <= 1)):
            if not marked and min(rows) > 1:
                _log.warning('The numbers of %s, as in "%s", are left out of the names.', path, lines[0])
            return {number: Category(names[0], tuple(names[1:])) for number, names in rows.items()}
    return {}


def _names(line: str) -> list[str]:
    return [name for parts in _NAME.findall(line) if (name := " ".join("".join(parts).split()))]


def _name_column(lines: list[str], path: Path) -> Any:
    """The column under a heading such as `name`, keyed by the column of class numbers, if any."""
    is_table = path.suffix.lower() in (".csv", ".tsv")
    delimiter = max(",;\t", key=lines[-1].count)
    rows = list(csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True))
    for position, header in enumerate(rows[: _TITLE_ROWS if is_table else 1]):
        headings = [cell.strip().lower() for cell in header]
        named = [at for at, heading in enumerate(headings) if _NAME_HEADING.fullmatch(heading)]
        # In a text file, "name" may well be the first category, and under a title it may be any.
        is_clear = ("id" in headings or "name" in headings) and (is_table or len(headings) > 1)
        if named and (is_clear or (is_table and not position)):
            body = [row for row in rows[position + 1 :] if len(row) > named[-1] and row != header]
            others = [at for at in range(len(headings)) if at != named[-1]]
            headed = [at for at in others if _NUMBER_HEADING.fullmatch(headings[at])]
            # pandas writes its own row numbers into a first column without a heading.
            choices = (*headed, *[0] * (named[-1] > 0))
            numbers = {at: _distinct_numbers(["".join(row[at : at + 1]) for row in body]) for at in choices}
            chosen = next((at for at in choices if numbers[at]), None)
            if unused := [header[at] for at in others if at != chosen and headings[at]]:
                _log.warning("These columns of %s are not used: %s.", path, listed(unused))
            names = [row[named[-1]] for row in body]
            return names if chosen is None else dict(zip(numbers[chosen], names, strict=True))
    return None
