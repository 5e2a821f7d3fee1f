"""Putting a split's photos to a teacher, in one process or many. Answers go into the cache as they come.

Only the main process touches the cache, so the machines need share no disk but the photos'.
"""

import logging
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import IO

import msgspec
from accelerate.utils import gather_object

from mumu_baseline.devices import distributed_state, on_main
from mumu_baseline.labelling.teacher import Question, Task, Teacher
from mumu_baseline.runs import digest_of
from mumu_scoring.common.errors import MumuError, storage_advice
from mumu_scoring.common.fingerprints import file_fingerprints
from mumu_scoring.common.progress import Progress
from mumu_scoring.common.project_files import cache_folder
from mumu_scoring.rules import Rules
from mumu_scoring.split import ModelLabels, Record, Split
from mumu_scoring.version import __version__

logger = logging.getLogger(__name__)

_PHOTOS_PER_LOOKUP = 500
_WARNINGS = 10

Lacks = Callable[[Record], Sequence[Task]]


class Answers:
    """A teacher's answers, by the photo's content. They serve any split that has the photo."""

    def __init__(self, teacher: Teacher) -> None:
        self.path = (
            cache_folder() / "labels" / f"{digest_of(__version__, teacher.digest, teacher.name)}.sqlite"
        )
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._faults():
            self._database = sqlite3.connect(self.path, timeout=600)
            self._database.execute("CREATE TABLE IF NOT EXISTS answers (key PRIMARY KEY, labels)")

    def has(self, key: str, task: Task) -> bool:
        return self._select("1", key, task) is not None

    def get(self, key: str, task: Task) -> ModelLabels | None:
        row = self._select("labels", key, task)
        return msgspec.msgpack.decode(row[0], type=ModelLabels) if row else None

    def store(self, answered: Iterable[tuple[Question, ModelLabels]]) -> None:
        rows = (
            (f"{question.key} {task}", msgspec.msgpack.encode({task: getattr(labels, task)}))
            for question, labels in answered
            for task in question.tasks
        )
        with self._faults(), self._database:
            self._database.executemany("REPLACE INTO answers VALUES (?, ?)", rows)

    def close(self) -> None:
        self._database.close()

    def _select(self, column: str, key: str, task: Task) -> tuple | None:
        with self._faults():
            query = f"SELECT {column} FROM answers WHERE key = ?"
            return self._database.execute(query, [f"{key} {task}"]).fetchone()

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            is_damaged = error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
            advice = (
                "Remove it, and its photos are labelled again." if is_damaged else storage_advice(self.path)
            )
            raise MumuError(f"Cannot use the labels in {self.path}: {error}. {advice}") from error


def keyed_records(split: Split, rules: Rules) -> Iterator[tuple[Record, str]]:
    """Each record with the key of its photo."""
    records = split.records(rules, check_ids=False)
    while batch := list(islice(records, _PHOTOS_PER_LOOKUP)):
        digests = file_fingerprints(list(map(split.image_path, batch)))
        for record, digest in zip(batch, digests, strict=True):
            yield record, f"{digest[:32]} {record.width} {record.height}"


def _list_questions(
    split: Split, rules: Rules, lacks: Lacks, answers: Answers, file: IO[bytes], progress: Progress
) -> tuple[int, int]:
    """Write the open questions into `file`. Returns their number, and that of the photos answered before."""
    asked = answered = 0
    for done, (record, key) in enumerate(keyed_records(split, rules), start=1):
        lacking = lacks(record)
        if tasks := tuple(task for task in lacking if not answers.has(key, task)):
            path, size = str(split.image_path(record).absolute()), (record.width, record.height)
            file.write(msgspec.json.encode(Question(key, path, size, tasks)) + b"\n")
        asked, answered = asked + bool(tasks), answered + bool(lacking and not tasks)
        progress("Finding what the photos lack", done, 0)
    file.seek(0)
    return asked, answered


def ask(
    teacher: Teacher, answers: Answers | None, split: Split, rules: Rules, lacks: Lacks, progress: Progress
) -> None:
    """Every process calls this. The main one has the `answers`."""
    state, done, failed = distributed_state(), 0, 0
    with tempfile.TemporaryFile() as file:
        total, before = on_main(lambda: _list_questions(split, rules, lacks, answers, file, progress))  # type: ignore[arg-type]
        if before and answers:
            logger.info(
                "%s has answered for %s photos before, in %s.", teacher.name, f"{before:,}", answers.path
            )
        while done < total:
            lines = islice(file, teacher.round_size * state.num_processes)
            questions = on_main(lambda: [msgspec.json.decode(line, type=Question) for line in lines])  # noqa: B023
            own = questions[state.process_index :: state.num_processes]
            outcomes: list[tuple[Question, ModelLabels | str]] = []
            try:
                for question, outcome in teacher.answers(own) if own else ():
                    outcomes.append((question, str(outcome) if isinstance(outcome, Exception) else outcome))
                    shared = min(len(questions), len(outcomes) * state.num_processes)
                    progress(f"Labelling with {teacher.name}", done + shared, total)
                outcomes = gather_object(outcomes)
            finally:  # Also what came before an error or Ctrl-C.
                if answers:
                    answers.store((q, labels) for q, labels in outcomes if not isinstance(labels, str))
            for problem in (outcome for _, outcome in outcomes if isinstance(outcome, str)):
                failed += 1
                if answers and failed <= _WARNINGS:
                    logger.warning("%s %s gives it no label.", problem, teacher.name)
            done += len(questions)
    teacher.unload()
