"""What a task has to define: its settings, its targets and its losses."""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from mumu_baseline import tasks
from mumu_baseline.runs import Run
from mumu_baseline.runtime.backbones.base import ImageFeatures
from mumu_baseline.runtime.images import Box, ImageGeometry
from mumu_baseline.runtime.model import UnifiedModel
from mumu_baseline.runtime.settings import Category, Section, Settings
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress
from mumu_scoring.common.textfiles import did_you_mean


class LabelledBox(NamedTuple):
    name: str
    box: Box
    """In unit coordinates of the sample's pixels."""
    crowd: bool = False


@dataclass
class Sample:
    """A drawn image with its labels. None means not labelled, or not drawn for that."""

    tags: np.ndarray
    """For each tag: 1 if present, 0 if absent, and -1 if nobody checked."""
    pixels: Tensor | None = None
    features: ImageFeatures | None = None
    """Instead of pixels, if they were cached."""
    captions: Sequence[str] = ()
    objects: list[LabelledBox] | None = None
    exhaustive: frozenset[str] = frozenset()
    """The categories that were looked for, and of which every object has a box."""
    step: int = 0
    path: Path = Path()
    variant: object = None
    geometry: ImageGeometry = ImageGeometry(1, 1)  # noqa: RUF009 (frozen)
    keeps_grid: bool = False
    targets: dict[str, Any] = field(default_factory=dict)
    """What each task's `targets` made of it."""
    problem: str | None = None


class Loss(NamedTuple):
    total: Tensor
    """Summed over the images or examples."""
    terms: int


class Task(ABC):
    """It is sent to the loader's workers, so it does not keep the model."""

    Config: ClassVar[type[Section]] = Section
    """The keys under `heads.NAME` of a config."""
    FIXED_KEYS: ClassVar[tuple[str, ...]] = ()
    """Those of them that the head's weights depend on, so that --init cannot change them."""
    weights: dict[str, float]
    """The weight of each loss that it can give."""

    def __init__(self, run: Run, model: UnifiedModel, settings: Settings) -> None:
        self.run, self.settings = run, settings

    @classmethod
    def head_settings(
        cls, config: Any, categories: Sequence[Category], captions: Iterable[Sequence[str]]
    ) -> Any:
        """What the head finds under `settings.heads[NAME]`. `captions` are those of each training image."""
        return config

    @classmethod
    def inherited_settings(cls, own: Any, categories: Sequence[Category], earlier: dict[str, Any]) -> Any:
        """Under --init: the result of `head_settings`, with what the earlier run's should add."""
        return own

    @classmethod
    def adapt(cls, config: Any, model: UnifiedModel, settings: Settings) -> Settings:
        """Fit the trained head to `settings.predict`."""
        return settings

    def start(  # noqa: B027
        self, model: UnifiedModel, some_features: Callable[[], list[ImageFeatures]], progress: Progress
    ) -> None:
        """Fill the head's tables before the first step."""

    def inherit(self, head: Any, weights: dict[str, Tensor], earlier: Run, progress: Progress) -> None:
        """Under --init, in place of `start`: take over the weights of the earlier run's head."""
        head.load_state_dict(weights)

    @abstractmethod
    def targets(self, sample: Sample, rng: np.random.Generator) -> Any:
        """What the sample teaches this task, or None. All randomness comes from `rng`."""

    @abstractmethod
    def losses(
        self, model: UnifiedModel, features: list[ImageFeatures], targets: list[Any]
    ) -> dict[str, Loss]:
        """For the samples that have targets. No image's loss may depend on the others."""


def head_task(name: str) -> type[Task]:
    names = [module.name for module in pkgutil.iter_modules(tasks.__path__) if module.ispkg]
    if name not in names:
        raise MumuError(f'heads: there is no head "{name}".{did_you_mean(name, names)}')
    return importlib.import_module(f"{tasks.__name__}.{name}").TASK
