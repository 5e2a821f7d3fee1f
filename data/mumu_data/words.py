"""English words, as far as matching category names needs them."""

import re
from collections.abc import Iterator

from mumu_scoring.text_rules import normalize_label

_WORD = re.compile(r"[^\W_]+")
_PLURAL_ENDINGS = (
    ("", "s"),
    ("", "es"),
    ("y", "ies"),
    ("f", "ves"),
    ("fe", "ves"),
    ("man", "men"),
    ("ouse", "ice"),
    ("oose", "eese"),
    ("oot", "eet"),
    ("ooth", "eeth"),
    ("person", "people"),
    ("child", "children"),
)


def words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(normalize_label(text)))


def number_forms(word: str) -> Iterator[str]:
    """The word, and what its plural or singular might be."""
    yield word
    for singular, plural in _PLURAL_ENDINGS:
        if word.endswith(singular):
            yield word.removesuffix(singular) + plural
        if word.endswith(plural) and len(stem := word.removesuffix(plural) + singular) > 2:
            yield stem
