"""The tagging head, on the image features that the language model reads too."""

import torch
from torch import Tensor, nn

from ..backbones.base import ImageFeatures
from ..settings import Settings
from .base import Head

POOLING_HEADS = 8


class TagHead(Head):
    usual_statistics: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        architecture = settings.architecture
        features, width = architecture.feature_width, architecture.tag_width
        self.project = nn.Sequential(nn.LayerNorm(features), nn.Linear(features, width), nn.GELU())
        self.classify = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, len(settings.tag_names)))
        self.attend = nn.Linear(width, POOLING_HEADS) if architecture.tag_pooling == "attention" else None
        self.read_statistics = None
        if architecture.tag_statistics:
            if not architecture.grid_layers:
                raise ValueError(
                    "its image encoder gives no grid for the tags. Set model.tag_statistics=false"
                )
            # Blur and noise hardly reach the tokens, but they show in the early layers' statistics.
            self.read_statistics = nn.Linear(
                architecture.statistics_width, len(settings.tag_names), bias=False
            )
            nn.init.zeros_(self.read_statistics.weight)
            self.register_buffer("usual_statistics", torch.zeros(architecture.statistics_width))

    def forward(self, features: ImageFeatures) -> Tensor:
        """Logits: [images, labels]"""
        logits = self._from_tokens(features.tokens)
        if self.read_statistics is None or features.statistics is None:
            return logits
        return logits + self.read_statistics(features.statistics - self.usual_statistics)

    def _from_tokens(self, tokens: Tensor) -> Tensor:
        values = self.project(tokens.to(next(self.parameters()).dtype))
        if self.attend is None:
            return self.classify(values.mean(dim=1))
        # Each head looks at its own part of the image: a scene fills it, and a cake is small.
        weights = self.attend(values).softmax(dim=1)  # [images, tokens, heads]
        pooled = (weights[..., None] * values.unflatten(-1, (POOLING_HEADS, -1))).sum(dim=1)
        return self.classify(pooled.flatten(1))

    def names(self, settings: Settings) -> list[str]:
        return settings.tag_names

    def outputs(self, features: ImageFeatures, settings: Settings) -> dict[str, Tensor]:
        return {"tags": self(features).float().sigmoid()}


HEAD = TagHead
