"""Open-vocabulary detection in one pass: class-agnostic boxes, classified against text embeddings."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..arrays import to_device_of
from ..settings import Architecture, BoxHeadSettings
from .box_ops import cell_points, gather_rows, log_sizes, nms_mask, pairwise_iou, roi_grid, roi_pool

MIN_MATCH_IOU = 0.1
"""In training, a RoI with less overlap belongs to no object."""
_PROPOSAL_NMS_IOU = 0.7
_PRE_NMS_FACTOR = 3
_TRAINING_PROPOSALS, _REFINED_PROPOSALS = 48, 12
_LOGIT_SCALE = 20
_REFINEMENTS = 2
_PCA_COMPONENTS = 96
_ROI_SIZE, _ROI_MARGIN = 10, 0.25
_MAX_SHIFT = 0.45
# When boxes compete for the places in the answer, a class that nobody asked for counts this much.
_UNLISTED_PRIORITY = 0.3


class BoxQueries(NamedTuple):
    """What the head needs of a batch's labels to sample its RoIs."""

    rows: list[int]
    """The images of the batch that it learns from."""
    flipped: Tensor
    """[images]: flip the grid. Cached features cannot be flipped as pixels."""
    boxes: Tensor
    """[images, objects, 4], padded."""
    weights: Tensor
    """[images, objects]: 0 for padding and for crowds."""
    jittered: Tensor
    """[images, boxes, 4]: true boxes with noise."""


class DenseFeatures(NamedTuple):
    """What the head computes once for an image, before it looks at single boxes."""

    semantic: Tensor
    """[images, side, side, width]: the deeper half of the grid, standardised."""
    components: list[Tensor]
    """For each layer of the grid, [images, side, side, components]: unit vectors in its PCA basis."""
    hidden: Tensor
    """[images, side, side, width]"""
    boxes: Tensor
    """[images, cells, 4]"""
    objectness_logits: Tensor
    """[images, cells]"""


class BoxOutputs(NamedTuple):
    dense: DenseFeatures
    rois: Tensor
    """[images, rois, 4]: what the refiner was given."""
    refined: Tensor
    iou_logits: Tensor
    classified: Tensor
    """[images, boxes, 4]"""
    class_logits: Tensor
    """[images, boxes, base classes]"""


class BoxHead(nn.Module):
    input_mean: Tensor
    input_std: Tensor
    pca_basis: Tensor
    text_mean: Tensor
    class_embeddings: Tensor

    def __init__(self, architecture: Architecture, settings: BoxHeadSettings) -> None:
        super().__init__()
        self.settings, self.layer_widths = settings, list(architecture.grid_widths)
        widths = self.layer_widths
        # Classes are read from the deeper half, and outlines from all layers.
        self.semantic_width = sum(widths[len(widths) // 2 :])
        self.proposer = Proposer(widths, settings.width, settings.dropout)
        self.refiner = Refiner(len(widths), settings.width)
        self.embedder = RegionEmbedder(self.semantic_width, settings)
        self.bias = nn.Parameter(torch.tensor(-5.0))
        self.register_buffer("input_mean", torch.zeros(sum(widths)))
        self.register_buffer("input_std", torch.ones(sum(widths)))
        # Similarity between cells is measured along a few axes of each layer, which is far faster.
        self.register_buffer("pca_basis", torch.randn(sum(widths), min(_PCA_COMPONENTS, *widths)))
        self.register_buffer("text_mean", torch.zeros(settings.text_width))
        self.register_buffer("class_embeddings", torch.zeros(len(settings.classes), settings.text_width))

    @torch.no_grad()
    def calibrate(self, grids: Tensor) -> None:
        """Fit the input's standardisation, and the PCA of the variation within an image, to some images."""
        std, mean = torch.std_mean(grids.flatten(0, 2), dim=0)
        self.input_mean.copy_(mean)
        self.input_std.copy_(std + 0.1 * std.mean())
        centered = ((grids - grids.mean(dim=(1, 2), keepdim=True)) / self.input_std).flatten(0, 2)
        widths = self.layer_widths
        for basis, layer in zip(self.pca_basis.split(widths), centered.split(widths, -1), strict=True):
            basis.copy_(torch.linalg.eigh(layer.T @ layer).eigenvectors[:, -basis.shape[1] :])

    def class_rows(self, embeddings: Tensor) -> Tensor:
        """A text encoder's embeddings lie in a narrow cone. Without their mean, they differ."""
        return functional.normalize(embeddings - self.text_mean)

    def clipping_groups(self) -> list[list[nn.Parameter]]:
        """Regression and classification gradients are clipped separately."""
        regression = [*self.proposer.parameters(), *self.refiner.parameters()]
        return [regression, [*self.embedder.parameters(), self.bias]]

    def forward(self, grid: Tensor, queries: BoxQueries) -> BoxOutputs:
        """The training pass, on [images, side, side, width]."""
        grid = torch.where(queries.flipped[:, None, None, None], grid.flip(2), grid)
        dense = self.dense_features(grid, queries.flipped)
        proposals, _ = self.propose(dense, _TRAINING_PROPOSALS)
        overlaps = (pairwise_iou(proposals, queries.boxes) * (queries.weights > 0)[:, None]).amax(dim=2)
        matched_first = (overlaps <= MIN_MATCH_IOU).int().argsort(dim=1, stable=True)
        rois = torch.cat([gather_rows(proposals, matched_first[:, :_REFINED_PROPOSALS]), queries.jittered], 1)
        classified = torch.cat([proposals, queries.jittered], dim=1)
        class_logits = self.classify(dense, classified, self.settings.base_classes)
        refined, iou_logits = self.refiner(dense, rois)
        return BoxOutputs(dense, rois, refined, iou_logits, classified, class_logits)

    def detect(
        self, grid: Tensor, proposals: int, limit: int, nms_iou: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The best boxes [images, limit, 4], their scores and their classes. A score of 0 is no box."""
        dense = self.dense_features(grid)
        boxes, objectness = self.propose(dense, proposals)
        boxes, expected_iou = self.refine(dense, boxes)
        scores = self.classify(dense, boxes).sigmoid() * (objectness.sqrt() * expected_iou)[..., None]
        return select_detections(boxes, scores, self.settings, limit, nms_iou)

    def dense_features(self, grid: Tensor, flipped: Tensor | None = None) -> DenseFeatures:
        device, dtype = grid.device.type, self.input_mean.dtype
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
        grid = (grid.to(dtype) - self.input_mean.to(dtype)).mul_((1 / self.input_std).to(dtype))
        with torch.no_grad():
            widths = self.layer_widths
            layers = map(torch.matmul, grid.split(widths, -1), self.pca_basis.split(widths))
            components = [
                functional.normalize(layer - layer.mean(dim=(1, 2), keepdim=True), dim=-1) for layer in layers
            ]
        semantic = grid[..., -self.semantic_width :]
        return DenseFeatures(semantic, components, *self.proposer(grid, components, flipped))

    @torch.no_grad()
    def propose(self, dense: DenseFeatures, count: int) -> tuple[Tensor, Tensor]:
        """The best boxes after NMS [images, count, 4], and their objectness."""
        logits = dense.objectness_logits
        scores, order = logits.sigmoid().topk(min(_PRE_NMS_FACTOR * count, logits.shape[1]))
        boxes = gather_rows(dense.boxes, order).clamp(0, 1)
        kept = nms_mask(pairwise_iou(boxes, boxes) > _PROPOSAL_NMS_IOU)
        order = (scores + kept).topk(min(count, scores.shape[1])).indices
        return gather_rows(boxes, order), scores.gather(1, order)

    def refine(self, dense: DenseFeatures, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The boxes after a cascade of refinements, and the IoU that each is expected to have."""
        for _ in range(_REFINEMENTS):
            boxes, logits = self.refiner(dense, boxes)
            boxes = boxes.clamp(0, 1)
        return boxes, logits.sigmoid()

    def classify(self, dense: DenseFeatures, boxes: Tensor, classes: int | None = None) -> Tensor:
        """Logits [images, boxes, classes], for all classes or the first."""
        cosines = functional.linear(self.embedder(dense.semantic, boxes), self.class_embeddings[:classes])
        return _LOGIT_SCALE * cosines.float() + self.bias


def keep_wanted(scores: Tensor, settings: BoxHeadSettings) -> Tensor:
    """[..., classes], with 0 for each class that `only_classes` leaves out."""
    if not settings.only_classes:
        return scores
    wanted = set(settings.only_classes)
    return scores * to_device_of(scores, [row in wanted for row in range(len(settings.classes))])


def select_detections(
    boxes: Tensor, scores: Tensor, settings: BoxHeadSettings, limit: int, nms_iou: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The best pairs of a box and a class, after class-wise NMS. `scores` are [images, boxes, classes]."""
    count = len(settings.classes)
    rows = torch.arange(count, device=boxes.device)
    is_listed = (rows < settings.base_classes) | (rows >= count - settings.listed_classes)
    scores = keep_wanted(scores, settings)
    priorities = (scores * torch.where(is_listed, 1, _UNLISTED_PRIORITY)).flatten(1)
    order = priorities.topk(min(_PRE_NMS_FACTOR * limit, priorities.shape[1])).indices
    boxes, classes = gather_rows(boxes, order // count), order % count
    kept = nms_mask((pairwise_iou(boxes, boxes) > nms_iou) & (classes[:, :, None] == classes[:, None, :]))
    best = (priorities.gather(1, order) * kept).topk(min(limit, order.shape[1])).indices
    scores, by_score = (scores.flatten(1).gather(1, order) * kept).gather(1, best).topk(best.shape[1])
    best = best.gather(1, by_score)
    return gather_rows(boxes, best), scores, classes.gather(1, best)


class _ResidualBlock(nn.Module):
    def __init__(self, width: int, dilation: int = 1) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.conv = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.conv(functional.relu(self.norm(maps.permute(0, 2, 3, 1))).permute(0, 3, 1, 2))


def _edges(components: Sequence[Tensor]) -> Tensor:
    """[images, side, side, 4 x layers]: the cosine distance of each cell to its four neighbours."""
    edges = []
    for layer in components:
        horizontal = 1 - torch.linalg.vecdot(layer[:, :, 1:], layer[:, :, :-1])
        vertical = 1 - torch.linalg.vecdot(layer[:, 1:], layer[:, :-1])
        edges += [functional.pad(horizontal, padding) for padding in ((1, 0), (0, 1))]
        edges += [functional.pad(vertical, padding) for padding in ((0, 0, 1, 0), (0, 0, 0, 1))]
    return torch.stack(edges, dim=-1) * 4 - 1


class Proposer(nn.Module):
    """A small U-Net. As in FCOS, each cell gives one class-agnostic box and its objectness."""

    def __init__(self, layer_widths: Sequence[int], width: int, dropout: float) -> None:
        super().__init__()
        self.project = nn.Linear(sum(layer_widths), width, bias=False)
        self.project_edges = nn.Linear(4 * len(layer_widths), width)
        self.dropout = nn.Dropout(dropout)
        self.down = nn.ModuleList(_ResidualBlock(width) for _ in range(3))
        self.up = nn.ModuleList(_ResidualBlock(width, dilation) for dilation in (2, 1, 1))
        self.norm = nn.LayerNorm(width)
        self.predict = nn.Linear(width, 5)
        with torch.no_grad():
            self.predict.weight.mul_(0.1)
            self.predict.bias.copy_(torch.tensor([-2.5, -2.5, -2.5, -2.5, -3.0]))

    def forward(
        self, grid: Tensor, components: Sequence[Tensor], flipped: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the hidden grid, each cell's box [images, cells, 4] and its logit [images, cells]."""
        projected = self.project(grid)
        if flipped is not None:
            # A cell of a flipped grid still says "my object ends to the left" where it now ends to the
            # right. A quarter of the channels change their sign, and so can learn such features.
            is_sided = torch.arange(projected.shape[-1], device=grid.device) % 4 == 0
            projected = torch.where(flipped[:, None, None, None] & is_sided, -projected, projected)
        maps = (self.dropout(projected) + self.project_edges(_edges(components))).permute(0, 3, 1, 2)
        skips: list[Tensor] = []
        for block in self.down:
            maps = block(functional.avg_pool2d(maps, 2, ceil_mode=True) if skips else maps)
            skips.append(maps)
        maps = self.up[0](maps)
        for block, skip in zip(self.up[1:], skips[-2::-1], strict=True):
            maps = block(skip + functional.interpolate(maps, skip.shape[-2:], mode="bilinear"))
        hidden = functional.relu(self.norm(maps.permute(0, 2, 3, 1)))  # [images, side, side, width]
        outputs = self.predict(hidden).flatten(1, 2).float()  # [images, cells, 5]
        side = grid.shape[1]
        # Half a cell is taken off, so that a cell can give a tiny box that misses its centre.
        distances = outputs[..., :4].clamp(max=0.5).exp() - 0.5 / side
        centers = cell_points(side, grid.device)
        low, high = centers - distances[..., :2], centers + distances[..., 2:]
        return hidden, torch.cat([low, high.maximum(low + 1e-3)], dim=-1), outputs[..., 4]


class Refiner(nn.Module):
    """A RoI head that moves a box's sides, and estimates the IoU that it then has.

    Beside learned features it sees each cell's similarity to the middle of the box. That outlines an object
    whatever its class, which is what novel ones need.
    """

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        narrow = max(8, width // 4)
        self.reduce = nn.Linear(width, narrow)
        self.film = nn.Linear(width + 2, 2 * narrow)
        self.project_similarity = nn.Linear(layers, narrow, bias=False)
        self.conv = nn.Sequential(
            *(nn.ReLU(), nn.Conv2d(narrow, narrow, 3, padding=1)),
            *(nn.ReLU(), nn.Conv2d(narrow, 2 * narrow, 3, stride=2, padding=1), nn.ReLU()),
        )
        self.mix = nn.Sequential(nn.Linear(2 * narrow * (_ROI_SIZE // 2) ** 2, width), nn.LayerNorm(width))
        self.predict = nn.Linear(width, 5)
        with torch.no_grad():
            self.predict.weight.mul_(0.1)

    def forward(self, dense: DenseFeatures, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the moved boxes [images, boxes, 4], and the logits of their IoU [images, boxes]."""
        hidden, (images, count) = dense.hidden, boxes.shape[:2]
        points = roi_grid(boxes, _ROI_SIZE, _ROI_MARGIN)  # [images, boxes, size, size, 2]
        reduced = self.reduce(hidden).permute(0, 3, 1, 2).float()
        patches = functional.grid_sample(reduced, points.flatten(1, 2), align_corners=False)
        patches = patches.permute(0, 2, 3, 1).reshape(images * count, _ROI_SIZE, _ROI_SIZE, -1)
        maps = [
            functional.normalize(roi_pool(layer, boxes), dim=-1) @ layer.flatten(1, 2).mT
            for layer in dense.components
        ]
        # [images x boxes, layers, side, side], and then each RoI's part of it
        similarity = torch.stack(maps, dim=2).flatten(0, 1).unflatten(-1, hidden.shape[1:3]).float()
        similarity = functional.grid_sample(similarity, points.flatten(0, 1), align_corners=False)
        film = self.film(torch.cat([roi_pool(hidden, boxes), log_sizes(boxes)], dim=-1))
        gain, shift = film.flatten(0, 1)[:, None, None].chunk(2, dim=-1)
        patches = patches * (1 + gain) + shift + self.project_similarity(3 * similarity.permute(0, 2, 3, 1))
        mixed = self.mix(self.conv(patches.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1))
        outputs = self.predict(functional.relu(mixed)).unflatten(0, (images, count)).float()
        sizes = (boxes[..., 2:] - boxes[..., :2]).repeat(1, 1, 2)
        return boxes + sizes * _MAX_SHIFT * (outputs[..., :4] / 2).tanh(), outputs[..., 4]


class RegionEmbedder(nn.Module):
    """Maps a region to a unit vector in the space of the classes' text embeddings."""

    def __init__(self, features: int, settings: BoxHeadSettings) -> None:
        super().__init__()
        width, dropout = settings.embedding_width, settings.dropout
        self.dropout = nn.Dropout(dropout)
        self.project_region = nn.Linear(features + 2, width)
        self.project_scene = nn.Linear(features, width, bias=False)
        self.embed = nn.Sequential(nn.GELU(), nn.Dropout(dropout), nn.Linear(width, settings.text_width))

    def forward(self, grid: Tensor, boxes: Tensor) -> Tensor:
        region = self.project_region(torch.cat([self.dropout(roi_pool(grid, boxes)), log_sizes(boxes)], -1))
        scene = self.project_scene(self.dropout(grid.mean(dim=(1, 2))))
        return functional.normalize(self.embed(region + scene[:, None]).float(), dim=-1)
