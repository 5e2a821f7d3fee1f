"""What a benchmark has to define: how its rows read, how it asks and how it grades."""

import ast
import json
import re
import string
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec

from mumu_scoring.common.errors import MumuError
from mumu_tracks.benchmarks.variant import Variant
from mumu_tracks.files.pictures import Picture
from mumu_tracks.files.records import QaRecord
from mumu_tracks.messages import Prompt, Reply

SHORT_REPLY_TOKENS = 256
REASONING_TOKENS = 2048
SAMPLE_MARK = "mumu-sample"
"""Begins the `id`, or for MMLU-Pro the `src`, of every sample question."""

Shift = int | None
"""How far a question's options were rotated for ShiftCheck. None if the question is asked once."""


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    options: tuple[str, ...]
    answer: tuple[str, ...]
    """The right letters, or the right text for each sub-question. Empty if it is not known."""
    groups: Mapping[str, str]
    """The subject, and whatever else the results are broken down by."""
    record: QaRecord
    sub_questions: tuple[str, ...] = ()

    @property
    def letters(self) -> str:
        return string.ascii_uppercase[: len(self.options)]

    @property
    def options_by_letter(self) -> dict[str, str]:
        return dict(zip(self.letters, self.options, strict=True))

    @property
    def is_sample(self) -> bool:
        return self.id.startswith(SAMPLE_MARK) or self.record.values.get("src") == SAMPLE_MARK

    def listed_options(self, after_letter: str) -> str:
        pairs = zip(self.letters, self.options, strict=True)
        return "\n".join(f"{letter}{after_letter} {option}" for letter, option in pairs)

    def picture(self, column: str) -> Picture:
        return Picture(self.record.values.get(column), self.record.folder, f"{self.record.where}: {column}")


@dataclass(frozen=True)
class Reading:
    """What was read from the replies to one question, and the share of the question that it gets right."""

    prediction: str | None
    score: float


class Track(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    hub_names: ClassVar[Mapping[str, str]]
    """The benchmark's data sets, each with its hub. The first is the default."""
    splits: ClassVar[Mapping[str, int]]
    """The published splits that have answers, each with its number of questions. The first is the default."""
    defaults: ClassVar[Variant]
    """Holds a value for each field that this track takes."""

    @abstractmethod
    def question(self, record: QaRecord) -> Question:
        """Parse a row of the data, or a stored answer that carries its row."""

    @abstractmethod
    def prompt(
        self, question: Question, variant: Variant, shift: Shift, examples: Sequence[Question]
    ) -> Prompt: ...

    @abstractmethod
    def read(
        self, question: Question, variant: Variant, replies: Mapping[Shift, Reply], strict: bool = False
    ) -> Reading:
        """By the benchmark's own rules, or by the strict ones. The replies hold no thinking."""

    @abstractmethod
    def file_name(self, model: str, variant: Variant) -> str:
        """The name of the file that holds a run's answers."""

    @abstractmethod
    def identify(self, file_stem: str, records: Sequence[QaRecord]) -> tuple[str, Variant]:
        """The model and the variant, as far as a file of answers shows them."""

    def split(self, variant: Variant) -> str:
        return variant.split or next(iter(self.splits))

    def shifts(self, question: Question, variant: Variant) -> Sequence[Shift]:
        return (None,)

    def stored_fields(self, variant: Variant) -> dict[str, Any]:
        """What each stored answer must say of the variant, so that it is graded right under any name."""
        return {}

    def possible_guesses(self, question: Question) -> Sequence[str]:
        """Every well-formed answer. A guess is one of them, and the chance level follows from them."""
        return question.letters

    def max_tokens(self, variant: Variant) -> int:
        return REASONING_TOKENS

    def checked(self, variant: Variant) -> Variant:
        """Spell a variant out, and refuse what belongs to another track."""
        for field in variant.given().keys() - self.defaults.given().keys() - {"split"}:
            flag = "no-tools" if field == "tools" else field.replace("_", "-")
            raise MumuError(f"--{flag} does not apply to {self.title}. Leave it out.")
        names = {split_word(name): name for name in self.splits}
        if (split := names.get(split_word(self.split(variant)))) is None:
            raise MumuError(
                f'{self.title} has no split "{variant.split}". Choose from: {", ".join(self.splits)}.'
            )
        return msgspec.structs.replace(
            variant.spelled_out(), split=None if split == self.split(Variant()) else split
        )


def split_word(name: str) -> str:
    return "val" if name.lower() == "validation" else name.lower()


def id_text(value: object) -> str:
    """An id as text. Data frames turn 70 into 70.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def parse_options(value: str | list[Any] | None, where: str) -> tuple[str, ...]:
    """Options from a list, or from a Python or JSON list inside a string."""
    options: object = value
    if isinstance(value, str):
        # JSON first: Python would read its escaped surrogate pairs as two halves.
        for parse in (json.loads, ast.literal_eval):
            try:
                options = parse(value.strip())
                break
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if not isinstance(options, list | tuple) or not 1 <= len(options) <= len(string.ascii_uppercase):
        raise MumuError(f"{where}: `options` must be a list of 1 to 26 entries, such as ['red', 'blue'].")
    return tuple(map(str, options))


def parse_letter(value: str, where: str) -> str:
    """The right answer's letter. It may lie past the options, as in one published MMMU-Pro row."""
    if not re.fullmatch("[A-Z]", letter := value.strip().upper()):
        raise MumuError(f"{where}: `answer` must be the letter of the right option.")
    return letter
