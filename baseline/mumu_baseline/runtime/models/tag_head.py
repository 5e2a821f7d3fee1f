"""The tag head: attention pooling of the image tokens, and a linear classifier."""

import torch
from torch import Tensor, nn

from ..settings import Architecture
from .features import ImageFeatures

_POOLING_HEADS = 8


def rival_logits(similarities: Tensor, rivals: Tensor) -> Tensor:
    """The log-odds of each tag against its `rivals` [tags, texts]. The first texts are the tags' own."""
    others = (similarities[:, None] - 1e4 * (1 - rivals.to(similarities.dtype))).logsumexp(dim=2)
    return similarities[:, : len(rivals)] - others


class TagHead(nn.Module):
    statistics_mean: Tensor

    def __init__(self, architecture: Architecture, tags: int) -> None:
        super().__init__()
        features, width = architecture.feature_width, architecture.tag_width
        self.project = nn.Sequential(nn.LayerNorm(features), nn.Linear(features, width), nn.GELU())
        self.classify = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, tags))
        self.attend = nn.Linear(width, _POOLING_HEADS) if architecture.tag_pooling == "attention" else None
        self.classify_statistics = None
        if architecture.tag_statistics:
            # Blur and noise hardly reach the tokens, but they show in the early layers' statistics.
            statistics = 2 * sum(architecture.grid_widths)
            self.classify_statistics = nn.Linear(statistics, tags, bias=False)
            nn.init.zeros_(self.classify_statistics.weight)
            self.register_buffer("statistics_mean", torch.zeros(statistics))

    @torch.no_grad()
    def calibrate(self, features: ImageFeatures) -> None:
        """Centre the statistics: what all images share in them would make the logits swing at every step."""
        if features.statistics is not None:
            self.statistics_mean.copy_(features.statistics.mean(dim=0))

    def forward(self, features: ImageFeatures) -> Tensor:
        """Logits: [images, tags]"""
        values = self.project(features.tokens.to(next(self.parameters()).dtype))  # [images, tokens, width]
        if self.attend is None:
            pooled = values.mean(dim=1)
        else:
            # Each head looks at its own part of the image: a scene fills it, and a cake is small.
            weights = self.attend(values).softmax(dim=1)  # [images, tokens, heads]
            pooled = (weights[..., None] * values.unflatten(-1, (_POOLING_HEADS, -1))).sum(dim=1).flatten(1)
        logits = self.classify(pooled)
        if self.classify_statistics is None or features.statistics is None:
            return logits
        return logits + self.classify_statistics(features.statistics - self.statistics_mean)
