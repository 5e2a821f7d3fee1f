import torch

from mumu_baseline.runtime.backbones.base import join_features
from mumu_baseline.runtime.settings import Section
from mumu_baseline.tasks.base import Loss, Task


class LargestConfig(Section, frozen=True):
    label: str = "thing"


class LargestObjectTask(Task):
    Config = LargestConfig

    def __init__(self, run, model, settings):
        super().__init__(run, model, settings)
        self.weights = {"largest": 1.0}

    def targets(self, sample, rng):
        boxes = [item.box for item in sample.objects or ()]
        return max(boxes, key=lambda box: (box[2] - box[0]) * (box[3] - box[1]), default=None)

    def losses(self, model, features, targets):
        boxes = model.heads["largest"](join_features(features, with_grid=True).grid)
        return {"largest": Loss((boxes - torch.tensor(targets).to(boxes)).abs().sum(), len(targets))}


TASK = LargestObjectTask
