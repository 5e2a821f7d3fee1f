"""Any object that answers in text, such as a run of the baseline."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from mumu_scoring.common.errors import MumuError
from mumu_tracks.benchmarks.track import SHORT_REPLY_TOKENS
from mumu_tracks.context import ModelInfo
from mumu_tracks.messages import Generation, Prompt, Reply
from mumu_tracks.models.local import cut_at_stop

if TYPE_CHECKING:
    from PIL import Image


class Answerer(Protocol):
    def answer(self, parts: "Sequence[str | Image.Image]", max_new_tokens: int) -> str: ...


class AnswererModel:
    """`load` is called at the first question, so a run that is refused or finished loads nothing."""

    workers = 1
    calls_tools = False

    def __init__(self, info: ModelInfo, load: Callable[[], Answerer]) -> None:
        self.info = info
        self._load = functools.cache(load)

    def ask(self, prompt: Prompt, generation: Generation) -> Reply:
        if generation.temperature:
            raise MumuError(f"{self.info.name} always decodes greedily. Leave --temperature out.")
        parts = [part if isinstance(part, str) else part.image() for part in prompt.parts]
        text = self._load().answer(parts, generation.max_tokens or SHORT_REPLY_TOKENS)
        return Reply(cut_at_stop(text, prompt))
