"""The jury's file: a list of decisions that a person edits, and that only grows."""

import datetime
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from mumu.bundle.leaks import words_of
from mumu_data.tables import parse_number
from mumu_scoring import ModelInfo, MumuError
from mumu_scoring.common.textfiles import convert, did_you_mean, parse_yaml, read_text

Kind = Literal["accept", "disqualify", "settle", "correct", "choose", "award", "withhold"]
HASH_LENGTH = 12

_NEEDS: dict[Kind, tuple[str, ...]] = {
    "accept": ("team",),
    "disqualify": ("team",),
    "settle": ("team", "questions"),
    "correct": ("team", "upload", "figures"),
    "choose": ("team", "upload", "rerun"),
    "award": ("team", "upload", "award"),
    "withhold": ("award",),
}


class Decision(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    decision: Kind
    reason: str
    date: datetime.date
    team: str = ""
    upload: str = ""
    """The start of the upload's SHA-256. Without it, the decision is about the whole team."""
    questions: tuple[str, ...] = ()
    """The ids of the findings that it answers."""
    figures: dict[str, float] = {}
    rerun: str = ""
    award: str = ""

    def __post_init__(self) -> None:
        if missing := [key for key in _NEEDS[self.decision] if not getattr(self, key)]:
            raise ValueError(f"`{self.decision}` needs `{missing[0]}`")
        for key in ("figures", "rerun", "award"):
            if getattr(self, key) and key not in _NEEDS[self.decision]:
                raise ValueError(f"`{self.decision}` takes no `{key}`")
        if self.upload and not re.fullmatch(f"[0-9a-f]{{{HASH_LENGTH},64}}", self.upload):
            raise ValueError(
                f'upload is "{self.upload}". Write at least {HASH_LENGTH} characters of its SHA-256, '
                "as ranking.html shows it"
            )

    @property
    def summary(self) -> str:
        """What was decided, in words that name no upload, rerun or account."""
        figures = ", ".join(f"{name} to {value:g}" for name, value in self.figures.items())
        subject = f"upload {self.upload[:HASH_LENGTH]}" if self.upload else "the team"
        return {
            "accept": f"Accepted {subject}",
            "disqualify": f"Disqualified {subject}",
            "settle": f"Settled a question about {subject}",
            "correct": f"Corrected {figures} for {subject}",
            "choose": f"Chose which rerun of {subject} counts",
            "award": f"Gave {self.award} to {subject}",
            "withhold": f"Withheld {self.award}",
        }[self.decision]


def read_jury(path: Path) -> list[Decision]:
    """The decisions by date, and then in the file's order. An entry that is not filled in is passed over."""
    # As text, because a hash may look like a number and a team may be called "No".
    entries = parse_yaml(read_text(path).replace("\N{NO-BREAK SPACE}", " "), path, as_text=True) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise MumuError(f"{path} must be a list of decisions, each starting with `- `, as in the template.")
    decisions = []
    for number, entry in enumerate(entries, start=1):
        given = {str(key).lower(): value for key, value in entry.items() if value}
        if given.keys() - {"team", "upload", "questions", "award"}:
            where = f"{path}, entry {number}"
            decisions.append(convert(_typed(given, where), Decision, where))
    return sorted(decisions, key=lambda decision: decision.date)


def _typed(given: dict[str, Any], where: str) -> dict[str, Any]:
    typed: dict[str, Any] = {
        key: " ".join(value.split()) if isinstance(value, str) else value for key, value in given.items()
    }
    for key in ("decision", "reason", "date"):
        if not typed.get(key) or not isinstance(typed[key], str):
            raise MumuError(f"{where} has no {key}. Every decision has a reason and a date.")
    if not re.fullmatch(r"\d{4}-\d\d-\d\d", typed["date"]):
        raise MumuError(f'{where}: the date is "{typed["date"]}". Write it as 2027-03-01.')
    typed |= {key: typed[key].lower() for key in ("decision", "upload") if isinstance(typed.get(key), str)}
    if isinstance(typed.get("questions"), str):
        typed["questions"] = typed["questions"].replace(",", " ").split()
    if isinstance(typed.get("figures"), dict):
        typed["figures"] = _figures(typed["figures"], where)
    return typed


def _figures(given: dict[str, Any], where: str) -> dict[str, float]:
    names = ModelInfo.__struct_fields__
    for name in (str(name) for name in given if name not in names):
        raise MumuError(
            f'{where}: "{name}" is none of the figures {", ".join(names)}.{did_you_mean(name, names)} '
            "Write decimals with a point, not a comma."
        )
    figures = {name: parse_number(str(text)) or 0 for name, text in given.items()}
    for name in (name for name, value in figures.items() if not 0 < value < 1e9):
        raise MumuError(f'{where}: {name} is "{given[name]}". Write a number above zero, such as 0.716.')
    return figures


def refuse_secrets(
    decisions: Iterable[Decision], kind: str, names: Collection[str], public: Sequence[str], path: object
) -> None:
    """Reasons are published, so none may hold one of these names, unless a `public` text holds it too."""

    def holds(text: str, name: str) -> bool:
        words, phrase = (" ".join(words_of(each)) for each in (text, name))
        return bool(phrase) and any(f" {phrase}{ending} " in f" {words} " for ending in ("", "s", "es"))

    for decision in decisions:
        for name in names:
            if holds(decision.reason, name) and not any(holds(text, name) for text in public):
                raise MumuError(
                    f'{path}: the reason "{decision.reason[:60]}" names the {kind} "{name}". '
                    "Reasons are published, so word it another way."
                )
