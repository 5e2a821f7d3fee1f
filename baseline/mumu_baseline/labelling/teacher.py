"""What labelling needs of a teacher."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec

from mumu_scoring.rules import Rules
from mumu_scoring.split import Category, ModelLabels

Task = Literal["boxes", "tags", "caption"]
MIN_SCORE = 0.1


@dataclass(frozen=True)
class Wanted:
    """What the teachers are asked for."""

    rules: Rules
    categories: Sequence[Category]
    only: bool
    """Whether no other category is looked for."""
    min_score: float

    @property
    def tags(self) -> list[str]:
        return [":".join(tag) for tag in self.rules.tag_labels]

    @property
    def stored_score(self) -> float:
        """Boxes are cached from this confidence up, so that a higher `min_score` needs no new labelling."""
        return min(self.min_score, MIN_SCORE)


class Question(msgspec.Struct, frozen=True):
    key: str
    """The same for every copy of the photo."""
    path: str
    size: tuple[int, int]
    """The width and height that boxes refer to."""
    tasks: tuple[Task, ...]


class Teacher(ABC):
    """It loads its weights at the first question, so that work which is done already loads nothing."""

    name: str
    """As the labels record it: without a path of this machine."""
    digest: str
    """Changes whenever its answers may."""
    round_size: int
    """How many photos one process asks it about at once."""
    tags: Sequence[str] = ()
    """The `namespace:label` of each tag that it can judge."""
    trained_on: Sequence[str] = ()
    """The digests of the splits that it is known to have learned."""

    @abstractmethod
    def answers(self, questions: Sequence[Question]) -> Iterator[tuple[Question, ModelLabels | Exception]]:
        """Each question with its labels, or why this one photo gets none."""

    def unload(self) -> None:  # noqa: B027 (most have nothing to free)
        """Make room for the next teacher."""
