"""The three parts of the box head: proposing boxes, refining them, and embedding what they show."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from .geometry import cell_points, log_sizes, pool, sample_points

_LATTICE, _MARGIN = 10, 0.25
_LARGEST_SHIFT = 0.45


class _Residual(nn.Module):
    def __init__(self, width: int, dilation: int = 1) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.convolve = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation)

    def forward(self, maps: Tensor) -> Tensor:
        normal = functional.relu(self.norm(maps.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return maps + self.convolve(normal)


def _edges(directions: Sequence[Tensor]) -> Tensor:
    """[images, side, side, 4 x depths]: how much each cell differs from its four neighbours."""
    found = []
    for each in directions:
        across = 1 - torch.linalg.vecdot(each[:, :, 1:], each[:, :, :-1])
        down = 1 - torch.linalg.vecdot(each[:, 1:], each[:, :-1])
        found += [functional.pad(across, padding) for padding in ((1, 0), (0, 1))]
        found += [functional.pad(down, padding) for padding in ((0, 0, 1, 0), (0, 0, 0, 1))]
    return torch.stack(found, dim=-1) * 4 - 1


class Proposer(nn.Module):
    """A small U-Net. Each cell gives one box without a class, and how well it expects that box to fit."""

    def __init__(self, depth_widths: Sequence[int], width: int, dropout: float) -> None:
        super().__init__()
        self.project = nn.Linear(sum(depth_widths), width, bias=False)
        self.project_edges = nn.Linear(4 * len(depth_widths), width)
        self.drop = nn.Dropout(dropout)
        self.down = nn.ModuleList([_Residual(width), _Residual(width), _Residual(width)])
        self.up = nn.ModuleList([_Residual(width, 2), _Residual(width), _Residual(width)])
        self.norm = nn.LayerNorm(width)
        self.predict = nn.Linear(width, 5)
        with torch.no_grad():
            self.predict.weight.mul_(0.1)
            self.predict.bias.copy_(torch.tensor([-2.5, -2.5, -2.5, -2.5, -3.0]))

    def forward(
        self, grid: Tensor, directions: Sequence[Tensor], mirrored: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the hidden grid, each cell's box [images, cells, 4] and its logit [images, cells]."""
        projected = self.project(grid)
        if mirrored is not None:
            # A cell of a mirrored grid still says "my object ends to the left" where it now ends to the
            # right. A quarter of the channels change their sign, and so can learn such features.
            sided = torch.arange(projected.shape[-1], device=grid.device) % 4 == 0
            projected = torch.where(mirrored[:, None, None, None] & sided, -projected, projected)
        maps = (self.drop(projected) + self.project_edges(_edges(directions))).permute(0, 3, 1, 2)
        skipped: list[Tensor] = []
        for block in self.down:
            maps = block(functional.avg_pool2d(maps, 2, ceil_mode=True) if skipped else maps)
            skipped.append(maps)
        maps = self.up[0](maps)
        for block, finer in zip(self.up[1:], skipped[-2::-1], strict=True):
            maps = block(finer + functional.interpolate(maps, finer.shape[-2:], mode="bilinear"))
        hidden = functional.relu(self.norm(maps.permute(0, 2, 3, 1)))
        outputs = self.predict(hidden).flatten(1, 2).float()
        side = grid.shape[1]
        # Half a cell is taken off, so that a cell can give a tiny box that misses its centre.
        reaches = outputs[..., :4].clamp(max=0.5).exp() - 0.5 / side
        centres = cell_points(side, grid.device)
        low, high = centres - reaches[..., :2], centres + reaches[..., 2:]
        return hidden, torch.cat([low, high.maximum(low + 1e-3)], dim=-1), outputs[..., 4]


class Refiner(nn.Module):
    """Looks closely at each box, moves its sides, and estimates the IoU that it then has.

    Beside learned features it sees how much each place resembles the middle of the box. That outlines an
    object whatever its category, which is what novel ones need.
    """

    def __init__(self, depths: int, width: int) -> None:
        super().__init__()
        narrow = max(8, width // 4)
        self.reduce = nn.Linear(width, narrow)
        self.describe = nn.Linear(width + 2, 2 * narrow)
        self.read_likeness = nn.Linear(depths, narrow, bias=False)
        self.convolve = nn.Sequential(
            *(nn.ReLU(), nn.Conv2d(narrow, narrow, 3, padding=1)),
            *(nn.ReLU(), nn.Conv2d(narrow, 2 * narrow, 3, stride=2, padding=1), nn.ReLU()),
        )
        self.mix = nn.Sequential(nn.Linear(2 * narrow * (_LATTICE // 2) ** 2, width), nn.LayerNorm(width))
        self.predict = nn.Linear(width, 5)
        with torch.no_grad():
            self.predict.weight.mul_(0.1)

    def forward(self, hidden: Tensor, directions: Sequence[Tensor], boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the moved boxes [images, boxes, 4], and the logits of their IoU [images, boxes]."""
        images, count = boxes.shape[:2]
        points = sample_points(boxes, _LATTICE, _MARGIN)
        reduced = self.reduce(hidden).permute(0, 3, 1, 2).float()
        patches = functional.grid_sample(reduced, points.flatten(1, 2), align_corners=False)
        patches = patches.permute(0, 2, 3, 1).reshape(images * count, _LATTICE, _LATTICE, -1)
        maps = [
            functional.normalize(pool(each, boxes), dim=-1) @ each.flatten(1, 2).mT for each in directions
        ]
        likeness = torch.stack(maps, dim=2).flatten(0, 1).unflatten(-1, hidden.shape[1:3]).float()
        likeness = functional.grid_sample(likeness, points.flatten(0, 1), align_corners=False)
        summary = self.describe(torch.cat([pool(hidden, boxes), log_sizes(boxes)], dim=-1))
        gain, shift = summary.flatten(0, 1)[:, None, None].chunk(2, dim=-1)
        patches = patches * (1 + gain) + shift + self.read_likeness(3 * likeness.permute(0, 2, 3, 1))
        mixed = self.mix(self.convolve(patches.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1))
        outputs = self.predict(functional.relu(mixed)).unflatten(0, (images, count)).float()
        sizes = (boxes[..., 2:] - boxes[..., :2]).repeat(1, 1, 2)
        return boxes + sizes * _LARGEST_SHIFT * (outputs[..., :4] / 2).tanh(), outputs[..., 4]


class RegionEmbedder(nn.Module):
    """Maps what a box shows to a unit vector among the text embeddings of names."""

    def __init__(self, features: int, width: int, text_width: int, dropout: float) -> None:
        super().__init__()
        self.drop = nn.Dropout(dropout)
        self.read = nn.Linear(features + 2, width)
        self.read_scene = nn.Linear(features, width, bias=False)
        self.embed = nn.Sequential(nn.GELU(), nn.Dropout(dropout), nn.Linear(width, text_width))

    def forward(self, grid: Tensor, boxes: Tensor) -> Tensor:
        own = self.read(torch.cat([self.drop(pool(grid, boxes)), log_sizes(boxes)], dim=-1))
        scene = self.read_scene(self.drop(grid.mean(dim=(1, 2))))
        return functional.normalize(self.embed(own + scene[:, None]).float(), dim=-1)
