"""Predicting a split that has tags and no other labels, which needs no boxes and seldom a caption."""

from collections.abc import Collection
from typing import Any

from mumu_baseline.checkpoint import Checkpoint
from mumu_baseline.evaluation.predicting import Predictions
from mumu_baseline.loading import as_prediction, labelled_input, load_checkpoint
from mumu_baseline.runtime.images import UnreadableImageError
from mumu_baseline.runtime.predictor import Predictor
from mumu_scoring.split import Split


def predict_tags(
    checkpoint: Checkpoint, changes: dict[str, Any], split: Split, image_ids: Collection[str]
) -> Predictions:
    """In the split's order. A config that caches features does so here too, so its runs share one pass."""
    plain = cached = load_checkpoint(checkpoint, changes).predictor
    is_exact = plain.options.precision == "float32" and not checkpoint.is_onnx
    if is_exact and checkpoint.config and checkpoint.config.train.uses_feature_cache:
        from mumu_baseline.data.feature_cache import FeatureCache

        cached = Predictor(plain.model, cache=FeatureCache.of(plain.model, "float32"))
    images = {r.image_id: labelled_input(split, r, plain) for r in split.records() if r.image_id in image_ids}
    # The cache rounds grids, and nothing else.
    chosen = {
        name: cached if cached.cache and not cached.needs_grid(images[name]) else plain for name in images
    }
    outputs = {p: p.run([images[name] for name in images if chosen[name] is p]) for p in {plain, cached}}
    for name, predictor in chosen.items():
        if isinstance(output := next(outputs[predictor]), UnreadableImageError):
            yield output
        else:
            yield as_prediction(name, predictor.postprocess(output))
