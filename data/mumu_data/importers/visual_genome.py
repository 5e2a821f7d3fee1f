"""Visual Genome's objects. Names are free text, and an image's labels are far from complete."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from mumu_data.importers.boxes import BAD_BOX
from mumu_data.importers.source import Entry, Report, Source
from mumu_data.json_stream import stream_items
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.plurals import number_forms
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.split import Category, LabelledObject
from mumu_scoring.text_rules import normalize_label, single_line

T = TypeVar("T")
_Side = Annotated[float, msgspec.Meta(ge=0, le=1e9)]

_LICENCE = "Visual Genome (Krishna et al. 2017). CC BY 4.0."
_NOTE = "Its labels are sparse: only the categories boxed in an image are checked there, and all are partial."


class _Object(msgspec.Struct):
    x: float | None = None
    y: float | None = None
    w: float | None = None
    h: float | None = None
    names: list[str] = []
    synsets: list[str] = []

    @property
    def name(self) -> str:
        return normalize_label(single_line(self.names[0])).strip(" .,;:!?\"'") if self.names else ""


class _Objects(msgspec.Struct):
    objects: list[_Object]
    image_id: int | None = None
    id: int | None = None
    """What release 1.0 calls the image_id."""


class _ImageData(msgspec.Struct):
    width: _Side
    height: _Side
    image_id: int | None = None
    id: int | None = None


def read_visual_genome(
    report: Report, objects: Path, image_data: Path | None, min_count: int, progress: Progress = no_progress
) -> Source:
    """Categories with fewer than `min_count` objects are left out."""
    described = _items(image_data, _ImageData, progress) if image_data else ()
    sizes = {image.image_id or image.id: (round(image.width), round(image.height)) for image in described}
    synsets: dict[str, Counter[str]] = defaultdict(Counter)
    for image in _items(objects, _Objects, progress):
        for region in image.objects:
            synsets[region.name][region.synsets[0] if len(region.synsets) == 1 else ""] += 1
    synsets.pop("", None)
    by_name = {name: _category(name, votes.most_common(1)[0][0]) for name, votes in synsets.items()}
    counts: Counter[str] = Counter()
    categories: dict[str, Category] = {}
    for name, category in sorted(by_name.items(), key=lambda pair: (not pair[1].synset, pair[0])):
        counts[category.name] += synsets[name].total()
        categories.setdefault(category.name, category)
    labels = {name: c.name for name, c in by_name.items() if counts[c.name] >= min_count}
    entries = (_entry(image, sizes, labels, report) for image in _items(objects, _Objects, progress))
    kept = [categories[name] for name in sorted(set(labels.values()))]
    return Source("visual-genome", _LICENCE, entries, kept, free_text=True, notes=[_NOTE])


def _category(name: str, synset: str) -> Category:
    """The category of a typed name. A synset is used only if it spells the name, in either number.

    A program guessed the synsets, and took "lid" for eyelid.n.01.
    """
    lemma = normalize_label(synset.rsplit(".", 2)[0])
    return Category(lemma, synset=synset) if lemma and name in number_forms(lemma) else Category(name)


def _items(path: Path, kind: type[T], progress: Progress) -> Iterator[T]:
    for number, (_, item) in enumerate(stream_items(path, progress)):
        try:
            yield msgspec.convert(item, kind, strict=False)
        except msgspec.ValidationError as error:
            expected = "objects.json" if kind is _Objects else "image_data.json"
            raise MumuError(f"{path}, item {number}: {error}. Is it Visual Genome's {expected}?") from error


def _entry(
    image: _Objects, sizes: dict[int | None, tuple[int, int]], labels: dict[str, str], report: Report
) -> Entry:
    number = image.image_id or image.id
    names = [f"{folder}{number}.jpg" for folder in ("", "VG_100K/", "VG_100K_2/")]
    objects = []
    for region in image.objects:
        if not region.name:
            report(BAD_BOX, names[0], "it has no name")
        elif region.x is None or region.y is None or region.w is None or region.h is None:
            report(BAD_BOX, names[0], f"{region.name} lacks one of x, y, w and h")
        elif region.name not in labels:
            report("box of a category below --min-count, left out", names[0], region.name)
        else:
            box = region.x, region.y, region.x + region.w, region.y + region.h
            objects.append(LabelledObject(labels[region.name], box))
    if not objects:
        return Entry(names, sizes.get(number))
    return Entry(
        names, sizes.get(number), objects=objects, absent=[], partial=sorted({o.label for o in objects})
    )
