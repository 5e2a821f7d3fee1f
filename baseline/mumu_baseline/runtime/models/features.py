"""Image features, and the grid that is made of several layers of any image encoder."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_VIT_LAYERS, _STAGES = 4, 3


class ImageFeatures(NamedTuple):
    """What one pass of the image encoder gives to all tasks."""

    tokens: Tensor
    """[images, tokens, width], for the language model and the tag head."""
    grid: Tensor | None = None
    """[images, side, side, width]: several layers of the encoder, side by side, for the box head."""
    statistics: Tensor | None = None
    """[images, 2 x width]: the mean and the standard deviation of each of the grid's channels."""
    cells: Tensor | None = None
    """[images, cells]: those of the grid in which a detector finds objects, if that is known already."""

    def unbind(self) -> list["ImageFeatures"]:
        """A batch of one for each image."""
        columns = ([None] * len(self.tokens) if part is None else part.split(1) for part in self)
        return [ImageFeatures(*parts) for parts in zip(*columns, strict=True)]

    def to(self, device: torch.device) -> "ImageFeatures":
        to_gpu = device.type != "cpu"
        parts = (None if part is None else part.to(device, non_blocking=to_gpu) for part in self)
        return ImageFeatures._make(parts)


def concatenate(images: Sequence[ImageFeatures], *, with_grid: bool = False) -> ImageFeatures:
    parts = (image._replace(grid=image.grid if with_grid else None, cells=None) for image in images)
    columns = zip(*parts, strict=True)
    return ImageFeatures._make(None if column[0] is None else torch.cat(column) for column in columns)


def as_grid(output: Tensor) -> Tensor:
    """A layer's output for square images as [images, side, side, width], without any class tokens."""
    if output.ndim == 3:
        side = math.isqrt(output.shape[1])
        return output[:, -(side**2) :].unflatten(1, (side, side))
    return output.permute(0, 2, 3, 1) if output.shape[2] == output.shape[3] else output


def align_grids(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Normalise layers' outputs, and bring them to the resolution of the last but one."""
    grids = [functional.layer_norm(grid, grid.shape[-1:]) for grid in map(as_grid, outputs)]
    side = grids[-2:][0].shape[1]

    def resize(grid: Tensor) -> Tensor:
        # A finer layer keeps its detail, as more channels.
        factor = max(1, round(grid.shape[1] / side))
        maps = functional.interpolate(grid.permute(0, 3, 1, 2), size=side * factor)
        return functional.pixel_unshuffle(maps, factor).permute(0, 2, 3, 1)

    return [grid if grid.shape[1] == side else resize(grid) for grid in grids]


def channel_statistics(grid: Tensor) -> Tensor:
    std, mean = torch.std_mean(grid.float().flatten(1, 2), dim=1, correction=0)
    return torch.cat([mean, std], dim=1)


def mean_and_std(values: Tensor) -> tuple[Tensor, Tensor]:
    """Over the first axis, for standardising. The floor keeps a quiet channel from being blown up."""
    std, mean = torch.std_mean(values, dim=0, correction=0)
    return mean, std + (0.1 * std.mean() + 1e-3)


@contextmanager
def capture_outputs(network: nn.Module, layers: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield a dictionary that collects the outputs of these layers, in the order in which they run."""
    outputs: dict[str, Any] = {}

    def record(name: str, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        outputs[name] = output[0] if isinstance(output, tuple) else output

    with ExitStack() as hooks:
        for name in layers:
            hooks.enter_context(network.get_submodule(name).register_forward_hook(partial(record, name)))
        yield outputs


def block_names(module: nn.Module, path: str = "") -> list[str]:
    """The outermost items of a network's layer lists: a ViT's blocks, or a convolutional network's stages."""
    names: list[str] = []
    for name, child in module.named_children():
        is_item = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList)
        names += [path + name] if is_item else block_names(child, f"{path}{name}.")
    return names


@torch.no_grad()
def choose_grid(network: nn.Module, encode: Callable[[Tensor], object], size: int) -> dict[str, Any]:
    """Run the image encoder, and give the `grid_layers` and `grid_widths` of its architecture.

    They are four evenly spaced blocks of a ViT, or the last block of each of the last three resolutions.
    """
    with capture_outputs(network, block_names(network)) as outputs:
        encode(torch.full((1, 3, size, size), 0.5))
    sides = {
        name: side
        for name, output in outputs.items()
        if isinstance(output, Tensor) and output.ndim in (3, 4) and (side := as_grid(output).shape[1]) > 1
    }
    names = list({side: name for name, side in sides.items()}.values())[-_STAGES:]
    if len(names) == 1:
        depths = sorted({math.ceil(len(sides) * part / _VIT_LAYERS) for part in range(1, _VIT_LAYERS + 1)})
        names = [list(sides)[depth - 1] for depth in depths]
    grids = align_grids([outputs[name] for name in names]) if names else []
    return {"grid_layers": tuple(names), "grid_widths": tuple(grid.shape[-1] for grid in grids)}
