"""The tag head: a prior from an image-text teacher, plus a classifier that learns from labels."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..settings import Settings
from .features import ImageFeatures

_POOLING_HEADS = 8


def rival_logits(similarities: Tensor, rivals: Tensor) -> Tensor:
    """The log-odds of each tag against its `rivals` [tags, texts]. The first texts are the tags' own."""
    others = (similarities[:, None] - 1e4 * (1 - rivals.to(similarities.dtype))).logsumexp(dim=2)
    return similarities[:, : len(rivals)] - others


class TagPrior(nn.Module):
    """How similar the teacher would find the image to each text, as a linear function of its features."""

    mean: Tensor
    std: Tensor
    weight: Tensor
    bias: Tensor
    rivals: Tensor
    columns: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        texts, tags = settings.teacher_texts, settings.teacher_tags
        width = 2 * settings.architecture.feature_width
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))
        self.register_buffer("weight", torch.zeros(texts, width))
        self.register_buffer("bias", torch.zeros(texts))
        self.register_buffer("rivals", torch.ones(len(tags), texts))
        columns = [[float(tag == name) for tag in tags] for name in settings.tag_names]
        self.register_buffer("columns", torch.tensor(columns), persistent=False)

    def inputs(self, features: ImageFeatures) -> Tensor:
        tokens = features.tokens.float()
        return (torch.cat([tokens[:, 0], tokens.mean(dim=1)], dim=1) - self.mean) / self.std

    def forward(self, features: ImageFeatures) -> Tensor:
        """Logits [images, tags], with 0 for the tags that the teacher cannot judge."""
        with torch.autocast(self.weight.device.type, enabled=False):
            similarities = functional.linear(self.inputs(features), self.weight, self.bias)
            return functional.linear(rival_logits(similarities, self.rivals), self.columns)


class TagHead(nn.Module):
    statistics_mean: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        architecture, tags = settings.architecture, len(settings.tag_names)
        features, width = architecture.feature_width, architecture.tag_width
        self.project = nn.Sequential(nn.LayerNorm(features), nn.Linear(features, width), nn.GELU())
        self.classify = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, tags))
        self.attend = nn.Linear(width, _POOLING_HEADS) if architecture.tag_pooling == "attention" else None
        self.prior = TagPrior(settings) if settings.teacher_tags else None
        if self.prior is not None:  # Until it has seen labels, it answers as the prior does.
            for parameter in self.classify[1].parameters():
                nn.init.zeros_(parameter)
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
        if self.prior is not None:
            logits = logits + self.prior(features)
        if self.classify_statistics is None or features.statistics is None:
            return logits
        return logits + self.classify_statistics(features.statistics - self.statistics_mean)
