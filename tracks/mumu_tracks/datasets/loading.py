"""A benchmark's questions: from its hub, from a local copy, or the samples."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.files import file_digest
from mumu_scoring.common.fingerprints import MISSING, file_fingerprints
from mumu_tracks.benchmarks.catalog import track_of
from mumu_tracks.benchmarks.mmlu_pro import EXAMPLE_SPLIT
from mumu_tracks.benchmarks.mmmu_pro import standard_setting
from mumu_tracks.benchmarks.track import Question, Track, split_word
from mumu_tracks.benchmarks.variant import SETTINGS, Variant, setting_named
from mumu_tracks.context import DataInfo
from mumu_tracks.datasets import hubs
from mumu_tracks.files.parquet import read_parquet
from mumu_tracks.files.records import SUFFIXES, QaRecord, files_with_suffix, read_record_files

SAMPLES = Path(__file__).parents[1] / "samples"
"""Pass it as `data` for the few questions that ship with MUMU. They are not the benchmarks' own."""

_SPLITS = ("train", "dev", "val", "validation", "test")
_ENOUGH_TO_TELL_THE_SETTING = 100
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "state.json", "configuration.json")


@dataclass(frozen=True)
class Data:
    questions: dict[str, Question]
    examples: list[Question]
    """Worked examples, for a few-shot protocol."""
    info: DataInfo


def load_data(track: Track, source: str | Path | None, variant: Variant, revision: str | None = None) -> Data:
    """`source` is a file, a folder, `SAMPLES`, `hf:NAME`, `modelscope:NAME`, or None for the track's hub."""
    path, name, revision = _locate(track, source, variant, revision)
    files = _question_files(track, path, variant)
    questions = index_questions(track, _read(files))
    if not questions:
        raise MumuError(f"{path} holds no questions.")
    _check_setting(files[0], questions, variant.setting)
    example_files = _example_files(path, files) if variant.protocol == "cot" else []
    examples = [track.question(record) for record in _read(example_files)]
    if variant.split == EXAMPLE_SPLIT:
        examples = list(questions.values())
    info = DataInfo(
        source=name,
        revision=revision,
        sha256=digest_files([*files, *example_files]),
        questions=len(questions),
    )
    return Data(questions, examples, info)


def index_questions(track: Track, records: Iterable[QaRecord]) -> dict[str, Question]:
    questions: dict[str, Question] = {}
    for record in records:
        if not questions and (other := track_of(record)) and other.name != track.name:
            raise MumuError(f"{record.where} looks like a row of {other.title}, not of {track.title}.")
        question = track.question(record)
        if earlier := questions.get(question.id):
            raise MumuError(
                f'{record.where} repeats the id "{question.id}" of {earlier.record.where}. '
                "The data must hold each question once."
            )
        questions[question.id] = question
    return questions


def setting_of(source: str | Path | None) -> str | None:
    """The MMMU-Pro setting that a local file or folder is named for."""
    if source is None or not (path := Path(source)).exists():
        return None
    return setting_named(path.name) or (setting_named(path.parent.name) if path.is_file() else None)


def digest_files(files: Sequence[Path]) -> str:
    """One checksum of the files' content, wherever they lie."""
    digests = list(file_fingerprints(files))
    if MISSING in digests:
        raise MumuError(f"Cannot read {files[digests.index(MISSING)]}.")
    return file_digest(b"".join(map(bytes.fromhex, digests)))


def _locate(
    track: Track, source: str | Path | None, variant: Variant, revision: str | None
) -> tuple[Path, str, str | None]:
    text = next(iter(track.hub_names)) if source is None else str(source)
    if source is not None and (path := Path(source).expanduser()).exists():
        if revision:
            raise MumuError("--revision picks a version on a hub. Leave it out for local data.")
        return (path / track.name, "MUMU's samples", None) if path == SAMPLES else (path, text, None)
    hub, _, name = text.rpartition(":")
    hub = hub or track.hub_names.get(name, "")
    if hub not in hubs.HUBS:
        raise MumuError(f"{text} does not exist. For a data set on a hub, write hf:NAME or modelscope:NAME.")
    path, revision = hubs.download(hub, name, revision, variant.setting)
    return path, f"{hub}:{name}", revision


def data_files(folder: Path) -> list[Path]:
    return [file for file in files_with_suffix(folder, (*SUFFIXES, ".parquet")) if file.name not in _NOT_DATA]


def _split_of(relative: Path) -> str | None:
    words = re.split(r"[^a-z]+", relative.as_posix().lower())
    return next((split_word(word) for word in reversed(words) if word in _SPLITS), None)


def _question_files(track: Track, path: Path, variant: Variant) -> list[Path]:
    """In a folder, the files that are named for the setting and the split, or else for none."""
    split = split_word(track.split(variant))
    if path.is_file():
        if variant.split and _split_of(Path(path.name)) not in (split, None):
            raise MumuError(
                f"{path} is not named for the split `{variant.split}`. Name its folder with --data."
            )
        return [path]
    names = [file.relative_to(path) for file in data_files(path)]
    if variant.setting and any(setting_named(name.as_posix()) for name in names):
        names = [name for name in names if setting_named(name.as_posix()) == variant.setting]
    chosen = [name for name in names if _split_of(name) == split]
    chosen = chosen or [name for name in names if _split_of(name) is None and not variant.split]
    if not chosen:
        setting = f' of the setting "{variant.setting}"' if variant.setting else ""
        raise MumuError(
            f"{path} holds no Parquet or JSON Lines file for the split `{track.split(variant)}`{setting}."
        )
    return [path / name for name in chosen]


def _example_files(path: Path, question_files: Sequence[Path]) -> list[Path]:
    folder = path if path.is_dir() else path.parent
    near = data_files(folder) if path.is_dir() else sorted(folder.glob(f"*{path.suffix}"))
    return [
        file
        for file in near
        if _split_of(file.relative_to(folder)) == split_word(EXAMPLE_SPLIT) and file not in question_files
    ]


def _read(files: Sequence[Path]) -> list[QaRecord]:
    records = []
    for file in files:
        if file.suffix.lower() == ".parquet":
            records += read_parquet(file)
            continue
        for part in read_record_files(file):
            if part.cut_short:
                raise MumuError(f"The last line of {part.name} was cut short. Copy the data again.")
            records += part.records
    return records


def _check_setting(file: Path, questions: dict[str, Question], setting: str | None) -> None:
    """Refuse data of another MMMU-Pro setting than the one asked for."""
    if setting is None or setting == "vision":
        return
    found = setting_of(file)
    if found is None:
        by_options = standard_setting([question.options for question in questions.values()])
        # Some questions of the 10-option setting have few options, so a small extract can mislead.
        too_few_to_tell = by_options == SETTINGS["standard4"] and len(questions) < _ENOUGH_TO_TELL_THE_SETTING
        found = setting if too_few_to_tell else by_options
    if found != setting:
        raise MumuError(
            f'{file} is of the setting "{found}", not of "{setting}". Change --setting or --data.'
        )
