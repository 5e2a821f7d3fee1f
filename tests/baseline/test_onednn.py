"""These fail if torch changes or drops the two private operators that the runtime calls."""

import copy

import pytest
import torch
from torch import nn

from mumu_baseline.runtime import int8, onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")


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


def test_torch_names_the_features_of_the_cpu_that_choose_the_paths():
    features = torch.cpu.get_capabilities()
    assert features["cpu_name"]
    assert "avx2" not in features or {"avx512_vnni", "avx512_bf16"} <= features.keys()


@pytest.mark.parametrize("rows", [1, 40])
def test_int8_gives_the_same_numbers_with_and_without_a_quick_kernel(monkeypatch, rows):
    torch.manual_seed(0)
    linear, inputs, outputs = nn.Linear(3072, 24), torch.randn(rows, 3072), []
    for is_quick in (True, False):
        monkeypatch.setattr(int8, "has_quick_kernel", lambda is_quick=is_quick: is_quick)
        with torch.no_grad(), torch.profiler.profile() as profiled:
            outputs.append(int8.Int8Linear(linear)(inputs))
        assert any(event.key == "aten::_int_mm" for event in profiled.key_averages()) == is_quick
    assert torch.equal(*outputs)
