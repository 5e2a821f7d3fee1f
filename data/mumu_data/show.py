"""A page of a split's label counts and sample images."""

import hashlib
import heapq
from collections.abc import Iterator
from pathlib import Path

from mumu_data.counts import LabelCounts
from mumu_data.splitting.organizer_files import file_names
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.git import exclude_from_git
from mumu_scoring.common.outputs import FileKind, head_has, write_output
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.common.textfiles import did_you_mean
from mumu_scoring.html import render_page, thumbnail_uri
from mumu_scoring.predictions import Box, Detection
from mumu_scoring.report.gallery import top_detections
from mumu_scoring.rules import NAMESPACES, Rules
from mumu_scoring.split import Record, Split
from mumu_scoring.text_rules import normalize_label

_PAGE = FileKind("page of a split", lambda path: head_has(path, "<!doctype html>", "<title>Split: "))
_CATEGORIES_OPEN = 15
_CATEGORIES_LISTED = 2000


def write_page(
    split: Split,
    out: Path,
    rules: Rules,
    *,
    samples: int,
    seed: int = 0,
    label: str | None = None,
    reveal: bool = False,
    progress: Progress = no_progress,
) -> None:
    """With a `label`, the samples are images that have this tag or category."""
    is_hidden = split.secret and not reveal
    if is_hidden and label:
        raise MumuError(f"{split.folder} is a secret split. Add --reveal to put its labels on a page.")
    with write_output(out, _PAGE) as scratch:
        page = _page(split, rules, 0 if is_hidden else samples, seed, label, progress)
        scratch.write_text(page, encoding="utf-8")
    if split.secret and reveal:
        exclude_from_git(out)


def _page(split: Split, rules: Rules, samples: int, seed: int, label: str | None, progress: Progress) -> str:
    """Without samples, the page has totals alone."""
    known = [
        *(normalize_label(c.name) for c in (*split.categories, *split.model_categories.values())),
        *(normalize_label(tag) for _, tag in rules.tag_labels),
    ]
    wanted = normalize_label(label) if label else None
    if wanted and wanted not in known:
        raise MumuError(
            f'"{label}" is no tag and no category of {split.folder}.{did_you_mean(wanted, known)}'
        )
    counts = LabelCounts()

    def counted() -> Iterator[Record]:
        for record in split.records(rules):
            counts.add(record)
            progress("Reading the labels", counts.images, 0)
            if not wanted or wanted in map(normalize_label, _labels(record)):
                yield record

    chosen = heapq.nsmallest(
        samples or 1, counted(), key=lambda r: hashlib.sha256(f"{seed}/{r.image_id}".encode()).digest()
    )[:samples]
    names = file_names(split)
    categories = sorted(split.categories, key=lambda category: (-counts.boxes[category.name], category.name))
    return render_page(
        Path(__file__).with_name("show.html"),
        name=split.folder.resolve().name,
        info=split.info,
        secret=split.secret,
        totals_only=not samples,
        counts=counts,
        label=label,
        tags={name: rules.tags[name] for name in NAMESPACES if counts.by_task[name]},
        category_count=len(categories),
        common=categories[:_CATEGORIES_OPEN],
        rarer=categories[_CATEGORIES_OPEN:_CATEGORIES_LISTED],
        novel={category.name for category in categories if category.novel},
        samples=[
            (
                record,
                _model_boxes(record, wanted) if not split.info.scored_teachers else [],
                names.get(record.image_id, record.image.removeprefix("images/")),
                thumbnail_uri(split.image_path(record)),
            )
            for record in chosen
        ],
    )


def _model_boxes(record: Record, wanted: str | None) -> list[tuple[str, Box]]:
    """Those of the wanted category, or else the few best."""
    boxes = [Detection(box.label, box.confidence, box.bbox_xyxy) for box in record.model_boxes or ()]
    shown = [box for box in boxes if normalize_label(box.label) == wanted] or top_detections(boxes)
    return [(f"{box.label} {box.score:.2f}", box.bbox_xyxy) for box in shown]


def _labels(record: Record) -> list[str]:
    tags = [label for labels in (record.tags or {}).values() for label in labels or ()]
    if record.model_labels and record.model_labels.tags:
        tags += [tag.partition(":")[2] for tag in record.model_labels.tags.given]
    return (
        tags + [box.label for box in record.objects or ()] + [box.label for box in record.model_boxes or ()]
    )
