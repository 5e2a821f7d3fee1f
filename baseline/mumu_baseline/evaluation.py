"""Predicting a labelled split with a run, under several sets of options at the price of few."""

from collections.abc import Sequence

import msgspec

from mumu_baseline.assembly import load_trained
from mumu_baseline.features import FeatureCache
from mumu_baseline.runs import Run
from mumu_baseline.runtime.images import UnreadableImageError
from mumu_baseline.runtime.model import best_device
from mumu_baseline.runtime.pipeline import Pipeline
from mumu_baseline.runtime.settings import Options
from mumu_baseline.subjects import LabelledImage, as_prediction
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.predictions import Prediction
from mumu_scoring.split import Split


def predict_split(
    run: Run,
    split: Split,
    variants: Sequence[Options],
    *,
    adapted: bool = True,
    progress: Progress = no_progress,
) -> list[list[Prediction]]:
    """Predictions for each variant. All variants have the precision and the batch size of the first.

    An image is encoded once, and a prompt that several variants share is answered once.
    """
    precision, size = variants[0].precision, variants[0].batch_size
    assembly = load_trained(run, adapted=adapted)
    model = assembly.model.for_inference(precision, best_device(precision))
    cache = FeatureCache.of(run, assembly.settings.architecture, precision)
    pipelines = [
        Pipeline(model, msgspec.structs.replace(assembly.settings, predict=each)) for each in variants
    ]
    # Images with the same kinds of label get the same prompts, and so fill a batch.
    records = sorted(split.records(), key=lambda record: (record.objects is None, not record.captions))
    predictions: list[list[Prediction]] = [[] for _ in variants]
    for start in range(0, len(records), size):
        images = [
            LabelledImage(record, split.image_path(record), cache) for record in records[start : start + size]
        ]
        for pipeline, found in zip(pipelines, predictions, strict=True):
            try:
                results = pipeline.predict([image.subject(pipeline) for image in images])
            except UnreadableImageError as error:
                raise MumuError(str(error)) from error
            found += map(as_prediction, (image.record.image_id for image in images), results)
            progress("Predicting", sum(map(len, predictions)), len(records) * len(variants))
    return predictions
