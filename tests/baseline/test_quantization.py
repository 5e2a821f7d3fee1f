"""Single layers in ONNX Runtime, against torch."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from mumu_baseline.export.quantization import Int8Quantizer
from mumu_baseline.export.tracing import Graph, trace


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def exported(layer, inputs, calibration=None):
    """The graph's operators, and its error relative to the output."""
    quantizer = Int8Quantizer(layer.requires_grad_(False))
    if calibration is not None:
        with quantizer.calibrating():
            layer(calibration)
    overrides = {} if calibration is None else quantizer.overrides()
    graph = trace(layer, Graph(lambda x: {"y": layer(x)}, {"x": inputs}), overrides)
    (actual,) = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"x": inputs.numpy()})
    expected = layer(inputs).numpy()
    return {node.op_type for node in graph.graph.node}, np.linalg.norm(actual - expected) / np.linalg.norm(
        expected
    )


@pytest.mark.parametrize(("rows", "width"), [(1, 64), (40, 64), (40, 67)])
def test_the_largest_inputs_and_weights_do_not_overflow(rows, width):
    layer, inputs = nn.Linear(width, 64, bias=False), torch.ones(rows, width)
    layer.weight.data = torch.randn(64, width).sign() * torch.rand(64, width) ** 0.1
    operators, error = exported(layer, inputs, calibration=torch.randn(500, width).sign())
    assert "DynamicQuantizeMatMul" in operators and error < 0.01


def test_a_channel_that_calibration_never_excited_does_not_drown_the_others():
    calibration, inputs = torch.rand(100, 64), torch.rand(100, 64)
    calibration[:, :8] *= 1e-3
    calibration[:, 8] *= 30
    inputs[:, 8] *= 30
    assert exported(nn.Linear(64, 64), inputs, calibration)[1] < 0.01


@pytest.mark.parametrize(
    ("stride", "size", "operator"), [(8, 32, "MatMul"), (8, 36, "Conv"), (4, 32, "Conv")]
)
def test_only_a_convolution_that_tiles_the_image_becomes_a_product(stride, size, operator):
    layer, pixels = nn.Conv2d(3, 16, 8, stride), torch.randn(1, 3, size, size)
    for calibration, tolerance in ((None, 1e-5), (pixels, 0.02)):
        operators, error = exported(layer, pixels, calibration)
        assert operators & {"MatMul", "Conv"} == {operator} and error < tolerance
