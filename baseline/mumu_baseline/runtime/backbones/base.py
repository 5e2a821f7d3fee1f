"""What the rest of the code needs from a pretrained model."""

import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..generation.arrays import Array, beside
from ..generation.decoding import Decoder
from ..generation.tokens import Tokens
from ..settings import Architecture


class Prompts(NamedTuple):
    caption: str
    describe: str
    detect: str
    ground: str
    """`{}` stands for the phrases."""


class ImageFeatures(NamedTuple):
    """What one pass of the image encoder gives to all tasks."""

    tokens: Tensor
    """[images, tokens, width], for the language model."""
    grid: Tensor | None = None
    """[images, side, side, width]: several depths of the encoder, side by side."""
    statistics: Tensor | None = None
    """[images, 2 x width]: the mean and the standard deviation of each of the grid's channels."""

    def unbind(self) -> list["ImageFeatures"]:
        """A batch of one for each image."""
        columns = ([None] * len(self.tokens) if part is None else part.split(1) for part in self)
        return [ImageFeatures(*parts) for parts in zip(*columns, strict=True)]

    def to(self, device: torch.device) -> "ImageFeatures":
        at_once = device.type != "cpu"
        rest = (None if part is None else part.to(device, non_blocking=at_once) for part in self[1:])
        return ImageFeatures(self.tokens.to(device, non_blocking=at_once), *rest)


def join_features(parts: Sequence[ImageFeatures], *, with_grid: bool = False) -> ImageFeatures:
    columns = zip(*(part if with_grid else part._replace(grid=None) for part in parts), strict=True)
    return ImageFeatures._make(None if column[0] is None else torch.cat(column) for column in columns)


def as_grid(output: Tensor) -> Tensor:
    """A layer's output for square images as [images, side, side, width], without any class tokens."""
    if output.ndim == 3:
        side = math.isqrt(output.shape[1])
        return output[:, -(side**2) :].unflatten(1, (side, side))
    return output.permute(0, 2, 3, 1) if output.shape[2] == output.shape[3] else output


def on_one_grid(depths: Sequence[Tensor]) -> list[Tensor]:
    """Normalise layers' outputs, and bring them to the resolution of the last but one."""
    grids = [functional.layer_norm(grid, grid.shape[-1:]) for grid in map(as_grid, depths)]
    side = grids[-2:][0].shape[1]

    def fitted(grid: Tensor) -> Tensor:
        # A finer layer keeps its detail, as more channels.
        factor = max(1, round(grid.shape[1] / side))
        maps = functional.interpolate(grid.permute(0, 3, 1, 2), size=side * factor)
        return functional.pixel_unshuffle(maps, factor).permute(0, 2, 3, 1)

    return [grid if grid.shape[1] == side else fitted(grid) for grid in grids]


def causal_mask(is_real: Tensor, queries: int) -> Tensor:
    """[rows, keys] -> [rows, 1, queries, keys], for the last positions.

    transformers takes a mask of four dimensions as it is. Any other it reads, and so waits for the device.
    """
    keys = is_real.shape[1]
    ahead = torch.arange(keys, device=is_real.device)
    ahead = ahead - ahead[keys - queries :, None]
    return ((is_real[:, None] & (ahead < 0)) | (ahead == 0))[:, None]


class Backbone(nn.Module, ABC):
    prompts: ClassVar[Prompts]
    answer_prefix: ClassVar[str]

    def __init__(self, network: Any, tokenizer: Any, architecture: Architecture) -> None:
        super().__init__()
        self.network = network
        self.architecture = architecture
        size = network.get_output_embeddings().out_features
        self.tokens = Tokens(tokenizer, size, architecture.end_token, self.answer_prefix)

    @classmethod
    def load_network(cls, folder: Path, **options: Any) -> Any:
        """Load what `save_pretrained` wrote into a package. `options` are those of `from_pretrained`."""
        from transformers import AutoModelForImageTextToText

        return load_whole(AutoModelForImageTextToText, folder, attn_implementation="sdpa", **options)

    @property
    def device(self) -> torch.device:
        return self.network.get_input_embeddings().weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.network.get_input_embeddings().weight.dtype

    @property
    def positions(self) -> int:
        return self.network.config.get_text_config().max_position_embeddings

    @property
    def longest_answer(self) -> int:
        return self.positions - 2

    def upload(self, values: Any) -> Tensor:
        """The host's numbers on the device. Unlike `torch.tensor(device=...)`, this does not wait for it."""
        return beside(self.network.get_input_embeddings().weight, values)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.network.get_input_embeddings()(tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.network.get_output_embeddings()(hidden)

    def normalise(self, pixels: Array) -> Tensor:
        mean, std = self.upload(torch.tensor([self.architecture.mean, self.architecture.std]))[
            ..., None, None
        ]
        return ((self.upload(pixels) / 255 - mean) / std).to(self.dtype)

    @contextmanager
    def recording(self, layers: Sequence[str]) -> Iterator[list[Tensor]]:
        """Yield a list that collects the outputs of these layers of the network."""
        outputs: list[Tensor] = []

        def record(_layer: nn.Module, _inputs: Any, output: Any) -> None:
            outputs.append(output if isinstance(output, Tensor) else output[0])

        with ExitStack() as hooks:
            for name in layers:
                hooks.enter_context(self.network.get_submodule(name).register_forward_hook(record))
            yield outputs

    def encode_images(self, pixels: Array, *, with_grid: bool = False) -> ImageFeatures:
        """`pixels` are uint8 [images, 3, size, size]."""
        with self.recording(self.architecture.grid_layers if with_grid else ()) as depths:
            tokens = self.embed_pixels(self.normalise(pixels))
        return ImageFeatures(tokens, torch.cat(on_one_grid(depths), dim=-1) if with_grid else None)

    def pad(self, rows: Sequence[Sequence[int]], *, left: bool = False) -> tuple[Tensor, Tensor]:
        """Stack rows of unequal length. The mask is true on what was given."""
        longest = max(map(len, rows))
        filler = [[self.tokens.end] * (longest - len(row)) for row in rows]
        padded = [[*gap, *row] if left else [*row, *gap] for row, gap in zip(rows, filler, strict=True)]
        mask = torch.arange(longest) < torch.tensor([len(row) for row in rows])[:, None]
        return self.upload(padded), self.upload(mask.flip(1) if left else mask)

    @abstractmethod
    def embed_pixels(self, pixel_values: Tensor) -> Tensor:
        """Run the image encoder: [images, tokens, width]."""

    @abstractmethod
    def prefill(self, image_tokens: Tensor) -> Tensor:
        """For each image, all the work that no prompt changes."""

    @abstractmethod
    def start(self, prefills: Sequence[Tensor], prompts: Sequence[list[int]]) -> Decoder:
        """Begin one answer for each pair of prefill and prompt."""


def load_whole(model_class: Any, folder: Path, **options: Any) -> Any:
    """`from_pretrained`, except that a missing weight is an error and does not stay random."""
    # transformers would otherwise fetch kernels from the hub for some devices.
    network, report = model_class.from_pretrained(
        folder, output_loading_info=True, use_kernels=False, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{folder} lacks {len(missing)} weights, such as {missing[0]}.")
    return network


def backbone_class(family: str) -> type[Backbone]:
    return importlib.import_module(f"..{family}", __name__).BACKBONE
