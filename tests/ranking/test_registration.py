import unicodedata

import openpyxl
import pytest

from mumu.ranking.registration import read_registration
from mumu_scoring import MumuError
from tests.ranking.helpers import HOSTILE, TEAMS


def read(folder, text, encoding="utf-8"):
    (folder / "teams.csv").write_text(text, encoding=encoding)
    return read_registration(folder / "teams.csv")


def workbook(folder, text, *merged):
    book = openpyxl.Workbook()
    for line in text.splitlines():
        book.active.append([int(cell) if cell.isdecimal() else cell or None for cell in line.split(";")])
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(folder / "teams.xlsx")
    return read_registration(folder / "teams.xlsx")


def test_a_workbook_reads_as_its_csv(tmp_path):
    text = TEAMS.replace(HOSTILE, "7")
    assert workbook(tmp_path, text) == read(tmp_path, text)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("Wasps;BOB;MIT;no", "earlier row"),
        ("Wasps;wes;MIT;maybe", "yes or no"),
        (";wes;MIT;", "empty"),
        ("bees;wes;ETH;yes", "rename one"),
        ("bees;wes;MIT;yes", "rename one"),
        ("Bees;wes;ETH;yes", "rename one"),
        ("Bees;wes;MIT;", "yes or no in both"),
    ],
)
def test_faults_name_their_row(tmp_path, row, words):
    with pytest.raises(MumuError, match=f"row 7.*{words}"):
        read(tmp_path, TEAMS + row)


def test_a_team_in_two_rows(tmp_path):
    typed = read(tmp_path, TEAMS + "Bees;@wes;mit;Yes, all of us")
    assert typed.members["wes"].team == "Bees" and typed.is_student_team("Bees")
    text = "Team;Username;Affiliation;Student\nBees;bob;MIT;yes\n;wes;ETH;"
    merged = workbook(tmp_path, text, "A2:A3", "D2:D3")
    assert merged.affiliation_of("Bees") == "MIT; ETH" and merged.is_student_team("Bees")


@pytest.mark.parametrize(
    ("heading", "is_used"),
    [
        ("Student (optional)", True),
        ("Are you a student team?", True),
        ("Are all members students? Yes/No", True),
        ("是否学生团队", True),
        ("Number of students", False),
        ("Any non-students?", False),
        ("Undergraduates", False),
    ],
)
def test_the_student_column_is_read_or_named(tmp_path, heading, is_used):
    registration = read(tmp_path, f"Team,Username,Affiliation,E-mail,{heading}\nBees,bob,MIT,b@example.org,1")
    assert registration.is_student_team("Bees") == is_used
    unused = '"E-mail"' if is_used else f'"E-mail", "{heading}"'
    assert registration.notes[-1].endswith(f"are not used: {unused}.")


def test_names_are_read_alike_from_a_mac_and_from_a_wrapped_cell(tmp_path):
    typed = unicodedata.normalize("NFD", TEAMS).replace("Uni Ko", '"Uni\nKo').replace("ln;", 'ln";')
    assert read(tmp_path, typed) == read(tmp_path, TEAMS)


def test_a_legacy_code_page_is_refused_with_excels_words(tmp_path):
    with pytest.raises(MumuError, match="CSV UTF-8"):
        read(tmp_path, TEAMS, "cp1252")
