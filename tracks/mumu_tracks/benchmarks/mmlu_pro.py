"""MMLU-Pro (Wang et al. 2024). The five-shot prompt and its extraction rules: TIGER-AI-Lab/MMLU-Pro."""

import dataclasses
import json
import re
import string
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import msgspec

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import convert
from mumu_tracks.benchmarks.strict import read_strictly
from mumu_tracks.benchmarks.track import (
    REASONING_TOKENS,
    SHORT_REPLY_TOKENS,
    Question,
    Reading,
    Shift,
    Track,
    id_text,
    parse_letter,
    parse_options,
)
from mumu_tracks.benchmarks.variant import PROTOCOLS, Variant
from mumu_tracks.files.records import QaRecord
from mumu_tracks.messages import Prompt, Reply

SHOTS = 5
EXAMPLE_SPLIT = "validation"
ANSWER_TOOL = {
    "type": "function",
    "function": {
        "name": "answer",
        "description": "Give your final answer to the question.",
        "parameters": {
            "type": "object",
            "properties": {"answer": {"type": "string", "description": "One letter, from A to J."}},
            "required": ["answer"],
        },
    },
}
_CALL_THE_TOOL = (
    "Call the `answer` tool with the letter of the right option. "
    "If you cannot call tools, reply with the letter alone."
)
_GIVE_THE_LETTER = "Answer with the option's letter from the given choices directly."
_FIVE_SHOT_HEADING = (
    "The following are multiple choice questions (with answers) about {category}. Think step by step and "
    'then finish your answer with "the answer is (X)" where X is the correct letter choice.\n\n\n\n'
)
_THINK = "Answer: Let's think step by step."


class _Row(msgspec.Struct):
    question_id: int | float | str
    options: str | list[Any]
    answer: str
    question: str = ""
    category: str = "unknown"


class MmluPro(Track):
    name = "mmlu-pro"
    title = "MMLU-Pro"
    hub_names: ClassVar = {"TIGER-Lab/MMLU-Pro": "hf"}
    splits: ClassVar = {"test": 12032, EXAMPLE_SPLIT: 70}
    defaults = Variant(protocol="tool", tools=True)

    def question(self, record: QaRecord) -> Question:
        row = convert(record.values, _Row, record.where)
        options = tuple(option for option in parse_options(row.options, record.where) if option != "N/A")
        answer, groups = parse_letter(row.answer, record.where), {"subject": row.category}
        return Question(id_text(row.question_id), row.question, options, (answer,), groups, record)

    def prompt(
        self, question: Question, variant: Variant, shift: Shift, examples: Sequence[Question]
    ) -> Prompt:
        if not question.text:
            raise MumuError(f"{question.record.where} has no `question`.")
        if variant.protocol == "cot":
            return Prompt((_five_shot_text(question, examples),), stop=("Question:",))
        if variant.tools:
            return Prompt((_block(question) + _CALL_THE_TOOL,), tools=(ANSWER_TOOL,))
        return Prompt((_block(question) + _GIVE_THE_LETTER,))

    def read(
        self, question: Question, variant: Variant, replies: Mapping[Shift, Reply], strict: bool = False
    ) -> Reading:
        reply = replies[None]
        if strict:
            letter = read_strictly(_tool_answer(reply), question.options_by_letter)
        else:
            letter = (
                read_reasoned_letter(reply.text) if variant.protocol == "cot" else read_tool_letter(reply)
            )
        return Reading(letter, float((letter,) == question.answer))

    def max_tokens(self, variant: Variant) -> int:
        return REASONING_TOKENS if variant.protocol == "cot" else SHORT_REPLY_TOKENS

    def stored_fields(self, variant: Variant) -> dict[str, Any]:
        return {"protocol": variant.protocol}

    def file_name(self, model: str, variant: Variant) -> str:
        return f"{model}_mmlu-pro_{variant.protocol}.jsonl"

    def identify(self, file_stem: str, records: Sequence[QaRecord]) -> tuple[str, Variant]:
        named = re.match(r"(.+)_mmlu-pro_(tool|cot)", file_stem)
        model = named[1] if named else re.sub(r"^model_outputs_|_\d-?shots.*", "", file_stem)
        protocol = records[0].values.get("protocol")
        for record in records:
            if record.values.get("protocol") != protocol or protocol not in (*PROTOCOLS, None):
                raise MumuError(
                    f'{record.where}: `protocol` must be "tool" or "cot", and the same throughout.'
                )
        if protocol is None and any(record.values.get("tool_calls") for record in records):
            protocol = "tool"
        return model, Variant(protocol=protocol or (named[2] if named else None))


def _block(question: Question) -> str:
    return f"Question:\n{question.text}\nOptions:\n{question.listed_options('.')}\n"


def _five_shot_text(question: Question, examples: Sequence[Question]) -> str:
    category = question.groups["subject"]
    shots = [example for example in examples if example.groups["subject"] == category][:SHOTS]
    if len(shots) < SHOTS:
        raise MumuError(
            f'The cot protocol needs {SHOTS} {EXAMPLE_SPLIT} rows about "{category}", and the data has '
            f"{len(shots)}. Keep the benchmark's {EXAMPLE_SPLIT} file beside its test file."
        )
    text = _FIVE_SHOT_HEADING.format(category=category)
    # A validation question is one of the five examples, and must not be shown its own answer.
    for shot in (shot for shot in shots if shot.record.where != question.record.where):
        if not isinstance(reasoning := shot.record.values.get("cot_content"), str) or not reasoning:
            raise MumuError(f"{shot.record.where} has no `cot_content`, so it cannot be an example.")
        text += _block(shot) + reasoning.replace("A: Let's think step by step.", _THINK) + "\n\n"
    return text + _block(question) + _THINK


def read_reasoned_letter(reply: str) -> str | None:
    if found := re.search(r"answer is \(?([A-J])", reply):
        return found[1]
    # The benchmark takes the last `Answer: X` that starts on the first line that has one.
    if labelled := list(re.finditer(r"[aA]nswer:(?=\s*([A-J]))", reply)):
        line_end = (reply + "\n").index("\n", labelled[0].start())
        return [found[1] for found in labelled if found.start() < line_end][-1]
    alone = re.findall(r"\b[A-J]\b", reply)
    return alone[-1] if alone else None


def read_tool_letter(reply: Reply) -> str | None:
    """The letter in the first call of `answer`, or else a reply that is a bare letter."""
    # Small models such as SmolVLM put "Answer:" before the letter, whatever the prompt says.
    text = _tool_answer(dataclasses.replace(reply, text=reply.text.lstrip().removeprefix("Answer:")))
    letter = "".join(character for character in text if not _is_space_or_punctuation(character))
    return letter if re.fullmatch("[A-J]", letter) else None


def _tool_answer(reply: Reply) -> str:
    calls = [call for call in reply.tool_calls if call.name == "answer"]
    return _only_argument(calls[0].arguments) if calls else reply.text


def _only_argument(arguments: Any) -> str:
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return arguments
    if isinstance(arguments, dict):
        values = list(arguments.values())
        arguments = values[0] if len(values) == 1 else arguments.get("answer")
    return arguments if isinstance(arguments, str) else ""


def _is_space_or_punctuation(character: str) -> bool:
    return character.isspace() or character in string.punctuation or unicodedata.category(character)[0] == "P"
