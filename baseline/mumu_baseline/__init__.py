"""The baseline: one model that tags, detects and captions.

The names in `__all__` are the public API. Everything else may change.
"""

from typing import TYPE_CHECKING, Any

from mumu_scoring.common.errors import require

if TYPE_CHECKING:
    from mumu_baseline.answering import load_answerer
    from mumu_baseline.config import load_config
    from mumu_baseline.evaluation.constant import compare_with_trivial
    from mumu_baseline.evaluation.evaluating import evaluate
    from mumu_baseline.evaluation.looking import predict
    from mumu_baseline.export.exporting import export_onnx
    from mumu_baseline.submission.exporting import export_package
    from mumu_baseline.submission.packing import pack
    from mumu_baseline.tasks.tags import masked_tag_loss
    from mumu_baseline.tasks.thresholds import tune_thresholds
    from mumu_baseline.training.dataset import LabelledImage, SplitDataset, TaskSampler
    from mumu_baseline.training.loop import train
    from mumu_scoring.common.degradations import DEGRADATION_TAGS, degrade

__all__ = [
    "DEGRADATION_TAGS",
    "LabelledImage",
    "SplitDataset",
    "TaskSampler",
    "compare_with_trivial",
    "degrade",
    "evaluate",
    "export_onnx",
    "export_package",
    "load_answerer",
    "load_config",
    "masked_tag_loss",
    "pack",
    "predict",
    "train",
    "tune_thresholds",
]

_HOMES = {
    "DEGRADATION_TAGS": "training.samples",
    "LabelledImage": "training.dataset",
    "SplitDataset": "training.dataset",
    "TaskSampler": "training.dataset",
    "compare_with_trivial": "evaluation.constant",
    "degrade": "training.samples",
    "evaluate": "evaluation.evaluating",
    "export_onnx": "export.exporting",
    "export_package": "submission.exporting",
    "load_answerer": "answering",
    "load_config": "config",
    "masked_tag_loss": "tasks.tags",
    "pack": "submission.packing",
    "predict": "evaluation.looking",
    "train": "training.loop",
    "tune_thresholds": "tasks.thresholds",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(
        require(f"{__name__}.{_HOMES[name]}", "baseline,onnx" if name == "export_onnx" else "baseline"), name
    )
