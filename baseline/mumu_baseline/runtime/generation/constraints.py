"""Decoding constraints: each chooses one answer's tokens in turn, from the model's probabilities."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..boxes import iou
from ..images import Box
from .tokens import Tokens

_LABEL_TOKENS = 8
_REPEAT_IOU = 0.85
_REPEATS_BEFORE_STOP = 3
_REPEATED_NGRAM = 5
# A coordinate's probability is the mass within this share of the image: neighbouring bins are as good.
_NEARBY = 0.02


class Constraint:
    """Only limits the length: it takes the likeliest token, whatever its kind."""

    def __init__(self, tokens: Tokens, limit: int) -> None:
        self.tokens = tokens
        self.limit = limit
        self.written: list[int] = []
        self.probabilities: list[float] = []
        self.ended = False
        """True if the model ended the answer, false if it ran into the limit."""

    def write(self, probabilities: np.ndarray) -> bool:
        """Add a token, and say whether more may follow."""
        token = self._choose(probabilities)
        if token == self.tokens.end:
            self.ended = True
            return False
        mass = probabilities[token]
        if self.tokens.is_location(token):
            reach, span = round(_NEARBY * self.tokens.bins), self.tokens.locations
            mass = probabilities[max(span.start, token - reach) : min(span.stop, token + reach + 1)].sum()
        self.written.append(token)
        self.probabilities.append(min(1.0, float(mass)))
        return len(self.written) < self.limit

    def _choose(self, probabilities: np.ndarray) -> int:
        return int(probabilities.argmax())


def text_choices(probabilities: np.ndarray, written: Sequence[int], tokens: Tokens) -> np.ndarray:
    """Leave only the tokens that may continue a text: no location, no loop, and no end before a word."""
    allowed = probabilities * tokens.is_text
    allowed[tokens.end] = probabilities[tokens.end] if written else 0
    size = _REPEATED_NGRAM - 1
    for start in range(len(written) - size):
        if written[start : start + size] == written[-size:]:
            allowed[written[start + size]] = 0
    return allowed


class TextConstraint(Constraint):
    def _choose(self, probabilities: np.ndarray) -> int:
        return int(text_choices(probabilities, self.written, self.tokens).argmax())


class BoxConstraint(Constraint):
    """Can only write labels that are followed by whole boxes with x1 < x2 and y1 < y2, and leaves loops.

    Kinds of token compete by their summed probability. A thousand locations share theirs, so the likeliest
    single one would lose to a word even when a box is nearly certain.
    """

    def __init__(
        self, tokens: Tokens, limit: int, stop_probability: float, phrases: Iterable[str] | None = None
    ) -> None:
        """With `phrases`, only they can be labels, each once."""
        super().__init__(tokens, limit)
        self._stop_probability = stop_probability
        self._phrases = None if phrases is None else {tuple(tokens.encode_answer(text)) for text in phrases}
        self._label: tuple[int, ...] = ()
        self._corners: list[int] = []
        self._boxes: dict[tuple[int, ...], list[Box]] = {}
        self._between_boxes = True
        self._label_is_open = False
        self._repeats = 0

    def _choose(self, probabilities: np.ndarray) -> int:
        if self._corners:
            return self._coordinate(probabilities)
        box_mass = float(probabilities[self.tokens.locations].sum())
        if self._between_boxes:
            return self._after_box(probabilities, box_mass)
        word, word_mass = self._next_word(probabilities, self._label)
        is_whole = self._phrases is None or self._label in self._phrases
        if word is None or (is_whole and box_mass >= word_mass):
            if self._phrases is not None:
                self._phrases.discard(self._label)
            return self._coordinate(probabilities)
        self._label += (word,)
        return word

    def _after_box(self, probabilities: np.ndarray, box_mass: float) -> int:
        word, word_mass = self._next_word(probabilities, ())
        box_mass = box_mass if self._label_is_open else 0.0
        end_mass = float(probabilities[self.tokens.end])
        wants_to_stop = end_mass > self._stop_probability * (end_mass + word_mass + box_mass)
        if wants_to_stop or self._repeats >= _REPEATS_BEFORE_STOP or self.limit - len(self.written) < 4:
            return self.tokens.end
        if box_mass > word_mass:
            return self._coordinate(probabilities)
        if word is None:
            return self.tokens.end
        self._label, self._between_boxes = (word,), False
        return word

    def _next_word(self, probabilities: np.ndarray, begun: tuple[int, ...]) -> tuple[int | None, float]:
        """The best token that continues the label `begun`, and the probability of all that do."""
        if self._phrases is None:
            if len(begun) >= _LABEL_TOKENS:
                return None, 0.0
            words = probabilities * self.tokens.is_text
            return int(words.argmax()), float(words.sum())
        depth = len(begun)
        choices = sorted(
            {text[depth] for text in self._phrases if len(text) > depth and text[:depth] == begun}
        )
        if not choices:
            return None, 0.0
        return choices[int(probabilities[choices].argmax())], float(probabilities[choices].sum())

    def _coordinate(self, probabilities: np.ndarray) -> int:
        first, stop = self.tokens.locations.start, self.tokens.locations.stop
        low, high = (first, stop - 1) if len(self._corners) < 2 else (self._corners[-2] + 1, stop)
        token = low + int(probabilities[low:high].argmax())
        self._corners.append(token)
        if len(self._corners) == 4:
            box, earlier = self.tokens.unit_box(self._corners), self._boxes.setdefault(self._label, [])
            repeated = any(iou(box, other) > _REPEAT_IOU for other in earlier)
            earlier.append(box)
            self._repeats += repeated
            self._corners, self._between_boxes, self._label_is_open = [], True, not repeated
        return token
