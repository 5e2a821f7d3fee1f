"""Checking that plain JSON values have the format's keys and types.

Each function keeps what is sound, so that the rules can be checked on it in the same run.
"""

import math
from collections.abc import Sequence
from typing import Any

from mumu_scoring.common.textfiles import did_you_mean
from mumu_scoring.predictions import SCHEMA_VERSION, Detection, ModelInfo, Prediction, Tags
from mumu_scoring.rules import NAMESPACES, Limits
from mumu_scoring.submission.document import FORMAT, NOT_FINITE
from mumu_scoring.submission.findings import EXAMPLES_KEPT, FIX, Findings, quoted

_PREDICTION = 'A prediction is {"image_id": "...", "tags": {...}, "detections": [...], "caption": "..."}.'
_TAGS = (
    'tags is {"quality": [...], "scene": [...], "event": [...]}, with texts in the lists. They may be empty.'
)
_DETECTION = 'A detection is {"label": "dog", "score": 0.9, "bbox_xyxy": [x1, y1, x2, y2]}, numbers unquoted.'
_MODEL_INFO = (
    "model_info holds the numbers parameters_m, gflops_224 and peak_memory_gb. `mumu profile` measures them."
)
UNSTORABLE_FIGURE = 1e10  # Codabench keeps ten digits before the point.
_TYPE_NAMES = {str: "text", list: "a list", dict: "an object", float: "a number"}


class _Fields:
    """Takes typed values out of one JSON object, and notes those that are missing or of another type."""

    def __init__(
        self, value: Any, keys: Sequence[str], where: str, part: str, advice: str, findings: Findings
    ) -> None:
        self.where, self.part, self.advice, self.findings = where, part, advice, findings
        self.values = value if isinstance(value, dict) else {}
        if not isinstance(value, dict):
            findings.fault(f"{part}_type", f"{where} is {quoted(value)}, not an object.", advice)
            return
        for key in keys:
            if key not in value:
                findings.fault(f"{part}_{key}_missing", f"{where}: {key} is missing.", advice)
        for key in value:
            if key in keys:
                continue
            if (seen := findings.warnings.get("unknown_key")) and seen.count >= EXAMPLES_KEPT:
                seen.count += 1
            else:
                hint = did_you_mean(key[:40], [name for name in keys if name not in value])
                findings.warn(
                    "unknown_key", f"{where}: the key {quoted(key)} is unknown.{hint}", "It is ignored."
                )

    def take(self, key: str, expected: type, advice: str | None = None) -> Any:
        if key not in self.values:
            return None
        value = self.values[key]
        if _is_number(value) if expected is float else isinstance(value, expected):
            return float(value) if expected is float else value
        self.refuse(key, _TYPE_NAMES[expected], advice)
        return None

    def refuse(self, key: str, expected: str, advice: str | None = None) -> None:
        example = f"{self.where}: {key} is {quoted(self.values[key])}, not {expected}."
        self.findings.fault(f"{self.part}_{key}_type", example, advice or self.advice)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def check_header(value: Any, limits: Limits, findings: Findings) -> ModelInfo | None:
    keys = ("schema_version", "model_info", "predictions")
    header = _Fields(value, keys, "predictions.json", "file", FORMAT, findings)
    version = header.take("schema_version", str)
    if version not in (None, SCHEMA_VERSION):
        findings.fault(
            "schema_version", f"schema_version is {quoted(version)}.", f'Write "{SCHEMA_VERSION}".'
        )
    header.take("predictions", list)
    info = header.take("model_info", dict)
    return None if info is None else _check_model_info(info, limits, findings)


def _check_model_info(value: Any, limits: Limits, findings: Findings) -> ModelInfo | None:
    fields = _Fields(value, ModelInfo.__struct_fields__, "model_info", "model_info", _MODEL_INFO, findings)
    figures = {key: fields.take(key, float) for key in ModelInfo.__struct_fields__}
    for key, figure in figures.items():
        limit = getattr(limits, key, math.inf)
        if figure is None:
            continue
        if not math.isfinite(figure):
            findings.fault("not_finite", f"model_info: {key} is not a finite number.", NOT_FINITE)
        elif figure <= 0:
            findings.fault(
                "not_positive", f"model_info: {key} is {figure:g}; it must be above zero.", _MODEL_INFO
            )
        elif key == "gflops_224" and round(figure, 4) >= UNSTORABLE_FIGURE:
            example = f"model_info: {key} is {figure:g}, which the leaderboard cannot store."
            findings.fault("over_limit", example, "Declare GFLOPs, in units of 10^9, and not FLOPs.")
        elif figure > limit:
            advice = (
                "Parameters count in millions, and memory in GB of 2^30 bytes. A larger model cannot enter."
            )
            findings.fault("over_limit", f"model_info: {key} is {figure}; the limit is {limit:g}.", advice)
    return None if None in figures.values() else ModelInfo(**figures)


def salvage_prediction(value: Any, where: str, findings: Findings) -> tuple[Prediction, bool]:
    """The prediction with placeholders for its malformed parts, and whether it has an id."""
    fields = _Fields(value, Prediction.__struct_fields__, where, "prediction", _PREDICTION, findings)
    image_id = fields.take(
        "image_id", str, f"An id is the file name without its suffix, in quotes. {FIX} quotes it."
    )
    if type(fields.values.get("image_id")) is int:
        image_id = str(fields.values["image_id"])
    tags = fields.take("tags", dict, _TAGS)
    caption = fields.take("caption", str)
    detections = [
        _salvage_detection(item, f"{where}, detections[{position}]", findings)
        for position, item in enumerate(fields.take("detections", list) or ())
    ]
    sound_tags = Tags([], [], []) if tags is None else _salvage_tags(tags, f"{where}, tags", findings)
    prediction = Prediction(image_id or "", sound_tags, detections, "unread" if caption is None else caption)
    return prediction, image_id is not None


def _salvage_tags(value: Any, where: str, findings: Findings) -> Tags:
    fields = _Fields(value, NAMESPACES, where, "tags", _TAGS, findings)
    sound = {}
    for namespace in NAMESPACES:
        labels = fields.take(namespace, list) or []
        sound[namespace] = [label for label in labels if isinstance(label, str)]
        if len(sound[namespace]) < len(labels):
            fields.refuse(namespace, "a list of texts")
    return Tags(**sound)


def _salvage_detection(value: Any, where: str, findings: Findings) -> Detection:
    fields = _Fields(value, Detection.__struct_fields__, where, "detection", _DETECTION, findings)
    label, score, box = fields.take("label", str), fields.take("score", float), fields.take("bbox_xyxy", list)
    if box is not None and not (len(box) == 4 and all(map(_is_number, box))):
        fields.refuse("bbox_xyxy", "four numbers")
        box = None
    x1, y1, x2, y2 = map(float, box or (0, 0, 2, 2))
    return Detection("unread" if label is None else label, score or 0.0, (x1, y1, x2, y2))
