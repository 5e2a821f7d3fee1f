"""Just enough English grammar to find the things that a caption names. No list here names a category."""

from collections.abc import Sequence

import regex

from .plurals import singular


def _word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_WORD_OR_MARK = regex.compile(r"\p{L}+(?:[-'’]\p{L}+)*|[^\p{L}\s]+")
_SINGULAR_DETERMINERS = _word_set("""
    a an one another each every this
""")
_DETERMINERS = _SINGULAR_DETERMINERS | _word_set("""
    the that these those some any several many few both all other its his her their my your our no two
    three four five six seven eight nine ten various multiple
""")
_FUNCTION_WORDS = _DETERMINERS | _word_set("""
    about above across after against along alongside among around as at atop away before behind below
    beneath beside between by down during for from in inside into near nearby next of off on onto out
    outside over past through to together toward towards under underneath up upon with within without and
    but or nor so than then while where when which who whose what if because am is are was were be been
    being has have had do does did can could may might will would appears appear seems seem it he she
    they them him we you i there here not very also just too only itself something someone full
""")
# They speak of the picture or of a place in it, and have no box.
_ABSTRACT_NOUNS = _word_set("""
    image picture photo photograph view scene shot close-up closeup close background foreground front
    back top bottom side left right middle center centre group couple pair bunch lot number variety kind
    type piece set row area day time
""")
_NOUNS_LIKE_VERBS = _word_set("""
    building ceiling painting clothing railing dressing topping icing frosting awning earring pudding
""")


def words(text: str) -> list[str]:
    """Lower-case words, and the marks between them."""
    return _WORD_OR_MARK.findall(text.lower())


def word_forms(word: str) -> set[str]:
    """A noun, and the adjectives that can come of it: snowy, noisy, blurry."""
    word = singular(word)
    return {word, f"{word}y", f"{word.removesuffix('e')}y", f"{word}{word[-1]}y"}


def mentions(text: str, label: str) -> bool:
    text_words = [singular(word) for word in words(text.replace("-", " "))]
    wanted = [word_forms(word) for word in words(label.replace("-", " "))]
    return bool(wanted) and any(
        all(text_words[start + place] in forms for place, forms in enumerate(wanted))
        for start in range(len(text_words) - len(wanted) + 1)
    )


def without_determiners(phrase: Sequence[str]) -> list[str]:
    start = next((place for place, word in enumerate(phrase) if word not in _DETERMINERS), 0)
    return list(phrase[start:])


def _is_verb(word: str, chunk: Sequence[str], opener: str, following: str) -> bool:
    if word in _NOUNS_LIKE_VERBS:
        return False
    participle = regex.fullmatch(r".*[aeiouy].*(?:ing|(?<!e)ed)", word) is not None
    if not chunk:
        # After "a" it describes the noun (a parked car). After "is" it is the verb.
        return participle and opener not in _DETERMINERS
    looks_plural = word.endswith("s") and singular(word) != word
    return participle or (looks_plural and (opener in _SINGULAR_DETERMINERS or following in _DETERMINERS))


def noun_phrases(text: str) -> list[str]:
    """`["man", "brown horse", "beach"]` for "A man rides a brown horse on the beach."."""
    phrases: list[str] = []
    chunk: list[str] = []
    opener = ""
    parts = [*words(text), "."]
    for word, following in zip(parts, [*parts[1:], ""], strict=True):
        ends_chunk = word in _FUNCTION_WORDS or not word[0].isalpha() or word.endswith(("'s", "’s"))
        if not ends_chunk and not _is_verb(word, chunk, opener, following):
            chunk.append(word)
            continue
        # What follows "is" without an article is an adjective.
        if chunk and singular(chunk[-1]) not in _ABSTRACT_NOUNS and opener not in ("is", "was"):
            phrases.append(" ".join(chunk[-3:]))
        chunk, opener = [], word
    return list(dict.fromkeys(phrases))
