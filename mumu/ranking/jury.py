"""The jury's file: a list of decisions that a person edits, and that only grows."""

import datetime
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
from ruamel.yaml import YAML, MappingNode, ScalarNode

from mumu.bundle.leaks import words_of
from mumu_data.tables import parse_number
from mumu_scoring import ModelInfo, MumuError
from mumu_scoring.common.textfiles import convert, did_you_mean, parse_yaml, read_text

Kind = Literal["accept", "disqualify", "settle", "correct", "choose", "award", "withhold"]
HASH_LENGTH = 12

NOT_RERUN, NOT_AUDITED, SMALL_SAMPLE, TIME_UNKNOWN = (
    "not_rerun",
    "not_audited",
    "small_sample",
    "time_unknown",
)
WAIVABLE = {
    NOT_RERUN: "the rerun",
    NOT_AUDITED: "the audit",
    SMALL_SAMPLE: "running every image",
    TIME_UNKNOWN: "the check of its upload time",
}
"""What the jury goes without when it closes one of these questions."""

_TEXT_KEYS = ("reason", "team", "award", "rerun")
_PREFILLED_KEYS = {"team", "upload", "questions", "award"}
_NEEDS: dict[Kind, tuple[str, ...]] = {
    "accept": ("team",),
    "disqualify": ("team",),
    "settle": ("team", "questions"),
    "correct": ("team", "upload", "figures"),
    "choose": ("team", "upload", "rerun"),
    "award": ("team", "upload", "award"),
    "withhold": ("award",),
}


def code_of(finding_id: str) -> str:
    return finding_id.rpartition("-")[0]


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
    def waived(self) -> str:
        codes = set(map(code_of, self.questions)) if self.decision in ("settle", "accept", "correct") else ()
        return " and ".join(check for code, check in WAIVABLE.items() if code in codes)

    @property
    def summary(self) -> str:
        """What was decided, in words that name no upload, rerun or account."""
        figures = ", ".join(f"{name} to {value:g}" for name, value in self.figures.items())
        subject = f"upload {self.upload[:HASH_LENGTH]}" if self.upload else "the team"
        if self.decision == "settle" and all(code_of(question) in WAIVABLE for question in self.questions):
            return f"Waived {self.waived} for {subject}"
        decided = {
            "accept": f"Accepted {subject}",
            "disqualify": f"Disqualified {subject}",
            "settle": f"Settled a question about {subject}",
            "correct": f"Corrected {figures} for {subject}",
            "choose": f"Chose which rerun of {subject} counts",
            "award": f"Gave {self.award} to {subject}",
            "withhold": f"Withheld {self.award}",
        }[self.decision]
        return f"{decided}, and waived {self.waived}" if self.waived else decided


def read_jury(path: Path) -> list[Decision]:
    """The decisions by date, and then in the file's order. An entry that is not filled in is passed over."""
    decisions = []
    for number, entry in enumerate(parse_entries(read_text(path), path), start=1):
        if not is_blank(entry):
            where = f"{path}, entry {number}"
            decisions.append(convert(_typed(entry, where), Decision, where))
    return sorted(decisions, key=lambda decision: decision.date)


def is_blank(entry: dict[str, Any]) -> bool:
    return entry.keys() <= _PREFILLED_KEYS


def parse_entries(text: str, path: Path) -> list[dict[str, Any]]:
    """The entries without their empty keys. All is text: a hash may look like a number, or a team be "No"."""
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    entries = parse_yaml(text, path, as_text=True) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise MumuError(f"{path} must be a list of decisions, each starting with `- `, as in the template.")
    for node in YAML(typ="base", pure=True).compose(text).value if entries else ():
        _refuse_lost_text(node, text, path)
    return [{str(key).lower(): value for key, value in entry.items() if value} for entry in entries]


def _refuse_lost_text(entry: MappingNode, text: str, path: Path) -> None:
    """YAML drops what follows a number sign, and in braces what follows a comma, unless it is in quotes."""
    seen = set()
    for key, value in entry.value:
        name, where = str(key.value).lower(), f"{path}, line {key.start_mark.line + 1}"
        if name in seen:
            raise MumuError(f"{where}: `{name}` is repeated. Start each entry with `- `.")
        seen.add(name)
        if name not in Decision.__struct_fields__ and not value.value:
            raise MumuError(f'{where}: "{key.value}" is no key of a decision. Put a text in quotes.')
        if name in _TEXT_KEYS and isinstance(value, ScalarNode) and not value.style:
            # A comment below the text is a part of it if it is indented like one.
            below = rf"\n {{{key.start_mark.column + 1},}}"
            cut = re.compile(rf"(?:[ \t]*|[ \t]*{below})(#.*)").match(text, value.end_mark.index)
            if cut := cut or re.compile(r"(!\S*)").match(text, value.start_mark.index):
                raise MumuError(
                    f'{where}: YAML would drop "{cut[1]}" from the {name}. Put the whole text in quotes, '
                    "and a comment on a line of its own."
                )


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
        words, phrase = (" ".join(words_of(part)) for part in (text, name))
        return bool(phrase) and any(f" {phrase}{ending} " in f" {words} " for ending in ("", "s", "es"))

    for decision in decisions:
        for name in names:
            if holds(decision.reason, name) and not any(holds(text, name) for text in public):
                raise MumuError(
                    f'{path}: the reason "{decision.reason[:60]}" names the {kind} "{name}". '
                    "Reasons are published, so word it another way."
                )
