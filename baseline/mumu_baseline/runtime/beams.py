"""Beam search. One step is array operations of fixed shapes, so an export can trace it for the page."""

import itertools
from typing import NamedTuple

import numpy as np

from .arrays import Array, namespace, to_device_of, top_k
from .constraints import NO_REPEAT_NGRAM_SIZE, TextConstraint, gather
from .decoding import MIN_PROBABILITY, Decoder, token_probabilities
from .tokens import Tokens


class Beam(NamedTuple):
    token_ids: tuple[int, ...]
    score: float
    """The log-probability of an average token, or its consensus."""
    ended: bool


class Beams(NamedTuple):
    """The growing and the finished texts of each job, best first. An empty place has -inf."""

    token_ids: Array
    """[jobs, width, limit], filled up with the end token."""
    log_probabilities: Array
    finished_ids: Array
    finished_scores: Array


class Step(NamedTuple):
    beams: Beams
    parents: Array
    """[jobs, width]: the beam that each one grew from."""
    tokens: Array
    is_done: Array
    """[jobs]"""


def first_beams(jobs: int, width: int, limit: int, end: int) -> Beams:
    token_ids, empty = (
        np.full((jobs, width, limit), end, np.int64),
        np.full((jobs, width), -np.inf, np.float32),
    )
    return Beams(token_ids, np.where(np.arange(width) == 0, 0, empty), token_ids, empty)


def extend_beams(beams: Beams, probabilities: Array, rule: TextConstraint, step: int | Array) -> Step:
    """Add the token at position `step`. `probabilities` has a row for each beam of each job."""
    xp, (jobs, width, limit), vocabulary = namespace(probabilities), beams.token_ids.shape, len(rule.is_text)
    allowed = rule.allowed(probabilities, beams.token_ids.reshape(-1, limit), step)
    logs = xp.where(allowed > 0, xp.log(allowed.clip(MIN_PROBABILITY)), -np.inf)
    totals = (beams.log_probabilities.reshape(-1, 1) + logs).reshape(jobs, -1)
    # Each beam has one way to end, so half of these at least can go on.
    best = top_k(totals, 2 * width)
    totals, parents, tokens = gather(totals, best), best // vocabulary, best % vocabulary
    is_new = xp.arange(limit, device=best.device) == step
    token_ids = xp.where(is_new, tokens[..., None], gather(beams.token_ids, parents))
    stops = (tokens == rule.tokens.end) | (step + 1 == limit)

    scores = xp.where(stops, totals / (step + 1), -np.inf)
    scores = xp.concatenate([beams.finished_scores, scores[:, :width]], 1)
    kept = top_k(scores, width)
    finished = gather(xp.concatenate([beams.finished_ids, token_ids], 1), kept), gather(scores, kept)
    totals = xp.where(stops, -np.inf, totals)
    growing = top_k(totals, width)
    beams = Beams(gather(token_ids, growing), gather(totals, growing), *finished)
    is_done = (beams.finished_scores[:, -1] > -np.inf) | (beams.log_probabilities[:, 0] == -np.inf)
    return Step(beams, gather(parents, growing), gather(tokens, growing), is_done)


def by_consensus(beams: Beams, end: int) -> Beams:
    """Rank the finished texts by the tokens and pairs of tokens that they share with the others.

    The most probable text is often an odd one out. This is minimum Bayes risk decoding.
    """
    token_ids, scores, xp = beams.finished_ids, beams.finished_scores, namespace(beams.finished_ids)
    is_text, is_word = scores > -np.inf, token_ids != end
    # [jobs, text, other text, position, other position]
    same = (token_ids[:, :, None, :, None] == token_ids[:, None, :, None, :]) & is_word[:, :, None, :, None]
    pairs = same[..., :-1, :-1] & (token_ids[:, :, None, 1:, None] == token_ids[:, None, :, None, 1:])
    shared = (same.sum(4) > 0).sum(3) + (pairs.sum(4) > 0).sum(3)
    lengths = (is_word.sum(2) + 1e-6) ** 0.5
    cosines = shared * is_text[:, None] / (2 * lengths[:, :, None] * lengths[:, None])
    # The probability only decides a tie.
    scores = xp.where(is_text, cosines.sum(2) / scores.shape[1] + scores / 1000, -np.inf)
    order = top_k(scores, scores.shape[1])
    return beams._replace(finished_ids=gather(token_ids, order), finished_scores=gather(scores, order))


def beam_search(
    decoder: Decoder,
    tokens: Tokens,
    width: int,
    limit: int,
    no_repeat: int = NO_REPEAT_NGRAM_SIZE,
    consensus: bool = False,
) -> list[list[Beam]]:
    """For each row, the `width` best texts, best first."""
    jobs, xp = list(range(len(decoder.logits))), namespace(decoder.logits)
    is_allowed, rule = (
        to_device_of(decoder.logits, tokens.is_allowed),
        TextConstraint(tokens, limit, 1, no_repeat),
    )
    rule.move_to_device_of(is_allowed)
    beams = Beams._make(to_device_of(is_allowed, a) for a in first_beams(len(jobs), width, limit, tokens.end))
    # The decoder's row for each beam. At first, the beams of a job share one.
    rows = np.repeat(jobs, width).reshape(-1, width)
    results: list[list[Beam]] = [[] for _ in jobs]
    for step in itertools.count():
        logits = decoder.logits if step else decoder.logits[to_device_of(is_allowed, rows.ravel())]
        beams, *choice, is_done = extend_beams(beams, token_probabilities(logits, is_allowed), rule, step)
        fetched = np.array(xp.concatenate([*choice, is_done[:, None]], 1).tolist())
        parents, chosen, goes_on = fetched[:, :width], fetched[:, width:-1], fetched[:, -1] == 0
        for place in np.flatnonzero(~goes_on):
            done = Beams._make(array[place : place + 1] for array in beams)
            done = by_consensus(done, tokens.end) if consensus else done
            texts = zip(done.finished_ids[0].tolist(), done.finished_scores[0].tolist(), strict=True)
            results[jobs[place]] = [
                Beam(tuple(token for token in ids if token != tokens.end), score, tokens.end in ids)
                for ids, score in texts
                if score > -np.inf
            ]
        if not (jobs := list(itertools.compress(jobs, goes_on))):
            break
        beams = Beams._make(array[to_device_of(is_allowed, np.flatnonzero(goes_on))] for array in beams)
        decoder.advance(gather(rows, parents)[goes_on].ravel().tolist(), chosen[goes_on].ravel().tolist())
        rows = np.arange(len(jobs) * width).reshape(-1, width)
    return results
