"""The ways to reach a model."""

from typing import Protocol

from mumu_tracks.context import ModelInfo
from mumu_tracks.messages import Generation, Prompt, Reply


class Model(Protocol):
    """What a run needs of a model."""

    info: ModelInfo
    workers: int
    """How many questions it can be asked at once."""
    calls_tools: bool

    def ask(self, prompt: Prompt, generation: Generation) -> Reply:
        """Raise RequestFailed to give up on this question, or MumuError to stop the run."""
