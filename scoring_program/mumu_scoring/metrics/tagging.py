"""Task A: the F1 of each tag."""

from collections.abc import Sequence

import numpy as np

from mumu_scoring.predictions import Tags
from mumu_scoring.rules import NAMESPACES, Rules


def predicted_tags(tags: Sequence[Tags], rows: np.ndarray, image_count: int, rules: Rules) -> np.ndarray:
    """Whether each tag was given to each image: (images, tag labels)."""
    columns = {label: column for column, label in enumerate(rules.tag_labels)}
    predicted = np.zeros((image_count, len(columns)), bool)
    for row, own in zip(rows.tolist(), tags, strict=True):
        for namespace in NAMESPACES:
            for label in getattr(own, namespace):
                predicted[row, columns[namespace, label]] = True
    return predicted


def f1_by_label(predicted: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(tag labels, samples). Only checked images count, and a label without a positive is NaN."""
    counted = weights.astype(np.float64)
    positives = (truth == 1).T @ counted
    hits = (predicted & (truth == 1)).T @ counted
    false_alarms = (predicted & (truth == 0)).T @ counted
    return np.divide(
        2 * hits, positives + hits + false_alarms, out=np.full(hits.shape, np.nan), where=positives > 0
    )
