"""The faster and smaller layers for a CPU give the numbers of torch's own."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from mumu_baseline.runtime.models import cpu

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")


@pytest.fixture
def networks(monkeypatch):
    monkeypatch.setattr(cpu, "is_amd_avx512", lambda: True)
    monkeypatch.setattr(cpu, "_MIN_ONEDNN_WEIGHTS", 300)
    torch.manual_seed(0)
    stock = nn.Sequential(nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 16), nn.Linear(16, 5, bias=False))
    stock[2:].requires_grad_(False)
    changed = copy.deepcopy(stock)
    cpu.use_onednn_if_faster(changed)
    assert isinstance(changed[2], cpu.OneDnnLinear)
    return stock, changed


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("shape", [(12,), (12, 0), (12, 7), (12, 70), (12, 3, 40)])
def test_outputs_equal_those_of_stock_layers(networks, mode, shape):
    inputs = torch.randn(shape).movedim(0, -1)
    with mode():
        torch.testing.assert_close(*(network(inputs) for network in networks))


def test_gradients_pass_through_frozen_layers_unchanged(networks):
    inputs = torch.randn(3, 40, 12)
    for network in networks:
        network(inputs).square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in network[0].parameters()] for network in networks))


def test_other_precisions_keep_the_stock_path(networks):
    inputs = torch.randn(70, 12)
    with torch.no_grad():
        with torch.autocast("cpu"):
            assert torch.equal(*(network(inputs) for network in networks))
        assert torch.equal(*(network.double()(inputs.double()) for network in networks))


def test_torch_names_the_features_of_the_cpu_that_choose_the_paths():
    features = torch.cpu.get_capabilities()
    assert features["cpu_name"]
    assert "avx2" not in features or "avx512_bf16" in features


@pytest.mark.parametrize("options", [{}, {"scale": 0.1}, {"is_causal": True}])
def test_attention_by_head_equals_torchs(monkeypatch, options):
    monkeypatch.setattr(cpu, "is_amd_avx512", lambda: True)
    inputs = torch.randn(3, 2, 3, 256, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    with torch.no_grad(), cpu.fast_attention(inputs.device, inputs.dtype):
        ours = functional.scaled_dot_product_attention(*inputs, **options)
    theirs = functional.scaled_dot_product_attention(*inputs.float(), **options)
    torch.testing.assert_close(ours.float(), theirs, atol=0.02, rtol=0.02)


@torch.no_grad()
def test_int8_is_close_and_independent_of_the_batch_and_the_kernel(monkeypatch):
    torch.manual_seed(0)
    linear, inputs = nn.Linear(3072, 24), torch.randn(5, 9, 3072) * torch.logspace(-1, 2, 5)[:, None, None]
    outputs = []
    for is_amd in (True, False):
        monkeypatch.setattr(cpu, "is_amd_avx512", lambda is_amd=is_amd: is_amd)
        outputs.append((quantized := cpu.Int8Linear(linear))(inputs))
    assert torch.equal(*outputs) and torch.equal(outputs[0][:1], quantized(inputs[:1]))
    assert ((outputs[0] - linear(inputs)).norm(dim=-1) / linear(inputs).norm(dim=-1)).max() < 0.02
