"""Result files in the format of flageval-baai/CMMU, where `answer` is the model's reply.

Their ids end in `-k` for rotation k of a single-choice question and for sub-question k of a blank.
"""

import dataclasses
import re
import string
from collections.abc import Iterable, Mapping

from mumu_scoring.common.errors import MumuError
from mumu_tracks.benchmarks.cmmu import BLANKS, SINGLE, TYPES
from mumu_tracks.benchmarks.track import Question
from mumu_tracks.files.records import QaRecord
from mumu_tracks.grading.stored import StoredAnswer
from mumu_tracks.messages import Reply

_USUAL_OPTIONS = ("",) * 4


def is_original(record: QaRecord) -> bool:
    return "question_id" in record.values and not {"id", "response"} & record.values.keys()


def question_without_key(answer: StoredAnswer) -> Question:
    """The question without its right answer, rebuilt from the reply's record."""
    values = answer.record.values
    if values.get("type") not in TYPES:
        raise MumuError(f"{answer.record.where} has neither a `type` nor a right answer. Pass --data.")
    options: list[str] = []
    for line in str(values.get("prompt", "")).split("\n"):
        if line.startswith("A. "):
            options = []
        if line.startswith(f"{string.ascii_uppercase[len(options) % 26]}. "):
            options.append(line[3:])
    groups = {"subject": answer.id.partition("_")[0], "type": values["type"]}
    shown = () if values["type"] == BLANKS else tuple(options[:26]) or _USUAL_OPTIONS
    return Question(answer.id, "", shown, (), groups, answer.record)


def regroup(answers: Iterable[StoredAnswer], key: Mapping[str, Question]) -> list[StoredAnswer]:
    """Give each reply its question's own id, and join the replies to the sub-questions of a blank."""
    regrouped = []
    by_blank: dict[str, dict[int, StoredAnswer]] = {}
    for answer in answers:
        numbered = re.fullmatch(r"(.+)-(\d{1,3})", answer.id)
        question = key.get(numbered[1]) if numbered and answer.id not in key else None
        if numbered and question and question.groups["type"] == SINGLE:
            regrouped.append(dataclasses.replace(answer, id=question.id, shift=int(numbered[2])))
        elif numbered and question and int(numbered[2]) < len(question.sub_questions):
            by_blank.setdefault(question.id, {})[int(numbered[2]) + 1] = answer
        else:
            regrouped.append(answer)
    for question_id, parts in by_blank.items():
        lines = [f"答案({number}): {part.reply.text}" for number, part in parts.items() if part.reply]
        joined = (
            Reply("\n".join(lines), truncated=any(p.reply.truncated for p in parts.values() if p.reply))
            if len(lines) == len(parts)
            else None
        )
        regrouped.append(dataclasses.replace(parts[min(parts)], id=question_id, reply=joined))
    return regrouped
