"""What the rest of the code needs from a pretrained image-text model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .settings import Architecture
from .tokens import Tokens


class Prompts(NamedTuple):
    caption: str
    describe: str
    detect: str
    ground: str
    """`{}` stands for the phrases."""


class Example(NamedTuple):
    """A prompt about the image at position `image`, and the answer to learn, end token included."""

    image: int
    prompt: list[int]
    answer: list[int]


class Decoder(Protocol):
    """A batch of answers in the making."""

    logits: Tensor
    """[rows, vocabulary], for the next token."""

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        """Keep only `rows`, which may repeat, and give each its next token."""


class Backbone(nn.Module, ABC):
    prompts: ClassVar[Prompts]
    answer_prefix: ClassVar[str]

    def __init__(self, network: Any, tokenizer: Any, architecture: Architecture) -> None:
        super().__init__()
        self.network = network
        self.architecture = architecture
        size = network.get_output_embeddings().out_features
        self.tokens = Tokens(tokenizer, size, architecture.end_token, self.answer_prefix)

    @property
    def device(self) -> torch.device:
        return self.network.get_input_embeddings().weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.network.get_input_embeddings().weight.dtype

    @property
    def positions(self) -> int:
        return self.network.config.text_config.max_position_embeddings

    @property
    def longest_answer(self) -> int:
        return self.positions - 2

    def embed(self, tokens: Tensor) -> Tensor:
        return self.network.get_input_embeddings()(tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.network.get_output_embeddings()(hidden)

    def encode_images(self, pixels: Tensor) -> Tensor:
        """uint8 [images, 3, size, size] -> [images, tokens, width]: the features that all tasks share."""
        mean, std = (
            torch.tensor(values, device=self.device).view(3, 1, 1)
            for values in (self.architecture.mean, self.architecture.std)
        )
        return self.embed_pixels(((pixels.to(self.device) / 255 - mean) / std).to(self.dtype))

    def pad(self, rows: Sequence[Sequence[int]], *, left: bool = False) -> tuple[Tensor, Tensor]:
        """Stack rows of unequal length. The mask is true on what was given."""
        longest = max(map(len, rows))
        filler = [[self.tokens.end] * (longest - len(row)) for row in rows]
        padded = [[*gap, *row] if left else [*row, *gap] for row, gap in zip(rows, filler, strict=True)]
        mask = torch.arange(longest) < torch.tensor([len(row) for row in rows])[:, None]
        return torch.tensor(padded, device=self.device), (mask.flip(1) if left else mask).to(self.device)

    @abstractmethod
    def embed_pixels(self, pixel_values: Tensor) -> Tensor: ...

    @abstractmethod
    def contexts(self, features: Tensor) -> Tensor:
        """For each image, all the work that no prompt changes."""

    @abstractmethod
    def start(self, contexts: Sequence[Tensor], prompts: Sequence[list[int]]) -> Decoder:
        """Begin one answer for each pair of context and prompt."""

    @abstractmethod
    def answer_logits(self, features: Tensor, examples: Sequence[Example]) -> Tensor:
        """[answer tokens, vocabulary]: the logits that predict each token, example after example.

        The examples come in the order of their images.
        """
