"""A stored answer is the question's row without its images, plus the reply."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import convert
from mumu_tracks.benchmarks.track import Question, Shift, id_text
from mumu_tracks.files.pictures import is_image_column
from mumu_tracks.files.records import QaRecord
from mumu_tracks.messages import CUT_OFF_ENDS, FAILED_ENDS, Reply, ToolCall

REPLY_FIELDS = ("response", "generated_text", "model_outputs")
# A result file can serve as data. What it says of the earlier model must not pass into the new answers.
_EARLIER_RESULTS = {
    *REPLY_FIELDS,
    "tool_calls",
    "truncated",
    "finish_reason",
    "shift",
    "pred",
    "pred_indexs",
    "if_right",
}

AnswerKey = tuple[str, Shift]


@dataclass(frozen=True)
class StoredAnswer:
    id: str
    shift: Shift
    reply: Reply | None
    """None if the request failed."""
    record: QaRecord


class _Extras(msgspec.Struct):
    tool_calls: tuple[ToolCall, ...] | None = None
    truncated: bool | None = None
    shift: int | float | None = None
    finish_reason: Any = None


def answer_values(question: Question, shift: Shift, outcome: Reply | Exception) -> dict[str, Any]:
    values = {
        name: value
        for name, value in question.record.values.items()
        if not is_image_column(name) and name not in _EARLIER_RESULTS
    }
    if shift is not None:
        values["shift"] = shift
    if isinstance(outcome, Exception):
        return values | {"response": {"error": str(outcome)}}
    extras = {"tool_calls": msgspec.to_builtins(outcome.tool_calls), "truncated": outcome.truncated}
    return values | {"response": outcome.text} | {name: value for name, value in extras.items() if value}


def parse_answer(record: QaRecord, reply_fields: Sequence[str] = REPLY_FIELDS) -> StoredAnswer:
    values = record.values
    found_id = values.get("question_id", values.get("id"))
    if not isinstance(found_id, str | int | float):
        raise MumuError(f"{record.where} has no `id` or `question_id`.")
    extras = convert(values, _Extras, record.where)
    present = [values[field] for field in reply_fields if field in values]
    if not present and not extras.tool_calls:
        raise MumuError(f"{record.where} has no `{reply_fields[0]}`, the field for the model's reply.")
    text = next((value for value in present if value is not None), "" if extras.tool_calls else None)
    if not isinstance(text, str | dict | None):
        raise MumuError(f"{record.where}: the reply must be text, or an object for a failed request.")
    if extras.shift is not None and extras.shift not in range(26):
        raise MumuError(f"{record.where}: `shift` must be a whole number from 0 to 25.")
    ending, reply = str(extras.finish_reason).lower(), None
    if isinstance(text, str) and ending not in FAILED_ENDS:
        reply = Reply(text, extras.tool_calls or (), bool(extras.truncated) or ending in CUT_OFF_ENDS)
    return StoredAnswer(id_text(found_id), None if extras.shift is None else int(extras.shift), reply, record)


def latest_answers(answers: Iterable[StoredAnswer]) -> dict[AnswerKey, StoredAnswer]:
    """A later answer replaces a failed request. Any other repeat is refused: either could be meant."""
    latest: dict[AnswerKey, StoredAnswer] = {}
    for answer in answers:
        earlier = latest.get((answer.id, answer.shift))
        if earlier and earlier.reply:
            raise MumuError(
                f'{answer.record.where} repeats the id "{answer.id}" of {earlier.record.where}. '
                "Keep one answer for each question, and each run in a file of its own."
            )
        latest[answer.id, answer.shift] = answer
    return latest
