"""Rules, formats, validation and scoring of the MUMU Challenge.

The names that the manual shows are the public API. Everything else may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mumu_scoring.common.errors import MumuError, SubmissionError
    from mumu_scoring.predictions import Detection, ModelInfo, Prediction, Tags
    from mumu_scoring.reference.preparing import prepare_reference
    from mumu_scoring.reference.stored import Reference, load_reference
    from mumu_scoring.rules import Rules, load_rules
    from mumu_scoring.scoring import Result, score_predictions, score_submission
    from mumu_scoring.submission.columns import Submission
    from mumu_scoring.submission.validation import Validation, read_submission, validate_submission

__all__ = [
    "Detection",
    "ModelInfo",
    "MumuError",
    "Prediction",
    "Reference",
    "Result",
    "Rules",
    "Submission",
    "SubmissionError",
    "Tags",
    "Validation",
    "load_reference",
    "load_rules",
    "prepare_reference",
    "read_submission",
    "score_predictions",
    "score_submission",
    "validate_submission",
]

# Lightest first, so that validating never imports what only scoring needs.
_HOMES = (
    "common.errors",
    "predictions",
    "rules",
    "submission.validation",
    "reference.stored",
    "reference.preparing",
    "scoring",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            module = importlib.import_module(f"{__name__}.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
