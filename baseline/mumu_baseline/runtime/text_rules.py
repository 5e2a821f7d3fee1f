"""The evaluator's rules for captions and labels. The packer puts their source in place of this file."""

from mumu_scoring.text_rules import (
    LATIN_LETTER,
    caption_tokens,
    label_lookup,
    normalize_label,
    shorten_caption,
    single_line,
    without_qualifier,
)

__all__ = [
    "LATIN_LETTER",
    "caption_tokens",
    "label_lookup",
    "normalize_label",
    "shorten_caption",
    "single_line",
    "without_qualifier",
]
