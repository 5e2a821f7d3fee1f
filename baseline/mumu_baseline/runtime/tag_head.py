"""The tagging head, on the image features that the language model reads too."""

from torch import Tensor, nn

from .settings import Architecture

POOLING_HEADS = 8


class TagHead(nn.Module):
    def __init__(self, architecture: Architecture, labels: int) -> None:
        super().__init__()
        features, width = architecture.feature_width, architecture.tag_width
        self.project = nn.Sequential(nn.LayerNorm(features), nn.Linear(features, width), nn.GELU())
        self.classify = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, labels))
        self.attend = nn.Linear(width, POOLING_HEADS) if architecture.tag_pooling == "attention" else None

    def forward(self, features: Tensor) -> Tensor:
        """[images, tokens, features] -> logits [images, labels]"""
        values = self.project(features.to(self.project[0].weight.dtype))
        if self.attend is None:
            return self.classify(values.mean(dim=1))
        # Each head looks at its own part of the image: a scene fills it, and a cake is small.
        weights = self.attend(values).softmax(dim=1)  # [images, tokens, heads]
        pooled = (weights[..., None] * values.unflatten(-1, (POOLING_HEADS, -1))).sum(dim=1)
        return self.classify(pooled.flatten(1))
