"""Inputs on which the fuzzers once broke a parser."""

import io
import zipfile

import openpyxl
import pytest

from mumu_data.tables import read_table
from mumu_ingestion import RunError
from mumu_ingestion.weight_headers import count_stored_parameters
from mumu_scoring import MumuError
from tests.scoring.samples import write_zip


def test_a_workbook_with_an_unknown_attribute_is_a_clear_error(tmp_path):
    openpyxl.Workbook().save(book := io.BytesIO())
    with zipfile.ZipFile(book) as archive:
        parts = {
            name: archive.read(name).replace(b"defaultRow", b"defaultXow") for name in archive.namelist()
        }
    with pytest.raises(MumuError, match="not a workbook that can be read"):
        read_table(write_zip(tmp_path / "teams.xlsx", parts), ["team"])


@pytest.mark.parametrize("cell", ["1.000e9995", "-1e999", "9" * 400], ids=["large", "negative", "long"])
def test_a_number_beyond_floats_is_not_read_as_infinity(tmp_path, cell):
    (tmp_path / "scores.csv").write_text(f"name,score\na,{cell}\n")
    (row,) = read_table(tmp_path / "scores.csv", ["name", "score"])
    with pytest.raises(MumuError, match=r"row 2: score is .* not a number"):
        row.number("score")


def test_weights_in_a_zip_whose_names_cannot_be_read_are_a_clear_error(tmp_path):
    path = write_zip(tmp_path / "upload.zip", {"é.pt": b"x"})
    path.write_bytes(path.read_bytes().replace("é".encode(), b"\xff\xff"))
    with pytest.raises(RunError, match="Cannot read the weights"):
        count_stored_parameters(path)
