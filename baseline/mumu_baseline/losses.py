"""The losses, as functions of tensors. Each gives a value for each image or token, whatever its batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mumu_baseline.runtime.models.box_head import MIN_MATCH_IOU
from mumu_baseline.runtime.models.box_ops import (
    box_area,
    cell_points,
    gather_rows,
    intersections,
    pairwise_iou,
)

_CELLS_PER_OBJECT = 9
TYPICAL_OBJECTS = 5
MIN_REFINED_IOU = 0.3


class BoxTargets(NamedTuple):
    """A batch's objects, padded to one number."""

    boxes: Tensor
    """[images, objects, 4]"""
    classes: Tensor
    """[images, objects]"""
    weights: Tensor
    """[images, objects]: 0 for padding and for crowds."""
    crowds: Tensor
    """[images, objects]"""
    exhaustive: Tensor
    """[images, base classes]: the weight of a negative. 1 where every object of that class has a box."""
    certainties: Tensor
    """[images, objects]: the score to learn. Less than 1 where a teacher was in doubt."""
    trust: Tensor
    """[images, objects]: the weight of its class label."""
    background: Tensor
    """[images, 1]: the weight of a place outside all boxes as a negative for any object."""


def tag_loss(
    logits: Tensor,
    targets: Tensor,
    positive_weights: Tensor,
    namespace_sizes: Sequence[int],
    weights: Tensor | float = 1.0,
) -> Tensor:
    """For each image, the sum over the namespaces of the mean loss of their checked tags. -1 is unchecked."""
    checked, sizes = (targets >= 0).float(), list(namespace_sizes)
    losses = functional.binary_cross_entropy_with_logits(
        logits.float(), targets.clamp_min(0).float(), checked, pos_weight=positive_weights, reduction="none"
    )
    parts = zip((losses * weights).split(sizes, dim=1), checked.split(sizes, dim=1), strict=True)
    return torch.stack([loss.sum(dim=1) / mask.sum(dim=1).clamp_min(1) for loss, mask in parts]).sum(dim=0)


def masked_tag_loss(
    logits: Tensor,
    targets: Tensor,
    *,
    positive_weights: Tensor | None = None,
    namespace_sizes: Sequence[int] | None = None,
) -> Tensor:
    """The binary cross-entropy of [images, tags], without the targets of -1, for the mean image.

    With `namespace_sizes`, each namespace counts alike, however many tags it has.
    """
    weights = torch.ones(logits.shape[1]) if positive_weights is None else positive_weights
    sizes = namespace_sizes or [logits.shape[1]]
    return tag_loss(logits, targets.to(logits.device), weights.to(logits.device), sizes).mean()


def token_loss(
    logits: Tensor, targets: Tensor, locations: slice, spread: float, smoothing: float = 0.0
) -> Tensor:
    """Cross-entropy. With `spread`, a location's target is a Gaussian, so that a near miss costs less."""
    log_probabilities = logits.float().log_softmax(dim=-1)
    losses = functional.nll_loss(log_probabilities, targets, reduction="none")
    if smoothing:
        losses = losses.lerp(-log_probabilities.mean(dim=-1), smoothing)
    if not (spread and (count := locations.stop - locations.start)):
        return losses
    bins = targets - locations.start
    distances = (torch.arange(count, device=bins.device) - bins[:, None]) / (spread * count)
    soft = -((-0.5 * distances**2).softmax(dim=1) * log_probabilities[:, locations]).sum(dim=1)
    return torch.where((bins >= 0) & (bins < count), soft, losses)


def quality_focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Li et al. 2020."""
    losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return losses * (logits.sigmoid() - targets) ** 2


def giou_loss(boxes: Tensor, targets: Tensor) -> Tensor:
    """As torchvision's `generalized_box_iou_loss`, which indexes with a mask and so waits for the device."""
    shared = intersections(boxes[..., None, :], targets[..., None, :])[..., 0, 0]
    union = box_area(boxes) + box_area(targets) - shared
    hull = box_area(torch.cat([boxes.minimum(targets)[..., :2], boxes.maximum(targets)[..., 2:]], dim=-1))
    return 1 - shared / (union + 1e-7) + (hull - union) / (hull + 1e-7)


def _aligned_iou(boxes: Tensor, targets: Tensor) -> Tensor:
    return pairwise_iou(boxes.detach()[..., None, :], targets[..., None, :])[..., 0, 0]


def object_iou(boxes: Tensor, targets: BoxTargets) -> Tensor:
    """[images, boxes, objects], with 0 for padding and crowds."""
    return pairwise_iou(boxes, targets.boxes) * (targets.weights > 0)[:, None]


def in_crowds(boxes: Tensor, targets: BoxTargets) -> Tensor:
    """[images, boxes, objects]: true where most of a box lies in a crowd."""
    return (intersections(boxes, targets.boxes) > box_area(boxes)[..., None] / 2) & targets.crowds[:, None]


def by_class(values: Tensor, logits: Tensor, targets: BoxTargets) -> Tensor:
    """[images, boxes, objects] -> [images, boxes, classes]: the largest value among each class's objects."""
    columns = targets.classes[:, None].expand_as(values)
    return torch.zeros_like(logits).scatter_reduce(2, columns, values.to(logits.dtype), "amax")


def negative_weights(boxes: Tensor, logits: Tensor, targets: BoxTargets) -> Tensor:
    """[images, boxes, classes]: how far it is known that a box without a label of a class is none of it."""
    return targets.exhaustive[:, None] * (by_class(in_crowds(boxes, targets), logits, targets) == 0)


@torch.no_grad()
def _assign_cells(boxes: Tensor, targets: BoxTargets) -> tuple[Tensor, Tensor, Tensor]:
    """Top-k IoU assignment with a centre prior. An object always gets its nearest cell.

    Returns [images, cells] each: the assigned object, whether there is one, and whether the cell is in any.
    """
    side = round(boxes.shape[1] ** 0.5)
    low, high = targets.boxes[:, :, None, :2], targets.boxes[:, :, None, 2:]
    offsets = cell_points(side, boxes.device) - (low + high) / 2  # [images, objects, cells, 2]
    relative = offsets.abs() / (high - low).clamp_min(1e-6)
    is_object = (targets.weights > 0)[..., None]
    inside = (relative.amax(dim=-1) < 0.5) & is_object
    nearest = functional.one_hot(offsets.square().sum(dim=-1).argmin(dim=-1), side**2) * is_object
    center_prior = (-4 * relative.square().sum(dim=-1)).exp()
    affinity = (pairwise_iou(targets.boxes, boxes) + 0.02) * center_prior * inside
    top_k = affinity >= affinity.topk(min(_CELLS_PER_OBJECT, side**2)).values[..., -1:].clamp_min(1e-9)
    # A small object has few cells, so it wins those that a larger one wants too.
    priority = targets.trust / (1 + box_area(targets.boxes) / 2)
    claim, assigned = ((top_k + 2 * nearest) * priority[..., None]).max(dim=1)
    return assigned, claim > 0, inside.any(dim=1)


def proposal_loss(boxes: Tensor, logits: Tensor, targets: BoxTargets) -> Tensor:
    """GIoU and objectness of each cell's box [images, cells, 4]."""
    assigned, positive, inside = _assign_cells(boxes, targets)
    matched = gather_rows(targets.boxes, assigned)
    cells = torch.zeros_like(targets.weights).scatter_add(1, assigned, positive.float())
    weights = (targets.weights / cells.clamp_min(1).sqrt()).gather(1, assigned) * positive
    # Where some class was not looked for, any cell outside the boxes may hold an object.
    checked = torch.where(inside, 1, targets.background)
    negative = checked * (~positive & ~in_crowds(boxes.detach(), targets).any(dim=-1))
    objectness = quality_focal_loss(logits, _aligned_iou(boxes, matched) * positive)
    losses = weights * (giou_loss(boxes, matched) + objectness) + negative * objectness / 4
    return losses.sum(dim=1) / TYPICAL_OBJECTS


def refinement_loss(rois: Tensor, refined: Tensor, iou_logits: Tensor, targets: BoxTargets) -> Tensor:
    """Only RoIs near an object count, so an object without a label is never called badly placed."""
    overlap, assigned = object_iou(rois, targets).max(dim=2)
    matched, weights = gather_rows(targets.boxes, assigned), targets.weights.gather(1, assigned)
    quality = functional.binary_cross_entropy_with_logits(
        iou_logits, _aligned_iou(refined, matched), reduction="none"
    )
    regression = giou_loss(refined, matched) * (overlap > MIN_REFINED_IOU)
    return 4 * (weights * (regression + quality * (overlap > MIN_MATCH_IOU))).mean(dim=1)


def class_loss(boxes: Tensor, logits: Tensor, targets: BoxTargets) -> Tensor:
    """`logits` are [images, boxes, base classes]. Only an exhaustive class is ever a negative."""
    fits = ((object_iou(boxes, targets) - 0.3) / 0.4).clamp(0, 1)
    soft_labels = by_class(fits * targets.certainties[:, None], logits, targets)
    positive = by_class((fits > 0) * targets.trust[:, None], logits, targets)
    weights = positive.maximum(negative_weights(boxes, logits, targets))
    return 2 * (quality_focal_loss(logits, soft_labels) * weights).sum(dim=2).mean(dim=1)


def distillation_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """[images, crops, classes] each: the KL divergence from the teacher's distribution."""
    teacher = teacher_logits.log_softmax(dim=-1)
    return (teacher.exp() * (teacher - logits.log_softmax(dim=-1))).sum(dim=-1).mean(dim=1)
