"""Tag thresholds that maximize Macro-F1 on held-out images."""

import numpy as np
from numpy.typing import ArrayLike

_CANDIDATES = np.linspace(0.02, 0.98, 49)
# With fewer positives, a tag's own best threshold is mostly luck.
_LEAST_POSITIVES = 10


def tune_thresholds(probabilities: ArrayLike, targets: ArrayLike) -> np.ndarray:
    """One threshold for each column of [images, tags]. A target of -1 was not checked.

    Tags with few positives share the threshold that is best for all tags together.
    """
    probabilities, targets = np.asarray(probabilities), np.asarray(targets)
    positive, checked = targets == 1, targets >= 0
    positives = positive.sum(axis=0)
    f1 = np.zeros((len(_CANDIDATES), targets.shape[1]))
    for row, threshold in enumerate(_CANDIDATES):
        said = (probabilities >= threshold) & checked
        f1[row] = 2 * (said & positive).sum(axis=0) / np.maximum(1, said.sum(axis=0) + positives)
    shared = _middle_of_best(f1.sum(axis=1))
    own = np.array([_middle_of_best(column) for column in f1.T])
    return np.where(positives >= _LEAST_POSITIVES, own, shared)


def _middle_of_best(values: np.ndarray) -> float:
    """Among equally good thresholds, the middle one is the furthest from a mistake."""
    best = _CANDIDATES[values >= values.max() - 1e-12]
    return round(float(best[len(best) // 2]), 4)
