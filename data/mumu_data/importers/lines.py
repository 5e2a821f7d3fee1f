"""The plain lists that several publishers use: one image or label on each line."""

import re
from collections.abc import Iterator
from pathlib import Path

from mumu_data.importers.source import Report
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import open_text

UNREADABLE_ROW = "unreadable row, left out"
_OPEN_QUOTE = re.compile(r'[\t|,;]"(?:[^"]|"")+$')


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that hold more than spaces and delimiters, stripped."""
    with open_text(path) as text:
        for number, line in enumerate(text, start=1):
            if (content := line.strip("\ufeff\x1a").strip()).strip(',;"\t '):
                yield number, content


def matching_lines(path: Path, pattern: str, example: str, report: Report) -> Iterator[re.Match[str]]:
    """Match each line, and list those that do not fit, such as a title. A quoted cell may span lines."""
    compiled, last = re.compile(pattern, re.IGNORECASE), None
    for number, line in numbered_lines(path):
        if match := compiled.fullmatch(line):
            yield from filter(None, [last])
            last = match
        elif last and _OPEN_QUOTE.search(last[0]) and (joined := compiled.fullmatch(f"{last[0]} {line}")):
            last = joined
        else:
            report(UNREADABLE_ROW, f"{path.name}, line {number}", line[:120])
    if not last:
        raise MumuError(f"No line of {path} has the form `{example}`. Is it the right file?")
    yield last


def unquoted(cell: str) -> str:
    """Undo a spreadsheet's quoting. The publishers' own files quote nothing, and may hold lone quotes."""
    cell = cell.strip()
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*"', cell) else cell
