"""Fine-tuning a pretrained detector, without forgetting the classes that it has no boxes for."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from mumu_baseline.losses import (
    MIN_REFINED_IOU,
    TYPICAL_OBJECTS,
    BoxTargets,
    giou_loss,
    negative_weights,
    object_iou,
    quality_focal_loss,
)
from mumu_baseline.runtime.models.box_ops import gather_rows


def detector_loss(boxes: Tensor, logits: Tensor, targets: BoxTargets) -> tuple[Tensor, Tensor]:
    """The box loss and the class loss of a detector whose tokens each give one object at most.

    An object is assigned the token that fits it best, by IoU and confidence. `logits` span the base classes.
    """
    with torch.no_grad():
        overlaps = object_iou(boxes, targets)  # [images, tokens, objects]
        confidences = logits.sigmoid().gather(2, targets.classes[:, None].expand_as(overlaps))
        assigned = (overlaps * confidences**0.25).argmax(dim=1)
        iou = overlaps.gather(1, assigned[:, None])[:, 0]
        iou = iou * (iou > MIN_REFINED_IOU)
        flat = assigned * logits.shape[2] + targets.classes
        soft_labels, positive = (
            torch.zeros_like(logits).flatten(1).scatter_reduce(1, flat, values, "amax").view_as(logits)
            for values in (iou * targets.certainties, (iou > 0) * targets.trust)
        )
        weights = positive.maximum(negative_weights(boxes, logits, targets))
    matched = gather_rows(boxes, assigned)
    regression = 2 * giou_loss(matched, targets.boxes) + 5 * (matched - targets.boxes).abs().sum(dim=2)
    classification = (quality_focal_loss(logits, soft_labels) * weights).sum(dim=(1, 2))
    return (regression * targets.weights * (iou > 0)).sum(
        dim=1
    ) / TYPICAL_OBJECTS, classification / TYPICAL_OBJECTS


def retention_loss(logits: Tensor, pretrained_logits: Tensor) -> Tensor:
    """[images, tokens, classes] each: the binary KL divergence from the detector before fine-tuning."""
    cross_entropy = partial(
        functional.binary_cross_entropy_with_logits, target=pretrained_logits.sigmoid(), reduction="none"
    )
    return (cross_entropy(logits) - cross_entropy(pretrained_logits)).sum(dim=(1, 2)) / TYPICAL_OBJECTS
