"""MMMU-Pro (Yue et al. 2024). Prompts and extraction rules: MMMU-Benchmark/MMMU, mmmu-pro/."""

import re
import statistics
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
from mumu_tracks.benchmarks.variant import SETTINGS, Variant, setting_named
from mumu_tracks.files.pictures import Picture
from mumu_tracks.files.records import QaRecord
from mumu_tracks.messages import Prompt, Reply

_DIRECT = "Answer with the option letter from the given choices directly."
_FORMAT = (
    "The last line of your response should be of the following format: 'Answer: $LETTER' (without quotes) "
    "where LETTER is one of options."
)
_THINK = f"{_FORMAT} Think step by step before answering."
_STANDARD_INSTRUCTIONS = {
    "direct": _DIRECT,
    "cot": f"Answer the preceding multiple choice question. {_THINK}",
}
_VISION_INSTRUCTIONS = {
    "direct": f"{_DIRECT} {_FORMAT}",
    "cot": f"Write out the multiple-choice question in the image and then solve it. {_THINK}",
}
_IMAGE_TOKEN = re.compile(r"<image\s+(\d+)>")
_FILE_NAME = re.compile(r"(?P<model>.+)_(?P<setting>standard.*?|vision)_(?P<mode>cot|direct)(?![a-z])", re.I)
_WORDS_FOR_A_TEXT_MATCH = 6
_MAX_OPTIONS_IN_STANDARD4 = 5


class _Row(msgspec.Struct):
    id: str | int | float
    options: str | list[Any]
    answer: str
    question: str | None = None
    subject: str | None = None
    topic_difficulty: str | None = None


class MmmuPro(Track):
    name = "mmmu-pro"
    title = "MMMU-Pro"
    hub_names: ClassVar = {"MMMU/MMMU_Pro": "hf"}
    splits: ClassVar = {"test": 1730}
    defaults = Variant(setting=SETTINGS["standard10"], mode="direct")

    def question(self, record: QaRecord) -> Question:
        row = convert(record.values, _Row, record.where)
        groups = {"subject": row.subject or "unknown"}
        if row.topic_difficulty:
            groups["difficulty"] = row.topic_difficulty
        options, answer = parse_options(row.options, record.where), parse_letter(row.answer, record.where)
        return Question(id_text(row.id), row.question or "", options, (answer,), groups, record)

    def prompt(
        self, question: Question, variant: Variant, shift: Shift, examples: Sequence[Question]
    ) -> Prompt:
        vision = variant.setting == "vision"
        if ("image" not in question.record.values) if vision else not question.text:
            raise MumuError(
                f"{question.record.where} has no `{'image' if vision else 'question'}`, so it is not data "
                f'of the setting "{variant.setting}". Change --setting or --data.'
            )
        if vision:
            return Prompt((_VISION_INSTRUCTIONS[str(variant.mode)], question.picture("image")))
        text = f"{question.text}\n{question.listed_options('.')}\n{_STANDARD_INSTRUCTIONS[str(variant.mode)]}"
        parts: list[str | Picture] = [
            question.picture(f"image_{int(piece)}") if position % 2 else piece
            for position, piece in enumerate(_IMAGE_TOKEN.split(text))
        ]
        return Prompt(tuple(part for part in parts if part))

    def read(
        self, question: Question, variant: Variant, replies: Mapping[Shift, Reply], strict: bool = False
    ) -> Reading:
        letter = (read_strictly if strict else read_letter)(replies[None].text, question.options_by_letter)
        return Reading(letter, float((letter,) == question.answer))

    def max_tokens(self, variant: Variant) -> int:
        return REASONING_TOKENS if variant.mode == "cot" else SHORT_REPLY_TOKENS

    def file_name(self, model: str, variant: Variant) -> str:
        return f"{model}_{variant.setting}_{variant.mode}.jsonl"

    def identify(self, file_stem: str, records: Sequence[QaRecord]) -> tuple[str, Variant]:
        if not (found := _FILE_NAME.match(file_stem)):
            return file_stem, Variant()
        setting = setting_named(found["setting"])
        if setting is None and all("options" in record.values for record in records):
            setting = standard_setting([parse_options(r.values["options"], r.where) for r in records])
        return found["model"], Variant(setting=setting, mode=found["mode"].lower())


def standard_setting(option_lists: Sequence[Sequence[str]]) -> str:
    """Tell the two standard settings apart. Neither has the same number of options throughout."""
    few = statistics.median(map(len, option_lists)) <= _MAX_OPTIONS_IN_STANDARD4
    return SETTINGS["standard4" if few else "standard10"]


def evaluator_file_name(model: str, variant: Variant) -> str:
    """The benchmark's evaluate.py passes over the names that its own scripts give to standard runs."""
    return f"{model}_{str(variant.setting).split()[0]}_{variant.mode}.jsonl"


def read_letter(reply: str, options: Mapping[str, str]) -> str | None:
    """The letter that the benchmark's rules find in a reply. None where its harness would guess."""
    _, marker, conclusion = reply.rpartition("Answer:")
    if marker and len(named := [letter for letter in options if letter in conclusion]) == 1:
        return named[0]

    # One mark after the other, as the benchmark does it: stripping them as a set takes off more.
    for mark in ",.!?;:'":
        reply = reply.strip(mark)
    reply = f" {reply} "
    for sought, ranked_by in (("({})", "({})"), ("{} ", " {} "), ("{}.", " {} ")):
        if named := [letter for letter in options if sought.format(letter) in reply]:
            return max(named, key=lambda letter: reply.rfind(ranked_by.format(letter)))

    if len(reply.split()) < _WORDS_FOR_A_TEXT_MATCH:
        return None
    places = {letter: reply.lower().rfind(text.lower()) for letter, text in options.items()}
    last = max(places, key=places.__getitem__)
    return last if places[last] >= 0 else None
