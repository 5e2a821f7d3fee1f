"""Finds category names in text: as whole words, in any case, singular or plural."""

from collections import defaultdict
from collections.abc import Iterable

from mumu_data.synonyms import common_synonyms
from mumu_data.words import words
from mumu_scoring.common.plurals import number_forms
from mumu_scoring.split import Category
from mumu_scoring.text_rules import normalize_label, without_qualifier


def spellings(category: Category) -> set[tuple[str, ...]]:
    """Each way to name a category. `pen/pencil` is named by either part."""
    names = {normalize_label(name) for name in (category.name, *category.synonyms)}
    names |= {part for name in names for part in without_qualifier(name).split("/")}
    phrases = set(filter(None, map(words, names)))
    phrases |= {("".join(phrase),) for phrase in phrases}
    return {(*phrase[:-1], form) for phrase in phrases for form in number_forms(phrase[-1])}


class Mentions:
    def __init__(self, categories: Iterable[Category]) -> None:
        self._by_first_word: dict[str, list[tuple[tuple[str, ...], str]]] = defaultdict(list)
        for category in categories:
            for phrase in spellings(category):
                self._by_first_word[phrase[0]].append((phrase, category.name))

    def within(self, text: str) -> set[str]:
        """The names of the categories that the text mentions."""
        tokens = words(text) if self._by_first_word else ()
        return {
            name
            for start, word in enumerate(tokens)
            for phrase, name in self._by_first_word.get(word, ())
            if tokens[start : start + len(phrase)] == phrase
        }


def mentions_by_any_word(categories: Iterable[Category]) -> Mentions:
    """With the synonyms that do not score because they are ambiguous: `bike` still hints at `bicycle`."""
    return Mentions(Category(c.name, (*c.synonyms, *common_synonyms(c))) for c in categories)
