"""MMLU-Pro's tool protocol as a one-turn environment: a task goes in, a reward comes out."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mumu_scoring.common.errors import MumuError
from mumu_tracks.benchmarks.mmlu_pro import ANSWER_TOOL, MmluPro
from mumu_tracks.benchmarks.thinking import without_thinking
from mumu_tracks.benchmarks.variant import Variant
from mumu_tracks.datasets.loading import load_data
from mumu_tracks.messages import Reply, ToolCall


@dataclass(frozen=True)
class Task:
    """All that a policy may see. It does not hold the right answer."""

    id: str
    category: str
    prompt: str
    tools: list[dict[str, Any]]


class MmluProEnvironment:
    """Iterate over it for the tasks. `data`, `revision` and `split` are as for a run."""

    def __init__(
        self, data: str | Path | None = None, *, revision: str | None = None, split: str | None = None
    ) -> None:
        self._track = MmluPro()
        self._questions = load_data(
            self._track, data, self._track.checked(Variant(split=split)), revision
        ).questions

    def __len__(self) -> int:
        return len(self._questions)

    def __iter__(self) -> Iterator[Task]:
        for question in self._questions.values():
            prompt = self._track.prompt(question, self._track.defaults, None, ())
            yield Task(question.id, question.groups["subject"], prompt.text, [copy.deepcopy(ANSWER_TOOL)])

    def reward(self, task: Task, answer: str | Reply) -> float:
        """1.0 or 0.0, for the argument of the `answer` tool or for a model's whole reply."""
        if task.id not in self._questions:
            raise MumuError(f'The task "{task.id}" is not one of this environment\'s.')
        reply = (
            Reply(tool_calls=(ToolCall("answer", {"answer": answer}),)) if isinstance(answer, str) else answer
        )
        return self._track.read(
            self._questions[task.id], self._track.defaults, {None: without_thinking(reply)}
        ).score
