import torch
from torch import nn

from ..boxes import ScoredBox
from .base import Findings, Head


class LargestObjectHead(Head):
    needs_grid = True

    def __init__(self, settings):
        super().__init__(settings)
        self.locate = nn.Linear(sum(settings.architecture.grid_widths), 4)
        nn.init.zeros_(self.locate.weight)

    def forward(self, grid):
        low, share = self.locate(grid.mean(dim=(1, 2))).sigmoid().chunk(2, dim=1)
        return torch.cat([low, low + share * (1 - low)], dim=1)

    def predict(self, features, settings):
        label, boxes = settings.heads["largest"]["label"], self(features.grid).tolist()
        return [Findings(boxes=[ScoredBox(label, 0.5, tuple(box))]) for box in boxes]


HEAD = LargestObjectHead
