"""Decoding constraints. Each chooses the next token of several answers at once, where the probabilities are.

Their state is arrays with a row for each answer, and no choice waits for the device.
"""

from collections.abc import Iterable, Sequence
from types import SimpleNamespace

import numpy as np

from .arrays import Array, namespace, to_device_of
from .tokens import Tokens

_MAX_LABEL_TOKENS = 8
_REPEAT_IOU = 0.85
_MAX_REPEATS = 3
NO_REPEAT_NGRAM_SIZE = 5
_NO_TOKEN = -1


class Constraint:
    """Only limits the length: it takes the most probable token, whatever its kind."""

    def __init__(self, tokens: Tokens, limit: int, rows: int = 1) -> None:
        self.tokens, self.limit, self.step = tokens, limit, 0
        self.state = SimpleNamespace(token_ids=np.zeros((rows, limit), np.int64))
        self.is_text: Array = tokens.is_text

    def __len__(self) -> int:
        return len(self.state.token_ids)

    def move_to_device_of(self, array: Array) -> None:
        self.is_text = to_device_of(array, self.is_text)
        self.state = SimpleNamespace(
            **{name: to_device_of(array, value) for name, value in vars(self.state).items()}
        )

    def select_rows(self, rows: Sequence[int]) -> None:
        """Keep these rows, which may repeat."""
        if list(rows) != list(range(len(self))):
            index = to_device_of(self.is_text, np.array(rows, np.int64))
            self.state = SimpleNamespace(**{name: value[index] for name, value in vars(self.state).items()})

    def append(self, chosen: Array) -> Array:
        self.state.token_ids[:, self.step] = chosen
        self.step += 1
        return chosen

    def choose(self, probabilities: Array) -> Array:
        """[rows, vocabulary] -> [rows]"""
        return probabilities.argmax(1)


def gather(values: Array, columns: Array) -> Array:
    """values[row, columns[row]] for each row. `columns` holds one column a row, or several."""
    rows = namespace(values).arange(len(values), device=values.device)
    return values[rows if columns.ndim == 1 else rows[:, None], columns]


class TextConstraint(Constraint):
    """Writes no location, no loop, and no end before a word."""

    def __init__(
        self, tokens: Tokens, limit: int, rows: int = 1, no_repeat: int = NO_REPEAT_NGRAM_SIZE
    ) -> None:
        """No run of `no_repeat` tokens comes twice."""
        super().__init__(tokens, limit, rows)
        self.no_repeat = no_repeat

    def choose(self, probabilities: Array) -> Array:
        return self.allowed(probabilities, self.state.token_ids, self.step).argmax(1)

    def allowed(self, probabilities: Array, token_ids: Array, step: int | Array) -> Array:
        """The probabilities, with 0 for each token that may not follow `token_ids[:, :step]`.

        The page's graph is a trace of this, in which `step` is an array. So no branch may depend on it.
        """
        xp, end = namespace(probabilities), self.tokens.end
        positions = xp.arange(self.limit, device=token_ids.device)
        # Where the tokens before a position equal the last ones, its own token would begin a loop.
        loops = (positions >= self.no_repeat - 1) & (positions < step)
        for back in range(1, self.no_repeat):
            earlier = token_ids[:, (positions - back) % self.limit]
            matches = earlier == token_ids[:, (step - back) % self.limit, None]
            # The first token has a capital, and would let "A kitchen with a kitchen" pass.
            loops = loops & (matches | (positions == 1) if self.no_repeat == 2 else matches)
        allowed, rows = probabilities * self.is_text, xp.arange(len(token_ids), device=token_ids.device)
        allowed[rows[:, None], xp.where(loops, token_ids, end)] = xp.zeros_like(loops, dtype=allowed.dtype)
        allowed[:, end] = probabilities[:, end] * (step > 0)
        return allowed


class BoxConstraint(Constraint):
    """Can only write labels that are followed by whole boxes with x1 < x2 and y1 < y2, and leaves loops.

    Kinds of token compete by their summed probability. A thousand locations share theirs, so the best
    single one would lose to a word even when a box is nearly certain.
    """

    def __init__(
        self,
        tokens: Tokens,
        limit: int,
        stop_probability: float,
        rows: int = 1,
        label_tokens: int = _MAX_LABEL_TOKENS,
    ) -> None:
        super().__init__(tokens, limit, rows)
        self._stop_probability = stop_probability
        self._centres: Array = (np.arange(len(tokens.is_text)) - tokens.locations.start + 0.5) / tokens.bins
        state = self.state
        state.label = np.full((rows, label_tokens), _NO_TOKEN, np.int64)
        state.words = np.zeros(rows, np.int64)  # Of the label that is being generated. 0 once its box begins.
        state.corners = np.zeros(rows, np.int64)  # Of the box that is being generated.
        state.label_is_open = np.zeros(rows, bool)  # Whether the last label may get another box.
        state.repeats = np.zeros(rows, np.int64)
        # Boxes end at least four steps apart, so a box that ends at a step has slot `step // 4` to itself.
        state.boxes = np.zeros((rows, limit // 4 + 1, 4))
        state.box_labels = np.zeros((rows, limit // 4 + 1, label_tokens), np.int64)

    def move_to_device_of(self, array: Array) -> None:
        super().move_to_device_of(array)
        self._centres = to_device_of(array, self._centres)

    def choose(self, probabilities: Array) -> Array:
        xp, state, tokens = namespace(probabilities), self.state, self.tokens
        locations, end_mass = probabilities[:, tokens.locations], probabilities[:, tokens.end]
        word, word_mass = self._next_word(probabilities)
        in_box, in_label = state.corners > 0, state.words > 0
        box_mass = locations.sum(1) * (in_label | state.label_is_open)

        ends_label = in_label & ((word_mass == 0) | (self._is_whole() & (box_mass >= word_mass)))
        between, adds_box = ~(in_box | in_label), box_mass > word_mass
        stops = between & (
            (end_mass > self._stop_probability * (end_mass + word_mass + box_mass))
            | (state.repeats >= _MAX_REPEATS)
            | ((word_mass == 0) & ~adds_box)
            | (self.limit - self.step < 4)
        )
        is_location = in_box | ends_label | (between & adds_box)

        self._close_label(ends_label)
        self._add_word(word, ~is_location)
        location = self._next_location(locations)
        self._add_location(location, is_location)
        return xp.where(stops, tokens.end, xp.where(is_location, location, word))

    def _next_word(self, probabilities: Array) -> tuple[Array, Array]:
        """The best token that begins or continues a label, and the probability of all that do."""
        words = probabilities * self.is_text
        return words.argmax(1), words.sum(1) * (self.state.words < _MAX_LABEL_TOKENS)

    def _is_whole(self) -> Array:
        return self.state.words > 0

    def _close_label(self, rows: Array) -> None:
        pass

    def _label_positions(self) -> Array:
        label = self.state.label
        return namespace(label).arange(label.shape[1], device=label.device)

    def _add_word(self, word: Array, rows: Array) -> None:
        xp, state = namespace(word), self.state
        positions, words = self._label_positions(), state.words[:, None]
        longer = xp.where(
            positions < words, state.label, xp.where(positions == words, word[:, None], _NO_TOKEN)
        )
        state.label = xp.where(rows[:, None], longer, state.label)
        state.words = (state.words + 1) * rows

    def _next_location(self, locations: Array) -> Array:
        xp, state, span = namespace(locations), self.state, self.tokens.locations
        numbers = xp.arange(span.start, span.stop, device=locations.device)
        opposite = state.token_ids[:, max(0, self.step - 2), None]
        fits = xp.where(state.corners[:, None] < 2, numbers < span.stop - 1, numbers > opposite)
        return span.start + xp.where(fits, locations, -1).argmax(1)

    def _add_location(self, location: Array, rows: Array) -> None:
        xp, state, slot = namespace(location), self.state, self.step // 4
        ends_box, state.corners = state.corners == 3, (state.corners + rows) % 4
        if self.step < 4:
            return
        box = self._centres[
            xp.concatenate([state.token_ids[:, self.step - 3 : self.step], location[:, None]], 1)
        ]
        same_label = (state.box_labels == state.label[:, None]).all(2)
        repeated = ends_box & (same_label & (_ious(box[:, None], state.boxes) > _REPEAT_IOU)).any(1)
        state.repeats = state.repeats + repeated
        state.label_is_open = xp.where(ends_box, ~repeated, state.label_is_open)
        state.boxes[:, slot] = xp.where(ends_box[:, None], box, state.boxes[:, slot])
        state.box_labels[:, slot] = xp.where(ends_box[:, None], state.label, state.box_labels[:, slot])


def _ious(first: Array, second: Array) -> Array:
    xp = namespace(first)
    common = xp.minimum(first[..., 2:], second[..., 2:]) - xp.maximum(first[..., :2], second[..., :2])
    shared = common.clip(0).prod(-1)
    areas = sum((box[..., 2:] - box[..., :2]).prod(-1) for box in (first, second))
    return shared / (areas - shared).clip(1e-30)


class PhraseConstraint(BoxConstraint):
    """Only a row's own phrases can be its labels, each once."""

    def __init__(
        self, tokens: Tokens, limit: int, stop_probability: float, phrases: Sequence[Iterable[str]]
    ) -> None:
        encoded = [sorted({tuple(tokens.encode_answer(text)) for text in texts}) for texts in phrases]
        longest = max((len(phrase) for row in encoded for phrase in row), default=0)
        super().__init__(tokens, limit, stop_probability, len(phrases), longest + 1)
        table = np.full((len(phrases), max(1, *map(len, encoded)), longest + 1), _NO_TOKEN, np.int64)
        for row, candidates in enumerate(encoded):
            for position, phrase in enumerate(candidates):
                table[row, position, : len(phrase)] = phrase
        self.state.phrases, self.state.unused = table, np.ones(table.shape[:2], bool)

    def _next_word(self, probabilities: Array) -> tuple[Array, Array]:
        xp, state = namespace(probabilities), self.state
        positions, words = self._label_positions(), state.words[:, None, None]
        begun = state.unused & ((state.phrases == state.label[:, None]) | (positions >= words)).all(2)
        following = xp.where(begun, (state.phrases * (positions == words)).sum(2), _NO_TOKEN)
        # A token counts once, however many phrases go on with it.
        is_first = xp.tril(following[:, :, None] == following[:, None, :]).sum(2) == 1
        chances = gather(probabilities, following) * (is_first & (following != _NO_TOKEN))
        return gather(following, chances.argmax(1)), chances.sum(1)

    def _is_label(self) -> Array:
        return (self.state.phrases == self.state.label[:, None]).all(2)

    def _is_whole(self) -> Array:
        return (self._is_label() & self.state.unused).any(1)

    def _close_label(self, rows: Array) -> None:
        self.state.unused = self.state.unused & ~(self._is_label() & rows[:, None])
