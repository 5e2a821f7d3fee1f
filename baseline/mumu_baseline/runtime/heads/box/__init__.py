"""Open-vocabulary detection in one pass: boxes without a class, matched against a table of names."""

from typing import NamedTuple

import msgspec
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...backbones.base import ImageFeatures
from ...settings import Count, Section, Settings, Share
from ..base import Head
from .geometry import nms_mask, pairwise_iou, take
from .layers import Proposer, Refiner, RegionEmbedder

_PROPOSAL_NMS_IOU = 0.7
_CANDIDATES_PER_KEPT = 3
_COSINE_SCALE = 20
_REFINEMENTS = 2
_OUTLINE_WIDTH = 96
_NMS_IOU = 0.5
# A name that nobody asked for counts this much when boxes compete for the places in the answer.
_UNASKED_PRIORITY = 0.3


class BoxHeadSettings(Section, frozen=True):
    width: Count
    embedding_width: Count
    dropout: Share
    text_width: Count
    names: tuple[str, ...]
    base_names: int
    """The first names are those that had training boxes."""
    listed_names: int = 0
    """The last names are those that the user listed."""


class Scan(NamedTuple):
    """What the head computes once for an image, before it looks at single boxes."""

    semantic: Tensor
    directions: list[Tensor]
    hidden: Tensor
    boxes: Tensor
    logits: Tensor


class BoxHead(Head):
    needs_grid = True
    centre: Tensor
    spread: Tensor
    outline_axes: Tensor
    name_embeddings: Tensor
    text_centre: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.own = own = msgspec.convert(settings.heads["box"], BoxHeadSettings)
        self.depth_widths = widths = list(settings.architecture.grid_widths)
        # Names are read from the deeper half, and outlines from all depths.
        self.semantic_width = sum(widths[len(widths) // 2 :])
        self.proposer = Proposer(widths, own.width, own.dropout)
        self.refiner = Refiner(len(widths), own.width)
        self.embedder = RegionEmbedder(self.semantic_width, own.embedding_width, own.text_width, own.dropout)
        self.bias = nn.Parameter(torch.tensor(-5.0))
        self.register_buffer("centre", torch.zeros(sum(widths)))
        self.register_buffer("spread", torch.ones(sum(widths)))
        # Likeness between places is measured along a few axes of each depth, which is far quicker.
        axes = torch.randn(sum(widths), min(_OUTLINE_WIDTH, *widths))
        self.register_buffer("outline_axes", axes)
        self.register_buffer("text_centre", torch.zeros(own.text_width))
        self.register_buffer("name_embeddings", torch.zeros(len(own.names), own.text_width))

    @torch.no_grad()
    def calibrate(self, grids: Tensor) -> None:
        """Fit the input's scale, and the axes along which places in one image differ most, to some images."""
        spread, centre = torch.std_mean(grids.flatten(0, 2), dim=0)
        self.centre.copy_(centre)
        self.spread.copy_(spread + 0.1 * spread.mean())
        contrasts = ((grids - grids.mean(dim=(1, 2), keepdim=True)) / self.spread).flatten(0, 2)
        widths = self.depth_widths
        for axes, part in zip(self.outline_axes.split(widths), contrasts.split(widths, -1), strict=True):
            axes.copy_(torch.linalg.eigh(part.T @ part).eigenvectors[:, -axes.shape[1] :])

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        """The boxes learn the same, whatever teaches the names."""
        boxes = [*self.proposer.parameters(), *self.refiner.parameters()]
        return [boxes, [*self.embedder.parameters(), self.bias]]

    def scan(self, grid: Tensor, mirrored: Tensor | None = None) -> Scan:
        """`mirrored` marks the images whose grid was mirrored in place of their pixels."""
        device = grid.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.centre.dtype
        grid = (grid.to(dtype) - self.centre.to(dtype)).mul_((1 / self.spread).to(dtype))
        with torch.no_grad():
            widths = self.depth_widths
            parts = map(torch.matmul, grid.split(widths, -1), self.outline_axes.split(widths))
            directions = [
                functional.normalize(part - part.mean(dim=(1, 2), keepdim=True), dim=-1) for part in parts
            ]
        return Scan(grid[..., -self.semantic_width :], directions, *self.proposer(grid, directions, mirrored))

    @torch.no_grad()
    def proposals(self, scan: Scan, count: int) -> tuple[Tensor, Tensor]:
        """The best boxes that do not repeat each other [images, count, 4], and their scores."""
        scores, order = scan.logits.sigmoid().topk(min(_CANDIDATES_PER_KEPT * count, scan.logits.shape[1]))
        boxes = take(scan.boxes, order).clamp(0, 1)
        kept = nms_mask(pairwise_iou(boxes, boxes) > _PROPOSAL_NMS_IOU)
        order = (scores + kept).topk(min(count, scores.shape[1])).indices
        return take(boxes, order), scores.gather(1, order)

    def refined(self, scan: Scan, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The boxes after a closer look, and the IoU that each is expected to have."""
        for _ in range(_REFINEMENTS):
            boxes, logits = self.refiner(scan.hidden, scan.directions, boxes)
            boxes = boxes.clamp(0, 1)
        return boxes, logits.sigmoid()

    def name_logits(self, scan: Scan, boxes: Tensor) -> Tensor:
        """[images, boxes, names]"""
        cosines = functional.linear(self.embedder(scan.semantic, boxes), self.name_embeddings)
        return _COSINE_SCALE * cosines.float() + self.bias

    def forward(self, grid: Tensor, proposals: int, limit: int) -> tuple[Tensor, Tensor, Tensor]:
        """The best boxes [images, limit, 4], their scores and their names' rows. A score of 0 is no box."""
        scan = self.scan(grid)
        boxes, objectness = self.proposals(scan, proposals)
        boxes, quality = self.refined(scan, boxes)
        scores = self.name_logits(scan, boxes).sigmoid() * (objectness.sqrt() * quality)[..., None]
        count = len(self.own.names)
        rows = torch.arange(count, device=grid.device)
        is_asked = (rows < self.own.base_names) | (rows >= count - self.own.listed_names)
        ranks = (scores * torch.where(is_asked, 1, _UNASKED_PRIORITY)).flatten(1)
        order = ranks.topk(min(_CANDIDATES_PER_KEPT * limit, ranks.shape[1])).indices
        boxes, names = take(boxes, order // count), order % count
        kept = nms_mask((pairwise_iou(boxes, boxes) > _NMS_IOU) & (names[:, :, None] == names[:, None, :]))
        best = (ranks.gather(1, order) * kept).topk(min(limit, order.shape[1])).indices
        scores = (scores.flatten(1).gather(1, order) * kept).gather(1, best)
        scores, by_score = scores.topk(best.shape[1])
        best = best.gather(1, by_score)
        return take(boxes, best), scores, names.gather(1, best)

    def names(self, settings: Settings) -> tuple[str, ...]:
        return self.own.names

    def outputs(self, features: ImageFeatures, settings: Settings) -> dict[str, Tensor]:
        boxes, scores, names = self(features.grid, settings.predict.proposals, settings.limits.detections)
        return {"boxes": boxes, "scores": scores, "names": names}


HEAD = BoxHead
