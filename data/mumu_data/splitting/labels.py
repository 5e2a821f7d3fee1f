"""Merges the labels that several sources give one photo, and removes the categories that a split lacks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import TypeVar

from msgspec.structs import astuple, replace

from mumu_data.splitting.copies import quality_verdicts
from mumu_data.splitting.novel import CategoryPlan
from mumu_data.splitting.pool import GOOD_QUALITY
from mumu_data.tags import agreed
from mumu_scoring.rules import Rules
from mumu_scoring.split import LabelledObject, ModelBox, ModelLabels, Record

AnyBox = TypeVar("AnyBox", LabelledObject, ModelBox)
CategorySets = Mapping[str, frozenset[str]]


def split_record(
    parts: Sequence[Record],
    sets: CategorySets,
    kept: Set[str],
    kept_sets: Set[str],
    rules: Rules,
    *,
    assume_good: bool,
) -> Record:
    """A photo's labels in a split that has the categories `kept`, from its record in each source."""
    record = merge_records(parts, sets, rules)
    if assume_good:
        record.set_tags(quality_verdicts(GOOD_QUALITY, rules) | record.checked_tags(rules), rules)
    keep_categories(record, kept, kept_sets)
    return record


def merge_records(records: Sequence[Record], sets: CategorySets, rules: Rules) -> Record:
    """One record on the first one's file, which says all that any of them says."""
    first = records[0]
    if len(records) == 1:
        return first
    merged = Record(first.image_id, first.image, first.width, first.height)
    merged.source = "+".join(sorted({record.source or "" for record in records}))
    merged.set_tags(agreed(pair for record in records for pair in record.checked_tags(rules).items()), rules)
    for record in records:
        known = set(merged.captions or ())
        merged.captions = [
            *(merged.captions or ()),
            *(c for c in record.captions or () if c not in known),
        ] or None
    if boxed := [record for record in records if record.objects is not None]:
        _merge_objects(merged, boxed, sets)
    return merged


def _merge_objects(merged: Record, records: Sequence[Record], sets: CategorySets) -> None:
    """Each category takes its boxes from one source, or every object would be boxed twice."""
    offers: dict[str, list[tuple[bool, list[LabelledObject]]]] = defaultdict(list)
    for record in records:
        by_label: dict[str, list[LabelledObject]] = defaultdict(list)
        for box in record.objects or ():
            by_label[box.label].append(_scaled(box, record, merged))
        for label, objects in by_label.items():
            offers[label].append((label not in (record.partial or ()), objects))
    best = {
        label: max(rivals, key=lambda offer: (offer[0], len(offer[1]))) for label, rivals in offers.items()
    }
    merged.objects = [box for _, objects in best.values() for box in objects]
    complete = {label for label, (exhaustive, _) in best.items() if exhaustive}
    merged.partial = sorted({label for record in records for label in record.partial or ()} - complete)
    covers = sorted(
        {record.covers for record in records if record.covers}, key=lambda name: (-len(sets[name]), name)
    )
    merged.covers = covers[0] if covers else None
    checked = {label for record in records for label in record.absent or ()}.union(
        *map(sets.__getitem__, covers[1:])
    )
    merged.absent = sorted(checked - best.keys() - (sets[covers[0]] if covers else frozenset()))


def _scaled(box: AnyBox, source: Record, target: Record) -> AnyBox:
    if (source.width, source.height) == (target.width, target.height):
        return box
    across, down = target.width / source.width, target.height / source.height
    x1, y1, x2, y2 = box.bbox_xyxy
    corners = round(x1 * across, 2), round(y1 * down, 2), round(x2 * across, 2), round(y2 * down, 2)
    return replace(box, bbox_xyxy=corners)


def public_model_labels(parts: Sequence[Record], photo: Record, plan: CategoryPlan) -> ModelLabels | None:
    """Those of the first source that has any, without novel objects, or a caption that names a hidden one."""
    if not (part := next((part for part in parts if part.model_labels), None)) or not part.model_labels:
        return None
    boxes, tags, caption = astuple(part.model_labels)
    if boxes:
        kept = [_scaled(box, part, photo) for box in boxes.objects if not plan.any_novel.within(box.label)]
        boxes = replace(boxes, objects=kept)
    caption = None if caption and plan.hidden.within(caption.text) else caption
    return ModelLabels(boxes, tags, caption) if boxes or tags or caption else None


def keep_categories(record: Record, kept: Set[str], kept_sets: Set[str]) -> None:
    """Remove every trace of the other categories from a record."""
    if record.objects is None:
        return
    record.objects = [box for box in record.objects if box.label in kept]
    record.covers = record.covers if record.covers in kept_sets else None
    record.partial = sorted({label for label in record.partial or () if label in kept}) or None
    absent = sorted({label for label in record.absent or () if label in kept})
    # Without covers, a missing `absent` would claim that every category was checked.
    record.absent = absent if absent or not record.covers else None
    if not (record.objects or record.covers or absent):
        record.objects = record.absent = record.partial = None
