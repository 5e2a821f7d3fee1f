"""A finding is any error but a MumuError, from a text table, a workbook or the XML of one of its sheets."""

import io
import math
import warnings
import zipfile
from contextlib import suppress

import atheris
import openpyxl

from tests.fuzz.harness import fuzz

with atheris.instrument_imports(include=["mumu_data.tables", "mumu_scoring.common.textfiles"]):
    from mumu_data.tables import read_table
    from mumu_scoring import MumuError

SHEET = "xl/worksheets/sheet1.xml"


def workbook():
    book = openpyxl.Workbook()
    for row in (["Title"], ["name", "score", "note (optional)"], ["Ärzte", 1.5, True], [None, "1,5", "=1"]):
        book.active.append(row)
    book.active.merge_cells("A3:A4")
    book.save(buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as archive:
        return buffer.getvalue(), {name: archive.read(name) for name in archive.namelist()}


WORKBOOK, PARTS = workbook()


def check(folder, content):
    path = folder / "table"
    if content.startswith(b"<worksheet"):  # A mutation of the ZIP would only ever break its checksum.
        with zipfile.ZipFile(path, "w") as archive:
            for name, part in (PARTS | {SHEET: content}).items():
                archive.writestr(name, part)
    else:
        path.write_bytes(content)
    with suppress(MumuError):
        for row in read_table(path, ["name", "score"], ["note"]):
            assert isinstance(row["name"], str)
            with suppress(MumuError):
                assert math.isfinite(row.number("score"))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    text = 'Title\n\nName;Score;Note\n"a;b";1,5;x\nc;1.000,25;\n'
    seeds = [text, text.encode("utf-16"), "name,score\r\na,1e3\r\n", "name\tscore\na\t\u22121\n", WORKBOOK]
    fuzz(
        check, [*seeds, PARTS[SHEET]], ["name", "score", '""', "e999", "\ufeff", 't="d"', 't="s"', "1048576"]
    )
