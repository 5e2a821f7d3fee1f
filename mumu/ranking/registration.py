"""The organizer's registration list, and how an upload's fact sheet compares with it."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from mumu.ranking.uploads import Upload
from mumu_data.tables import Row, read_table
from mumu_scoring.common.errors import MumuError

_REQUIRED = {
    "team name": ("team", "name of team"),
    "codabench username": ("username", "user name", "codabench", "codabench user", "codabench account"),
    "affiliation": ("institution", "organization", "organisation"),
}
_OPTIONAL = {"student": ("student team", "students", "is student")}
_YES = {"yes", "y", "true", "1", "x", "student", "是", "✓", "ja", "oui", "wahr", "vrai"}
_NO = {"", "no", "n", "false", "0", "-", "否", "nein", "non", "falsch", "faux"}


def comparable(text: str) -> str:
    """Names match whatever their case, width and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@dataclass(frozen=True)
class Member:
    team: str
    username: str
    affiliation: str
    student: bool


@dataclass(frozen=True)
class Registration:
    members: dict[str, Member]
    """By comparable username. A team may have several."""

    def member_of(self, upload: Upload) -> Member | None:
        """The account decides, since anyone can type any name. Without one, the file's name does."""
        if upload.record.owner:
            return self.members.get(comparable(upload.record.owner))
        name = comparable(upload.name)
        by_team = (member for member in self.members.values() if comparable(member.team) == name)
        return self.members.get(name) or next(by_team, None)

    def is_student_team(self, team: str) -> bool:
        flags = [member.student for member in self.members.values() if member.team == team]
        return bool(flags) and all(flags)


def read_registration(path: Path) -> Registration:
    members: dict[str, Member] = {}
    spellings: dict[str, str] = {}
    for row in read_table(path, _REQUIRED, _OPTIONAL):
        usernames = [name for name in re.split(r"[\s,;]+", row["codabench username"]) if name]
        if not row["team name"] or not usernames:
            raise MumuError(f"{row}: the team name or the Codabench username is empty.")
        team = spellings.setdefault(comparable(row["team name"]), row["team name"])
        for username in usernames:
            member = Member(team, username, row["affiliation"], _is_student(row))
            if members.setdefault(comparable(username), member) != member:
                raise MumuError(
                    f'{row}: "{username}" is also in an earlier row, with other details. Keep one.'
                )
    if not members:
        raise MumuError(f"{path} lists no team.")
    return Registration(members)


def _is_student(row: Row) -> bool:
    answer = comparable(row["student"])
    if answer not in _YES | _NO:
        raise MumuError(f'{row}: student is "{row["student"]}". Write yes or no.')
    return answer in _YES


def fact_sheet_problems(upload: Upload, member: Member | None) -> list[str]:
    sheet = upload.record.fact_sheet
    if member is None:
        return ["It has no account, and its file name is no registered team or username."]
    if sheet is None:
        return ["It has no fact sheet."]
    pairs = {
        "team name": (sheet.team_name, member.team),
        "username": (sheet.codabench_username, member.username),
        "affiliation": (sheet.affiliation, member.affiliation),
    }
    return [
        f'The fact sheet gives the {field} "{given}", but "{registered}" is registered.'
        for field, (given, registered) in pairs.items()
        if comparable(given) != comparable(registered)
    ]
