"""The three kinds of token that a model may write: text, locations and the end."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .images import Box


def location_tokens(bins: int) -> list[str]:
    return [f"<loc_{number}>" for number in range(bins)]


class Tokens:
    def __init__(self, tokenizer: Any, size: int, end_token: str, answer_prefix: str = "") -> None:
        """`size` counts the model's logits. `answer_prefix` goes before a caption or a label."""
        self.tokenizer = tokenizer
        self.answer_prefix = answer_prefix
        self.end: int = tokenizer.convert_tokens_to_ids(end_token)
        added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
        self.bins = sum(content.startswith("<loc_") for content in added)
        numbers = [added.get(content) for content in location_tokens(self.bins)]
        first = added.get("<loc_0>", 0)
        if self.bins == 1 or numbers != list(range(first, first + self.bins)):
            raise ValueError("the tokenizer has no unbroken run of location tokens (<loc_0>, <loc_1>, ...)")
        self.locations = slice(first, first + self.bins)
        self.is_text = np.arange(size) < len(tokenizer)
        self.is_text[[number for content, number in added.items() if content.startswith(("<", "["))]] = False
        self.is_text[[*tokenizer.all_special_ids, self.end]] = False
        self.is_allowed = self.is_text.copy()
        self.is_allowed[self.locations] = self.is_allowed[self.end] = True

    def encode(self, text: str) -> list[int]:
        """Encode plain text, in which `<loc_1>` or `</s>` is only text."""
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    def encode_answer(self, text: str) -> list[int]:
        return self.encode(self.answer_prefix + text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False).strip()

    def is_location(self, token: int) -> bool:
        return self.locations.start <= token < self.locations.stop

    def unit_box(self, four_tokens: Sequence[int]) -> Box:
        """Each token stands for the centre of its bin, as in Florence-2."""
        x1, y1, x2, y2 = ((token - self.locations.start + 0.5) / self.bins for token in four_tokens)
        return x1, y1, x2, y2

    def encode_boxes(self, groups: Iterable[tuple[str, Sequence[Box]]]) -> list[int]:
        """Write each label once, followed by four tokens for each of its unit boxes."""
        encoded = []
        last = self.bins - 1
        for label, boxes in groups:
            encoded += self.encode_answer(label)
            for box in boxes:
                x1, y1, x2, y2 = (min(max(int(value * self.bins), 0), last) for value in box)
                x1, y1 = min(x1, last - 1), min(y1, last - 1)
                encoded += [self.locations.start + n for n in (x1, y1, max(x2, x1 + 1), max(y2, y1 + 1))]
        return encoded
