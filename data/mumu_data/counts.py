"""Label counts of a split, for the data card and the page of `mumu data show`."""

from collections import Counter
from dataclasses import dataclass, field

from mumu_data.tags import Tag
from mumu_scoring.split import Record


@dataclass
class LabelCounts:
    images: int = 0
    captions: int = 0
    by_source: Counter[str] = field(default_factory=Counter)
    by_task: Counter[str] = field(default_factory=Counter)
    """Images annotated for detection, for captioning and for each tag namespace."""
    boxes: Counter[str] = field(default_factory=Counter)
    """Objects of each category, without crowd regions."""
    crowds: int = 0
    positives: Counter[Tag] = field(default_factory=Counter)
    unchecked: Counter[Tag] = field(default_factory=Counter)
    model_boxes: Counter[str] = field(default_factory=Counter)
    model_tags: Counter[str] = field(default_factory=Counter)
    by_teacher: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Images with each teacher's boxes, tags or caption."""

    def add(self, record: Record) -> None:
        self.images += 1
        if added := record.model_labels:
            kinds = {"boxes": added.boxes, "tags": added.tags, "captions": added.caption}
            self.by_teacher.update((kind, labels.teacher) for kind, labels in kinds.items() if labels)
            self.model_boxes.update(box.label for box in record.model_boxes or ())
            self.model_tags.update(list(added.tags.given) if added.tags else ())
        self.by_source[record.source or "unnamed"] += 1
        if record.objects is not None:
            self.by_task["detection"] += 1
            labels = [box.label for box in record.objects if not box.crowd]
            self.boxes.update(labels)
            self.crowds += len(record.objects) - len(labels)
        if record.captions:
            self.by_task["captioning"] += 1
            self.captions += len(record.captions)
        for namespace, present in (record.tags or {}).items():
            if present is not None:
                self.by_task[namespace] += 1
                self.positives.update({(namespace, label) for label in present})
                unchecked = (record.unchecked_tags or {}).get(namespace) or ()
                self.unchecked.update({(namespace, label) for label in unchecked})

    def negatives(self, tag: Tag) -> int:
        return self.by_task[tag[0]] - self.unchecked[tag] - self.positives[tag]
