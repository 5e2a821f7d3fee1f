"""Telling whether a caption in Latin letters is in another language than English, by its small words."""

from collections.abc import Sequence

_ENGLISH = "a an the of in on at to with and is are by for from its his her their this that some two near has"
# Articles, prepositions and the like that are no common English words.
_OTHER = {
    "French": "le la les un une des du de et est sur dans avec deux au aux sont qui devant",
    "Spanish": "el los las una unos unas del en y sobre por para dos que al con",
    "Portuguese": "um uma os em na nas nos da das com ao dois duas",
    "Italian": "il lo gli uno di su sul sulla della nel nella che con",
    "German": "der das ein eine einem einen einer und mit auf ist im zwei dem vor",
    "Dutch": "een het op met twee voor zit staat",
    "Indonesian": "sebuah seorang seekor yang dan dengan atas sedang",
    "Turkish": "bir ve ile iki",
}
_ENGLISH_WORDS = frozenset(_ENGLISH.split())
_OTHER_WORDS = frozenset(" ".join(_OTHER.values()).split())


def seems_foreign(tokens: Sequence[str]) -> bool:
    """Whether foreign function words and accented words outnumber the English function words."""
    words = set(tokens)
    english = len(words & _ENGLISH_WORDS)
    other = sum(word in _OTHER_WORDS or not word.replace("\u2019", "").isascii() for word in words)
    return other > max(english, 1) or bool(tokens and not english and tokens[0] in _OTHER_WORDS)
