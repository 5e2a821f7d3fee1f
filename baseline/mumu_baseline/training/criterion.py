"""The loss of all tasks on one batch."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mumu_baseline import losses
from mumu_baseline.config import Config
from mumu_baseline.data.batches import Batch
from mumu_baseline.data.feature_cache import FeatureCache
from mumu_baseline.runtime.models import UnifiedModel
from mumu_baseline.runtime.models.base import ModelOutputs
from mumu_baseline.runtime.models.features import ImageFeatures
from mumu_baseline.runtime.models.owl import TRAINING_TOKENS, class_logits, confident_cells
from mumu_baseline.training.detector_loss import detector_loss, retention_loss
from mumu_baseline.training.distillation import CropTeacher


class Loss(NamedTuple):
    total: Tensor
    """Summed over the images or examples."""
    terms: int


class Criterion:
    def __init__(
        self,
        model: UnifiedModel,
        config: Config,
        positive_weights: Tensor,
        teacher: CropTeacher | None = None,
    ) -> None:
        self.model, self.train, self.teacher = model, config.train, teacher
        self.positive_weights = model.to_device(positive_weights)
        self.weights = {
            name: getattr(self.train.loss_weights, name) for name in ("tags", "detect", "ground", "caption")
        }
        self.weights |= dict.fromkeys(("proposals", "refinement", "boxes", "classes"), 1) | {"retention": 0.5}
        self.weights["tag_retention"] = self.train.loss_weights.tags
        # An unchecked tag is held to its first answer. Labels for four scenes would otherwise teach that
        # every photo shows one of the four. The copy shares the prior, which follows an encoder that learns.
        settings, prior = model.settings, model.tag_head.prior
        is_known = [tag in settings.thresholds or tag in settings.teacher_tags for tag in settings.tag_names]
        self._is_known_tag = model.to_device(is_known)
        self._first_tag_head = deepcopy(model.tag_head, {id(prior): prior}).eval() if any(is_known) else None
        # Without boxes for them, a detector would forget all other classes. This copy reminds it.
        self._pretrained_class_head = (
            deepcopy(model.network.detector.class_head).eval() if model.is_detector else None
        )
        self._cells: dict[Path, Tensor] = {}
        self.weights["distillation"] = config.heads.box.teacher_weight if config.heads.box else 0

    def __call__(self, outputs: ModelOutputs, batch: Batch, *, distill: bool = False) -> dict[str, Loss]:
        """No term depends on the rest of the batch, so accumulation and more processes change nothing."""
        sizes = [len(labels) for labels in self.model.settings.tags.values()]
        tags, tag_weights = map(self.model.to_device, (batch.tags, batch.tag_weights))
        by_image = losses.tag_loss(outputs.tag_logits, tags, self.positive_weights, sizes, tag_weights)
        result = {"tags": Loss(by_image.sum(), int((batch.tags >= 0).any(dim=1).sum()))}
        if self._first_tag_head is not None:
            with torch.no_grad():
                first = self._first_tag_head(outputs.features).float()
            logits = torch.where((tags < 0) & self._is_known_tag, outputs.tag_logits.float(), first)
            by_image = retention_loss(logits[:, None], first[:, None])
            result["tag_retention"] = Loss(by_image.sum(), len(by_image))
        if outputs.token_logits is not None:
            result |= self._text_losses(outputs.token_logits, batch)
        if (boxes := outputs.boxes) and (targets := batch.box_targets) and batch.box_queries:
            if any(has_boxes := [batch.infos[row].has_boxes for row in batch.box_queries.rows]):
                mask = self.model.to_device(has_boxes)
                box_losses = self._box_losses(boxes, targets)
                result |= {
                    name: Loss((values * mask).sum(), sum(has_boxes)) for name, values in box_losses.items()
                }
            if distill and self.teacher and (head := self.model.box_head):
                crops, teacher_logits = self.teacher(head, boxes.dense, batch)
                by_image = losses.distillation_loss(head.classify(boxes.dense, crops), teacher_logits)
                result["distillation"] = Loss(by_image.sum(), len(by_image))
        return result

    def with_cells(self, features: ImageFeatures, image: Path) -> ImageFeatures:
        """Finding a detector's confident cells is most of a step on cached features, so it is done once."""
        if features.grid is None or not self.model.is_detector:
            return features
        if image not in self._cells:
            head, table = self._pretrained_class_head, self.model.box_head.class_embeddings
            self._cells[image] = confident_cells(head, features.grid, table, TRAINING_TOKENS).short()
        return features._replace(cells=self._cells[image].long())

    def _box_losses(self, outputs: Any, targets: losses.BoxTargets) -> dict[str, Tensor]:
        if not self.model.is_detector:
            return {
                "proposals": losses.proposal_loss(
                    outputs.dense.boxes, outputs.dense.objectness_logits, targets
                ),
                "refinement": losses.refinement_loss(
                    outputs.rois, outputs.refined, outputs.iou_logits, targets
                ),
                "classes": losses.class_loss(outputs.classified, outputs.class_logits, targets),
            }
        table = self.model.box_head
        base = table.settings.base_classes
        boxes, classes = detector_loss(outputs.boxes, outputs.logits[..., :base], targets)
        with torch.no_grad():
            pretrained = class_logits(
                self._pretrained_class_head, outputs.tokens, table.class_embeddings[base:]
            )
        return {
            "boxes": boxes,
            "classes": classes,
            "retention": retention_loss(outputs.logits[..., base:], pretrained),
        }

    def _text_losses(self, logits: Tensor, batch: Batch) -> dict[str, Loss]:
        answers = [example.answer for example in batch.examples]
        targets = self.model.to_device([token for answer in answers for token in answer])
        by_token = losses.token_loss(
            logits,
            targets,
            self.model.tokens.locations,
            self.train.location_spread,
            self.train.label_smoothing,
        )
        means: dict[str, list[Tensor]] = {}
        examples = by_token.split(list(map(len, answers)))
        for name, weight, example in zip(batch.example_losses, batch.example_weights, examples, strict=True):
            means.setdefault(name, []).append(weight * example.mean())
        return {name: Loss(torch.stack(values).sum(), len(values)) for name, values in means.items()}


class ModelWithLoss(nn.Module):
    """What several processes keep in step, and what runs in mixed precision."""

    def __init__(self, model: UnifiedModel, criterion: Criterion, cache: FeatureCache | None = None) -> None:
        super().__init__()
        self.model, self.criterion, self.cache = model, criterion, cache

    def forward(self, step: "StepInput") -> tuple[Tensor, Tensor]:
        """The loss of the mean image, and [2, losses] with each loss's sum and its count."""
        model, batch = self.model, step.batch
        batch = batch._replace(
            box_queries=self._moved(batch.box_queries), box_targets=self._moved(batch.box_targets)
        )
        images = model_input(model, batch, self.cache)
        if self.cache:
            images = list(map(self.criterion.with_cells, images, (info.path for info in batch.infos)))
        outputs = model(images, batch.examples, batch.box_queries)
        by_name, weights = self.criterion(outputs, batch, distill=step.distill), self.criterion.weights

        total = torch.stack([weights[name] * loss.total for name, loss in by_name.items()]).sum()
        every = [by_name.get(name, Loss(total.new_zeros(()), 0)) for name in weights]
        sums, counts = torch.stack([loss.total.detach() for loss in every]), [loss.terms for loss in every]
        return total / len(batch.images), torch.stack([sums, model.to_device(counts).to(sums.dtype)])

    def _moved(self, values: Any) -> Any:
        return values and values._make(
            self.model.to_device(v) if isinstance(v, Tensor) else v for v in values
        )


class StepInput:
    """Not a tuple, or DistributedDataParallel would also move the tensors that the host reads."""

    def __init__(self, batch: Batch, distill: bool = False) -> None:
        self.batch, self.distill = batch, distill


def model_input(model: UnifiedModel, batch: Batch, cache: FeatureCache | None) -> Tensor | Sequence[Any]:
    """The batch's pixels on the device or, with a cache, its features."""
    if cache is None:
        return torch.stack([model.to_device(pixels) for pixels in batch.images])
    with torch.no_grad():
        return [
            model.encode(image[None])[0]  # type: ignore[call-overload]
            if info.problem
            else cache.features(model, image, info.path, info.degradation, info.geometry, info.needs_grid)
            for image, info in zip(batch.images, batch.infos, strict=True)
        ]
