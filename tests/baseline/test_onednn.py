import copy

import pytest
import torch
from torch import nn

from mumu_baseline.runtime import onednn

pytestmark = pytest.mark.skipif(
    not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this build of torch has no oneDNN"
)


@pytest.fixture
def networks(monkeypatch):
    monkeypatch.setattr(onednn, "is_quicker", lambda: True)
    torch.manual_seed(0)
    stock = nn.Sequential(nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 16), nn.Linear(16, 5, bias=False))
    stock[2:].requires_grad_(False)
    changed = copy.deepcopy(stock)
    onednn.use_if_quicker(changed)
    assert isinstance(changed[2], onednn.OneDnnLinear)
    return stock, changed


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("shape", [(12,), (12, 0), (12, 7), (12, 3, 4)])
def test_outputs_equal_those_of_stock_layers(networks, mode, shape):
    inputs = torch.randn(shape).movedim(0, -1)
    with mode():
        torch.testing.assert_close(*(network(inputs) for network in networks))


def test_gradients_pass_through_frozen_layers_unchanged(networks):
    inputs = torch.randn(3, 4, 12)
    for network in networks:
        network(inputs).square().sum().backward()
    torch.testing.assert_close(*([each.grad for each in network[0].parameters()] for network in networks))


def test_other_precisions_keep_the_stock_path(networks):
    inputs = torch.randn(7, 12)
    with torch.no_grad():
        with torch.autocast("cpu"):
            assert torch.equal(*(network(inputs) for network in networks))
        assert torch.equal(*(network.double()(inputs.double()) for network in networks))
