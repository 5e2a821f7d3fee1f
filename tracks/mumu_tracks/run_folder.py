"""A run on disk: run.json, and a file of answers that grows by one line for each reply."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from mumu_scoring.common.atomic import atomic_file, write_json
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import read_json
from mumu_tracks.catalog import track_named
from mumu_tracks.context import (
    EVALUATOR_FOLDER,
    RESULT_FILE,
    RUN_FILE,
    Context,
    context_values,
    parse_context,
)
from mumu_tracks.mmmu_pro import MmmuPro, evaluator_file_name
from mumu_tracks.records import json_line, read_record_files
from mumu_tracks.stored import AnswerKey, StoredAnswer, latest_answers, parse_answer

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SYNCS = 5.0


def short_name(model: str) -> str:
    """A model's name as part of a file name, without its owner or its folder."""
    last = re.split(r"[/\\]", model.rstrip("/\\"))[-1]
    return re.sub(r"[^\w.+-]+", "-", last).strip(".-")[:60] or "model"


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

    @contextmanager
    def appending(self) -> Iterator[Callable[[dict[str, Any]], None]]:
        """Each line leaves the process at once, so a kill loses none. A power cut loses a few seconds."""
        (self.path / RESULT_FILE).unlink(missing_ok=True)
        with self.answers_file.open("ab") as stream:
            synced = time.monotonic()

            def append(values: dict[str, Any]) -> None:
                nonlocal synced
                stream.write(json_line(values))
                stream.flush()
                if time.monotonic() - synced > _SECONDS_BETWEEN_SYNCS:
                    os.fsync(stream.fileno())
                    synced = time.monotonic()

            yield append

    def copy_for_evaluator(self) -> None:
        if self.context.track == MmmuPro.name:
            name = evaluator_file_name(self._model, self.context.variant)
            with atomic_file(self.path / EVALUATOR_FOLDER / name) as scratch:
                scratch.write_bytes(self.answers_file.read_bytes())


@contextmanager
def open_run(path: Path, context: Context, server_moved: bool) -> Iterator[RunFolder]:
    """Start a run or resume one, and keep other processes out of it meanwhile."""
    foreign = path.is_dir() and any(not entry.name.startswith(".") for entry in path.iterdir())
    if path.is_file() or (foreign and not (path / RUN_FILE).is_file()):
        raise MumuError(f"{path} exists and is not a QA run. Name a new folder with --out.")
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise MumuError(f"Another process is running {path}. Wait for it, or use another --out.") from error
    with lock:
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
