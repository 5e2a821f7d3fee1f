"""CMMU (He et al. 2024), with modelscope/evalscope's prompts and flageval-baai/CMMU's ShiftCheck."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import msgspec

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import convert
from mumu_tracks.benchmarks.cmmu_blanks import read_blanks, share_right
from mumu_tracks.benchmarks.cmmu_choices import read_choices
from mumu_tracks.benchmarks.strict import read_strictly
from mumu_tracks.benchmarks.track import Question, Reading, Shift, Track, id_text, parse_options
from mumu_tracks.benchmarks.variant import Variant
from mumu_tracks.files.records import QaRecord
from mumu_tracks.messages import Prompt, Reply

SINGLE, MULTIPLE, BLANKS = TYPES = ("multiple-choice", "multiple-response", "fill-in-the-blank")
SUBJECTS = ("biology", "chemistry", "geography", "history", "math", "physics", "politics")

_CHOICES = "请在回答前进行一步步思考。\n\n问题：{question}\n选项：\n{choices}\n"
_TEMPLATES = {
    SINGLE: "回答下面的单项选择题，请选出其中的正确答案。你的回答的最后一行应该是这样的格式："
    '"答案：[LETTER]"（不带引号），其中 [LETTER] 是 {letters} 中的一个。' + _CHOICES,
    MULTIPLE: "回答下面的多项选择题，请选出其中的所有正确答案。你的回答的最后一行应该是这样的格式："
    '"答案：[LETTERS]"（不带引号），其中 [LETTERS] 是 {letters} 中的一个或多个。' + _CHOICES,
    BLANKS: "逐步解决以下填空问题。这包括多个问题，"
    '按照"问题(1): $QUESTION_1 问题(2): $QUESTION_2 问题(3): $QUESTION_3..."的格式（不含引号）'
    "$QUESTION-X（X指一个数字）代表一个具体的问题\n\n{question}\n\n"
    '记住在最后单独一行写上你的答案，格式为"答案(X): [ANSWER_X]"（不含引号），'
    "其中[ANSWER_X]是对应X号问题(QUESTION-X)的答案。\n",
}


class _Row(msgspec.Struct):
    id: str | int | float
    type: str
    answer: str | list[str | int | float]
    question_info: str = ""
    options: str | list[Any] | None = None
    sub_questions: list[str] | None = None
    subject: str | None = None
    grade_band: str | None = None
    difficulty: str | None = None


class Cmmu(Track):
    name = "cmmu"
    title = "CMMU"
    hub_names: ClassVar = {"evalscope/CMMU": "modelscope", "BAAI/CMMU": "hf"}
    splits: ClassVar = {"val": 1800}
    defaults = Variant(shift_check=False)

    def question(self, record: QaRecord) -> Question:
        row = convert(record.values, _Row, record.where)
        if row.type not in TYPES:
            raise MumuError(f"{record.where}: `type` must be one of {', '.join(TYPES)}.")
        named = {
            "subject": row.subject,
            "type": row.type,
            "grade": row.grade_band,
            "difficulty": row.difficulty,
        }
        groups = {group: name or "unknown" for group, name in named.items()}
        answer = (row.answer,) if isinstance(row.answer, str) else tuple(map(str, row.answer))
        options: tuple[str, ...] = ()
        if row.type != BLANKS:
            options = parse_options(row.options, record.where)
            answer = tuple(sorted(set(re.findall("[A-Z]", "".join(answer).upper()))))
        sub_questions = tuple(row.sub_questions or ())
        return Question(id_text(row.id), row.question_info, options, answer, groups, record, sub_questions)

    def shifts(self, question: Question, variant: Variant) -> Sequence[Shift]:
        rotates = variant.shift_check and question.groups["type"] == SINGLE
        return range(len(question.options)) if rotates else (None,)

    def prompt(
        self, question: Question, variant: Variant, shift: Shift, examples: Sequence[Question]
    ) -> Prompt:
        if not question.text and not question.sub_questions:
            raise MumuError(f"{question.record.where} has no `question_info`.")
        text = _TEMPLATES[question.groups["type"]].format(
            question=full_text(question),
            letters=",".join(question.letters),
            choices=_rotated(question, shift).listed_options(")"),
        )
        columns = [column for column in ("image", "images") if question.record.values.get(column)]
        return Prompt((text, *map(question.picture, columns[:1])))

    def read(
        self, question: Question, variant: Variant, replies: Mapping[Shift, Reply], strict: bool = False
    ) -> Reading:
        if question.groups["type"] == BLANKS:
            given = read_blanks(replies[None].text, len(question.sub_questions))
            shown = " | ".join(f"({number}) {text}" for number, text in sorted(given.items()))
            return Reading(shown or None, share_right(given, question.answer))
        chosen = [
            _chosen_letters(question, shift, replies[shift].text, strict)
            for shift in self.shifts(question, variant)
        ]
        if None in chosen:
            return Reading(None, 0.0)
        return Reading(" ".join(map(str, chosen)), float(set(chosen) == {"".join(question.answer)}))

    def possible_guesses(self, question: Question) -> Sequence[str]:
        if question.groups["type"] != MULTIPLE:
            return question.letters
        sizes = range(1, len(question.letters) + 1)
        return ["".join(some) for size in sizes for some in itertools.combinations(question.letters, size)]

    def file_name(self, model: str, variant: Variant) -> str:
        return f"{model}_cmmu{'_shiftcheck' if variant.shift_check else ''}.jsonl"

    def identify(self, file_stem: str, records: Sequence[QaRecord]) -> tuple[str, Variant]:
        shifted = "_cmmu_shiftcheck" in file_stem or any(r.values.get("shift") is not None for r in records)
        return re.sub(r"_cmmu.*|_results.*", "", file_stem), Variant(shift_check=shifted or None)


def full_text(question: Question) -> str:
    """The question, and for blanks its sub-questions. As in evalscope, the first follows without a break."""
    if question.groups["type"] != BLANKS:
        return question.text
    numbered = enumerate(question.sub_questions, start=1)
    return question.text + "\n".join(f"问题 ({number}): {text}" for number, text in numbered)


def _rotated(question: Question, shift: Shift) -> Question:
    """A shift of 1 shows the options ABCD as DABC."""
    cut = len(question.options) - (shift or 0)
    return dataclasses.replace(question, options=question.options[cut:] + question.options[:cut])


def _chosen_letters(question: Question, shift: Shift, reply: str, strict: bool) -> str | None:
    """The letters that a reply chooses, turned back into those of the options' own order."""
    letters = question.letters
    shown, single = _rotated(question, shift).options_by_letter, question.groups["type"] == SINGLE
    chosen = (read_strictly if strict else read_choices)(reply, shown, single=single) or ""
    return "".join(sorted(letters[letters.index(letter) - (shift or 0)] for letter in chosen)) or None
