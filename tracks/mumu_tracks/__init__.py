"""The auxiliary QA tracks: MMMU-Pro, CMMU and MMLU-Pro. They never enter the MUMU score.

The names that the manual shows are the public API. Everything else may change.
"""

from mumu_tracks.benchmarks.variant import Variant
from mumu_tracks.context import ModelInfo
from mumu_tracks.datasets.loading import SAMPLES
from mumu_tracks.environment import MmluProEnvironment, Task
from mumu_tracks.grading.report import load_results, write_report
from mumu_tracks.grading.results import Result
from mumu_tracks.grading.scoring import score_all, score_answers
from mumu_tracks.messages import Generation, Prompt, Reply, RequestFailed, ToolCall
from mumu_tracks.models import Model
from mumu_tracks.models.answerer import AnswererModel
from mumu_tracks.models.endpoint import EndpointModel
from mumu_tracks.models.local import TransformersModel
from mumu_tracks.runs.running import run_track

__all__ = [
    "SAMPLES",
    "AnswererModel",
    "EndpointModel",
    "Generation",
    "MmluProEnvironment",
    "Model",
    "ModelInfo",
    "Prompt",
    "Reply",
    "RequestFailed",
    "Result",
    "Task",
    "ToolCall",
    "TransformersModel",
    "Variant",
    "load_results",
    "run_track",
    "score_all",
    "score_answers",
    "write_report",
]
