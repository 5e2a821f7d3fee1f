"""ONNX graphs, and the stand-in model as one."""

import math

import numpy as np
import onnx
from onnx import numpy_helper

from tests.reproduction.stand_ins import ANSWER


def values(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def build(body, inputs, outputs="y", *, after="", opset=21, seed=0, **weights):
    """`inputs` are arrays by name. A weight is an array, or the shape of a random one."""
    text = (
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "own": 1]> g () => () {{{body}}}'
    )
    model = onnx.parser.parse_model(text + after)
    for name, array in inputs.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, [None] * array.ndim))
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs.split()))
    for number, (name, one) in enumerate(weights.items(), start=100 * seed):
        array = values(*one, seed=number) / math.prod(one[1:]) ** 0.5 if isinstance(one, tuple) else one
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


IMAGE = {"x": values(1, 3, 224, 224)}


def network(seed=0):
    """The layers of the torch stand-in."""
    body = """
        a = Conv<strides=[8, 8]>(x, stem, b1) b = Conv(a, trunk, b2) c = Relu(b) d = GlobalAveragePool(c)
        e = Flatten(d) f = MatMul(e, head) y = Add(f, b3)
    """
    shapes = {"stem": (16, 3, 8, 8), "trunk": (256, 16, 1, 1), "head": (256, 12)}
    model = build(body, IMAGE, seed=seed, **shapes, b1=(16,), b2=(256,), b3=(12,))
    return onnx.shape_inference.infer_shapes(model)


ONNX_WEIGHTS = network().SerializeToString()
# Its process starts in a fifth of the time that torch takes.
ONNX_MODEL = f"""{ANSWER}
import numpy, onnxruntime

class Base:
    def __init__(self, weight_path, config_path=None):
        self.session = onnxruntime.InferenceSession({ONNX_WEIGHTS!r})

    def predict(self, image_path):
        small = numpy.array(Image.open(image_path).convert("RGB").resize((64, 64)), numpy.float32)
        pixels = (small.transpose(2, 0, 1)[None] / 255 - 0.5) * 8
        return answer(self.session.run(None, {{"x": pixels}})[0][0].tolist())

    def forward_224(self):
        self.session.run(None, {{"x": numpy.zeros((1, 3, 224, 224), numpy.float32)}})
"""
