"""The loss of all tasks on one batch."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from mumu_baseline.feature_cache import FeatureCache
from mumu_baseline.runtime.backbones.base import ImageFeatures
from mumu_baseline.runtime.model import UnifiedModel
from mumu_baseline.tasks.base import Loss, Sample, Task


class Objective(nn.Module):
    def __init__(
        self,
        model: UnifiedModel,
        tasks: Mapping[str, Task],
        cache: FeatureCache | None,
        *,
        frozen_encoder: bool,
    ) -> None:
        super().__init__()
        self.model, self.tasks, self.cache, self.frozen_encoder = model, tasks, cache, frozen_encoder
        self.weights = {name: weight for task in tasks.values() for name, weight in task.weights.items()}

    def forward(self, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
        """Return the loss of the mean image, and [2, losses] with each loss's sum and its count.

        No term depends on the rest of the batch, so accumulation and more processes do not change the result.
        """
        features = self.features(samples)
        losses: dict[str, Loss] = {}
        for name, task in self.tasks.items():
            if rows := [row for row, sample in enumerate(samples) if sample.targets.get(name) is not None]:
                own = [features[row] for row in rows], [samples[row].targets[name] for row in rows]
                losses |= task.losses(self.model, *own)
        total = torch.stack([self.weights[name] * loss.total for name, loss in losses.items()]).sum()
        nothing = total.new_zeros(())
        sums = torch.stack(
            [losses[name].total.detach() if name in losses else nothing for name in self.weights]
        )
        counts = torch.tensor([losses[name].terms if name in losses else 0 for name in self.weights])
        return total / len(samples), torch.stack([sums, self.model.backbone.upload(counts).to(sums.dtype)])

    def features(self, samples: Sequence[Sample]) -> list[ImageFeatures]:
        if self.cache is None:
            return self._encode(
                torch.stack([self.model.backbone.upload(sample.pixels) for sample in samples])
            )
        return [self._through_cache(sample, self.cache).to(self.model.backbone.device) for sample in samples]

    def _through_cache(self, sample: Sample, cache: FeatureCache) -> ImageFeatures:
        if sample.features is not None:
            return sample.features
        assert sample.pixels is not None
        # One at a time, so that what is cached does not depend on the batch that first needed it.
        (features,) = self._encode(sample.pixels[None])
        features = features if sample.keeps_grid else features._replace(grid=None)
        return (
            features
            if sample.problem
            else cache.write(sample.path, sample.variant, features, sample.geometry)
        )

    def _encode(self, pixels: Tensor) -> list[ImageFeatures]:
        if not self.frozen_encoder:
            return self.model.encode(pixels)
        was_training = self.model.training
        with torch.no_grad():
            features = self.model.eval().encode(pixels)
        self.model.train(was_training)
        return features
