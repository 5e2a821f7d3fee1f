"""The model, data and settings that a run or a result records."""

import re
from typing import Any

import msgspec

from mumu_scoring.common.textfiles import convert, convert_stored
from mumu_tracks.benchmarks.variant import Variant
from mumu_tracks.messages import Generation

FORMAT_VERSION = 1
RUN_FILE = "run.json"
RESULT_FILE = "result.json"
EVALUATOR_FOLDER = "output"
"""MMMU-Pro's evaluate.py reads ./output, and rewrites the files there."""


class ModelInfo(msgspec.Struct, frozen=True):
    name: str
    backend: str | None = None
    """"endpoint", "transformers" or "baseline". None for a file that another program wrote."""
    details: dict[str, Any] = {}
    """Whatever else can change an answer. It never holds a key."""


class DataInfo(msgspec.Struct, frozen=True, kw_only=True):
    source: str
    revision: str | None
    sha256: str
    questions: int


class Context(msgspec.Struct, frozen=True, kw_only=True):
    track: str
    variant: Variant
    model: ModelInfo
    data: DataInfo | None = None
    generation: Generation | None = None
    mumu_version: str | None = None
    """The version that asked the questions."""


def as_sent(context: Context) -> Context:
    """The context with the generation settings that are left once an endpoint's requests are edited."""
    if context.generation is None:
        return context
    details = context.model.details
    sent = msgspec.structs.asdict(context.generation) | details.get("extra_body", {})
    sent |= dict.fromkeys(details.get("drop_params", ()))
    sent["max_tokens"] = sent.get("max_completion_tokens") or sent["max_tokens"]
    return msgspec.structs.replace(context, generation=convert(sent, Generation, "--extra-body"))


def short_name(model: str) -> str:
    """A model's name as part of a file name, without its owner or its folder."""
    last = re.split(r"[/\\]", model.rstrip("/\\"))[-1]
    return re.sub(r"[^\w.+-]+", "-", last).strip(".-")[:60] or "model"


def context_values(context: Context) -> dict[str, Any]:
    """The content of a run's run.json."""
    return {"format_version": FORMAT_VERSION, **msgspec.to_builtins(context)}


def parse_context(values: object, where: object) -> Context:
    # The first release stored the settings as asked.
    return as_sent(convert_stored(values, Context, FORMAT_VERSION, where))
