import json

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mumu_data import json_stream
from mumu_data.tables import parse_number, read_table
from mumu_scoring.common.errors import MumuError
from tests.data.helpers import written

COLUMNS = {"team": ("team name",), "score": ()}


def read(path):
    return [(row["team"], row.number("score"), row["town"]) for row in read_table(path, COLUMNS, ["town"])]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('team,score\n"João, A",1.5\nB,2\n', "utf-8"),
        ('Team_Name,SCORE\r\n"João, A",1.5\r\n\r\n,\r\nB,2', "utf-8-sig"),
        ("sep=;\nMy list, final;\n\nscore;Team name\n1,5;João, A\n2;B;;\n", "utf-8"),
        ("Team\tScore\rJoão, A\t1,5\rTeam\tScore\r B \t 2e0\r", "utf-16"),
    ],
)
def test_tables_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    assert read(tmp_path / "t.csv") == [("João, A", 1.5, ""), ("B", 2, "")]


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        ("1,000 2,5 1.000", [1, 2.5, 1000]),
        ("1,000 2.5 1.000", [1000, 2.5, 1]),
        ("1,234.5 1,000,000 7", [1234.5, 1e6, 7]),
        ("0,125 1.234,5", [0.125, 1234.5]),
        ("1.500 2,5 2.5", [1.5, 2.5, 2.5]),
    ],
)
def test_the_whole_column_decides_the_decimal_mark(tmp_path, cells, numbers):
    path = written(tmp_path / "t.csv", "team;score" + "".join(f"\nA;{cell}" for cell in cells.split()))
    assert [number for _, number, _ in read(path)] == numbers
    assert parse_number("1,000") is None


def test_merged_cells_remarks_and_a_far_formatted_cell(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Team", "Score (points)", "Notes"], ["A", 1, "late"], [None, 2], ["B", 3]):
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.active["XFD1048576"].fill = openpyxl.styles.PatternFill("solid", "FFFF00")
    book.save(tmp_path / "t.xlsx")
    assert read(tmp_path / "t.xlsx") == [("A", 1, ""), ("A", 2, ""), ("B", 3, "")]
    assert read_table(tmp_path / "t.xlsx", COLUMNS)[0].unused == {"Notes": "late"}


def test_a_single_column_is_cut_at_the_right_delimiter(tmp_path):
    assert [row["team"] for row in read_table(written(tmp_path / "t.csv", "team;\nA;\n"), ["team"])] == ["A"]


def test_a_workbook_whose_table_is_on_the_second_sheet(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in (["Title"], [], [None, "Team", "Score", "Town"], [None, 2026.0, 1.5, "Oslo"]):
        sheet.append(row)
    book.save(tmp_path / "t.xlsx")
    assert read(tmp_path / "t.xlsx") == [("2026", 1.5, "Oslo")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "It is empty"),
        (b"team;points\nA;1", "column score. The nearest row has: team, points"),
        (b"team,score\nA,1,5", "row 2 has 3 cells"),
        (b"team;score\nA;1,000\nB;2", '"1,000", which may have a decimal comma or a thousands'),
        (b"team;score\nA;1,000\nB;2,5\nC;2.5", "may have a decimal comma"),
        (b"team,score\nA,nan", 'row 2: score is "nan"'),
        (b"team,score,Score\nA,1,2", "two columns"),
        (b'team,score\n"A,1\nB,2\n', "quote"),
        (b"team,score\nJo\xe3o,1", "Save it as UTF-8"),
        (b"PK\x03\x04 cut off", "not a workbook"),
        (b"\xd0\xcf\x11\xe0", "old or password-protected"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(MumuError, match=message):
        read(tmp_path / "t.csv")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=8,
)


@pytest.mark.slow
@given(
    st.dictionaries(st.text(), st.lists(VALUES, max_size=5) | VALUES),
    st.integers(1, 90),
    st.sampled_from([None, 1]),
)
def test_streaming_equals_loading_wherever_the_buffer_ends(tmp_path, monkeypatch, document, chunk, indent):
    monkeypatch.setattr(json_stream, "_CHUNK", chunk)
    path = written(tmp_path / "d.json", json.dumps(document, indent=indent))
    arrays = {key: value for key, value in document.items() if isinstance(value, list)}
    assert list(json_stream.stream_items(path)) == [(key, item) for key in arrays for item in arrays[key]]


@pytest.mark.parametrize(
    "text", ["", '{"a": [1, 2', '{"a": [{"b": 1}', '{"a": [1,]}', "{}\n{}", "<html>", "[" * 5000]
)
def test_damaged_json_is_refused(tmp_path, text):
    with pytest.raises(MumuError, match="not valid JSON at character"):
        list(json_stream.stream_items(written(tmp_path / "d.json", text)))
