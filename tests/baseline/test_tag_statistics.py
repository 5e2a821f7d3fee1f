"""The tag head's second input: the mean and the deviation of each channel of the grid."""

import numpy as np
import pytest
import torch

from mumu_baseline import load_config
from mumu_baseline.assembly import load_trained
from mumu_baseline.runtime.images import open_upright, to_pixels


def test_they_describe_each_image_and_reach_the_tags_without_a_box_head(quick_run, demo):
    trained, split = load_trained(quick_run), demo.split("validation")
    model, architecture = trained.model, trained.settings.architecture
    images = [open_upright(split.image_path(each))[0] for each in list(split.records())[:2]]
    pixels = np.stack([to_pixels(image, architecture) for image in images])
    with torch.no_grad():
        _, features = model.encode(pixels)
        cells = features.grid[0].flatten(0, 1).numpy()
        assert features.statistics[0].numpy() == pytest.approx([*cells.mean(0), *cells.std(0)], abs=1e-5)
        usual = model.tag_head.usual_statistics
        assert (features.statistics - usual).norm() < features.statistics.norm() / 2
        blind = features._replace(statistics=usual[None])
        assert not torch.allclose(model.tag_head(features), model.tag_head(blind), atol=0.01)
        del model.heads["box"]
        _, alone = model.encode(pixels)
    assert alone.grid is None and torch.equal(alone.statistics, features.statistics)


def test_the_untrained_config_does_not_pay_for_them():
    assert load_config("florence2-base").model.tag_statistics
    assert not load_config("zero-shot").model.tag_statistics
