"""The tag head's second input: the mean and the deviation of each channel of the grid."""

import numpy as np
import pytest
import torch

import mumu_baseline
from mumu_baseline.runtime.images import load_image, to_pixels
from tests.baseline.helpers import UNVALIDATED, quick_config


@pytest.mark.slow
def test_they_describe_each_image_and_reach_the_tags_without_a_box_head(demo, tmp_path):
    split = demo.split("train")
    mumu_baseline.train(quick_config("train.freeze_image_encoder=true", UNVALIDATED), split.folder, tmp_path)
    model = mumu_baseline.load(tmp_path, device="cpu").model
    images = [load_image(split.image_path(record))[0] for record in split.records()]
    pixels = np.stack([to_pixels(image, model.settings.architecture) for image in images])
    features = (everything := model.encode(pixels))[1]
    cells = features.grid[0].flatten(0, 1).numpy()
    assert features.statistics[0].numpy() == pytest.approx([*cells.mean(0), *cells.std(0)], abs=1e-5)
    calibrated = model.tag_head.statistics_mean
    mean = torch.cat([image.statistics for image in everything]).mean(dim=0)
    assert (mean - calibrated).norm() < mean.norm() / 3
    blind = features._replace(statistics=calibrated[None])
    assert not torch.allclose(model.tag_head(features), model.tag_head(blind), atol=0.01)
    model.box_head = None
    alone = model.encode(pixels)[1]
    assert alone.grid is None and torch.equal(alone.statistics, features.statistics)
