"""The other words that count for a category: its singular or plural, and common synonyms."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from mumu_data.words import squashed
from mumu_scoring.common.plurals import singular
from mumu_scoring.split import Category
from mumu_scoring.text_rules import normalize_label, without_qualifier

_HEAD_NOUN = re.compile(r"(?P<before>.*?)(?P<noun>\b[a-z]{2,})(?P<after> (?:of|with|on|in|for) .*)?")


@cache
def _groups_by_word() -> dict[str, list[tuple[str, ...]]]:
    groups = defaultdict(list)
    for line in Path(__file__).with_name("synonyms.txt").read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            group = tuple(line.split(", "))
            for word in set(map(squashed, group)):
                groups[word].append(group)
    return dict(groups)


def _spellings(category: Category) -> set[str]:
    return {normalize_label(word) for word in (category.name, *category.synonyms)}


def _other_numbers(label: str) -> set[str]:
    """`dogs` for `dog`, and `ski` for `skis`. Not `glasses` for `glass`, which names another thing."""
    import lemminflect

    if not (parts := _HEAD_NOUN.fullmatch(label)):
        return set()
    stem = singular(parts["noun"])
    nouns = {stem} if stem != parts["noun"] else set(lemminflect.getInflection(stem, "NNS"))
    forms = {parts["before"] + noun + (parts["after"] or "") for noun in nouns}
    forms |= {parts["before"] + "people"} if label.endswith("person") else set()
    groups = _groups_by_word()
    return {form for form in forms if groups.get(squashed(form)) in (None, groups.get(squashed(label)))}


def _in_both_numbers(labels: Iterable[str]) -> set[str]:
    return {form for label in labels for form in (label, *_other_numbers(label))}


def common_synonyms(category: Category) -> set[str]:
    """Those of the one group in synonyms.txt that the category belongs to."""
    listed = (_groups_by_word().get(squashed(word), []) for word in _in_both_numbers(_spellings(category)))
    groups = {fitting[0] for fitting in listed if len(fitting) == 1}
    return set(groups.pop()) if len(groups) == 1 else set()


def with_synonyms(categories: Sequence[Category]) -> list[Category]:
    """Add number forms, then common synonyms. A word that two categories could claim goes to neither."""
    names = [set(map(without_qualifier, _spellings(category))) for category in categories]
    taken = set().union(*names, *map(_spellings, categories))
    added: list[set[str]] = [set() for _ in categories]
    for labels in (names, map(common_synonyms, categories)):
        offers = [_in_both_numbers(words) - taken for words in labels]
        claims = Counter(word for offer in offers for word in offer)
        for words, offer in zip(added, offers, strict=True):
            words.update(word for word in offer if claims[word] == 1)
        taken.update(claims)
    return [
        replace(category, synonyms=(*category.synonyms, *sorted(words)))
        for category, words in zip(categories, added, strict=True)
    ]
