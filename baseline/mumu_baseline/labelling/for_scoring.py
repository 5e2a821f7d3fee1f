"""--for-scoring: model labels are copied into the fields that are scored, for those who have no others."""

import msgspec

from mumu_baseline.config import TrainConfig
from mumu_scoring.predictions import Detection
from mumu_scoring.report.gallery import best_per_location
from mumu_scoring.rules import Rules
from mumu_scoring.split import Category, LabelledObject, Record, Split

_SEARCHED = "model-labelled"
"""The set of the categories that a teacher has found."""


def scored_categories(split: Split) -> list[Category]:
    """Those of the split, and then the teacher's own."""
    found = split.model_categories
    return [
        msgspec.structs.replace(category, sets=tuple(dict.fromkeys([*category.sets, _SEARCHED])))
        if category.name in found
        else category
        for category in (
            *split.categories,
            *(c for c in found.values() if c.name not in split.category_positions),
        )
    ]


def make_scored(record: Record, split: Split, rules: Rules) -> Record:
    """People's answers stay."""
    checked, labels = split.checked_categories(record), record.model_labels
    if split.model_categories and record.model_boxes is not None and record.covers != _SEARCHED:
        listed = (box for box in record.model_boxes if box.label in split.model_categories)
        offered = [Detection(box.label, box.confidence, box.bbox_xyxy) for box in listed]
        # A doubtful box is a crowd region, where a detection counts neither way.
        sure = {id(box) for box in best_per_location(offered) if box.score >= TrainConfig().pseudo_box_score}
        added = [LabelledObject(box.label, box.bbox_xyxy, id(box) not in sure) for box in offered]
        record.objects, record.covers = [*(record.objects or ()), *added], _SEARCHED
        record.absent = sorted(checked.difference(item.label for item in record.objects)) or None
    elif record.objects is not None and record.covers is None:
        # Nobody looked here for the categories that are new.
        record.absent = sorted(checked.difference(item.label for item in record.objects))
    if labels and labels.tags:
        confidences, given = labels.tags.confidences, labels.tags.given
        verdicts = {tag: ":".join(tag) in given for tag in rules.tag_labels if ":".join(tag) in confidences}
        record.set_tags(verdicts | record.checked_tags(rules), rules)
    if labels and labels.caption and not record.captions:
        record.captions = [labels.caption.text]
    return record
