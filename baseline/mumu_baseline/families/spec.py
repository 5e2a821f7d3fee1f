"""What a model family has to define."""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor, nn

from mumu_baseline import families
from mumu_baseline.config import ModelConfig
from mumu_baseline.families.checkpoints import Checkpoint
from mumu_baseline.runtime.settings import Architecture
from mumu_scoring.common.errors import MumuError

Part = str | Image.Image


@dataclass(frozen=True)
class Base:
    """A loaded model. A package gets what `save_pretrained` of the network and of the processor write."""

    network: Any
    processor: Any
    architecture: Architecture

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)


class Example(NamedTuple):
    """A prompt about the image at position `image`, and the answer to learn, end token included."""

    image: int
    prompt: list[int]
    answer: list[int]


class Family(ABC):
    @abstractmethod
    def recognise(self, config: dict[str, Any]) -> bool:
        """Whether a checkpoint with this config.json is of this family."""

    def prepare(self, model: ModelConfig, texts: Iterable[str], folder: Path) -> None:  # noqa: B027
        """Write into a new run's `folder` what `load` needs of the training `texts`, such as a tokenizer."""

    @abstractmethod
    def load(self, checkpoint: Checkpoint, model: ModelConfig, prepared: Path) -> Base:
        """Load in float32, with the same result every time."""

    def pretrained_parts(self, network: Any, *, with_image_encoder: bool) -> list[nn.Module]:
        """What LoRA adapts, or what learns in full at rank 0."""
        return [network] if with_image_encoder else [network.get_decoder(), network.get_output_embeddings()]

    def new_parts(self, network: Any) -> list[nn.Module]:
        """What starts with random weights, and so learns like a head."""
        return []

    def checkpoint_activations(self, network: Any) -> None:
        network.activation_checkpointing_enable()

    @abstractmethod
    def answer_logits(self, backbone: Any, image_tokens: Tensor, examples: Sequence[Example]) -> Tensor:
        """[answer tokens, vocabulary]: the logits that predict each token, example after example.

        The examples come in the order of their images.
        """

    def answer(self, backbone: Any, processor: Any, parts: Sequence[Part], limit: int) -> str:
        """Answer a free question of the QA tracks."""
        raise MumuError(f"A model of the {backbone.architecture.family} family cannot answer questions.")

    def requirements(self, network: Any) -> list[str]:
        """The packages that its backbone needs beyond the runtime's own."""
        return []


def family_named(name: str) -> Family:
    return importlib.import_module(f"{families.__name__}.{name}").FAMILY


def family_of(checkpoint: Checkpoint) -> Family:
    names = sorted(module.name for module in pkgutil.iter_modules(families.__path__) if module.ispkg)
    for family in map(family_named, names):
        if family.recognise(checkpoint.config):
            return family
    kind = checkpoint.config.get("model_type", "of no stated type")
    raise MumuError(
        f"{checkpoint.name} cannot be a backbone: its architecture ({kind}) is in none of the families "
        f"{', '.join(names)}. docs/participate/extending.md tells how to add one."
    )
