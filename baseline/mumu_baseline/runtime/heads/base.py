"""What every head takes and gives."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from torch import nn

from ..backbones.base import ImageFeatures
from ..boxes import ScoredBox
from ..settings import Settings


@dataclass
class Findings:
    """What the heads make of one image."""

    tags: dict[str, float] = field(default_factory=dict)
    """The probability of each `namespace:label`."""
    boxes: list[ScoredBox] = field(default_factory=list)


class Head(nn.Module, ABC):
    """A layer on the shared image features. The module `heads.NAME` defines one, as `HEAD`."""

    needs_grid: ClassVar[bool] = False

    def __init__(self, settings: Settings) -> None:
        super().__init__()

    @abstractmethod
    def predict(self, features: ImageFeatures, settings: Settings) -> list[Findings]:
        """One entry for each image."""
