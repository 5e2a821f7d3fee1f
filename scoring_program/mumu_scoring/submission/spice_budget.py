"""How much of a candidate SPICE reads. Parsing time grows with the cube of the tokens, symbols included."""

from itertools import islice

import regex

from mumu_scoring.text_rules import caption_tokens

_USUAL_WORDS = 30

# SPICE tokenizes the PTB tokens again, and splits some further. This counts at least as many as it does.
_PARSER_TOKEN = regex.compile(
    r"(?<!\S)(?:-[lr][rsc]b-|n't|'(?:s|re|ve|ll|d|m)|[a-z]+(?:-[a-z]+)+)(?!\S)"
    r"|can(?=not)|(?:gon|wan)(?=na)|got(?=ta)|(?:lem|gim)(?=me)|\p{Latin}+|\d+|\S"
)
_DROPPED_PUNCTUATION = regex.compile(
    r"[.,:;!?]+(?=[\s\"')]|$)|[\"\u201c\u201d]|(?<!\S)[-\u2013\u2014]+(?!\S)"
)
_BEFORE_OWN_TOKEN = regex.compile(r"(?=(?:n't|'(?:s|re|ve|ll|d|m))\b)|(?=[()])|(?<=[()])")


def token_budget(words: int) -> int:
    """How many tokens SPICE reads: 35 for up to 30 words, which costs under twice what 30 plain words do."""
    return max(words, _USUAL_WORDS) * 7 // 6


def within_budget(ptb_tokens: str, caption: str) -> str:
    """The beginning of a caption's PTB tokens that SPICE reads."""
    budget = token_budget(len(caption_tokens(caption)))
    first_beyond = next(islice(_PARSER_TOKEN.finditer(ptb_tokens), budget, None), None)
    return ptb_tokens[: first_beyond.start()].rstrip() if first_beyond else ptb_tokens


def estimated_tokens(caption: str) -> int:
    """About how many tokens SPICE would count, found without Java."""
    text = _DROPPED_PUNCTUATION.sub(" ", caption.lower().replace("\u2019", "'"))
    return len(_PARSER_TOKEN.findall(_BEFORE_OWN_TOKEN.sub(" ", text)))
