"""What the heads make of an image, read from their outputs in torch or in NumPy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .boxes import ScoredBox


@dataclass
class Findings:
    tags: dict[str, float] = field(default_factory=dict)
    """The probability of each `namespace:label`."""
    boxes: list[ScoredBox] = field(default_factory=list)


def read_findings(outputs: Mapping[str, Any], names: Sequence[str]) -> list[Findings]:
    """One entry for each image. `Head.outputs` says what the arrays hold."""
    found = []
    for rows in zip(*(array.tolist() for array in outputs.values()), strict=True):
        own, findings = dict(zip(outputs, rows, strict=True)), Findings()
        if "tags" in own:
            findings.tags = dict(zip(names, own["tags"], strict=True))
        if "boxes" in own:
            boxes = zip(own["names"], own["scores"], own["boxes"], strict=True)
            findings.boxes = [
                ScoredBox(names[row], score, tuple(box)) for row, score, box in boxes if score > 0
            ]
        found.append(findings)
    return found
