"""What makes a caption or a label legal.

The baseline's packer copies this file into submissions, so it imports nothing of the project.
"""

import unicodedata
from collections.abc import Iterable, Sequence

import regex

_TOKEN = regex.compile(r"\w+(?:['\u2019\-\u2010]\w+)*")
LINE_BREAK = regex.compile(r"[\r\n\v\f\x85\u2028\u2029]")
CONTROL = regex.compile(r"[\p{Cc}\p{Cs}]")
LATIN_LETTER = regex.compile(r"(?=\p{L})\p{Latin}")
LETTER = regex.compile(r"\p{L}")

_SENTENCE_END = regex.compile(r"[.!?](?=\s|$)")
_CLAUSE_END = regex.compile(r"[,;:](?=\s)|\s(?=(?:and|but|while|which|with|where)\s)")
_QUALIFIER = regex.compile(r"\s*\([^()]*\)")
_DANGLING = regex.compile(
    r"(?:\s+(?:a|an|the|and|or|but|of|in|on|at|to|by|for|from|with|while|that|which|is|are|its|his|her|their))+$",
    regex.IGNORECASE,
)


def caption_tokens(caption: str) -> list[str]:
    """The evaluator's tokens, which the caption limit counts."""
    return _TOKEN.findall(unicodedata.normalize("NFKC", caption).lower())


def single_line(text: str) -> str:
    """Turn line breaks and control characters into spaces, and collapse the spaces."""
    return " ".join(CONTROL.sub(" ", text).split())


def shorten_caption(caption: str, max_tokens: int, max_characters: int) -> str:
    """Make a caption one line within the limits. A cut falls at a sentence, else a clause, else a word."""

    def fits(text: str) -> bool:
        return len(text) <= max_characters and len(caption_tokens(text)) <= max_tokens

    caption = single_line(caption)
    if fits(caption):
        return caption
    head = caption[: max_characters + 1]
    sentences = [head[: end.end()] for end in _SENTENCE_END.finditer(head)]
    clauses = [_closed(head[: end.start()]) for end in _CLAUSE_END.finditer(head)]
    words = [_closed(head[: end.start()]) for end in regex.finditer(r"\s", head)]
    # A stub such as "Mr." or "In the image." says less than a longer cut at a weaker boundary.
    for cuts, least_tokens in ((sentences, 4), (clauses, 6), (words, 1)):
        for cut in reversed(cuts):
            if fits(cut) and len(caption_tokens(cut)) >= least_tokens:
                return cut
    while not fits(head):
        head = head[:-1]
    return head


def _closed(fragment: str) -> str:
    return _DANGLING.sub("", fragment.rstrip(" ,;:.")).rstrip(" ,;:.") + "."


def normalize_label(label: str) -> str:
    """The form in which detection labels are compared."""
    return " ".join(unicodedata.normalize("NFKC", label).casefold().replace("_", " ").split())


def without_qualifier(label: str) -> str:
    """`car` for `car (automobile)`."""
    return " ".join(_QUALIFIER.sub(" ", label).split())


def label_lookup(categories: Iterable[tuple[str, Sequence[str]]]) -> dict[str, int]:
    """Map normalized labels to positions in `categories`, given as (name, synonyms).

    Names come first. A synonym that two categories share matches neither.
    """
    names: dict[str, int] = {}
    owners: dict[str, set[int]] = {}
    for position, (name, synonyms) in enumerate(categories):
        own = normalize_label(name)
        names[own] = position
        for synonym in (without_qualifier(own), *map(normalize_label, synonyms)):
            owners.setdefault(synonym, set()).add(position)
    unshared = {synonym: min(found) for synonym, found in owners.items() if synonym and len(found) == 1}
    return unshared | names
