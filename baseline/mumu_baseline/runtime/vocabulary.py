"""Mapping the model's free text to category names."""

from collections.abc import Iterable

from .english import without_determiners
from .plurals import singular
from .settings import Category, Settings
from .text_rules import label_lookup, normalize_label, single_line, without_qualifier

# A label that is only a part of what the model wrote has less confidence: not every "toy car" is a car.
_PART_WEIGHT = 0.7


def _singular_phrase(phrase: list[str]) -> str:
    return " ".join([*phrase[:-1], singular(phrase[-1])])


class Vocabulary:
    def __init__(self, categories: Iterable[Category]) -> None:
        synonyms: dict[str, tuple[str, ...]] = {}
        for category in categories:
            name = normalize_label(single_line(category.name))
            synonyms[name] = (*synonyms.get(name, ()), *category.synonyms)
        names = list(synonyms)
        exact = {text: names[position] for text, position in label_lookup(synonyms.items()).items() if text}
        # Listed names go through the same rules as the model's text, so "ski" finds "skis".
        self._names = {_singular_phrase(text.split()): name for text, name in exact.items()} | exact

    def display_name(self, name: str) -> str:
        """How the model writes a category: `car` for `car_(automobile)`, unless that is ambiguous."""
        name = normalize_label(single_line(name))
        short = without_qualifier(name)
        return short if self._names.get(short) == name else name

    def lookup(self, phrase: list[str]) -> str | None:
        """The name of the category that these words mean, in the singular or the plural."""
        return self._names.get(" ".join(phrase)) or self._names.get(_singular_phrase(phrase))

    def labels(self, text: str) -> list[tuple[str, float]]:
        """The labels to submit for `text`, each with a factor for its score.

        Text that is no listed category stays, since it may be a novel one, and so does its most specific
        ending that is listed, or else its head noun.
        """
        written = normalize_label(single_line(text)).strip(" .,;:!?\"'").split()
        if not written:
            return []
        phrase = without_determiners(written)
        if known := self.lookup(written) or self.lookup(phrase):
            return [(known, 1.0)]
        endings = (self.lookup(phrase[start:]) for start in range(1, len(phrase)))
        general = next(filter(None, endings), singular(phrase[-1]))
        specific = _singular_phrase(phrase[-2:])
        return (
            [(general, 1.0)]
            if self._names.get(specific, specific) == general
            else [(specific, 1.0), (general, _PART_WEIGHT)]
        )


def listed_names(settings: Settings) -> dict[str, str]:
    """The listed category that a label stands for: itself, or one that is a trained category's synonym."""
    trained = Vocabulary(settings.trained_categories).lookup
    names = [normalize_label(single_line(category.name)) for category in settings.predict.categories]
    return {trained(name.split()) or name: name for name in names} | {name: name for name in names}
