"""The samples that EleutherAI's lm-evaluation-harness writes with --log_samples."""

import dataclasses

from mumu_scoring.common.errors import MumuError
from mumu_tracks.files.records import RecordFile


def is_sample_log(file: RecordFile) -> bool:
    return bool(file.records) and all(record.values.keys() >= {"doc", "resps"} for record in file.records)


def as_answers(file: RecordFile) -> RecordFile:
    """Each sample's row with its raw reply. The harness's own extraction and marks are not used."""
    records, seen, repeats = [], set(), 0
    for record in file.records:
        row, replies = record.values["doc"], record.values["resps"]
        if isinstance(replies, list) and len(replies) == 1 and isinstance(replies[0], list):
            replies = replies[0]
        is_text = isinstance(replies, list) and replies and isinstance(replies[0], str | None)
        if not isinstance(row, dict) or not is_text:
            raise MumuError(
                f"{record.where} holds no row with a written reply in `resps`. Are these log-likelihoods? "
                "Log a task that generates text, such as mmlu_pro."
            )
        # A sample is logged once for each of the task's filters.
        if (identity := repr((row.get("question_id", row.get("id")), replies))) not in seen:
            seen.add(identity)
            repeats += len(replies) > 1
            records.append(dataclasses.replace(record, values=row | {"response": replies[0]}))
    notes = [f"{file.name}: {repeats:,} samples have several replies. The first is graded."] * bool(repeats)
    return dataclasses.replace(file, records=records, notes=file.notes + notes)
