"""The organizer's registration list, and how an upload's fact sheet compares with it."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from mumu.ranking.uploads import Upload
from mumu_data.tables import MergedCell, Row, read_table
from mumu_scoring.common.errors import MumuError

_REQUIRED = {
    "team name": ("team", "name of team", "your team name", "队名", "团队名称"),
    "codabench username": (
        *("username", "user name", "codabench", "codabench user", "codabench account"),
        *("codabench usernames", "your codabench username", "codabench id"),
    ),
    "affiliation": (
        "institution",
        "organization",
        "organisation",
        "affiliations",
        "your affiliation",
        "单位",
    ),
}
_OPTIONAL = {"student": ("student team", "students", "is student")}
_ABOUT_STUDENTS = re.compile(r"student|étudiant|estudiant|studierend|学生")
_NO_PLAIN_QUESTION = re.compile(r"\b(no|non|not|any|number|count|many|id)\b|nonstudent|#|非|数|号")
_YES = {"yes", "y", "true", "1", "x", "student", "是", "✓", "✔", "ja", "oui", "sí", "wahr", "vrai"}
_NO = {"", "no", "n", "false", "0", "-", "n/a", "否", "nein", "non", "falsch", "faux"}


def comparable(text: str) -> str:
    """Names match whatever their case, width and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


@dataclass(frozen=True)
class Member:
    team: str
    username: str
    affiliation: str
    student: bool | None
    """None where the cell is empty."""


@dataclass(frozen=True)
class Registration:
    members: dict[str, Member]
    """By comparable username. A team may have several."""
    notes: list[str]

    def member_of(self, upload: Upload) -> Member | None:
        """The account decides, since anyone can type any name. Without one, the file's name does."""
        if upload.record.owner:
            return self.members.get(comparable(upload.record.owner))
        name = comparable(upload.name)
        by_team = (member for member in self.members.values() if comparable(member.team) == name)
        return self.members.get(name) or next(by_team, None)

    def _members_of(self, team: str) -> list[Member]:
        return [member for member in self.members.values() if member.team == team]

    def is_student_team(self, team: str) -> bool:
        return {member.student for member in self._members_of(team)} == {True}

    def affiliation_of(self, team: str) -> str:
        return "; ".join(
            dict.fromkeys(filter(None, (member.affiliation for member in self._members_of(team))))
        )


def default_registration() -> Path | None:
    """The list in the working folder, for a command that was given none."""
    files = [path for path in map(Path, ("teams.csv", "teams.xlsx")) if path.is_file()]
    if len(files) > 1:
        raise MumuError("Both teams.csv and teams.xlsx are here. Name the registration list with --teams.")
    return files[0] if files else None


def read_registration(path: Path) -> Registration:
    rows = read_table(path, _REQUIRED, _OPTIONAL)
    if not rows:
        raise MumuError(f"{path} lists no team.")
    student_column, notes = _student_column(rows[0])
    members: dict[str, Member] = {}
    first_rows: dict[str, tuple[Row, Member]] = {}
    for row in rows:
        usernames = re.findall(r"[^\s,;/，；、]+", row["codabench username"])
        if not row["team name"] or not usernames:
            raise MumuError(f"{row}: the team name or the Codabench username is empty. Fill in every row.")
        student = _is_student(row, row.unused[student_column] if student_column else row["student"])
        for username in (name.removeprefix("@") for name in usernames):
            member = Member(_tidy(row["team name"]), username, _tidy(row["affiliation"]), student)
            _check_same_team(row, member, *first_rows.setdefault(comparable(member.team), (row, member)))
            if members.setdefault(comparable(username), member) != member:
                raise MumuError(
                    f'{row}: "{username}" is also in an earlier row, with other details. Keep one.'
                )
    return Registration(members, notes)


def _student_column(row: Row) -> tuple[str | None, list[str]]:
    """A heading such as `Are you a student team?` if it has to serve, and notes on the columns."""
    headings = {heading: comparable(heading) for heading in row.unused if "student" not in row.cells}
    asking = [
        heading
        for heading, text in headings.items()
        if _ABOUT_STUDENTS.search(text)
        and not _NO_PLAIN_QUESTION.search(re.sub(r"yes\W+(or\W+)?no", "", text))
        and _answer(row.unused[heading]) in _YES | _NO
    ]
    chosen = asking[0] if len(asking) == 1 else None
    notes = [f'The column "{chosen}" of the registration list tells the student teams.'] if chosen else []
    if not chosen and "student" not in row.cells:
        notes.append('The registration list has no column "Student", so no team counts as a student team.')
    if unused := [f'"{heading}"' for heading in row.unused if heading != chosen]:
        notes.append(f"These columns of the registration list are not used: {', '.join(unused)}.")
    return chosen, notes


def _answer(cell: str) -> str:
    """The yes of "Yes, we are all students."."""
    return re.split(r"[,.!(]", comparable(cell))[0].strip()


def _is_student(row: Row, cell: str) -> bool | None:
    if _answer(cell) not in _YES | _NO or (cell and not _answer(cell)):
        raise MumuError(f'{row}: student is "{cell}". Write yes or no.')
    return _answer(cell) in _YES if cell else None


def _check_same_team(row: Row, member: Member, first_row: Row, first: Member) -> None:
    """Two teams can register under one name, and one would then vanish from the ranking."""
    is_elsewhere = comparable(member.affiliation) != comparable(first.affiliation)
    if member.team != first.team or (is_elsewhere and not isinstance(row["team name"], MergedCell)):
        raise MumuError(
            f'{row}: "{member.team}" ({member.affiliation}) has the name of "{first.team}" '
            f"({first.affiliation}) in row {first_row.line}. If they are two teams, rename one. If they are "
            "one, give both rows the same name and affiliation, or put the usernames into one row."
        )
    if {member.student, first.student} == {True, None}:
        raise MumuError(
            f"{row}: of this row and row {first_row.line}, one says that the team are students and the other "
            "is empty. Write yes or no in both."
        )


def fact_sheet_problems(upload: Upload, member: Member | None) -> list[str]:
    sheet = upload.record.fact_sheet
    if member is None:
        return ["It has no account, and its file name is no registered team or username."]
    if sheet is None:
        return ["It has no fact sheet."]
    pairs = {
        "team name": (sheet.team_name, member.team),
        "affiliation": (sheet.affiliation, member.affiliation),
    }
    problems = [
        f'The fact sheet gives the {field} "{given}", but "{registered}" is registered.'
        for field, (given, registered) in pairs.items()
        if comparable(given) != comparable(registered)
    ]
    if comparable(sheet.codabench_username) != comparable(member.username):
        problems.append("The fact sheet gives another username than that of the account that uploaded it.")
    return problems
