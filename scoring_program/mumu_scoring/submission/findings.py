"""Faults and warnings, grouped by kind so that one run reports them all in a few lines."""

import json
from dataclasses import dataclass, field
from typing import Any

from mumu_scoring.common.errors import SubmissionError

EXAMPLES_KEPT = 3
FIX = "`mumu validate --fix`"


@dataclass
class Finding:
    """All cases of one kind of fault."""

    kind: str
    advice: str
    count: int = 0
    examples: list[str] = field(default_factory=list)

    @property
    def ending(self) -> str:
        more = self.count - len(self.examples)
        return (f"{more:,} more like this. " if more else "") + self.advice

    def __str__(self) -> str:
        return "\n".join([*self.examples, f"  {self.ending}"])


class Findings:
    def __init__(self) -> None:
        self.faults: dict[str, Finding] = {}
        self.warnings: dict[str, Finding] = {}

    def fault(self, kind: str, example: str, advice: str, count: int = 1) -> None:
        _add(self.faults, kind, example, advice, count)

    def warn(self, kind: str, example: str, advice: str, count: int = 1) -> None:
        _add(self.warnings, kind, example, advice, count)


def _add(group: dict[str, Finding], kind: str, example: str, advice: str, count: int) -> None:
    finding = group.get(kind) or group.setdefault(kind, Finding(kind, advice))
    finding.count += count
    if len(finding.examples) < EXAMPLES_KEPT:
        finding.examples.append(example)


class Unreadable(SubmissionError):
    """A fault after which the file cannot be checked any further."""

    def __init__(self, kind: str, example: str, advice: str) -> None:
        super().__init__(f"{example}\n  {advice}")
        self.kind, self.example, self.advice = kind, example, advice


class Rejected(SubmissionError):
    """A submission broke the rules. `faults` says how."""

    def __init__(self, faults: list[Finding]) -> None:
        super().__init__("The submission was rejected.\n\n" + "\n\n".join(map(str, faults)))
        self.faults = faults


def quoted(value: Any, longest: int = 60) -> str:
    """A participant's value for a message: short, on one line, with unprintable characters spelt out."""
    if isinstance(value, str) and len(value) > longest:
        value = value[:longest] + "…"
    text = json.dumps(value, ensure_ascii=False, default=repr)
    if not isinstance(value, str) and len(text) > longest:
        text = text[:longest] + "…"
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def place(position: int, image_id: object) -> str:
    """Where a prediction is, as messages name it."""
    return f"predictions[{position}]" + (f" (image {quoted(image_id)})" if image_id is not None else "")
