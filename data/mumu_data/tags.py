"""Turns what is known about an image's tags into a record's fields."""

from collections.abc import Iterable

from mumu_scoring.rules import Rules
from mumu_scoring.split import Record

Tag = tuple[str, str]
"""A namespace and a label."""
Verdicts = dict[Tag, bool]
"""Whether each tag applies. A tag that was not checked has no entry."""


def agreed(verdicts: Iterable[tuple[Tag, bool]]) -> Verdicts:
    """Join verdicts. A tag on which they disagree counts as not checked."""
    seen: dict[Tag, set[bool]] = {}
    for tag, applies in verdicts:
        seen.setdefault(tag, set()).add(applies)
    return {tag: answers.pop() for tag, answers in seen.items() if len(answers) == 1}


def set_tags(record: Record, verdicts: Verdicts, rules: Rules) -> None:
    present: dict[str, list[str] | None] = {}
    unchecked: dict[str, list[str] | None] = {}
    annotated = {namespace for namespace, _ in verdicts}
    for namespace, labels in rules.tags.items():
        if namespace in annotated:
            present[namespace] = [label for label in labels if verdicts.get((namespace, label))]
            if unknown := [label for label in labels if (namespace, label) not in verdicts]:
                unchecked[namespace] = unknown
    record.tags, record.unchecked_tags = present or None, unchecked or None
