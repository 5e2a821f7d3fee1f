"""Predicting a labelled split with a run."""

from collections.abc import Sequence

import msgspec

from mumu_baseline.assembly import load_trained
from mumu_baseline.evaluation.labelled import as_prediction, labelled_input
from mumu_baseline.feature_cache import FeatureCache
from mumu_baseline.runs import Run
from mumu_baseline.runtime.images import UnreadableImageError
from mumu_baseline.runtime.loop import predict_images
from mumu_baseline.runtime.model import best_device
from mumu_baseline.runtime.pipeline import Pipeline
from mumu_baseline.runtime.settings import PredictOptions
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.predictions import Prediction
from mumu_scoring.split import Split


def predict_split(
    run: Run,
    split: Split,
    variants: Sequence[PredictOptions],
    *,
    adapted: bool = True,
    progress: Progress = no_progress,
) -> list[list[Prediction]]:
    """Encode each image once, then predict with each set of options.

    All variants get the precision, the batch size and the head's names of the first.
    """
    precision = variants[0].precision
    assembly = load_trained(run, variants[0], adapted=adapted)
    model = assembly.model.for_inference(precision, best_device(precision))
    cache = FeatureCache.of(run, assembly.settings.architecture, precision)
    pipelines = [
        Pipeline(model, msgspec.structs.replace(assembly.settings, predict=each)) for each in variants
    ]
    # Images with the same kinds of label get the same prompts, and so fill a batch.
    records = sorted(split.records(), key=lambda record: (record.objects is None, not record.captions))
    inputs = [labelled_input(split, record, pipelines) for record in records]
    predictions: list[list[Prediction]] = [[] for _ in variants]
    for record, outcomes in zip(records, predict_images(pipelines, inputs, cache), strict=True):
        if isinstance(outcomes, UnreadableImageError):
            raise MumuError(str(outcomes)) from outcomes
        for found, outcome in zip(predictions, outcomes, strict=True):
            found.append(as_prediction(record.image_id, outcome.result))
        progress("Predicting", len(predictions[0]), len(records))
    return predictions
