"""Tables as people save them: CSV, TSV or xlsx, with any delimiter, a title above the header, blank rows."""

import csv
import io
import math
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import read_text

Columns = Sequence[str] | Mapping[str, Sequence[str]]
"""Column names, or a mapping from each name to the other headings that it may have."""
Grid = list[tuple[int, list[str]]]
"""Rows that are not blank, each with its number in the file."""

_DELIMITERS = ",;\t|"
_END = "end"
_TITLE_ROWS = 30
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        """The cell's text, or "" for an empty cell or an optional column that the table lacks."""
        return self.cells.get(column, "")

    def __str__(self) -> str:
        return f"{self.path}, row {self.line}"

    def number(self, column: str, low: float = -math.inf, high: float = math.inf) -> float:
        value = parse_number(self[column])
        if value is None:
            raise MumuError(f'{self}: {column} is "{self[column]}", which is not a number.')
        if not low <= value <= high:
            raise MumuError(f"{self}: {column} is {self[column]}, but must lie from {low:g} to {high:g}.")
        return value


def parse_number(text: str) -> float | None:
    """Read a number with a decimal point or comma. Thousands separators are not read."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def read_table(path: Path | str, required: Columns, optional: Columns = ()) -> list[Row]:
    """Read the rows below the first header that has all the `required` columns.

    Headings match whatever their case, spaces and punctuation. In a workbook, every sheet is tried.
    """
    path = Path(path)
    needed = _headings(required)
    wanted = needed | _headings(optional)
    nearest: tuple[int, list[str], list[str]] = (-1, list(needed), [])
    for grid in read_grids(path):
        for position, (_, header) in enumerate(grid[:_TITLE_ROWS]):
            keys = {_key(cell) for cell in header}
            missing = [name for name, spellings in needed.items() if keys.isdisjoint(spellings)]
            if not missing:
                return list(_rows(path, header, grid[position + 1 :], wanted))
            likeness = 1000 * (len(needed) - len(missing)) + len(header)
            nearest = max(nearest, (likeness, missing, header), key=lambda candidate: candidate[0])
    found = f"The nearest row has: {', '.join(nearest[2])[:200]}." if nearest[2] else "It is empty."
    raise MumuError(f"{path} has no header with the column {', '.join(nearest[1])}. {found}")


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
    except (zipfile.BadZipFile, KeyError, OSError, ValueError, SyntaxError) as error:
        raise MumuError(f"{path} is not a workbook that can be read. Save it as .xlsx or CSV.") from error
    sheets = sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible")
    return [_without_blanks(enumerate(sheet.iter_rows(values_only=True), start=1)) for sheet in sheets]


def _without_blanks(rows: Iterable[tuple[int, Sequence[object]]]) -> Grid:
    texts = ((line, [_text(cell) for cell in cells]) for line, cells in rows)
    return [(line, cells) for line, cells in texts if any(cells)]


def _text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return "" if cell is None else str(cell).replace("\ufeff", "").strip()


def _key(heading: str) -> str:
    """Delimiters stay, or a line cut at the wrong one could pass for a heading."""
    return re.sub(rf"[^\w{_DELIMITERS}]|_", "", unicodedata.normalize("NFKC", heading).casefold())


def _headings(columns: Columns) -> dict[str, list[str]]:
    others = columns if isinstance(columns, Mapping) else dict.fromkeys(columns, ())
    return {name: [_key(spelling) for spelling in (name, *others[name])] for name in others}


def _rows(path: Path, header: list[str], body: Grid, wanted: dict[str, list[str]]) -> Iterator[Row]:
    keys = [_key(cell) for cell in header]
    places = {}
    for name, spellings in wanted.items():
        if spelling := next((spelling for spelling in spellings if spelling in keys), None):
            if keys.count(spelling) > 1:
                raise MumuError(f"{path} has two columns for {name}. Rename or remove one.")
            places[name] = keys.index(spelling)
    for line, cells in body:
        if any(cells[len(header) :]):
            raise MumuError(
                f"{path}, row {line} has {len(cells)} cells, but the header has {len(header)}. "
                "Put quotes around a cell that holds the delimiter, such as a decimal comma."
            )
        if cells != header:  # Joined files repeat it.
            yield Row(path, line, {name: cells[at] for name, at in places.items() if at < len(cells)})


@contextmanager
def table_writer(path: Path, header: Sequence[str]) -> Iterator[Callable[..., None]]:
    """Yield a function that writes one CSV row. Text that a spreadsheet would run gets an apostrophe."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        yield lambda *cells: writer.writerow(map(_inert, cells))


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
