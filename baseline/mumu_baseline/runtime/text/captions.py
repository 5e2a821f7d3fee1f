"""Making a generated text a legal caption, and choosing among several."""

from collections.abc import Sequence
from typing import NamedTuple

import regex

from ..boxes import ScoredBox
from ..settings import OutputLimits
from .english import mentions
from .text_rules import LATIN_LETTER, caption_tokens, shorten_caption, single_line

FALLBACK_CAPTION = "An image."
_ENDS_SENTENCE = regex.compile(r"[.!?][\"'’”)]*$")


class Text(NamedTuple):
    text: str
    score: float
    """The log-probability of an average token."""
    ended: bool


def legal_caption(text: str, limits: OutputLimits, *, ended: bool = True) -> str | None:
    """Fit a text to the limits, or give None if it has no English word.

    A text that the model did not get to end loses its unfinished part.
    """
    text = single_line(text.replace("\ufffd", ""))
    most = limits.caption_tokens
    if not ended and not _ENDS_SENTENCE.search(text):
        most = max(1, min(most, len(caption_tokens(text)) - 1))
    caption = shorten_caption(text, most, limits.caption_characters)
    return caption if LATIN_LETTER.search(caption) and caption_tokens(caption) else None


def _agreement(caption: str, found: Sequence[ScoredBox]) -> float:
    """The share of the detected labels, weighted by confidence, that the caption names."""
    best: dict[str, float] = {}
    for item in found:
        best[item.label] = max(item.score, best.get(item.label, 0.0))
    total = sum(best.values())
    return sum(score for label, score in best.items() if mentions(caption, label)) / total if total else 0.0


def choose_caption(
    texts: Sequence[Text], found: Sequence[ScoredBox], weight: float, limits: OutputLimits
) -> str:
    legal = [(legal_caption(text.text, limits, ended=text.ended), text.score) for text in texts]
    scored = {
        caption: score + (weight * _agreement(caption, found) if weight else 0.0)
        for caption, score in reversed(legal)
        if caption is not None
    }
    return max(scored, key=scored.__getitem__) if scored else fallback_caption(limits)


def fallback_caption(limits: OutputLimits) -> str:
    return shorten_caption(FALLBACK_CAPTION, limits.caption_tokens, limits.caption_characters)
