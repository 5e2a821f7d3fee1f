"""Grading an upload. Only its ids and replies count, and nothing that it shows tells a right answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mumu_scoring.common.atomic import write_json, write_text
from mumu_scoring.common.errors import MumuError, OrganizerError, SubmissionError
from mumu_scoring.common.textfiles import read_json
from mumu_scoring.html import render_page
from mumu_tracks.codabench.key import KEY_FILE, Column, column_key, parse_key
from mumu_tracks.files.records import read_record_files
from mumu_tracks.grading.answer_sets import AnswerSet, answer_sets
from mumu_tracks.grading.grader import grade
from mumu_tracks.grading.results import Result, wilson_interval

UPLOAD_BYTE_LIMIT = 500 << 20
_PAGE = Path(__file__).with_name("results.html")


@dataclass(frozen=True)
class Row:
    column: Column
    result: Result | None

    @property
    def accuracy(self) -> float:
        """Of all questions, answered or not, so that leaving out the hard ones gains nothing."""
        return self._correct / len(self.column.questions)

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self._correct, len(self.column.questions))

    @property
    def _correct(self) -> float:
        return (self.result.correct or 0) if self.result else 0


def score_upload(input_folder: Path, output: Path) -> dict[str, float]:
    """Read INPUT/res and INPUT/ref, and write scores.json and detailed_results.html."""
    try:
        columns = parse_key(read_json(input_folder / "ref" / KEY_FILE))
    except MumuError as error:
        raise OrganizerError("The answer key cannot be read. Build the bundle again.") from error
    upload = input_folder / "res"
    try:
        results, notes = _grade_upload(upload, columns)
    except (MumuError, OSError) as error:
        message = _without_folder(str(error), upload)
        write_text(output / "detailed_results.html", render_page(_PAGE, error=message))
        raise SubmissionError(message) from error
    rows = [Row(column, results.get(column.key)) for column in columns]
    shown = [_without_folder(note, upload) for note in notes]
    write_text(output / "detailed_results.html", render_page(_PAGE, error=None, rows=rows, notes=shown))
    # Every column gets a number, because Codabench ranks a missing score first.
    scores = {row.column.key: 100 * row.accuracy for row in rows}
    write_json(output / "scores.json", scores)
    return scores


def _grade_upload(upload: Path, columns: Sequence[Column]) -> tuple[dict[str, Result], list[str]]:
    # An upload's own code can write into this folder, and a link could point at the answer key.
    for path in upload.rglob("*"):
        if path.is_symlink():
            raise MumuError(f"{path} is a link. Upload the files themselves.")
    offered = {column.key: column for column in columns}
    results: dict[str, Result] = {}
    notes: list[str] = []
    for answers in answer_sets(list(read_record_files(upload, UPLOAD_BYTE_LIMIT)), None, "The upload"):
        result = _grade_run(answers, columns)
        key = result and column_key(answers.track, result.context.variant)
        if result is None or key not in offered:
            notes.append(f"{answers.source} is not graded: this competition has no column for it.")
        elif key in results:
            raise MumuError(
                f"{results[key].source} and {answers.source} both answer {offered[key].title}. Upload one."
            )
        else:
            results[key] = result
            notes += answers.notes
    if not results:
        raise MumuError(" ".join([*notes, f"The columns are: {'; '.join(c.title for c in columns)}."]))
    return results, notes


def _grade_run(answers: AnswerSet, columns: Sequence[Column]) -> Result | None:
    variant = answers.context.variant
    if answers.track.defaults.setting and not (variant.setting and variant.mode):
        example = answers.track.file_name("MODEL", answers.track.defaults)
        raise MumuError(
            f'The name "{PurePosixPath(answers.source).name}" does not tell the setting and the mode. '
            f'Name the file as `mumu qa run` does, such as "{example}".'
        )
    for column in columns:
        if column.track.name == answers.track.name and column.variant.setting == variant.setting:
            return grade(answers, column.questions)
    return None


def _without_folder(text: str, upload: Path) -> str:
    return text.replace(f"{upload.as_posix()}/", "")
