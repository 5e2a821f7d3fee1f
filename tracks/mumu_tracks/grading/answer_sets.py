"""Finding the runs in a file, a folder or an archive. Each is graded alone."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import msgspec

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import read_json
from mumu_tracks.benchmarks.catalog import track_of
from mumu_tracks.benchmarks.cmmu import Cmmu
from mumu_tracks.benchmarks.track import Track
from mumu_tracks.context import EVALUATOR_FOLDER, RUN_FILE, Context, ModelInfo, parse_context, short_name
from mumu_tracks.files.records import QaRecord, RecordFile, read_record_files
from mumu_tracks.grading import cmmu_original, lm_eval
from mumu_tracks.grading.stored import REPLY_FIELDS, StoredAnswer, latest_answers, parse_answer


@dataclass(frozen=True)
class AnswerSet:
    track: Track
    source: str
    context: Context
    answers: list[StoredAnswer]
    notes: list[str]
    original_cmmu: bool


def find_answer_sets(path: Path, track: Track | None) -> list[AnswerSet]:
    """Every run in `path`, or with `track` only the runs of that track."""
    files = list(read_record_files(path))
    if path.is_file() and (beside := path.parent / RUN_FILE).is_file() and beside != path:
        values = read_json(beside)
        if isinstance(values, dict):
            files.append(RecordFile(PurePosixPath(beside.as_posix()), [QaRecord(values, str(beside))], []))
    return answer_sets(files, track, str(path))


def answer_sets(files: Sequence[RecordFile], track: Track | None, where: str) -> list[AnswerSet]:
    runs = {
        file.name.parent: parse_context(file.records[0].values, file.name)
        for file in files
        if file.name.name == RUN_FILE and file.records and "track" in file.records[0].values
    }
    files = [lm_eval.as_answers(file) if lm_eval.is_sample_log(file) else file for file in files]
    sets, others = [], []
    for name, parts in _group(_answer_files(files, runs)).items():
        found = track_of(parts[0].records[0], name.name) or track
        if found is None:
            raise MumuError(
                f"Cannot tell which track {name} belongs to. Name the file as `mumu qa run` does."
            )
        if track and found.name != track.name:
            others.append(found)
        else:
            sets.append(_answer_set(found, name, parts, runs.get(name.parent)))
    if track and others and not sets:
        raise MumuError(f"{where} holds answers to {others[0].title}. Grade it as {others[0].name}.")
    if not sets:
        notes = "".join(f" {note}" for file in files for note in file.notes)
        raise MumuError(
            f"{where} holds no answers: JSON or JSON Lines records with an `id` (or `question_id`) and "
            f"a `response`.{notes}"
        )
    return sets


def _answer_files(files: Iterable[RecordFile], runs: dict[PurePosixPath, Context]) -> Iterable[RecordFile]:
    """Leaves out summaries and settings, and the copy that a run makes for MMMU-Pro's evaluator."""
    for file in files:
        is_copy = file.name.parent.name == EVALUATOR_FOLDER and file.name.parent.parent in runs
        if not is_copy and any({"id", "question_id"} & record.values.keys() for record in file.records):
            yield file


def _group(files: Iterable[RecordFile]) -> dict[PurePosixPath, list[RecordFile]]:
    """Group the files into runs. Files whose names differ only in an MMLU-Pro category are one run."""
    groups: dict[PurePosixPath, list[RecordFile]] = {}
    for file in files:
        name = file.name
        categories = {str(record.values.get("category", "")) for record in file.records}
        if len(categories) == 1 and (words := categories.pop().split()):
            category = rf"(?<![a-z]){'[ _-]'.join(map(re.escape, words))}(?![a-z])"
            # Only its last mention: a model can be named after a subject too.
            name = PurePosixPath(re.sub(rf"(?is)(.*){category}", r"\1*", str(name)))
        groups.setdefault(name, []).append(file)
    return {parts[0].name if len(parts) == 1 else name: parts for name, parts in groups.items()}


def _answer_set(track: Track, name: PurePosixPath, parts: list[RecordFile], run: Context | None) -> AnswerSet:
    records = [record for part in parts for record in part.records]
    original = track.name == Cmmu.name and cmmu_original.is_original(records[0])
    answers = latest_answers(
        parse_answer(record, ("answer",) if original else REPLY_FIELDS) for record in records
    )
    if run is None or track.file_name(short_name(run.model.name), run.variant) != name.name.removesuffix(
        ".gz"
    ):
        stem = re.sub(
            r"(?i)(\.(jsonl?|ndjson|gz|zip))+$", "", name.name if len(parts) == 1 else _folder_of(name)
        )
        model, variant = track.identify(stem, records)
        if name.name.startswith("samples_"):  # lm-evaluation-harness names the folder after the model.
            model = name.parent.name
        run = Context(track=track.name, variant=variant, model=ModelInfo(model or stem))
    run = msgspec.structs.replace(run, variant=track.checked(run.variant))
    notes = [note for part in parts for note in part.notes]
    return AnswerSet(track, str(name), run, list(answers.values()), notes, original)


def _folder_of(name: PurePosixPath) -> str:
    return next((part for part in reversed(name.parts) if "*" not in part), "unknown")
