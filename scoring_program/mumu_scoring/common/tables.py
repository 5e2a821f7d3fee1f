"""Writing tables, as CSV and as Markdown, in which users' text stays text."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

# A spreadsheet that splits on semicolons or tabs starts a cell there, whatever the quotes say.
_FORMULA_START = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[" ]*[=+\-@])')
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~]|(?<![^\W_])_|_(?![^\W_])")


@contextmanager
def csv_writer(path: Path, header: Sequence[str]) -> Iterator[Callable[..., None]]:
    """Yield a function that writes one row. Text is quoted, and gets an apostrophe before a formula.

    The file starts with a byte-order mark, without which Excel garbles accents.
    """
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)

        def write_row(*cells: object) -> None:
            writer.writerow(
                _FORMULA_START.sub("'", cell) if isinstance(cell, str) else cell for cell in cells
            )

        write_row(*header)
        yield write_row


def markdown_text(value: object) -> str:
    """A value on one line, with nothing left that Markdown would act on."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(str(value).split()))


def markdown_table(
    header: Sequence[object], rows: Iterable[Sequence[object]], cell: Callable[[object], str] = markdown_text
) -> str:
    """Pass `cell=str` for cells that are Markdown already."""
    lines = [f"| {' | '.join(map(cell, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
