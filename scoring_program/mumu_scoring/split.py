"""A split: a folder with images, categories.json and annotations.jsonl. Training and scoring both read it."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated

import msgspec

from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.common.textfiles import (
    check_format_version,
    convert,
    did_you_mean,
    read_json,
    read_json_lines,
)
from mumu_scoring.predictions import Box
from mumu_scoring.rules import NAMESPACES, Count, Rules, Share
from mumu_scoring.text_rules import normalize_label

SPLIT_FORMAT = 2
ANNOTATIONS_FILE = "annotations.jsonl"
CATEGORIES_FILE = "categories.json"
INFO_FILE = "split.json"
SECRET_NAMES = ("public_test", "private_test", "audit")

ONLY_MODEL_LABELS = (
    "has only model labels, which are not scored. Give it people's labels. Or, to measure agreement with the "
    "teachers, label it with `mumu label --for-scoring`."
)

Name = Annotated[str, msgspec.Meta(min_length=1)]


class Category(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    name: Name
    synonyms: tuple[str, ...] = ()
    novel: bool = False
    sets: tuple[str, ...] = ()
    synset: str | None = None


class LabelledObject(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    label: str
    bbox_xyxy: Box
    crowd: bool = False


class ModelBox(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    label: str
    bbox_xyxy: Box
    confidence: Share


class ModelBoxes(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    teacher: str
    objects: list[ModelBox]


class ModelTags(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    teacher: str
    confidences: dict[str, Share | None]
    """By `namespace:label`. A tag applies from 0.5 up. None: the teacher only did not name it."""

    @property
    def given(self) -> dict[str, float]:
        return {tag: value for tag, value in self.confidences.items() if value and value >= 0.5}


class ModelCaption(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    teacher: str
    text: Name
    confidence: Share | None = None
    """The probability of an average token, if the teacher tells it."""


class ModelLabels(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """They stand apart from people's labels, so that nothing which scores can take one for the other."""

    boxes: ModelBoxes | None = None
    tags: ModelTags | None = None
    caption: ModelCaption | None = None


class Record(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """One image. None means not annotated, and an empty list means annotated with nothing."""

    image_id: Name
    image: Name
    width: Count
    height: Count
    tags: dict[str, list[str] | None] | None = None
    unchecked_tags: dict[str, list[str] | None] | None = None
    objects: list[LabelledObject] | None = None
    covers: str | None = None
    absent: list[str] | None = None
    partial: list[str] | None = None
    captions: list[str] | None = None
    source: str | None = None
    model_labels: ModelLabels | None = None

    @property
    def is_annotated(self) -> bool:
        """Whether it has any label that can be scored."""
        tagged = any(labels is not None for labels in (self.tags or {}).values())
        return bool(tagged or self.captions or self.objects is not None)

    @property
    def model_boxes(self) -> list[ModelBox] | None:
        return self.model_labels.boxes.objects if self.model_labels and self.model_labels.boxes else None

    def checked_tags(self, rules: Rules) -> dict[tuple[str, str], bool]:
        """Map each (namespace, label) that was checked on this image to whether it applies."""
        checked = {}
        for namespace, present in (self.tags or {}).items():
            if present is not None:
                unchecked = (self.unchecked_tags or {}).get(namespace) or ()
                for label in rules.tags[namespace]:
                    if label not in unchecked:
                        checked[namespace, label] = label in present
        return checked

    def set_tags(self, verdicts: Mapping[tuple[str, str], bool], rules: Rules) -> None:
        """The reverse of `checked_tags`."""
        present: dict[str, list[str] | None] = {}
        unchecked: dict[str, list[str] | None] = {}
        annotated = {namespace for namespace, _ in verdicts}
        for namespace, labels in rules.tags.items():
            if namespace in annotated:
                present[namespace] = [label for label in labels if verdicts.get((namespace, label))]
                if unknown := [label for label in labels if (namespace, label) not in verdicts]:
                    unchecked[namespace] = unknown
        self.tags, self.unchecked_tags = present or None, unchecked or None

    def tag_problem(self, rules: Rules) -> str | None:
        """Say what is wrong with this image's tags under `rules`, if anything."""
        for field in (self.tags, self.unchecked_tags):
            for namespace, labels in (field or {}).items():
                if namespace not in NAMESPACES:
                    return f'"{namespace}" is no tag namespace.{did_you_mean(namespace, NAMESPACES)}'
                for label in labels or ():
                    if label not in rules.tags[namespace]:
                        return f'"{label}" is no {namespace} tag.{did_you_mean(label, rules.tags[namespace])}'
        for namespace, unchecked in (self.unchecked_tags or {}).items():
            if both := set(unchecked or ()).intersection((self.tags or {}).get(namespace) or ()):
                return f'the tag "{min(both)}" is both in tags and in unchecked_tags.'
        return None


class Labelling(msgspec.Struct, frozen=True):
    """What `mumu label` added to a split."""

    teachers: tuple[str, ...] = ()
    categories: tuple[Category, ...] = ()
    """Those that have a model's box. Of any other, neither a box nor the teacher's silence counts."""
    for_scoring: bool = False
    """The user asked that the model labels also stand in the fields that are scored."""
    origins: tuple[str, ...] = ()
    """The digests of the splits that it was made from, which have the same photos."""
    teachers_saw: tuple[str, ...] = ()
    """The digests of the splits that its teachers were trained on."""


def joined_labelling(infos: Iterable["SplitInfo"]) -> Labelling | None:
    if not (parts := [info.labelling for info in infos if info.labelling]):
        return None
    return Labelling(
        tuple(dict.fromkeys(name for part in parts for name in part.teachers)),
        tuple({category.name: category for part in parts for category in part.categories}.values()),
        any(part.for_scoring for part in parts),
        tuple(dict.fromkeys(digest for part in parts for digest in part.origins)),
        tuple(dict.fromkeys(digest for part in parts for digest in part.teachers_saw)),
    )


class SplitInfo(msgspec.Struct, frozen=True):
    """split.json. A split without that file has these defaults."""

    format_version: int = SPLIT_FORMAT
    generated: bool = False
    """True for drawn images, whose scores say nothing about photos."""
    description: str = ""
    licences: dict[str, str] = {}
    """The terms of each source."""
    secret: bool | None = None
    """Whether the labels are secret. Read `Split.secret`, which also decides where this does not say."""
    labelling: Labelling | None = None

    @property
    def scored_teachers(self) -> tuple[str, ...]:
        """The models whose labels a score on this split is measured against."""
        return self.labelling.teachers if self.labelling and self.labelling.for_scoring else ()


class _ImageOfRecord(msgspec.Struct, gc=False):
    image: str


@dataclass(frozen=True)
class Split:
    folder: Path
    categories: tuple[Category, ...]
    info: SplitInfo

    @property
    def secret(self) -> bool:
        """Whether only totals may be shown. Where split.json does not say, the name of a test decides."""
        if self.info.secret is not None:
            return self.info.secret
        return self.folder.name in SECRET_NAMES or self.folder.resolve().name in SECRET_NAMES

    def fingerprint(self, progress: Progress = no_progress) -> str:
        """Of the label files and of every image that they name. A copy of the split has the same."""
        from mumu_scoring.common.fingerprints import combine, file_fingerprints

        names = [ANNOTATIONS_FILE, CATEGORIES_FILE, INFO_FILE]
        records = read_json_lines(self.folder / ANNOTATIONS_FILE, _ImageOfRecord, strict=False)
        names += (record.image.replace("\\", "/") for _, record in records)
        folder = str(self.folder.absolute())
        paths = [os.path.join(folder, name) for name in names]  # noqa: PTH118 (a Path costs as much as a stat)
        return combine(file_fingerprints(paths, progress))

    @cached_property
    def category_positions(self) -> dict[str, int]:
        return {category.name: position for position, category in enumerate(self.categories)}

    @cached_property
    def category_sets(self) -> dict[str, frozenset[str]]:
        """The category names in each set that `covers` can name."""
        names = {name for category in self.categories for name in category.sets}
        return {name: frozenset(c.name for c in self.categories if name in c.sets) for name in names}

    @cached_property
    def model_categories(self) -> dict[str, Category]:
        return {c.name: c for c in self.info.labelling.categories} if self.info.labelling else {}

    def image_path(self, record: Record) -> Path:
        return self.folder / record.image.replace("\\", "/")

    def checked_categories(self, record: Record) -> frozenset[str]:
        """The names of the categories that were looked for in an image."""
        if record.objects is None:
            return frozenset()
        if record.absent is None and record.covers is None:
            return frozenset(self.category_positions)
        covered = self.category_sets[record.covers] if record.covers is not None else frozenset()
        return covered.union(record.absent or (), (found.label for found in record.objects))

    def records(self, rules: Rules | None = None, *, check_ids: bool = True) -> Iterator[Record]:
        """Stream the records, checking each. With `rules`, their tags are checked as well.

        Finding a repeated id takes memory for each image.
        """
        path = self.folder / ANNOTATIONS_FILE
        seen: set[str] = set()
        for line, record in read_json_lines(path, Record, strict=False):
            problem = "this image_id is repeated." if record.image_id in seen else self._problem(record)
            if problem := problem or (record.tag_problem(rules) if rules else None):
                raise MumuError(f'{path}, line {line} (image "{record.image_id}"): {problem}')
            if check_ids:
                seen.add(record.image_id)
            yield record

    def _problem(self, record: Record) -> str | None:
        known = self.category_positions
        objects = record.objects or ()
        for label in (*(found.label for found in objects), *(record.absent or ()), *(record.partial or ())):
            if label not in known:
                return f'"{label}" is not a name in {CATEGORIES_FILE}.{did_you_mean(label, known)}'
        for x1, y1, x2, y2 in [o.bbox_xyxy for o in objects] + [
            b.bbox_xyxy for b in record.model_boxes or ()
        ]:
            if x2 < x1 or y2 < y1 or not math.isfinite((x2 - x1) * (y2 - y1)):
                return f"the box {[x1, y1, x2, y2]} is not x1, y1, x2, y2. Is it x, y, width, height?"
        if record.covers is not None and record.covers not in self.category_sets:
            return f'covers names the set "{record.covers}", which no category lists in its sets.'
        if record.objects is None and (record.absent or record.covers or record.partial):
            return 'absent, covers and partial need objects. Write "objects": [] if there are none.'
        if any(not caption.strip() for caption in record.captions or ()):
            return "a caption is empty."
        return None


def tags_without_negatives(records: Iterable[Record], rules: Rules) -> list[tuple[str, str]]:
    """Each (namespace, label) that applies wherever it was checked. Giving it to all is never wrong."""
    answers = {answer for record in records for answer in record.checked_tags(rules).items()}
    return [tag for tag in rules.tag_labels if (tag, True) in answers and (tag, False) not in answers]


def load_split(folder: Path | str) -> Split:
    folder = Path(folder)
    if not (folder / ANNOTATIONS_FILE).is_file():
        inner = sorted(str(path.parent) for path in folder.glob(f"*/{ANNOTATIONS_FILE}"))
        advice = f"Name one of these: {', '.join(inner)}." if inner else "`mumu data import` makes one."
        raise MumuError(f"{folder} is not a split: it has no {ANNOTATIONS_FILE}. {advice}")
    info = SplitInfo()
    if (folder / INFO_FILE).is_file():
        info = convert(read_json(folder / INFO_FILE), SplitInfo, folder / INFO_FILE)
        check_format_version(info.format_version, SPLIT_FORMAT, folder)
    return Split(folder, read_categories(folder / CATEGORIES_FILE), info)


def read_categories(path: Path) -> tuple[Category, ...]:
    categories = convert(read_json(path), tuple[Category, ...], path)
    names: dict[str, str] = {}
    for category in categories:
        key = normalize_label(category.name)
        if key in names:
            raise MumuError(f'{path}: "{names[key]}" and "{category.name}" are the same name. Merge them.')
        names[key] = category.name
    return categories


def write_split_files(
    folder: Path, categories: Sequence[Category], records: Iterable[Record], info: SplitInfo | None = None
) -> None:
    """Write a split's label files into `folder`, which the caller gets from `write_output`."""
    encoder = msgspec.json.Encoder()
    with (folder / ANNOTATIONS_FILE).open("wb") as file:
        for record in records:
            file.write(encoder.encode(record) + b"\n")
    write_json(folder / CATEGORIES_FILE, msgspec.to_builtins(list(categories)))
    write_split_info(folder, info or SplitInfo())


def link_images(split_folder: Path, images: Path) -> str:
    """Link a whole folder of images, and return what the records' paths start with."""
    try:
        (split_folder / "images").symlink_to(images, target_is_directory=True)
    except OSError:  # Windows, and some file systems
        return f"{images.as_posix()}/"
    return "images/"


def write_split_info(folder: Path, info: SplitInfo) -> None:
    stated = msgspec.to_builtins(info) | {"format_version": SPLIT_FORMAT}
    write_json(folder / INFO_FILE, {key: value for key, value in stated.items() if value is not None})
