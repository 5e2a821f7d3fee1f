"""`generate`, for torch and ONNX models: batched answers to prompts for texts and for boxes."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from .beams import beam_search
from .constraints import NO_REPEAT_NGRAM_SIZE, BoxConstraint, Constraint, PhraseConstraint, TextConstraint
from .decoding import Decoder, greedy_search
from .images import Box
from .settings import Settings
from .tokens import Tokens


class Prompts(NamedTuple):
    caption: str
    describe: str
    detect: str
    ground: str
    """`{}` stands for the phrases."""


class TextRequest(NamedTuple):
    prompt: str
    max_tokens: int
    beams: int = 1
    no_repeat: int = NO_REPEAT_NGRAM_SIZE
    consensus: bool = False


class BoxRequest(NamedTuple):
    prompt: str
    max_tokens: int
    constrained: bool
    stop_probability: float
    phrases: tuple[str, ...] | None = None
    """The only labels that the answer may have."""


Request = TextRequest | BoxRequest


class Text(NamedTuple):
    text: str
    score: float
    """The log-probability of an average token."""
    ended: bool


class ScoredBox(NamedTuple):
    label: str
    score: float
    box: Box
    """In unit coordinates."""


class Generator(ABC):
    """A language model that reads an image."""

    settings: Settings
    tokens: Tokens
    prompts: Prompts
    max_new_tokens: int

    @abstractmethod
    def prefill(self, features: Sequence[Any]) -> Sequence[Any]:
        """For each image's features, all the language model's work that no prompt changes."""

    @abstractmethod
    def start_decoding(self, prefills: Sequence[Any], prompts: Sequence[list[int]]) -> Decoder:
        """Begin one answer for each pair of prefill and prompt."""

    def generate(self, prefills: Sequence[Any], requests: Sequence[Request]) -> list[list[Any]]:
        """For each pair of prefill and request: its texts, best first, or its scored boxes."""
        rows_by_beams: dict[int, list[int]] = {}
        for row, request in enumerate(requests):
            rows_by_beams.setdefault(getattr(request, "beams", 1), []).append(row)
        answers: dict[int, list[Any]] = {}
        for beams, rows in rows_by_beams.items():
            size = max(1, self.settings.predict.sequences_per_batch // beams)
            for start in range(0, len(rows), size):
                groups: dict[Request, list[int]] = {}
                for row in rows[start : start + size]:
                    groups.setdefault(_constraint_key(requests[row]), []).append(row)
                batch = [row for group in groups.values() for row in group]
                prompts = [self.tokens.encode(requests[row].prompt) for row in batch]
                decoder = self.start_decoding([prefills[row] for row in batch], prompts)
                grouped = [[requests[row] for row in group] for group in groups.values()]
                decoded = (
                    self._greedy(decoder, grouped) if beams == 1 else self._beams(decoder, grouped, beams)
                )
                answers.update(zip(batch, decoded, strict=True))
        return [answers[row] for row in range(len(requests))]

    def _greedy(self, decoder: Decoder, groups: list[list[Request]]) -> list[list[Any]]:
        generations = greedy_search(decoder, list(map(self._constraint, groups)))
        return [
            [Text(self.tokens.decode(generation.token_ids), generation.score, generation.ended)]
            if isinstance(request, TextRequest)
            else parse_boxes(generation.token_ids, generation.probabilities, self.tokens)
            for request, generation in zip(itertools.chain(*groups), generations, strict=True)
        ]

    def _beams(self, decoder: Decoder, groups: list[list[Request]], width: int) -> list[list[Any]]:
        limit = min(max(group[0].max_tokens for group in groups), self.max_new_tokens)
        first: Any = groups[0][0]
        return [
            [Text(self.tokens.decode(beam.token_ids), beam.score, beam.ended) for beam in beams]
            for beams in beam_search(decoder, self.tokens, width, limit, first.no_repeat, first.consensus)
        ]

    def _constraint(self, requests: Sequence[Any]) -> Constraint:
        first, rows = requests[0], len(requests)
        limit = min(first.max_tokens, self.max_new_tokens)
        if isinstance(first, TextRequest):
            return TextConstraint(self.tokens, limit, rows, first.no_repeat)
        if not first.constrained:
            return Constraint(self.tokens, limit, rows)
        if first.phrases is None:
            return BoxConstraint(self.tokens, limit, first.stop_probability, rows)
        phrases = [request.phrases for request in requests]
        return PhraseConstraint(self.tokens, limit, first.stop_probability, phrases)


def _constraint_key(request: Request) -> Request:
    """Equal for requests that can share a constraint."""
    if isinstance(request, BoxRequest) and request.phrases is not None:
        return request._replace(prompt="", phrases=())
    return request._replace(prompt="")


def parse_boxes(token_ids: Sequence[int], probabilities: Sequence[float], tokens: Tokens) -> list[ScoredBox]:
    """Read `label<loc><loc><loc><loc>...` as Florence-2's processor does.

    Every four locations after a label are a box, and a remainder is dropped. A box's score is the probability
    of its label times the geometric mean of its coordinates' probabilities.
    """
    boxes = []
    label, label_probability = "", 0.0
    steps = zip(token_ids, probabilities, strict=True)
    content = (step for step in steps if tokens.is_allowed[step[0]] and step[0] != tokens.end)
    for are_locations, group in itertools.groupby(content, key=lambda step: tokens.is_location(step[0])):
        run, chances = zip(*group, strict=True)
        if not are_locations:
            label, label_probability = tokens.decode(run), math.prod(chances)
        elif label:
            for start in range(0, len(run) - 3, 4):
                x1, y1, x2, y2 = tokens.unit_box(run[start : start + 4])
                score = label_probability * math.prod(chances[start : start + 4]) ** 0.25
                boxes.append(ScoredBox(label, score, (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))))
    return boxes
