"""Training the tag head."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mumu_baseline.runs import Run
from mumu_baseline.runtime.backbones.base import ImageFeatures, join_features
from mumu_baseline.runtime.model import UnifiedModel
from mumu_baseline.runtime.settings import Settings
from mumu_baseline.tasks.base import Loss, Sample, Task
from mumu_scoring.common.progress import Progress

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
    return tag_losses(logits, targets.to(logits.device), weights.to(logits.device), sizes).mean()


class TagTask(Task):
    def __init__(self, run: Run, model: UnifiedModel, settings: Settings, tag_counts: np.ndarray) -> None:
        super().__init__(run, model, settings)
        self.weights = {"tags": run.config.train.loss_weights.tags}
        self._positive_weights = positive_weights(tag_counts, run.config.train.rare_tag_power)

    @torch.no_grad()
    def start(
        self, model: UnifiedModel, some_features: Callable[[], list[ImageFeatures]], progress: Progress
    ) -> None:
        """Centre the statistics: what all images share in them would make the logits swing at every step."""
        if self.settings.architecture.tag_statistics:
            statistics = torch.cat(
                [each.statistics for each in some_features() if each.statistics is not None]
            )
            model.heads["tag"].get_buffer("usual_statistics").copy_(statistics.mean(dim=0))

    def inherit(self, head: Any, weights: dict[str, Tensor], earlier: Run, progress: Progress) -> None:
        """Under other rules, each tag that both have keeps its row."""
        ours, theirs = self.run.rules.tag_labels, earlier.rules.tag_labels
        shared = [tag for tag in ours if tag in theirs]
        rows = {}
        for name in weights.keys() & {"classify.1.weight", "classify.1.bias", "read_statistics.weight"}:
            rows[name] = head.state_dict()[name].cpu().clone()
            rows[name][list(map(ours.index, shared))] = weights[name][list(map(theirs.index, shared))]
        head.load_state_dict(weights | rows)

    def targets(self, sample: Sample, rng: np.random.Generator) -> np.ndarray:
        return sample.tags

    def losses(
        self, model: UnifiedModel, features: list[ImageFeatures], targets: list[np.ndarray]
    ) -> dict[str, Loss]:
        logits, wanted = model.heads["tag"](join_features(features)), np.stack(targets)
        sizes = [len(labels) for labels in self.settings.tags.values()]
        on_device = (
            each.to(logits.device, non_blocking=True)
            for each in (torch.from_numpy(wanted), self._positive_weights)
        )
        losses = tag_losses(logits, next(on_device), next(on_device), sizes)
        return {"tags": Loss(losses.sum(), int((wanted >= 0).any(axis=1).sum()))}
