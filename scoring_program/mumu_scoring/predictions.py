"""The records of predictions.json."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from mumu_scoring.common.atomic import atomic_file

SCHEMA_VERSION = "1.0"
Box = tuple[float, float, float, float]


class ModelInfo(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    parameters_m: float
    gflops_224: float
    peak_memory_gb: float


class Tags(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    quality: list[str]
    scene: list[str]
    event: list[str]


class Detection(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    label: str
    score: float
    bbox_xyxy: Box


class Prediction(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    image_id: str
    tags: Tags
    detections: list[Detection]
    caption: str


def write_predictions(path: Path, model_info: ModelInfo, predictions: Iterable[Prediction]) -> None:
    """Write a predictions.json with one image a line."""
    encode = msgspec.json.encode
    with atomic_file(path) as scratch, scratch.open("wb") as file:
        file.write(b'{"schema_version":%b,"model_info":%b,' % (encode(SCHEMA_VERSION), encode(model_info)))
        file.write(b'"predictions":[')
        for position, prediction in enumerate(predictions):
            file.write((b",\n" if position else b"\n") + encode(prediction))
        file.write(b"\n]}\n")
