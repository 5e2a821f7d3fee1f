"""Tables as people save them: CSV, TSV or xlsx, with any delimiter, a title above the header, blank rows."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import WITHOUT_COMMA, read_text

Columns = Sequence[str] | Mapping[str, Sequence[str]]
"""Column names, or a mapping from each name to the other headings that it may have."""
Grid = list[tuple[int, list[str]]]
"""Rows that are not blank, each with its number in the file."""

_DELIMITERS = ",;\t|"
_END = "end"
_TITLE_ROWS = 30
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_SWAP_MARKS = str.maketrans(",.", ".,")


class MergedCell(str):
    """The text of a workbook's cell that continues the one above it."""


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: dict[str, str]
    decimal_marks: Mapping[str, str] = field(default_factory=dict, repr=False)
    """What each whole column shows its decimal mark to be."""
    unused: dict[str, str] = field(default_factory=dict)
    """The cells of the columns that were not asked for, by heading. Every row has the same keys."""

    def __getitem__(self, column: str) -> str:
        """The cell's text, or "" for an empty cell or an optional column that the table lacks."""
        return self.cells.get(column, "")

    def __str__(self) -> str:
        return f"{self.path}, row {self.line}"

    def number(self, column: str, low: float = -math.inf, high: float = math.inf) -> float:
        value = parse_number(self[column], self.decimal_marks.get(column, ""))
        if value is None:
            unclear = f"may have a decimal comma or a thousands separator. {WITHOUT_COMMA}"
            problem = unclear if _EITHER_WAY.fullmatch(self[column]) else "is not a number"
            raise MumuError(f'{self}: {column} is "{self[column]}", which {problem}.')
        if not low <= value <= high:
            raise MumuError(f"{self}: {column} is {self[column]}, but must lie from {low:g} to {high:g}.")
        return value


def decimal_mark(cells: Iterable[str]) -> str:
    """The mark that a column's unambiguous numbers agree on, or ""."""
    last_marks = (
        re.search(r"([.,])\d+(e[-+]?\d+)?$", c, re.I) for c in cells if not _EITHER_WAY.fullmatch(c)
    )
    marks = {match[1] for match in last_marks if match and match.string.count(match[1]) == 1}
    return marks.pop() if len(marks) == 1 else ""


def parse_number(text: str, mark: str = "") -> float | None:
    """Read a number with this decimal `mark`. Without one, 1,5 and 1.5 are read, and 1,000 is not."""
    text = unicodedata.normalize("NFKC", text).strip().replace("\N{MINUS SIGN}", "-")
    if not mark and "," in text and _EITHER_WAY.fullmatch(text):
        return None
    if (mark or decimal_mark([text])) == ",":
        text = text.translate(_SWAP_MARKS)
    if _GROUPED.fullmatch(text):
        text = text.replace(",", "")
    return float(text) if _NUMBER.fullmatch(text) and math.isfinite(float(text)) else None


def read_table(path: Path | str, required: Columns, optional: Columns = ()) -> list[Row]:
    """Read the rows below the first header that has all the `required` columns.

    Headings match whatever their case, spaces and punctuation, and with a remark in brackets.
    In a workbook, every sheet is tried, and a cell that is merged over rows counts in each.
    """
    path = Path(path)
    needed = _headings(required)
    wanted = needed | _headings(optional)
    nearest: tuple[int, list[str], list[str]] = (-1, list(needed), [])
    for grid in read_grids(path):
        for position, (_, header) in enumerate(grid[:_TITLE_ROWS]):
            keys = _keys(header, wanted)
            missing = [name for name, spellings in needed.items() if set(keys).isdisjoint(spellings)]
            if not missing:
                return list(_rows(path, header, grid[position + 1 :], wanted))
            similarity = 1000 * (len(needed) - len(missing)) + len(header)
            nearest = max(nearest, (similarity, missing, header), key=lambda candidate: candidate[0])
    hint = f"The nearest row has: {', '.join(nearest[2])[:200]}." if nearest[2] else "It is empty."
    raise MumuError(f"{path} has no header with the column {', '.join(nearest[1])}. {hint}")


def read_grids(path: Path) -> Iterator[Grid]:
    """Each way to read the file: a workbook's sheets, or text cut at each of the usual delimiters."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        raise MumuError(f"Cannot read {path}: {error.strerror}.") from error
    if start == b"\xd0\xcf\x11\xe0":
        raise MumuError(f"{path} is an old or password-protected Excel file. Save it as .xlsx or CSV.")
    if start == b"PK\x03\x04":
        yield from _sheets(path)
        return
    text = read_text(path).rstrip("\x1a")
    problem = None
    for delimiter in _DELIMITERS:
        # A quote that is left open swallows the rest of the file, and with it this last line.
        reader = csv.reader(io.StringIO(f"{text}\n{_END}"), delimiter=delimiter, skipinitialspace=True)
        try:
            *grid, (_, last) = _without_blanks((reader.line_num, cells) for cells in reader)
        except csv.Error:
            last = []
        if last == [_END]:
            yield grid
        else:
            problem = f"{path} has a quote that is never closed, so its rows cannot be told apart."
    if problem:
        raise MumuError(problem)


def _sheets(path: Path) -> list[Grid]:
    import openpyxl

    try:
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), data_only=True)
    except Exception as error:  # openpyxl raises errors of every kind on damaged XML.
        raise MumuError(f"{path} is not a workbook that can be read. Save it as .xlsx or CSV.") from error
    sheets = sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible")
    return list(map(_sheet_grid, sheets))


def _sheet_grid(sheet: Any) -> Grid:
    rows: dict[int, dict[int, object]] = {}
    # iter_rows would make every cell up to the last formatted one, which may be in row 1,048,576.
    for (line, column), cell in sorted(sheet._cells.items()):
        if cell.value is not None:
            rows.setdefault(line, {})[column] = cell.value
    for merged in sheet.merged_cells.ranges:
        for line in rows.keys() & range(merged.min_row + 1, merged.max_row + 1):
            rows[line][merged.min_col] = MergedCell(_text(rows.get(merged.min_row, {}).get(merged.min_col)))
    columns = sorted({column for cells in rows.values() for column in cells})
    return _without_blanks((line, list(map(cells.get, columns))) for line, cells in rows.items())


def _without_blanks(rows: Iterable[tuple[int, Sequence[object]]]) -> Grid:
    texts = ((line, [_text(cell) for cell in cells]) for line, cells in rows)
    return [(line, cells) for line, cells in texts if any(cells)]


def _text(cell: object) -> str:
    if isinstance(cell, MergedCell):
        return cell
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return "" if cell is None else str(cell).replace("\ufeff", "").strip()


def _key(heading: str) -> str:
    """Normalize a heading. Delimiters stay, so that a line cut at the wrong one matches nothing."""
    return re.sub(rf"[^\w{_DELIMITERS}]|_", "", unicodedata.normalize("NFKC", heading).casefold())


def _keys(header: list[str], wanted: dict[str, list[str]]) -> list[str]:
    """Normalize a header. A remark in brackets is dropped, unless it tells two columns apart."""
    keys = list(map(_key, header))
    known = {spelling for spellings in wanted.values() for spelling in spellings}
    bare = (_key(re.sub(r"[(（\[].*[)）\]]\W*$", "", cell)) for cell in header)
    return [key if key in known or short in keys else short for key, short in zip(keys, bare, strict=True)]


def _headings(columns: Columns) -> dict[str, list[str]]:
    others = columns if isinstance(columns, Mapping) else dict.fromkeys(columns, ())
    return {name: [_key(spelling) for spelling in (name, *others[name])] for name in others}


def _rows(path: Path, header: list[str], body: Grid, wanted: dict[str, list[str]]) -> Iterator[Row]:
    keys = _keys(header, wanted)
    places = {}
    for name, spellings in wanted.items():
        if spelling := next((spelling for spelling in spellings if spelling in keys), None):
            if keys.count(spelling) > 1:
                raise MumuError(f"{path} has two columns for {name}. Rename or remove one.")
            places[name] = keys.index(spelling)
    body = [(line, cells + [""] * (len(header) - len(cells))) for line, cells in body]
    marks = {name: decimal_mark(cells[at] for _, cells in body) for name, at in places.items()}
    unused = {
        f"{heading or 'column'} {at + 1}" if not heading or header.count(heading) > 1 else heading: at
        for at, heading in enumerate(header)
        if at not in places.values() and (heading or any(cells[at] for _, cells in body))
    }
    for line, cells in body:
        if any(cells[len(header) :]):
            raise MumuError(
                f"{path}, row {line} has {len(cells)} cells, but the header has {len(header)}. "
                "Put quotes around a cell that holds the delimiter, such as a decimal comma."
            )
        if cells != header:  # Joined files repeat it.
            used, others = ({name: cells[at] for name, at in part.items()} for part in (places, unused))
            yield Row(path, line, used, marks, others)
