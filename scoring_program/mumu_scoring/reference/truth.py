"""A split's labels as arrays. Rows are images, in the order of their ids."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from mumu_scoring.rules import Rules
from mumu_scoring.split import Record, Split

UNCHECKED = -1


@dataclass(frozen=True)
class GroundTruth:
    sizes: np.ndarray  # (images, 2): width, height
    tags: np.ndarray  # (images, tag labels): 1, 0 or UNCHECKED
    captioned_rows: np.ndarray  # (captioned images,)
    object_rows: np.ndarray  # (objects,)
    object_categories: np.ndarray  # (objects,)
    object_boxes: np.ndarray  # (objects, 4): x1, y1, x2, y2
    object_is_crowd: np.ndarray  # (objects,)
    checked_bits: np.ndarray  # (images, categories / 8)
    partial_bits: np.ndarray  # (images, categories / 8)

    def is_checked(self, rows: np.ndarray, categories: np.ndarray) -> np.ndarray:
        return _bits(self.checked_bits, rows, categories)

    def is_partial(self, rows: np.ndarray, categories: np.ndarray) -> np.ndarray:
        return _bits(self.partial_bits, rows, categories)

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for field in fields(self):
            np.save(folder / f"{field.name}.npy", getattr(self, field.name), allow_pickle=False)

    @classmethod
    def load(cls, folder: Path) -> "GroundTruth":
        return cls(
            **{field.name: np.load(folder / f"{field.name}.npy", allow_pickle=False) for field in fields(cls)}
        )


def _bits(packed: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return (packed[rows, columns >> 3] >> (columns & 7).astype(np.uint8)) & 1 == 1


def truth_of(split: Split, records: Sequence[Record], rules: Rules) -> GroundTruth:
    positions = split.category_positions

    def packed(names: Sequence[str] | frozenset[str]) -> np.ndarray:
        flags = np.zeros(len(positions), bool)
        flags[[positions[name] for name in names]] = True
        return np.packbits(flags, bitorder="little")

    tag_columns = {label: column for column, label in enumerate(rules.tag_labels)}
    tags = np.full((len(records), len(tag_columns)), UNCHECKED, np.int8)
    checked = np.zeros((len(records), len(packed(()))), np.uint8)
    partial = np.zeros_like(checked)
    everything = packed(list(positions))
    for row, record in enumerate(records):
        for label, applies in record.checked_tags(rules).items():
            tags[row, tag_columns[label]] = applies
        if record.objects is not None:
            checks_all = record.absent is None and record.covers is None
            checked[row] = everything if checks_all else packed(split.checked_categories(record))
        if record.partial:
            partial[row] = packed(record.partial)
    objects = [(row, found) for row, record in enumerate(records) for found in record.objects or ()]
    return GroundTruth(
        sizes=np.array([(record.width, record.height) for record in records], np.int64),
        tags=tags,
        captioned_rows=np.array([row for row, record in enumerate(records) if record.captions], np.int64),
        object_rows=np.array([row for row, _ in objects], np.int64),
        object_categories=np.array([positions[found.label] for _, found in objects], np.int64),
        object_boxes=np.array([found.bbox_xyxy for _, found in objects], np.float64).reshape(-1, 4),
        object_is_crowd=np.array([found.crowd for _, found in objects], bool),
        checked_bits=checked,
        partial_bits=partial,
    )
