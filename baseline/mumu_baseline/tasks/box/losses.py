"""The losses of the box head. Each gives one value for each image, whatever else is in the batch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mumu_baseline.runtime.heads.box.geometry import areas, cell_points, intersections, pairwise_iou, take

_CELLS_PER_OBJECT = 9
_TYPICAL_OBJECTS = 5
_LEAST_REFINED_IOU, _LEAST_JUDGED_IOU = 0.3, 0.1


class TrueBoxes(NamedTuple):
    """A batch's objects, padded to one number."""

    boxes: Tensor
    """[images, objects, 4]"""
    names: Tensor
    """[images, objects]: positions in the table of names."""
    weights: Tensor
    """[images, objects]: 0 for padding and for crowds."""
    crowds: Tensor
    """[images, objects]: true for a crowd."""


def _quality_focal(logits: Tensor, targets: Tensor) -> Tensor:
    """Li et al. 2020."""
    losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return losses * (logits.sigmoid() - targets) ** 2


def _own_iou(boxes: Tensor, targets: Tensor) -> Tensor:
    return pairwise_iou(boxes.detach()[..., None, :], targets[..., None, :])[..., 0, 0]


def giou_loss(boxes: Tensor, targets: Tensor) -> Tensor:
    """As torchvision's `generalized_box_iou_loss`, which indexes with a mask and so waits for the device."""
    shared = intersections(boxes[..., None, :], targets[..., None, :])[..., 0, 0]
    union = areas(boxes) + areas(targets) - shared
    hull = areas(torch.cat([boxes.minimum(targets)[..., :2], boxes.maximum(targets)[..., 2:]], dim=-1))
    return 1 - shared / (union + 1e-7) + (hull - union) / (hull + 1e-7)


def _in_crowds(boxes: Tensor, truth: TrueBoxes) -> Tensor:
    """[images, boxes, objects]: true where most of a box lies in a crowd."""
    return (intersections(boxes, truth.boxes) > areas(boxes)[..., None] / 2) & truth.crowds[:, None]


def proposal_loss(boxes: Tensor, logits: Tensor, truth: TrueBoxes, background: Tensor) -> Tensor:
    """An object teaches the cells inside it that already fit it best, and always the nearest one.

    `background` weighs, for each image, the cells that lie in no object.
    """
    with torch.no_grad():
        side = round(boxes.shape[1] ** 0.5)
        low, high = truth.boxes[:, :, None, :2], truth.boxes[:, :, None, 2:]
        offsets = cell_points(side, boxes.device) - (low + high) / 2  # [images, objects, cells, 2]
        relative = offsets.abs() / (high - low).clamp_min(1e-6)
        is_real = (truth.weights > 0)[..., None]
        inside = (relative.amax(dim=-1) < 0.5) & is_real
        nearest = functional.one_hot(offsets.square().sum(dim=-1).argmin(dim=-1), side**2) * is_real
        closeness = (-4 * relative.square().sum(dim=-1)).exp()
        fit = (pairwise_iou(truth.boxes, boxes) + 0.02) * closeness * inside
        wanted = fit >= fit.topk(min(_CELLS_PER_OBJECT, side**2)).values[..., -1:].clamp_min(1e-9)
        # A small object has few cells, so it wins those that a larger one wants too.
        claims = (wanted + 2 * nearest) / (1 + areas(truth.boxes)[..., None] / 2)
        claim, owner = claims.max(dim=1)
        positive, targets = claim > 0, take(truth.boxes, owner)
        cells = torch.zeros_like(truth.weights).scatter_add(1, owner, positive.float())
        weights = (truth.weights / cells.clamp_min(1).sqrt()).gather(1, owner) * positive
        negative = torch.where(inside.any(dim=1), 1, background[:, None]) * ~_in_crowds(boxes, truth).any(-1)
    quality = _quality_focal(logits, _own_iou(boxes, targets) * positive)
    losses = weights * (giou_loss(boxes, targets) + quality) + ~positive * negative * quality / 4
    return losses.sum(dim=1) / _TYPICAL_OBJECTS


def nearest_to_objects(boxes: Tensor, truth: TrueBoxes, count: int) -> Tensor:
    """The first `count` of the boxes that touch an object."""
    touches = (pairwise_iou(boxes, truth.boxes) * (truth.weights > 0)[:, None]).amax(
        dim=2
    ) > _LEAST_JUDGED_IOU
    return take(boxes, (~touches).int().argsort(dim=1, stable=True)[:, :count])


def refinement_loss(rough: Tensor, refined: Tensor, logits: Tensor, truth: TrueBoxes) -> Tensor:
    """Only boxes near an object count, so an object without a label is never called badly placed."""
    overlap, owner = (pairwise_iou(rough, truth.boxes) * (truth.weights > 0)[:, None]).max(dim=2)
    targets, weights = take(truth.boxes, owner), truth.weights.gather(1, owner)
    quality = functional.binary_cross_entropy_with_logits(
        logits, _own_iou(refined, targets), reduction="none"
    )
    moves = giou_loss(refined, targets) * (overlap > _LEAST_REFINED_IOU)
    return (weights * (2 * moves + 2 * quality * (overlap > _LEAST_JUDGED_IOU))).mean(dim=1) * 2


def name_loss(boxes: Tensor, logits: Tensor, truth: TrueBoxes, exhaustive: Tensor) -> Tensor:
    """`logits` and `exhaustive` span the base names. Only an exhaustive name is ever a negative."""
    overlaps = pairwise_iou(boxes, truth.boxes) * (truth.weights > 0)[:, None]
    columns = truth.names[:, None].expand_as(overlaps)

    def by_name(values: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter_reduce(2, columns, values.to(logits.dtype), "amax")

    targets = ((by_name(overlaps) - 0.3) / 0.4).clamp(0, 1)
    known = (targets > 0) | (exhaustive[:, None] & (by_name(_in_crowds(boxes, truth)) == 0))
    return (_quality_focal(logits, targets) * known).sum(dim=2).mean(dim=1) * 2


def mention_loss(logits: Tensor, objectness: Tensor, mentioned: Tensor, usable: Tensor) -> Tensor:
    """Some box must show each name that the captions mention. `usable` marks the names that count."""
    attention = (logits.detach() + 2 * objectness.clamp_min(1e-4).log()[..., None]).softmax(dim=1)
    pooled = (attention * logits).sum(dim=1)
    return (_quality_focal(pooled, mentioned.float()) * usable).sum(dim=1) / _TYPICAL_OBJECTS


def teacher_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """[images, crops, names] each: the divergence from the teacher's choice among all names."""
    wanted = teacher_logits.log_softmax(dim=-1)
    return (wanted.exp() * (wanted - logits.log_softmax(dim=-1))).sum(dim=-1).mean(dim=1)
