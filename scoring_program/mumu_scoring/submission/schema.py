"""The published JSON Schema of predictions.json."""

from typing import Any

from mumu_scoring.predictions import SCHEMA_VERSION
from mumu_scoring.rules import NAMESPACES, Rules
from mumu_scoring.submission.shapes import UNSTORABLE_FIGURE

_BEYOND_THE_SCHEMA = (
    "`mumu validate` also checks what a schema cannot: each test image once, no repeated key, x1 <= x2 and "
    "y1 <= y2, lower case beyond ASCII, and a caption with a Latin letter and at most {tokens} tokens."
)


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "required": list(properties), "properties": properties}


def _positive(**bounds: float) -> dict[str, Any]:
    return {"type": "number", "exclusiveMinimum": 0, **bounds}


def _text(longest: int, forbidden: str) -> dict[str, Any]:
    return {"type": "string", "pattern": r"\S", "maxLength": longest, "not": {"pattern": forbidden}}


def json_schema(rules: Rules) -> dict[str, Any]:
    limits = rules.limits
    tags = {
        namespace: {"type": "array", "uniqueItems": True, "items": {"enum": list(rules.tags[namespace])}}
        for namespace in NAMESPACES
    }
    detection = _object(
        label=_text(rules.upload.label_characters, "[A-Z]"),
        score={"type": "number", "minimum": 0, "maximum": 1},
        bbox_xyxy={"type": "array", "items": {"type": "number"}, "minItems": 4, "maxItems": 4},
    )
    prediction = _object(
        image_id={"type": "string", "minLength": 1},
        tags=_object(**tags),
        detections={"type": "array", "maxItems": limits.detections_per_image, "items": detection},
        caption=_text(limits.caption_characters, r"[\u0000-\u001f\u007f-\u009f\u2028\u2029]"),
    )
    model_info = _object(
        parameters_m=_positive(maximum=limits.parameters_m),
        gflops_224=_positive(exclusiveMaximum=UNSTORABLE_FIGURE),
        peak_memory_gb=_positive(maximum=limits.peak_memory_gb),
    )
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "MUMU predictions.json",
        "description": _BEYOND_THE_SCHEMA.format(tokens=limits.caption_tokens),
        **_object(
            schema_version={"const": SCHEMA_VERSION},
            model_info=model_info,
            predictions={"type": "array", "minItems": 1, "items": prediction},
        ),
    }
