"""The table of teams: ranks, intervals, leads, and the questions that only an order can raise."""

from collections.abc import Sequence
from itertools import pairwise

import msgspec
import numpy as np

from mumu.ranking.entries import LOWER_IN_RERUN, TIE, known
from mumu.ranking.jury import NOT_AUDITED, NOT_RERUN
from mumu.ranking.order import PUBLISHED_TIE_BREAKS, Contender, best_of_each_team, compare, in_order
from mumu.ranking.results import Lead, Standing
from mumu.ranking.score_cache import ScoreCache
from mumu_scoring import ModelInfo, Rules
from mumu_scoring.metrics.bootstrap import gap_interval, interval, share_ahead
from mumu_scoring.metrics.totals import cost_scores
from mumu_scoring.scoring import DECIMALS

_FIXED = {"efficiency", *ModelInfo.__struct_fields__}


def list_standings(
    ranked: Sequence[Contender], cache: ScoreCache, resamples: int, seed: int
) -> list[Standing]:
    best, rules = best_of_each_team(ranked), ranked[0].rules
    for place, contender in enumerate(ranked):
        below = next((other for other in ranked[place:] if other.entry.team != contender.entry.team), None)
        _check_rerun_scores(contender, below)
    tie_breaks = [compare(higher, lower)[1] for higher, lower in pairwise(best)]
    for pair, tie_break in zip(pairwise(best), tie_breaks, strict=True):
        for contender, other in (pair, pair[::-1]) if tie_break not in PUBLISHED_TIE_BREAKS else ():
            text = f'It ties with "{other.entry.team}" on the final score and all three tie-breaks.'
            contender.entry.find(TIE, f"{text} The order comes from {tie_break}.", key=other.entry.digest)

    samples = cache.samples([contender.entry.digest for contender in best], resamples, seed)
    samples = [
        tasks | cost_scores(tasks, contender.model, rules.weights, rules.efficiency.coefficients)
        for contender, tasks in zip(best, samples, strict=True)
    ]
    by_preset = {
        name: _team_ranks(
            in_order(Contender(contender.entry, contender.model, other) for contender in ranked)
        )
        for name, other in _other_presets(rules).items()
    }
    standings = [
        _standing(rank, contender, samples[rank - 1], by_preset)
        for rank, contender in enumerate(best, start=1)
    ]
    for place, tie_break in enumerate(tie_breaks):
        differences = samples[place]["final"] - samples[place + 1]["final"]
        standings[place].lead = _lead(standings[place], standings[place + 1], differences, tie_break)
    for row, contender in zip(standings, best, strict=True):
        if rerun := contender.entry.rerun:
            model = contender.entry.model_info(known(rerun.verdict.estimated))
            if model != contender.model:
                others = (other for other in ranked if other is not contender)
                estimated = in_order([Contender(contender.entry, model, rules), *others])
                row.rank_by_estimate = _team_ranks(estimated)[row.team]
    return standings


def _team_ranks(ordered: Sequence[Contender]) -> dict[str, int]:
    return {contender.entry.team: rank for rank, contender in enumerate(best_of_each_team(ordered), start=1)}


def _other_presets(rules: Rules) -> dict[str, Rules]:
    efficiency, replace = rules.efficiency, msgspec.structs.replace
    return {
        name: replace(rules, efficiency=replace(efficiency, preset=name, alpha=None, beta=None, gamma=None))
        for name, coefficients in efficiency.presets.items()
        if coefficients != efficiency.coefficients
    }


def _check_rerun_scores(contender: Contender, below: Contender | None) -> None:
    """The rerun's tolerance can be wider than a lead, and a few edited answers would then win a place."""
    if not contender.entry.rerun or not below:
        return
    changes, rules = contender.entry.rerun.verdict.scores, contender.rules
    weights = msgspec.structs.asdict(rules.weights)
    # A rerun that skipped a caption metric has the others in place of C.
    for metric, share in msgspec.structs.asdict(rules.captioning.weights).items():
        weights[metric] = share * rules.weights.captioning
    loss = contender.scores["efficiency"] * sum(
        weights[n] * (change.submitted - change.rerun) for n, change in changes.items()
    )
    lead = max(contender.scores["final"] - below.scores["final"], 0)
    if round(loss - lead, DECIMALS) > 0:
        text = (
            f"The rerun's answers score {loss:.4f} points less than the submitted ones, "
            f'and its lead over "{below.entry.team}" is {lead:.4f}.'
        )
        contender.entry.find(LOWER_IN_RERUN, text, key=[changes, below.entry.digest])


def _rounded(low: float, high: float) -> tuple[float, float]:
    return round(low, DECIMALS), round(high, DECIMALS)


def _standing(
    rank: int, contender: Contender, samples: dict[str, np.ndarray], by_preset: dict[str, dict[str, int]]
) -> Standing:
    entry, scores = contender.entry, contender.scores
    return Standing(
        rank=rank,
        team=entry.team,
        submission=entry.upload.name,
        sha256=entry.digest,
        scores=scores,
        intervals={
            name: _rounded(*interval(scores[name], samples[name])) for name in scores if name not in _FIXED
        },
        declared=msgspec.structs.asdict(entry.declared),
        measured=[name for name in entry.measured if name not in entry.corrected],
        verdict=entry.rerun.verdict.verdict if entry.rerun else None,
        flags=[
            finding.text for finding in entry.open_questions if finding.code not in (NOT_RERUN, NOT_AUDITED)
        ],
        rank_by_preset={name: ranks[entry.team] for name, ranks in by_preset.items()},
        uploaded=entry.upload.uploaded,
        corrected=list(entry.corrected),
        coverage=entry.rerun.coverage if entry.rerun else None,
    )


def _lead(higher: Standing, lower: Standing, differences: np.ndarray, tie_break: str | None) -> Lead:
    points = round(higher.scores["final"] - lower.scores["final"], DECIMALS)
    low, high = _rounded(*gap_interval(points, differences))
    ahead = round(share_ahead(points, differences), DECIMALS)
    return Lead(lower.team, points, (low, high), ahead, low <= 0 or bool(tie_break), tie_break)
