"""What is known about an image's tags."""

from collections.abc import Iterable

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
