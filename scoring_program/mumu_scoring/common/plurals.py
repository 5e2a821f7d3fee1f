"""Singular and plural of English nouns.

The baseline's packer copies this file into submissions, so it imports nothing of the project.
"""

from functools import lru_cache

# lemminflect's dictionary says "people" and "leave".
_SINGULARS = {"people": "person", "leaves": "leaf"}


def _lemmas(word: str) -> tuple[str, ...]:
    import lemminflect

    return lemminflect.getAllLemmas(word, "NOUN").get("NOUN", ())


@lru_cache(maxsize=1 << 16)
def singular(word: str) -> str:
    """Of a lower-case word. Any word that is no plural stays as it is."""
    import lemminflect

    if known := _SINGULARS.get(word) or next(iter(_lemmas(word)), None):
        return known
    if len(word) <= 3 or not word.isalpha() or not word.endswith("s") or word.endswith(("ss", "us")):
        return word
    guess = lemminflect.getAllLemmasOOV(word, "NOUN")["NOUN"][0]
    # The nouns that the dictionary lacks are new ones, and those end in -ie: selfies, hoodies.
    return word[:-1] if word.endswith("ies") and not _lemmas(guess) else guess


def number_forms(word: str) -> set[str]:
    """The word, and what its singular and plural may be."""
    import lemminflect

    stems = {word, singular(word), *_lemmas(word)}
    plurals = {plural for stem in stems for plural in lemminflect.getInflection(stem, "NNS")}
    irregular = {plural for plural, stem in _SINGULARS.items() if stem in stems}
    return stems | plurals | irregular | {f"{stem}s" for stem in stems}
