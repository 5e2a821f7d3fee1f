"""Greedy and beam decoding over a batch that shrinks as its answers end.

The probabilities stay where the logits are. One transfer a step brings the chosen tokens to the host.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from .arrays import Array, namespace, softmax, to_device_of, to_host, top_k
from .constraints import Constraint, TextConstraint, gather
from .tokens import Tokens

# No token is quite impossible, so that a constraint always finds one of the kind that it needs.
_MIN_PROBABILITY = 1e-30
# A coordinate's probability is the mass within this share of the image: neighbouring bins are as good.
_NEARBY = 0.02


class Decoder(Protocol):
    """A batch of answers that are being generated."""

    logits: Array
    """[rows, vocabulary], for the next token."""

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        """Keep only `rows`, which may repeat, and give each its next token."""


@dataclass
class Generation:
    token_ids: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)
    ended: bool = False
    """True if the model ended the answer, false if it ran into the limit."""


class Beam(NamedTuple):
    token_ids: tuple[int, ...]
    log_probability: float
    ended: bool = False

    @property
    def score(self) -> float:
        """The log-probability of an average token."""
        return self.log_probability / max(1, len(self.token_ids) + self.ended)


def _probabilities(logits: Array, is_allowed: Array) -> Array:
    return softmax(logits, is_allowed).clip(_MIN_PROBABILITY) * is_allowed


def _confidences(probabilities: Array, chosen: Array, tokens: Tokens) -> Array:
    xp, span = namespace(chosen), tokens.locations
    distances = abs(xp.arange(span.start, span.stop, device=chosen.device) - chosen[:, None])
    nearby = (probabilities[:, span] * (distances <= round(_NEARBY * tokens.bins))).sum(1)
    return xp.where((chosen >= span.start) & (chosen < span.stop), nearby, gather(probabilities, chosen))


def greedy_search(decoder: Decoder, constraints: Sequence[Constraint]) -> list[Generation]:
    """An answer for each row. The constraints take the decoder's rows in turn."""
    tokens, xp = constraints[0].tokens, namespace(decoder.logits)
    is_allowed = to_device_of(decoder.logits, tokens.is_allowed)
    for constraint in constraints:
        constraint.move_to_device_of(is_allowed)
    active = answers = [Generation() for _ in range(len(decoder.logits))]
    while True:
        probabilities = _probabilities(decoder.logits, is_allowed)
        edges = itertools.pairwise(itertools.accumulate(map(len, constraints), initial=0))
        parts = [(constraint, *span) for constraint, span in zip(constraints, edges, strict=True)]
        chosen = xp.concatenate([rule.append(rule.choose(probabilities[a:b])) for rule, a, b in parts])
        fetched = to_host(chosen, _confidences(probabilities, chosen, tokens))
        for answer, token, confidence in zip(active, *fetched, strict=True):
            answer.ended = token == tokens.end
            if not answer.ended:
                answer.token_ids.append(token)
                answer.probabilities.append(min(1.0, confidence))
        rows = []
        for constraint, start, stop in parts:
            has_room = constraint.step < constraint.limit
            unfinished = [row for row in range(start, stop) if has_room and not active[row].ended]
            constraint.select_rows([row - start for row in unfinished])
            rows += unfinished
        if not rows:
            return answers
        active, constraints = [active[row] for row in rows], list(filter(len, constraints))
        decoder.advance(rows, [answer.token_ids[-1] for answer in active])


def beam_search(decoder: Decoder, tokens: Tokens, width: int, limit: int) -> list[list[Beam]]:
    """For each row, the `width` best texts, best first."""
    finished: list[list[Beam]] = [[] for _ in range(len(decoder.logits))]
    active = {job: [(job, Beam((), 0.0))] for job in range(len(finished))}
    is_allowed, constraint = (
        to_device_of(decoder.logits, tokens.is_allowed),
        TextConstraint(tokens, limit, len(finished)),
    )
    constraint.move_to_device_of(is_allowed)
    while True:
        allowed = constraint.allowed(_probabilities(decoder.logits, is_allowed))
        best = top_k(allowed, min(width + 1, allowed.shape[1]))
        choices = list(zip(*to_host(best, gather(allowed, best)), strict=True))
        rows: list[int] = []
        next_tokens: list[int] = []
        survivors: dict[int, list[tuple[int, Beam]]] = {}
        for job, beams in active.items():
            growing = []
            for rank, (row, beam) in enumerate(_extensions(beams, choices, tokens.end)):
                if not beam.ended and len(beam.token_ids) < limit:
                    growing.append((row, beam))
                elif rank < width:
                    finished[job].append(beam)
            if len(finished[job]) < width:
                for row, beam in growing[:width]:
                    survivors.setdefault(job, []).append((len(rows), beam))
                    rows.append(row)
                    next_tokens.append(beam.token_ids[-1])
        if not rows:
            return [sorted(beams, key=lambda beam: -beam.score)[:width] for beams in finished]
        active = survivors
        constraint.select_rows(rows)
        constraint.append(to_device_of(is_allowed, next_tokens))
        decoder.advance(rows, next_tokens)


def _extensions(
    beams: Sequence[tuple[int, Beam]], choices: Sequence[tuple[list[int], list[float]]], end: int
) -> list[tuple[int, Beam]]:
    """The most probable ways to add one token, each with the row that it grows from."""
    extended = []
    for row, beam in beams:
        for token, probability in zip(*choices[row], strict=True):
            if probability:
                token_ids = beam.token_ids if token == end else (*beam.token_ids, token)
                extended.append(
                    (row, Beam(token_ids, beam.log_probability + math.log(probability), token == end))
                )
    return sorted(extended, key=lambda item: -item[1].log_probability)
