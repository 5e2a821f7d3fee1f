"""English words, as far as matching category names needs them."""

import re

from mumu_scoring.text_rules import normalize_label

_WORD = re.compile(r"[^\W_]+")


def squashed(label: str) -> str:
    """The same for `wine glass`, `wine-glass` and `wineglass`."""
    return re.sub(r"[\s-]+", "", label)


def words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(normalize_label(text)))
