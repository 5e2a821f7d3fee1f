"""What to predict for a labelled image."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from mumu_baseline.runtime.loop import ImageInput
from mumu_baseline.runtime.pipeline import Pipeline
from mumu_scoring.predictions import Prediction
from mumu_scoring.split import Record, Split


def as_prediction(image_id: str, result: Mapping[str, Any]) -> Prediction:
    return msgspec.convert({"image_id": image_id, **result}, Prediction)


def labelled_input(split: Split, record: Record, pipelines: Sequence[Pipeline]) -> ImageInput:
    """It wants only what its labels can score."""
    tagged = tuple(f"{space}:" for space, labels in (record.tags or {}).items() if labels is not None)
    cued = any(
        pipeline.takes_cue(name)
        for pipeline in pipelines
        for name in pipeline.settings.tag_names
        if name.startswith(tagged)
    )
    wants = record.objects is not None, bool(record.captions) or cued
    return ImageInput(split.image_path(record), *wants, (record.width, record.height))
