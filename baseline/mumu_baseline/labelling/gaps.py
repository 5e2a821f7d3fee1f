"""What a photo lacks, and which of a teacher's answers fill that."""

from collections.abc import Mapping, Sequence

import msgspec
import torch

from mumu_baseline.data.model_labels import resolve_names, vocabulary_of
from mumu_baseline.labelling.teacher import Task, Teacher, Wanted
from mumu_baseline.runtime.models.box_ops import pairwise_iou
from mumu_scoring.split import Category, ModelBox, ModelLabels, Record, Split
from mumu_scoring.text_rules import normalize_label, single_line

_SAME_OBJECT_IOU, _SAME_NAME_IOU = 0.7, 0.5
# One name for each object would lose many: a cow is often a little more of a `bull`.
_SHARE_OF_BEST_NAME = 0.5
_MAX_BOXES = 100


class Gaps:
    def __init__(self, split: Split, teachers: Mapping[Task, Teacher], wanted: Wanted) -> None:
        self.split, self.teachers, self.wanted = split, teachers, wanted
        self.found = dict(split.model_categories)
        """The categories that have a model's box so far."""
        known = [*split.categories, *self.found.values()]
        listed = resolve_names(known, wanted.categories).values()
        self._listed = {category.name for category in listed}
        self._known = {normalize_label(single_line(c.name)): c for c in (*listed, *known)}
        self._lookup = vocabulary_of(self._known.values()).lookup

    def lacks(self, record: Record) -> list[Task]:
        """An earlier teacher's labels stay too."""
        earlier = record.model_labels or ModelLabels()
        return [task for task in self.teachers if not getattr(earlier, task) and self._is_open(record, task)]

    def _is_open(self, record: Record, task: Task) -> bool:
        if task == "boxes":
            return not (self.wanted.only and self._listed <= self._complete(record))
        if task == "tags":
            return not self._checked_tags(record).issuperset(self.teachers[task].tags)
        return not record.captions

    def _complete(self, record: Record) -> frozenset[str]:
        return self.split.checked_categories(record).difference(record.partial or ())

    def _checked_tags(self, record: Record) -> set[str]:
        return set(map(":".join, record.checked_tags(self.wanted.rules)))

    def fill(self, record: Record, answer: ModelLabels) -> None:
        labels = record.model_labels = record.model_labels or ModelLabels()
        if answer.boxes:
            objects = self._new_boxes(record, answer.boxes.objects)
            labels.boxes = msgspec.structs.replace(answer.boxes, objects=objects)
        if answer.tags:
            checked = self._checked_tags(record)
            unchecked = {tag: value for tag, value in answer.tags.confidences.items() if tag not in checked}
            labels.tags = msgspec.structs.replace(answer.tags, confidences=unchecked)
        labels.caption = labels.caption or answer.caption

    def _category(self, label: str) -> Category:
        label = normalize_label(single_line(label))
        return self._known.get(self._lookup(label.split()) or "") or Category(label)

    def _new_boxes(self, record: Record, offered: Sequence[ModelBox]) -> list[ModelBox]:
        """Best first: those of unchecked categories that are no other name for a person's box."""
        sure = (
            box
            for box in offered
            if box.confidence >= self.wanted.min_score and single_line(box.label).strip("_ ")
        )
        if not (boxes := sorted(sure, key=lambda box: -box.confidence)):
            return []
        people = [item for item in record.objects or () if not item.crowd]
        categories = [self._category(box.label) for box in boxes]
        names = [item.label for item in people] + [category.name for category in categories]
        numbers = torch.tensor(list(map(names.index, names)))
        corners = torch.tensor([item.bbox_xyxy for item in people] + [box.bbox_xyxy for box in boxes])
        scores = torch.tensor([torch.inf] * len(people) + [box.confidence for box in boxes])
        overlaps = pairwise_iou(corners, corners).triu(1)  # [the better box, the worse one]
        is_outdone = (overlaps > _SAME_OBJECT_IOU) & (_SHARE_OF_BEST_NAME * scores[:, None] > scores)
        is_repeated = (overlaps > _SAME_NAME_IOU) & (numbers[:, None] == numbers)
        dropped = (is_outdone | is_repeated).any(dim=0)[len(people) :].tolist()
        complete, kept = self._complete(record), list[ModelBox]()
        for box, category, is_dropped in zip(boxes, categories, dropped, strict=True):
            is_wanted = not self.wanted.only or category.name in self._listed
            if is_wanted and not is_dropped and category.name not in complete and len(kept) < _MAX_BOXES:
                kept.append(ModelBox(category.name, box.bbox_xyxy, box.confidence))
                self.found.setdefault(category.name, Category(category.name, category.synonyms))
        return kept
