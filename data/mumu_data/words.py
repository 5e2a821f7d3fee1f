"""English words, as far as matching category names needs them."""

import re

from mumu_scoring.text_rules import normalize_label

_WORD = re.compile(r"[^\W_]+")


def words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(normalize_label(text)))
