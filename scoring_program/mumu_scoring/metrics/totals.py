"""How the parts add up to A, B, C and the final score."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from mumu_scoring.metrics.efficiency import efficiency
from mumu_scoring.predictions import ModelInfo
from mumu_scoring.rules import CaptionWeights, Coefficients, Rules, TaskWeights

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


def score_names(scored_tags: int, all_tags: int) -> dict[str, str]:
    """SCORE_NAMES for a reader. An A over a few tags cannot be compared with one over all."""
    return SCORE_NAMES | {"tagging": f"A: tagging (Macro-F1, {scored_tags} of {all_tags} tags)"}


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
    parts["captioning"] = np.full(base.shape, _weighted(parts, rules.captioning.weights))
    scores = {name: POINTS * values for name, values in parts.items()}
    if model is not None:
        for name, figure in cost_scores(scores, model, rules.weights, rules.efficiency.coefficients).items():
            scores[name] = np.full(base.shape, figure)
    return {name: scores[name] for name in SCORE_NAMES if name in scores}


def cost_scores(
    tasks: Mapping[str, Any], model: ModelInfo, weights: TaskWeights, coefficients: Coefficients
) -> dict[str, Any]:
    """The scores that depend on the model's cost, from those of the tasks as numbers or as arrays."""
    factor = efficiency(model, coefficients)
    return {
        "final": _weighted(tasks, weights) * factor,
        "efficiency": factor,
        **msgspec.structs.asdict(model),
    }


def _weighted(parts: Mapping[str, Any], weights: TaskWeights | CaptionWeights) -> Any:
    """The weighted sum. It is NaN if a part with a weight above 0 is missing."""
    shares = msgspec.structs.asdict(weights)
    return sum(share * parts.get(name, np.nan) for name, share in shares.items() if share)
