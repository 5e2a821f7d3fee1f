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

_SAMPLES_AT_ONCE = 250
_ENDS = (2.5, 97.5)


def resample_scores(
    results: Sequence[Result], reference: Reference, *, resamples: int = 1000, seed: int = 0
) -> list[dict[str, np.ndarray]]:
    """Each result's scores on the same seeded draws of images. A draw that cannot give a score has NaN."""
    models = [(result.evidence, result.model_info) for result in results]
    samples = resample_evidence(models, reference, resamples=resamples, seed=seed)
    return [{name: own[name] for name in result.scores} for result, own in zip(results, samples, strict=True)]


def resample_evidence(
    models: Sequence[tuple[PerImageStats, ModelInfo | None]],
    reference: Reference,
    *,
    resamples: int,
    seed: int,
) -> list[dict[str, np.ndarray]]:
    if not models:
        return []
    scored = models[0][0].scored
    if any(not np.array_equal(evidence.scored, scored) for evidence, _ in models):
        raise MumuError("A paired bootstrap needs results on the same images.")
    generator = np.random.default_rng(seed)
    rows = np.flatnonzero(scored)
    weights = np.zeros((len(scored), resamples), np.uint8)
    for sample in range(resamples):
        weights[:, sample] = np.bincount(generator.choice(rows, len(rows)), minlength=len(scored))

    def resample(model: tuple[PerImageStats, ModelInfo | None]) -> dict[str, np.ndarray]:
        (evidence, model_info), batches = model, []
        for start in range(0, resamples, _SAMPLES_AT_ONCE):
            batch = np.ascontiguousarray(weights[:, start : start + _SAMPLES_AT_ONCE])
            f1, precisions = evidence.f1(reference, batch), evidence.precisions(reference, batch)
            batches.append(sample_scores(f1, precisions, evidence, reference, model_info, batch))
        return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return list(pool.map(resample, models))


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
    """For paired differences: spans the moved interval and the one that is not moved.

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
