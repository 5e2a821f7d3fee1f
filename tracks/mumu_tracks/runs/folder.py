"""A run on disk: run.json, and a file of answers that grows by one line for each reply."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from mumu_scoring.common.atomic import atomic_file, write_json
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.journal import append_to_journal
from mumu_scoring.common.outputs import Inputs, SharedFolderKind, claim_output, json_has
from mumu_scoring.common.textfiles import read_json
from mumu_tracks.benchmarks.catalog import track_named
from mumu_tracks.benchmarks.mmmu_pro import MmmuPro, evaluator_file_name
from mumu_tracks.context import (
    EVALUATOR_FOLDER,
    RESULT_FILE,
    RUN_FILE,
    Context,
    context_values,
    parse_context,
    short_name,
)
from mumu_tracks.files.records import json_line, read_record_files
from mumu_tracks.grading.stored import AnswerKey, StoredAnswer, latest_answers, parse_answer

logger = logging.getLogger(__name__)

_RUN = SharedFolderKind("QA run", lambda path: json_has(path / RUN_FILE, "format_version", "track", "model"))


class RunFolder:
    def __init__(self, path: Path, context: Context) -> None:
        self.path, self.context = path, context
        self._model = short_name(context.model.name)
        self.answers_file = path / track_named(context.track).file_name(self._model, context.variant)

    def answers(self) -> dict[AnswerKey, StoredAnswer]:
        if not self.answers_file.exists():
            return {}
        (file,) = read_record_files(self.answers_file)
        for note in file.notes:
            logger.warning("%s That question is asked again.", note)
        return latest_answers(map(parse_answer, file.records))

    def rewrite(self, answers: Iterable[StoredAnswer]) -> None:
        with atomic_file(self.answers_file) as scratch, scratch.open("wb") as stream:
            stream.writelines(json_line(answer.record.values) for answer in answers)

    def appending(self) -> AbstractContextManager[Callable[[dict[str, Any]], None]]:
        (self.path / RESULT_FILE).unlink(missing_ok=True)
        return append_to_journal(self.answers_file, json_line)

    def copy_for_evaluator(self) -> None:
        if self.context.track == MmmuPro.name:
            name = evaluator_file_name(self._model, self.context.variant)
            with atomic_file(self.path / EVALUATOR_FOLDER / name) as scratch:
                scratch.write_bytes(self.answers_file.read_bytes())


@contextmanager
def open_run(path: Path, context: Context, server_moved: bool, inputs: Inputs) -> Iterator[RunFolder]:
    """Start a run or resume one, and keep other processes out of it meanwhile."""
    with claim_output(path, _RUN, inputs):
        if (path / RUN_FILE).is_file():
            _check_resumable(path, context, server_moved)
        write_json(path / RUN_FILE, context_values(context))
        yield RunFolder(path, context)


def _check_resumable(path: Path, context: Context, server_moved: bool) -> None:
    earlier = RunFolder(path, parse_context(read_json(path / RUN_FILE), path / RUN_FILE))
    before, now = _settings(earlier.context), _settings(context)
    changed = [name for name in before | now if before.get(name) != now.get(name)]
    if not changed or (server_moved and changed == ["url"]):
        return
    if not any(answer.reply for answer in earlier.answers().values()):
        # Nothing was answered, as after a mistyped address, so there is nothing to mix up.
        earlier.answers_file.unlink(missing_ok=True)
        return
    lines = [f"{path} holds answers that were given under other settings:"]
    lines += [f"  {name} was {before.get(name)} and is now {now.get(name)}" for name in changed]
    if "data checksum" in changed and (data := earlier.context.data):
        lines.append(
            f"  The data was {data.source}" + (f", revision {data.revision}." if data.revision else ".")
        )
    lines.append("Go back to those settings, or start a new run with another --out.")
    if changed == ["url"]:
        lines.append("If the same model now runs at the new address, add --server-moved.")
    raise MumuError("\n".join(lines))


def _settings(context: Context) -> dict[str, Any]:
    """All that can change an answer. Which questions are asked, and how fast, cannot."""
    settings = {
        "track": context.track,
        "model": context.model.name,
        "backend": context.model.backend,
        "data checksum": context.data and context.data.sha256[:16],
        **context.model.details,
        **context.variant.given(),
        **msgspec.to_builtins(context.generation or {}),
    }
    return msgspec.json.decode(msgspec.json.encode(settings))
