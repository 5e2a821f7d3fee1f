"""Makes a split of a source: finds and reads each image, checks the labels, and lists every problem."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import msgspec

from mumu_data.fingerprints import FINGERPRINTS_FILE, Fingerprint, stored_row, take_fingerprint
from mumu_data.importers.boxes import CLIPPED_BOX, fit_boxes
from mumu_data.importers.image_folder import ImageFolder, path_parts
from mumu_data.importers.info import (
    IMPORT_FILE,
    LABEL_COUNTS,
    LABEL_FILES,
    ImportInfo,
    check_same_data,
    check_same_inputs,
)
from mumu_data.importers.source import MISSING_IMAGE, Entry, Report, Source
from mumu_data.parallel import map_in_order
from mumu_data.synonyms import with_synonyms
from mumu_data.tags import Tag
from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.errors import MumuError, listed
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.common.outputs import FolderKind, Inputs, json_has, write_output
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.common.tables import csv_writer
from mumu_scoring.rules import Rules
from mumu_scoring.split import (
    Record,
    SplitInfo,
    link_images,
    write_split_files,
)
from mumu_scoring.text_rules import single_line

PROBLEMS_FILE = "problems.csv"

_log = logging.getLogger(__name__)
_UNSAFE_IN_ID = re.compile(r"[^\w.-]+")


def _files_of_an_import(folder: Path) -> list[str]:
    if not json_has(folder / IMPORT_FILE, "format_version", "source", "counts", "problems"):
        return []
    return [IMPORT_FILE, PROBLEMS_FILE, "fingerprints-1.bin", FINGERPRINTS_FILE, *LABEL_FILES, "images"]


def write_import(
    read: Callable[[Report], Source],
    images: ImageFolder,
    out: Path,
    rules: Rules,
    *,
    inputs: Inputs = (),
    overwrite: bool = False,
    progress: Progress = no_progress,
    inspect: Callable[[str], Fingerprint | str] = take_fingerprint,
) -> ImportInfo:
    """Write the split `out`. Without `overwrite`, it replaces only an unedited import of the same data."""
    paths = [str(Path(path).resolve()) for path in (images.folder, *inputs) if path]
    with (
        write_output(out, FolderKind("import", _files_of_an_import), paths) as scratch,
        csv_writer(scratch / PROBLEMS_FILE, ("problem", "item", "details")) as list_problem,
        (scratch / FINGERPRINTS_FILE).open("wb") as fingerprints,
    ):
        if not overwrite:
            check_same_inputs(out, paths)
        job = _Import(images, rules, list_problem, progress, inspect)
        unpacked = images.unpack_shards(scratch / "images", progress)
        source = read(job.report)
        records = job.records(
            source, "images/" if unpacked else link_images(scratch, images.folder), fingerprints
        )
        categories = with_synonyms(source.categories)
        write_split_files(scratch, categories, records, SplitInfo(licences={source.name: source.licence}))
        job.check_outcome(source)
        if not overwrite:
            fingerprints.flush()
            check_same_data(out, scratch, job.counts)
        info = ImportInfo(
            source=source.name,
            free_text=source.free_text,
            notes=source.notes,
            counts={**job.counts, "categories": len(categories)},
            problems=dict(job.problems),
            inputs=paths,
            written={name: fingerprint(scratch / name) for name in LABEL_FILES},
            added_synonyms={
                category.name: list(category.synonyms[len(given.synonyms) :])
                for given, category in zip(source.categories, categories, strict=True)
            },
        )
        write_json(scratch / IMPORT_FILE, msgspec.to_builtins(info))
    return info


@dataclass
class _Import:
    images: ImageFolder
    rules: Rules
    list_problem: Callable[..., None]
    progress: Progress
    inspect: Callable[[str], Fingerprint | str]
    counts: Counter[str] = field(default_factory=Counter)
    problems: Counter[str] = field(default_factory=Counter)
    first_problems: dict[str, str] = field(default_factory=dict)
    tag_answers: set[tuple[Tag, bool]] = field(default_factory=set)
    ids: set[str] = field(default_factory=set)

    def report(self, kind: str, item: object, details: str) -> None:
        self.problems[kind] += 1
        self.first_problems.setdefault(kind, f"{item}: {details}")
        self.list_problem(kind, str(item), details)

    def records(self, source: Source, prefix: str, fingerprints: BinaryIO) -> Iterator[Record]:
        located = self._with_files(source.entries)
        for (entry, path), image in map_in_order(
            lambda pair: self.inspect(self.images.absolute(pair[1])), located
        ):
            if isinstance(image, str):
                self.report("broken image, left out", path, image)
                continue
            fit_boxes(entry, image, source, self.report)
            record = Record(
                self._new_id(path),
                prefix + path,
                image.width,
                image.height,
                objects=entry.objects,
                covers=entry.covers,
                absent=entry.absent,
                partial=entry.partial or None,
                captions=self._captions(entry),
                source=source.name,
            )
            if entry.tags:
                record.set_tags(entry.tags, self.rules)
                self.tag_answers.update(entry.tags.items())
            fingerprints.write(stored_row(record.image, image))
            self.counts["images"] += 1
            self.counts["tagged images"] += bool(record.tags)
            self.counts["boxes"] += len(record.objects or ())
            self.counts["captions"] += len(record.captions or ())
            self.progress("Reading images", self.counts["images"], 0)
            yield record

    def check_outcome(self, source: Source) -> None:
        causes = "; ".join(
            f"{self.problems[kind]:,} x {kind} ({text})" for kind, text in self.first_problems.items()
        )
        if not self.counts["images"]:
            raise MumuError(f"No image could be imported: {causes or 'the labels name none'}.")
        has_labels = any(self.counts[kind] for kind in LABEL_COUNTS)
        if not (has_labels or source.unlabelled) and (causes or not source.categories):
            raise MumuError(f"No image got a label: {causes or 'the files or the mapping give none'}.")
        if source.may_be_corners and self.problems[CLIPPED_BOX] > self.counts["boxes"] / 4:
            raise MumuError(
                "Many boxes reach past the edge, and they all look like x1, y1, x2, y2. COCO's bbox is x, y, "
                'width, height. Convert them, or give each annotation "bbox_mode": 0, as Detectron2 does.'
            )
        if lone := sorted(tag[1] for tag, _ in self.tag_answers if (tag, False) not in self.tag_answers):
            _log.warning(
                "No photo here is known to lack these tags: %s. Such a tag is neither learned nor scored, "
                "unless another source has photos without it. Add some, in a folder `not %s` or with a 0 in "
                "a table.",
                listed(lone),
                lone[0],
            )

    def _with_files(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, str]]:
        named_by: dict[str, str] = {}
        for entry in entries:
            self.counts["images listed"] += 1
            name, files = entry.names[0], self.images.find(entry.names)
            if not files:
                self.report(MISSING_IMAGE, name, f"not under {self.images.folder}")
            elif len(files) > 1:
                self.report("several files fit, left out", name, ", ".join(files[:3]))
            elif any("\ud800" <= character <= "\udfff" for character in files[0] if not files[0].isascii()):
                self.report("file name is not Unicode, left out", name, "rename the file")
            elif files[0] not in named_by:
                named_by[files[0]] = name
                yield entry, files[0]
            elif path_parts(named_by[files[0]].casefold()) == path_parts(name.casefold()):
                self.report("image listed again, left out", name, "its first entry is kept")
            else:
                raise MumuError(
                    f'"{named_by[files[0]]}" and "{name}" both lead to {self.images.absolute(files[0])}, so '
                    "one would get the wrong labels. Give --images the folder in which these paths start."
                )

    def _new_id(self, path: str) -> str:
        """The file's stem, as `mumu pack` would name it, or the whole path where that is taken."""
        stem = path.rpartition("/")[2].rsplit(".", 1)[0] or path
        image_id = _UNSAFE_IN_ID.sub("_", path) if stem in self.ids else stem
        while image_id in self.ids:
            image_id += "_"
        self.ids.add(image_id)
        return image_id

    def _captions(self, entry: Entry) -> list[str] | None:
        captions = [single_line(caption) for caption in entry.captions or ()]
        for _ in range(captions.count("")):
            self.report("empty caption, left out", entry.names[0], "it has no text")
        return list(filter(None, captions)) or None
