"""How the parts add up to A, B, C and the final score."""

from collections.abc import Mapping

import msgspec
import numpy as np

from mumu_scoring.metrics.efficiency import efficiency
from mumu_scoring.predictions import ModelInfo
from mumu_scoring.rules import CaptionWeights, Rules, TaskWeights

POINTS = 100
SCORE_NAMES = {
    "final": "Final score",
    "tagging": "A: tagging (Macro-F1)",
    "detection": "B: detection (novel-aware mAP)",
    "captioning": "C: captioning",
    "map_base": "mAP, base categories",
    "map_novel": "mAP, novel categories",
    "cider": "CIDEr-D",
    "spice": "SPICE",
    "clipscore": "CLIPScore",
    "efficiency": "E: efficiency",
    "parameters_m": "Parameters (millions)",
    "gflops_224": "GFLOPs at 224 pixels",
    "peak_memory_gb": "Peak memory (GB)",
}


def mean_of_known(values: np.ndarray) -> np.ndarray:
    """The mean over the first axis without its NaNs, or NaN if all are."""
    known = (~np.isnan(values)).sum(axis=0)
    return np.divide(np.nansum(values, axis=0), known, out=np.full(known.shape, np.nan), where=known > 0)


def add_up(
    f1: np.ndarray,
    precisions: np.ndarray,
    is_novel: np.ndarray,
    caption_means: Mapping[str, np.ndarray],
    model: ModelInfo | None,
    rules: Rules,
) -> dict[str, np.ndarray]:
    """Every score for each sample, NaN where it has no value. The arguments' last axis is the sample."""
    by_category = precisions.mean(axis=1)
    base, novel = mean_of_known(by_category[~is_novel]), mean_of_known(by_category[is_novel])
    share = rules.detection.novel_weight
    both = (1 - share) * base + share * novel
    parts = {
        "tagging": mean_of_known(f1),
        "detection": np.where(np.isnan(novel), base, np.where(np.isnan(base), novel, both)),
        "map_base": base,
        "map_novel": novel,
        **caption_means,
    }
    parts["captioning"] = _weighted(parts, rules.captioning.weights)
    scores = {name: POINTS * values for name, values in parts.items()}
    if model is not None:
        factor = efficiency(model, rules.efficiency.coefficients)
        scores["final"] = _weighted(scores, rules.weights) * factor
        for name, figure in {"efficiency": factor, **msgspec.structs.asdict(model)}.items():
            scores[name] = np.full(base.shape, figure)
    return {name: scores[name] for name in SCORE_NAMES if name in scores}


def _weighted(parts: Mapping[str, np.ndarray], weights: TaskWeights | CaptionWeights) -> np.ndarray:
    """A missing part makes the sum NaN, never a lower score, unless its weight is 0."""
    missing = np.full(parts["tagging"].shape, np.nan)
    terms = [
        weight * parts.get(name, missing)
        for name, weight in msgspec.structs.asdict(weights).items()
        if weight
    ]
    return np.sum(terms, axis=0)
