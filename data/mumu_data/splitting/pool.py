"""All the sources' images. Records wait in a scratch file, and only their hashes stay in memory."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from mumu_data.fingerprints import (
    CONTENT_BYTES,
    FINGERPRINT,
    Fingerprint,
    StoredFingerprints,
    take_fingerprint,
)
from mumu_data.importers.info import ImportInfo, read_import_info
from mumu_data.importers.source import Report
from mumu_data.parallel import map_in_order
from mumu_data.splitting.recipe import SourceRecipe, Use
from mumu_data.splitting.vocabulary import build_vocabulary
from mumu_scoring.common.fingerprints import file_fingerprints
from mumu_scoring.common.progress import Progress
from mumu_scoring.rules import Rules
from mumu_scoring.split import Category, Record, Split, load_split

GOOD_QUALITY = "quality_good"
UNRATED, RATED_GOOD, RATED_OTHERWISE = range(3)
_BATCH_SIZE = 2000

Stratum = tuple[str, str, str, str]
"""A task, a tag namespace, a source and a tag. Evaluation splits are balanced over each in turn."""


@dataclass(frozen=True)
class PoolSource:
    split: Split
    use: Use
    imported: ImportInfo

    @property
    def name(self) -> str:
        return self.imported.source or self.split.folder.name

    @property
    def own_categories(self) -> list[Category]:
        added = self.imported.added_synonyms
        return [
            replace(
                category,
                synonyms=tuple(s for s in category.synonyms if s not in added.get(category.name, ())),
            )
            for category in self.split.categories
        ]


def open_sources(recipes: Sequence[SourceRecipe]) -> list[PoolSource]:
    """Load the sources, sorted by name so that their order in the recipe changes nothing."""
    sources = [
        PoolSource(load_split(Path(recipe.path).absolute()), recipe.use, read_import_info(Path(recipe.path)))
        for recipe in recipes
    ]
    return sorted(sources, key=lambda source: (source.name, source.split.folder.name))


def is_annotated(record: Record) -> bool:
    tagged = any(labels is not None for labels in (record.tags or {}).values())
    return bool(tagged or record.captions or record.objects or record.covers or record.absent)


class Pool:
    """Images are numbered from 0. Records are in the merged vocabulary, with absolute image paths."""

    def __init__(self, sources: Sequence[PoolSource], scratch: BinaryIO, rules: Rules) -> None:
        self.sources = sources
        self.vocabulary = build_vocabulary([(s.own_categories, s.imported.free_text) for s in sources])
        self.source_of = array("i")
        self.quality = bytearray()
        self.strata: dict[Stratum, array[int]] = defaultdict(lambda: array("i"))
        self.box_counts: Counter[str] = Counter()
        self.source_sets = [self._add_sets(position) for position in range(len(sources))]
        self._rules, self._scratch = rules, scratch
        self._ends = array("q", [0])
        self._packed = bytearray()
        self._encode, self._decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Record).decode

    def __len__(self) -> int:
        return len(self.source_of)

    @cached_property
    def fingerprints(self) -> np.ndarray:
        return np.frombuffer(self._packed, FINGERPRINT)

    def content(self, image: int) -> bytes:
        start = image * FINGERPRINT.itemsize
        return bytes(self._packed[start : start + CONTENT_BYTES])

    def record(self, image: int) -> Record:
        self._scratch.seek(self._ends[image])
        return self._decode(self._scratch.read(self._ends[image + 1] - self._ends[image]))

    def fill(self, report: Report, progress: Progress, *, keep_unlabelled: bool = False) -> None:
        for position, source in enumerate(self.sources):
            stored = StoredFingerprints(source.split.folder)
            for (record, imported, _), image in _with_fingerprints(self._records(position, stored)):
                if not (keep_unlabelled or record.model_labels or is_annotated(record)):
                    report("no label, left out", record.image, "")
                elif isinstance(image, str):
                    report("missing or broken image, left out", record.image, image)
                elif imported and _is_another_photo(image, imported, stored):
                    report("another photo than was imported, left out", record.image, "import it again")
                elif (record.width, record.height) != (image.width, image.height):
                    sizes = f"labelled as {record.width}x{record.height}, but is {image.width}x{image.height}"
                    report("wrong size, left out", record.image, sizes)
                else:
                    self._add(position, record, image)
                    progress("Reading the sources", len(self), 0)

    def _add_sets(self, position: int) -> dict[str | None, str]:
        """Name the source's sets in the merged vocabulary. None stands for all of its categories."""
        source, renames = self.sources[position], self.vocabulary.renames[position]
        named: dict[str | None, str] = {}
        for name, members in sorted(source.split.category_sets.items()):
            named[name] = self.vocabulary.add_set(name, frozenset(renames[member] for member in members))
        everything = frozenset(renames.values())
        same = [name for name in named.values() if self.vocabulary.sets[name] == everything]
        if everything:
            named[None] = same[0] if same else self.vocabulary.add_set(source.name, everything)
        return named

    def _records(
        self, position: int, stored: StoredFingerprints
    ) -> Iterator[tuple[Record, Fingerprint | None]]:
        source, renames = self.sources[position], self.vocabulary.renames[position]
        folder = f"{source.split.folder}/"
        for record in source.split.records(self._rules):
            imported = stored.get(record.image)
            relative = record.image.startswith("images/")  # The usual case, and much quicker than pathlib.
            record.image = folder + record.image if relative else str(source.split.image_path(record))
            record.source = source.name
            if record.objects is not None:
                for box in record.objects:
                    box.label = renames[box.label]
                if record.covers is not None or record.absent is None:
                    record.covers = self.source_sets[position].get(record.covers)
                record.absent = [renames[name] for name in record.absent or ()]
                record.partial = [renames[name] for name in record.partial or ()]
            yield record, imported

    def _add(self, position: int, record: Record, image: Fingerprint) -> None:
        for stratum in _strata(record):
            self.strata[stratum].append(len(self))
        quality = (record.tags or {}).get("quality")
        self.quality.append(
            UNRATED if quality is None else RATED_GOOD if quality == [GOOD_QUALITY] else RATED_OTHERWISE
        )
        self.box_counts.update([box.label for box in record.objects or ()])
        self.source_of.append(position)
        self._packed += image.packed()
        self._ends.append(self._ends[-1] + self._scratch.write(self._encode(record)))


class _SourceImage(NamedTuple):
    record: Record
    imported: Fingerprint | None
    is_unchanged: bool


def _with_fingerprints(
    records: Iterator[tuple[Record, Fingerprint | None]],
) -> Iterator[tuple[_SourceImage, Fingerprint | str]]:
    """Only images that are new or have changed since the import are decoded."""
    images = (
        _SourceImage(record, imported, imported is not None and digest.startswith(imported.content.hex()))
        for batch in iter(lambda: list(islice(records, _BATCH_SIZE)), [])
        for (record, imported), digest in zip(
            batch, file_fingerprints([r.image for r, _ in batch]), strict=True
        )
    )
    return map_in_order(
        lambda image: (
            image.imported if image.imported and image.is_unchanged else take_fingerprint(image.record.image)
        ),
        images,
        is_slow=lambda image: not image.is_unchanged,
    )


def _is_another_photo(image: Fingerprint, imported: Fingerprint, stored: StoredFingerprints) -> bool:
    """A photo that was saved again keeps its labels. One that took another's name does not."""
    return image != imported and (image.content in stored.contents or not image.looks_like(imported))


def _strata(record: Record) -> Iterator[Stratum]:
    source = record.source or ""
    if record.objects is not None:
        yield "detection", "", source, ""
    if record.captions:
        yield "captioning", "", source, ""
    for namespace, labels in (record.tags or {}).items():
        if labels is not None:
            yield from (("tagging", namespace, source, label) for label in labels or [""])
