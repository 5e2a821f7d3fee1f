"""Keys of a config that another key leaves without effect. None may be so in silence."""

import logging
from collections.abc import Iterator
from typing import Any

import msgspec

from mumu_baseline.config import Config, TrainConfig, flattened
from mumu_baseline.runtime.settings import PredictOptions

logger = logging.getLogger(__name__)

_GENERATED_BOXES = (
    "detect box_tokens constrained stop_probability confidences nms_iou ground_caption map_labels"
)
# While the first key has this value, the others do nothing.
_OVERRIDES: tuple[tuple[str, Any, str, str], ...] = (
    ("train.cache_features", True, "train", "smallest_crop"),
    ("train.cache_features", False, "train", "cached_degradations"),
    ("train.degrade_share", 0, "train", "cached_degradations"),
    ("train.lora.rank", 0, "train.lora", "alpha dropout targets"),
    ("train.tasks.tags", 0, "train", "degrade_share"),
    ("train.tasks.detect", 0, "train", "smallest_crop max_boxes loss_weights.detect loss_weights.ground"),
    ("train.tasks.caption", 0, "train", "captions_per_image loss_weights.caption"),
    ("train.loss_weights.tags", 0, "train", "rare_tag_power"),
    ("train.loss_weights.caption", 0, "train", "captions_per_image"),
    ("heads.box.teacher_crops", 0, "heads.box", "teacher teacher_weight teacher_crop_size teacher_start"),
    ("heads.box.teacher_weight", 0, "heads.box", "teacher teacher_crops teacher_crop_size teacher_start"),
    ("predict.beams", 1, "predict", "agreement_weight"),
    ("predict.tag_cues", "none", "predict", "describe_for_cues"),
    ("predict.constrained", False, "predict", "stop_probability"),
    ("predict.boxes", "head", "predict", _GENERATED_BOXES),
    ("predict.boxes", "generated", "predict", "proposals"),
)


def _overridden(values: dict[str, Any], before: dict[str, Any]) -> Iterator[str]:
    """A key counts as set if it differs from `before`. One that is 0 asks for nothing."""
    unnamed = {key for key, value in values.items() if value != before.get(key) and (value or value is False)}
    for cause, value, section, names in _OVERRIDES:
        idle = [key for name in names.split() if (key := f"{section}.{name}") in unnamed]
        if idle and values.get(cause) == value:
            unnamed -= set(idle)
            said = msgspec.json.encode(value).decode().strip('"')
            yield f"{', '.join(idle)} will have no effect, because {cause} is {said}."


def warn_of_overridden_keys(config: Config) -> None:
    heads = {name: type(config.head(name))() for name in config.heads}
    defaults = {"train": TrainConfig(), "predict": PredictOptions(), "heads": heads}
    for warning in _overridden(flattened(config), flattened(defaults)):
        logger.warning("%s", warning)


def warn_of_overridden_options(options: PredictOptions, before: PredictOptions, box_source: str) -> None:
    """For a trained model, whose validation chose `box_source`."""
    values = flattened({"predict": options})
    if options.boxes == "auto":
        values["predict.boxes"] = box_source
    for warning in _overridden(values, flattened({"predict": before})):
        logger.warning("%s", warning)
