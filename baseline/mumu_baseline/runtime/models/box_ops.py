"""Batched operations on boxes in unit coordinates. All shapes are fixed, so nothing waits for the device."""

import torch
from torch import Tensor
from torch.nn import functional

_NMS_ROUNDS = 3


def box_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersections(first: Tensor, second: Tensor) -> Tensor:
    """[..., n, 4] and [..., m, 4] -> [..., n, m]"""
    a, b = first[..., :, None, :].unbind(-1), second[..., None, :, :].unbind(-1)
    width, height = ((a[i + 2].minimum(b[i + 2]) - a[i].maximum(b[i])).clamp_min(0) for i in (0, 1))
    return width * height


def pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    shared = intersections(first, second)
    return shared / (box_area(first)[..., :, None] + box_area(second)[..., None, :] - shared).clamp_min(1e-9)


def gather_rows(values: Tensor, positions: Tensor) -> Tensor:
    """[images, n, width] and [images, k] -> [images, k, width]"""
    return values.gather(1, positions[..., None].expand(-1, -1, values.shape[-1]))


def nms_mask(overlaps: Tensor) -> Tensor:
    """1 for each box that non-maximum suppression keeps, as in Cluster-NMS (Zheng et al. 2021).

    `overlaps` is true for the pairs that suppress each other, among boxes sorted by falling score.
    """
    suppresses = overlaps.float().triu(1)
    kept = torch.ones_like(suppresses[:, 0])
    for _ in range(_NMS_ROUNDS):
        kept = 1 - (suppresses * kept[..., None]).amax(dim=1)
    return kept


def cell_centers(cells: int, device: torch.device) -> Tensor:
    return (torch.arange(cells, device=device) + 0.5) / cells


def cell_points(side: int, device: torch.device) -> Tensor:
    """[cells, 2]: x and y of each cell's centre, row by row."""
    line = cell_centers(side, device)
    return torch.stack([line.repeat(side), line.repeat_interleave(side)], dim=1)


def roi_pool(grid: Tensor, boxes: Tensor) -> Tensor:
    """[images, side, side, width] -> [images, boxes, width]: means that weigh the middle of a box most."""
    side = grid.shape[1]
    centers, radii = (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2] + 1 / side) / 2
    distances = (cell_centers(side, grid.device) - centers[..., None]) / radii[..., None]
    across, down = functional.normalize((1 - distances**2).clamp_min(0) ** 2, p=1, dim=-1).unbind(-2)
    return (down[..., :, None] * across[..., None, :]).flatten(2).to(grid.dtype) @ grid.flatten(1, 2)


def roi_grid(boxes: Tensor, side: int, margin: float) -> Tensor:
    """[..., side, side, 2] for `grid_sample`: sampling points over each box and a `margin` around it."""
    steps = cell_centers(side, boxes.device) * (1 + 2 * margin) - margin
    across, down = (boxes[..., :2, None] + (boxes[..., 2:] - boxes[..., :2])[..., None] * steps).unbind(-2)
    return torch.stack(torch.broadcast_tensors(across[..., None, :], down[..., :, None]), dim=-1) * 2 - 1


def log_sizes(boxes: Tensor) -> Tensor:
    """Width and height, scaled to be a network's input."""
    return (boxes[..., 2:] - boxes[..., :2]).clamp_min(1e-3).log() + 2


def flip_boxes(boxes: Tensor, flipped: Tensor) -> Tensor:
    """Flip [images, boxes, 4] horizontally, in the images that `flipped` marks."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.where(flipped[:, None, None], torch.stack([1 - x2, y1, 1 - x1, y2], dim=-1), boxes)


def vote_boxes(kept: Tensor, candidates: Tensor, scores: Tensor, min_iou: float = 0.6) -> Tensor:
    """Box voting: a kept box becomes the mean of those that overlap it, by `scores` [images, kept, all]."""
    weights = (pairwise_iou(kept, candidates) > min_iou) * scores
    total = weights.sum(dim=2, keepdim=True)
    means = (weights[..., None] * candidates[:, None]).sum(dim=2) / total.clamp_min(1e-30)
    return torch.where(total > 1e-30, means, kept)
