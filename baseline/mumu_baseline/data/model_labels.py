"""What training takes from a teacher's labels. Wherever a person has answered, that answer stands."""

from collections.abc import Iterable, Sequence

import numpy as np

from mumu_baseline.runtime import settings
from mumu_baseline.runtime.vocabulary import Vocabulary
from mumu_scoring.predictions import Box
from mumu_scoring.rules import Rules
from mumu_scoring.split import Category, ModelBox, Record
from mumu_scoring.text_rules import normalize_label, single_line


def vocabulary_of(categories: Iterable[Category]) -> Vocabulary:
    return Vocabulary(settings.Category(name=item.name, synonyms=item.synonyms) for item in categories)


def resolve_names(categories: Sequence[Category], found: Iterable[Category]) -> dict[str, Category]:
    """For each of a teacher's categories, the one of `categories` that it stands for, or else itself."""
    lookup, resolved = vocabulary_of(categories).lookup, {}
    by_label = {normalize_label(single_line(category.name)): category for category in categories}
    for category in found:
        label = normalize_label(single_line(category.name)) or category.name
        resolved[category.name] = by_label.setdefault(lookup(label.split() or [label]) or label, category)
    return resolved


def certainties(boxes: Sequence[ModelBox], sure: float) -> list[float]:
    """1 for a box's best name from the confidence `sure` up. Below, it falls as OWL-ViT's precision does."""
    best: dict[Box, float] = {}
    for box in boxes:
        best[box.bbox_xyxy] = max(box.confidence, best.get(box.bbox_xyxy, max(sure, 1e-9)))
    return [(box.confidence / best[box.bbox_xyxy]) ** 2 for box in boxes]


def model_tags(record: Record, rules: Rules) -> tuple[np.ndarray, np.ndarray]:
    """For each tag: the teacher's confidence, or -1 if it has no say, and whether it merely kept silent."""
    given = record.model_labels.tags.confidences if record.model_labels and record.model_labels.tags else {}
    checked = record.checked_tags(rules)
    answers = [-1 if tag in checked else given.get(":".join(tag), -1) for tag in rules.tag_labels]
    return np.array([answer or 0 for answer in answers], np.float32), np.array([a is None for a in answers])
