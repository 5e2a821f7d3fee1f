"""Greedy decoding over a batch that shrinks as its answers end.

The probabilities stay where the logits are. One transfer a step brings the chosen tokens to the host.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from .arrays import Array, namespace, softmax, to_device_of, to_host
from .constraints import Constraint, gather
from .tokens import Tokens

# No token is quite impossible, so that a constraint always finds one of the kind that it needs.
MIN_PROBABILITY = 1e-30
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

    @property
    def score(self) -> float:
        """The log-probability of an average token."""
        logs = [math.log(max(value, MIN_PROBABILITY)) for value in self.probabilities]
        return sum(logs) / max(1, len(logs))


def token_probabilities(logits: Array, is_allowed: Array) -> Array:
    return softmax(logits, is_allowed).clip(MIN_PROBABILITY) * is_allowed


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
        probabilities = token_probabilities(decoder.logits, is_allowed)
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
