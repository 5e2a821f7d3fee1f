"""The tag head's second input: the mean and the deviation of each channel of the grid."""

import numpy as np
import pytest
import torch

from mumu_baseline import load_config, train
from mumu_baseline.assembly import load_trained
from mumu_baseline.runtime.images import open_upright, to_pixels
from tests.baseline.helpers import quick_config


@pytest.mark.slow
def test_they_describe_each_image_and_reach_the_tags_without_a_box_head(demo, tmp_path):
    run = train(quick_config("train.freeze_image_encoder=true"), demo.split("train").folder, tmp_path)
    trained, split = load_trained(run), demo.split("train")
    model, architecture = trained.model, trained.settings.architecture
    images = [open_upright(split.image_path(each))[0] for each in split.records()]
    pixels = np.stack([to_pixels(image, architecture) for image in images])
    with torch.no_grad():
        features = (everything := model.encode(pixels))[1]
        cells = features.grid[0].flatten(0, 1).numpy()
        assert features.statistics[0].numpy() == pytest.approx([*cells.mean(0), *cells.std(0)], abs=1e-5)
        usual = model.tag_head.usual_statistics
        mean = torch.cat([each.statistics for each in everything]).mean(dim=0)
        assert (mean - usual).norm() < mean.norm() / 3
        blind = features._replace(statistics=usual[None])
        assert not torch.allclose(model.tag_head(features), model.tag_head(blind), atol=0.01)
        del model.heads["box"]
        alone = model.encode(pixels)[1]
    assert alone.grid is None and torch.equal(alone.statistics, features.statistics)


def test_the_untrained_config_does_not_pay_for_them():
    assert load_config("florence2-base").model.tag_statistics
    assert not load_config("zero-shot").model.tag_statistics
