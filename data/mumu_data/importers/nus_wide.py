"""NUS-WIDE: a list of images, and for each of 81 concepts a file with a 0 or 1 for each image."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mumu_data.importers.lines import matching_lines, numbered_lines, unquoted
from mumu_data.importers.mappings import mapping_note, read_mapping, tags_in
from mumu_data.importers.source import Entry, Report, Source
from mumu_data.tags import Tag
from mumu_scoring.common.errors import MumuError
from mumu_scoring.rules import Rules

_NAME = "nus-wide"
_LICENCE = "NUS-WIDE (Chua et al. 2009). Research use; photos keep their Flickr licences."
_MARKS = {"0": False, "1": True}
_NOTE = "Tags that none of its concepts matches are unchecked."


@dataclass(frozen=True)
class _Concept:
    same_as: list[Tag]
    implies: list[Tag]
    marks: list[bool | None]


def read_nus_wide(
    report: Report, image_list: Path, labels: Path, rules: Rules, mapping: Path | None
) -> Source:
    lines = matching_lines(image_list, r'"?(.+\.(?:jpe?g|png))"?[,;]*', r"actor\0001_2124494179.jpg", report)
    images = [line[1] for line in lines]
    if not labels.is_dir():
        raise MumuError(
            f"{labels} is not a folder. --labels names the one with Labels_airport.txt and the rest."
        )
    files = {path.name.lower(): path for path in sorted(labels.rglob("*"))}
    part = next((f"_{part}" for part in ("train", "test") if image_list.name.lower().startswith(part)), "")
    concepts = []
    for row in read_mapping(_NAME, mapping, ("concept", "same as", "implies")):
        if row["same as"] or row["implies"]:
            name = f"Labels_{row['concept']}{part.title()}.txt"
            if name.lower() not in files:
                raise MumuError(
                    f"{labels} has no {name}, which goes with {image_list.name}. Name the Groundtruth folder."
                )
            marks = _read_marks(files[name.lower()], len(images), image_list, report)
            concepts.append(_Concept(tags_in(row, "same as", rules), tags_in(row, "implies", rules), marks))
    return Source(_NAME, _LICENCE, _entries(images, concepts), notes=[mapping_note(_NAME, mapping), _NOTE])


def _read_marks(path: Path, count: int, image_list: Path, report: Report) -> list[bool | None]:
    """None stands for a damaged cell. The publisher's Labels_lake_Train.txt has one."""
    marks = []
    for number, line in numbered_lines(path):
        marks.append(mark := _MARKS.get(line if line in _MARKS else unquoted(line.rstrip(",;"))))
        if mark is None:
            report("unreadable cell, tag left unchecked", f"{path.name}, line {number}", line[:40])
    if marks.count(None) > len(marks) / 2:
        raise MumuError(f"{path}: expected 0 or 1 on each line. Is it one of the files of Groundtruth?")
    if len(marks) != count:
        raise MumuError(
            f"{path} has {len(marks):,} rows, but {image_list} lists {count:,} images. They are matched by "
            "position, so use the publisher's whole list: missing images are passed over."
        )
    return marks


def _entries(images: list[str], concepts: list[_Concept]) -> Iterator[Entry]:
    answered = [tag for concept in concepts for tag in concept.same_as]
    for position, image in enumerate(images):
        present = (concept for concept in concepts if concept.marks[position])
        unknown = {tag for concept in concepts if concept.marks[position] is None for tag in concept.same_as}
        absent = {tag: False for tag in answered if tag not in unknown}
        yield Entry(
            [image],
            tags=absent | {tag: True for concept in present for tag in concept.same_as + concept.implies},
        )
