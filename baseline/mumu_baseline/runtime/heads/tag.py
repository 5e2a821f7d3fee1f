"""The tagging head, on the image features that the language model reads too."""

from torch import Tensor, nn

from ..backbones.base import ImageFeatures
from ..settings import Settings
from .base import Head

POOLING_HEADS = 8


class TagHead(Head):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        architecture = settings.architecture
        features, width = architecture.feature_width, architecture.tag_width
        self.project = nn.Sequential(nn.LayerNorm(features), nn.Linear(features, width), nn.GELU())
        self.classify = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, len(settings.tag_names)))
        self.attend = nn.Linear(width, POOLING_HEADS) if architecture.tag_pooling == "attention" else None

    def forward(self, tokens: Tensor) -> Tensor:
        """[images, tokens, features] -> logits [images, labels]"""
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
        return {"tags": self(features.tokens).float().sigmoid()}


HEAD = TagHead
