"""The loss of all tasks on one batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mumu_baseline.config import TrainConfig
from mumu_baseline.features import write_features
from mumu_baseline.runtime.backbone import Example
from mumu_baseline.runtime.model import UnifiedModel
from mumu_baseline.runtime.tokens import Tokens
from mumu_baseline.training.samples import Sample

LOSS_NAMES = ("tags", "detect", "ground", "caption")
_MOST_POSITIVE_WEIGHT = 30


def positive_weights(tag_counts: np.ndarray, power: float) -> Tensor:
    """Rare tags count more, as they do in Macro-F1: (absent / present) ** power, and never less than 1."""
    present, checked = tag_counts
    weights = ((checked - present + 1) / (present + 1)) ** power
    return torch.tensor(weights.clip(1, _MOST_POSITIVE_WEIGHT), dtype=torch.float32)


def tag_losses(logits: Tensor, targets: Tensor, weights: Tensor, sizes: Sequence[int]) -> Tensor:
    """For each image, the sum over its labelled namespaces of the mean loss of their checked tags."""
    checked = (targets >= 0).float()
    losses = functional.binary_cross_entropy_with_logits(
        logits.float(), targets.clamp_min(0).float(), weight=checked, pos_weight=weights, reduction="none"
    )
    parts = zip(losses.split(list(sizes), dim=1), checked.split(list(sizes), dim=1), strict=True)
    return torch.stack([loss.sum(dim=1) / mask.sum(dim=1).clamp_min(1) for loss, mask in parts]).sum(dim=0)


def token_losses(logits: Tensor, targets: Tensor, tokens: Tokens, spread: float) -> Tensor:
    """Cross-entropy. With `spread`, a location's target is a bell curve, so that a near miss costs less."""
    log_probabilities = logits.float().log_softmax(dim=-1)
    losses = functional.nll_loss(log_probabilities, targets, reduction="none")
    if not spread:
        return losses
    bins = targets - tokens.locations.start
    distances = (torch.arange(tokens.bins, device=bins.device) - bins[:, None]) / (spread * tokens.bins)
    soft = -((-0.5 * distances**2).softmax(dim=1) * log_probabilities[:, tokens.locations]).sum(dim=1)
    return torch.where((bins >= 0) & (bins < tokens.bins), soft, losses)


class Objective(nn.Module):
    def __init__(
        self, model: UnifiedModel, train: TrainConfig, weights: Tensor, sizes: Sequence[int]
    ) -> None:
        """`weights` are the tags' positive weights, and `sizes` count the tags of each namespace."""
        super().__init__()
        self.model, self.config, self.sizes = model, train, sizes
        self.register_buffer("weights", weights, persistent=False)

    def forward(self, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
        """Return the loss of the mean image, and [tasks, 2] with each task's summed loss and its count.

        No term depends on the rest of the batch, so accumulation and more processes do not change the result.
        """
        backbone = self.model.backbone
        features = self._features(samples)
        targets = torch.from_numpy(np.stack([sample.tags for sample in samples])).to(backbone.device)
        losses = tag_losses(self.model.tag_head(features), targets, self.weights, self.sizes)
        by_task: dict[str, list[Tensor]] = {name: [] for name in LOSS_NAMES}
        by_task["tags"].append(losses.sum())
        lessons = [(image, lesson) for image, sample in enumerate(samples) for lesson in sample.lessons]
        if lessons:
            examples = [Example(image, lesson.prompt, lesson.answer) for image, lesson in lessons]
            wanted = torch.tensor(
                [token for example in examples for token in example.answer], device=backbone.device
            )
            logits = backbone.answer_logits(features, examples)
            each = token_losses(logits, wanted, backbone.tokens, self.config.location_spread)
            for (_, lesson), part in zip(lessons, each.split([len(e.answer) for e in examples]), strict=True):
                by_task[lesson.task].append(part.mean())
        sums = torch.stack([sum(parts, losses.new_zeros(())) for parts in by_task.values()])
        counts = [int((targets >= 0).any(dim=1).sum()), *(len(by_task[name]) for name in LOSS_NAMES[1:])]
        weights = sums.new_tensor([getattr(self.config.loss_weights, name) for name in LOSS_NAMES])
        return (sums * weights).sum() / len(samples), torch.stack(
            [sums.detach(), sums.new_tensor(counts)], dim=1
        )

    def _features(self, samples: Sequence[Sample]) -> Tensor:
        if not self.config.cache_features:
            return self._encode(torch.stack([sample.pixels for sample in samples]))
        return torch.stack([self._cached_features(sample) for sample in samples])

    def _cached_features(self, sample: Sample) -> Tensor:
        if sample.pixels is None:
            return torch.as_tensor(sample.features, device=self.model.backbone.device)
        # One at a time, so that what is cached does not depend on the batch that first needed it.
        features = self._encode(sample.pixels[None])[0]
        if sample.cache_entry is not None:
            write_features(sample.cache_entry, features, sample.frame)
        return features

    def _encode(self, pixels: Tensor) -> Tensor:
        backbone = self.model.backbone
        if not self.config.freeze_image_encoder:
            return backbone.encode_images(pixels)
        was_training = backbone.training
        with torch.no_grad():
            features = backbone.eval().encode_images(pixels)
        backbone.train(was_training)
        return features
