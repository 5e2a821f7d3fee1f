"""The baseline: one model that tags, detects and captions.

The names that the manual shows are the public API. Everything else may change.
"""

from typing import Any

from mumu_scoring.common.degradations import DEGRADATION_TAGS, degrade
from mumu_scoring.common.errors import require

# Imported on first use, since most need torch.
_MODULES = {
    "LabelledImage": "data.dataset",
    "SplitDataset": "data.dataset",
    "TaskSampler": "data.dataset",
    "compare_with_trivial": "evaluation.constant",
    "evaluate": "evaluation.evaluating",
    "export_onnx": "export",
    "export_package": "packing",
    "label": "labelling.labelling",
    "load": "loading",
    "load_answerer": "loading",
    "load_config": "config",
    "masked_tag_loss": "losses",
    "pack": "packing",
    "predict": "evaluation.predicting",
    "train": "training.loop",
    "tune": "tuning",
    "tune_thresholds": "training.validation",
}

__all__ = ["DEGRADATION_TAGS", "degrade", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    extra = "baseline,onnx" if name == "export_onnx" else "baseline"
    return getattr(require(f"{__name__}.{_MODULES[name]}", extra), name)
