"""From image files to predictions, for validation and for experiments."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from mumu_baseline.features import FeatureCache, read_features, write_features
from mumu_baseline.runtime.asking import View
from mumu_baseline.runtime.images import Frame, open_upright, to_pixels
from mumu_baseline.runtime.pipeline import Pipeline, Subject
from mumu_scoring.predictions import Prediction
from mumu_scoring.split import Record


def as_prediction(image_id: str, result: Mapping[str, Any]) -> Prediction:
    return msgspec.convert({"image_id": image_id, **result}, Prediction)


def encode_file(
    pipeline: Pipeline, path: Path, cache: FeatureCache | None, *, flip: bool = False
) -> tuple[View, Frame]:
    entry = cache.entry(path, "flip" if flip else None) if cache else None
    if cached := read_features(entry):
        return View(cached[0].to(pipeline.model.backbone.device)), cached[1]
    image, frame = open_upright(path)
    pixels = to_pixels(image, pipeline.settings.architecture)[None]
    features = pipeline.encode(pixels.flip(-1) if flip else pixels)[0]
    if entry is not None:
        write_features(entry, features, frame)
    return View(features), frame


def labelled_subject(pipeline: Pipeline, record: Record, path: Path, cache: FeatureCache | None) -> Subject:
    """A subject that wants only the tasks which `record` has labels for."""
    view, frame = encode_file(pipeline, path, cache)
    frame = Frame(record.width, record.height, frame.orientation)
    subject = Subject(
        frame, view, wants_boxes=record.objects is not None, wants_caption=bool(record.captions)
    )
    add_mirror(pipeline, subject, path, cache)
    return subject


def add_mirror(pipeline: Pipeline, subject: Subject, path: Path, cache: FeatureCache | None) -> None:
    if pipeline.options.flip and subject.wants_boxes and subject.mirror is None:
        subject.mirror = encode_file(pipeline, path, cache, flip=True)[0]
