"""Greedy and beam decoding over a batch that shrinks as its answers end."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..backbones.base import Decoder
from .constraints import Constraint, text_choices
from .tokens import Tokens

# No token is quite impossible, so that a constraint always finds one of the kind that it needs.
_FLOOR = 1e-30


class Beam(NamedTuple):
    written: tuple[int, ...]
    log_probability: float
    ended: bool = False

    @property
    def score(self) -> float:
        """The log-probability of an average token."""
        return self.log_probability / max(1, len(self.written) + self.ended)


def _probabilities(decoder: Decoder, tokens: Tokens) -> np.ndarray:
    banned = torch.from_numpy(~tokens.is_writable).to(decoder.logits.device)
    logits = decoder.logits.float().nan_to_num().masked_fill_(banned, -math.inf)
    return logits.softmax(dim=-1).clamp_min_(_FLOOR).masked_fill_(banned, 0).cpu().numpy()


def decode_greedily(decoder: Decoder, constraints: Sequence[Constraint]) -> None:
    """Run each constraint on its row to the end."""
    active = list(constraints)
    while True:
        probabilities = _probabilities(decoder, active[0].tokens)
        rows = [row for row, constraint in enumerate(active) if constraint.write(probabilities[row])]
        if not rows:
            return
        active = [active[row] for row in rows]
        decoder.advance(rows, [constraint.written[-1] for constraint in active])


def search_beams(decoder: Decoder, tokens: Tokens, width: int, limit: int) -> list[list[Beam]]:
    """For each row, the `width` best texts, best first."""
    finished: list[list[Beam]] = [[] for _ in range(len(decoder.logits))]
    active = {job: [(job, Beam((), 0.0))] for job in range(len(finished))}
    while True:
        probabilities = _probabilities(decoder, tokens)
        rows: list[int] = []
        next_tokens: list[int] = []
        survivors: dict[int, list[tuple[int, Beam]]] = {}
        for job, beams in active.items():
            growing = []
            for rank, (row, beam) in enumerate(_extensions(beams, probabilities, tokens, width)):
                if not beam.ended and len(beam.written) < limit:
                    growing.append((row, beam))
                elif rank < width:
                    finished[job].append(beam)
            if len(finished[job]) < width:
                for row, beam in growing[:width]:
                    survivors.setdefault(job, []).append((len(rows), beam))
                    rows.append(row)
                    next_tokens.append(beam.written[-1])
        if not rows:
            return [sorted(beams, key=lambda beam: -beam.score)[:width] for beams in finished]
        active = survivors
        decoder.advance(rows, next_tokens)


def _extensions(
    beams: Sequence[tuple[int, Beam]], probabilities: np.ndarray, tokens: Tokens, width: int
) -> list[tuple[int, Beam]]:
    """The likeliest ways to add one token, each with the row that it grows from."""
    extended = []
    for row, beam in beams:
        allowed = text_choices(probabilities[row], beam.written, tokens)
        best = torch.from_numpy(allowed).topk(min(width + 1, int(np.count_nonzero(allowed)))).indices
        for token in best.tolist():
            ended = token == tokens.end
            written = beam.written if ended else (*beam.written, token)
            extended.append((row, Beam(written, beam.log_probability + math.log(allowed[token]), ended)))
    return sorted(extended, key=lambda item: -item[1].log_probability)
