"""How much a score owes to the choice of test images."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mumu_scoring.common.errors import MumuError
from mumu_scoring.metrics.per_image import PerImageStats
from mumu_scoring.predictions import ModelInfo
from mumu_scoring.reference.stored import Reference
from mumu_scoring.scoring import DECIMALS, Result, sample_scores

THREADS = min(os.cpu_count() or 1, 4)

_SAMPLES_AT_ONCE = 256
_ENDS = (2.5, 97.5)


def resample_scores(
    results: Sequence[Result],
    reference: Reference,
    *,
    resamples: int = 1000,
    seed: int = 0,
) -> list[dict[str, np.ndarray]]:
    """Each result's scores on the same seeded draws of images. A draw that cannot give a score has NaN."""
    if not results:
        return []
    scored = results[0].evidence.scored
    if any(not np.array_equal(result.evidence.scored, scored) for result in results):
        raise MumuError("A paired bootstrap needs results on the same images.")
    weights = draw_images(reference, scored, resamples=resamples, seed=seed)

    def resample(result: Result) -> dict[str, np.ndarray]:
        samples = scores_on_draws(result.evidence, reference, result.model_info, weights)
        return {name: samples[name] for name in result.scores}

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(resample, results))


def draw_images(
    reference: Reference,
    scored: np.ndarray,
    *,
    resamples: int,
    seed: int,
) -> np.ndarray:
    """(images, resamples): how often each image counts in each draw. Only `scored` images are drawn."""
    rows, generator = np.flatnonzero(scored), np.random.default_rng(seed)
    weights = np.zeros((resamples, len(scored)), np.uint8)
    for draw in weights:
        draw[rows] = np.bincount(generator.choice(len(rows), len(rows)), minlength=len(rows))
    return weights.T


def scores_on_draws(
    stats: PerImageStats, reference: Reference, model_info: ModelInfo | None, weights: np.ndarray
) -> dict[str, np.ndarray]:
    from mumu_scoring.metrics.resampled_detection import resampled_precisions

    batches = []
    for start in range(0, weights.shape[1], _SAMPLES_AT_ONCE):
        batch = np.ascontiguousarray(weights[:, start : start + _SAMPLES_AT_ONCE])
        precisions = resampled_precisions(stats.matches, reference.truth, len(reference.categories), batch)
        f1 = stats.f1(reference, batch)
        batches.append(sample_scores(f1, precisions, stats, reference, model_info, batch))
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def _plain_and_moved(value: float, samples: np.ndarray) -> np.ndarray:
    """Two rows: the samples that are known, and the same with `value` as their mean."""
    known = samples[~np.isnan(samples)]
    return np.stack([known, known - known.mean() + value]) if len(known) else np.empty((2, 0))


def interval(score: float, samples: np.ndarray) -> tuple[float, float]:
    """The middle 95% of the samples, moved so that their mean is `score`.

    A draw holds fewer distinct objects than the split, which raises the AP of rare categories. Moving the
    interval takes that bias out. No score is below 0, so the interval stops there.
    """
    _, moved = _plain_and_moved(score, samples)
    low, high = np.percentile(moved, _ENDS) if moved.size else (score, score)
    return max(float(low), 0.0), float(high)


def gap_interval(gap: float, differences: np.ndarray) -> tuple[float, float]:
    """The 95% interval of a paired difference: the union of the recentred interval and the plain one.

    A gap that rests on one image is 0 in a third of the draws. Moving them would make it look certain.
    """
    both = _plain_and_moved(gap, differences)
    if not both.size:
        return gap, gap
    lows, highs = np.percentile(both, _ENDS, axis=1)
    return float(lows.min()), float(highs.max())


def share_ahead(gap: float, differences: np.ndarray) -> float:
    """The share of the draws in which the gap is above 0, whether they are moved or not."""
    ahead = _plain_and_moved(gap, differences).min(axis=0).round(DECIMALS) > 0
    return float(ahead.mean()) if ahead.size else 0.0
