"""Multiply-accumulates of ONNX operators, and what their weights hold."""

from __future__ import annotations

import math

from .dataflow import BROADCAST_GROWTH, Cost, Value
from .onnx_graph import Node, Tensor

_DOMAINS = ("", "ai.onnx", "com.microsoft")
# The position of the second factor. The first is the first input.
_PRODUCTS = {
    **dict.fromkeys(("MatMul", "MatMulInteger", "MatMulNBits", "MatMulBnb4", "FusedMatMul"), 1),
    **dict.fromkeys(("Gemm", "FusedGemm", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"), 1),
    **dict.fromkeys(("QLinearMatMul", "QGemm"), 3),
}
_CONVOLUTIONS = {
    **dict.fromkeys(("Conv", "ConvInteger", "ConvTranspose", "DeformConv", "FusedConv"), 1),
    "QLinearConv": 3,
}
_RECURRENT = ("RNN", "GRU", "LSTM")
# The position of the earlier keys.
_ATTENTION = {"Attention": 4, "MultiHeadAttention": 6, "GroupQueryAttention": 3, "QAttention": 8}
# The positions of scales and zero points, which are no parameters.
_SCALES = {
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), (1, 2)),
    **dict.fromkeys(("MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul"), (2, 3)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv"), (1, 2, 4, 5, 6, 7)),
    "GatherBlockQuantized": (2, 3),
    "MatMulBnb4": (2,),
    "MatMulIntegerToFloat": (2, 3, 4, 5),
    "MatMulNBits": (2, 3, 4),
    "QAttention": (3, 4, 6, 7),
    "QGemm": (1, 2, 4, 5, 7, 8),
}
# The position of bytes that hold several weights each.
_PACKED = {"MatMulNBits": 1, "MatMulBnb4": 1, "GatherBlockQuantized": 0}
_UINT8 = 2
TAKE_ONLY_A_SHAPE = ("Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike")
# Whatever is not named, such as an operator of a later release, is reported as not counted.
_FREE = frozenset(
    """
    Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization
    Bernoulli BiasAdd BiasGelu BiasSoftmax BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike
    Ceil Celu CenterCropPad Clip Col2Im Compress Concat ConcatFromSequence ConstantOfShape Cos Cosh CumProd
    CumSum DepthToSpace DequantizeLinear Div Dropout DynamicQuantizeLinear Elu EmbedLayerNormalization Equal
    Erf Exp Expand Expm1 FastGelu Flatten Floor Gather GatherBlockQuantized GatherElements GatherND Gelu
    GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization
    HardSigmoid HardSwish Hardmax Identity If InstanceNormalization IsInf IsNaN LRN LayerNormalization
    LeakyRelu Less LessOrEqual Log Log1p LogSoftmax Loop LpNormalization LpPool Max MaxPool MaxRoiPool
    MaxUnpool Mean MeanVarianceNormalization Min Mish Mod Mul Multinomial Neg NonMaxSuppression NonZero Not
    OneHot Optional OptionalGetElement OptionalHasElement Or PRelu Pad Pow QEmbedLayerNormalization QLinearAdd
    QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul QLinearReduceMean
    QLinearSigmoid QLinearSoftmax QLinearWhere QuantizeLinear QuickGelu RMSNormalization RandomNormal
    RandomUniform Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
    ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence RoiAlign
    RotaryEmbedding Round Scan Scatter ScatterElements ScatterND Selu SequenceAt SequenceConstruct
    SequenceEmpty SequenceErase SequenceInsert SequenceLength Shrink Sigmoid Sign SimplifiedLayerNormalization
    Sin Sinh SkipLayerNormalization SkipSimplifiedLayerNormalization Slice Softmax Softplus Softsign
    SpaceToDepth Split SplitToSequence Sqrt Squeeze Sub Sum Swish Tan Tanh TensorScatter ThresholdedRelu Tile
    TopK Transpose Trilu Unique Unsqueeze Upsample Where Xor
    """.split()  # noqa: SIM905
).union(TAKE_ONLY_A_SHAPE)


def is_free(node: Node) -> bool:
    if node.operator == "Einsum":
        return len(node.inputs) == 1
    return node.domain in _DOMAINS and node.operator in _FREE


def cost_of(node: Node, inputs: dict[int, Value], outputs: dict[int, Value]) -> Cost | None:
    """The cost of one run of a node, or None if there is no formula."""
    name = node.operator
    if node.domain not in _DOMAINS or 0 not in inputs or 0 not in outputs:
        return None
    data, result = inputs[0], outputs[0]
    if name in _PRODUCTS and not node.attributes.get("transBatchA"):
        summed = data.shape[-2 if node.attributes.get("transA") else -1]
        return Cost(result.size * summed, data, (inputs[_PRODUCTS[name]],))
    if name in _CONVOLUTIONS:
        kernel, positions = inputs[_CONVOLUTIONS[name]], (data if name == "ConvTranspose" else result).size
        return Cost(positions * math.prod(kernel.shape[1:]), data, (kernel,), kernel.shape[0])
    if name in _RECURRENT:
        return Cost(
            math.prod(data.shape[:-1]) * (inputs[1].size + inputs[2].size), data, (inputs[1], inputs[2])
        )
    if name in _ATTENTION:
        return _attention(node, inputs, outputs)
    if name == "Einsum" and len(inputs) == 2:
        return Cost(_einsum(node.attributes["equation"], data, inputs[1], result), data, (inputs[1],))
    if name in ("Gather", "GatherBlockQuantized") and data.origin.weights and len(data.shape) == 2:
        return Cost(0, None, (data,))
    if name == "Mul" and "float" in result.type:
        return Cost(result.size) if result.size >= BROADCAST_GROWTH * max(data.size, inputs[1].size) else None
    return None


def _attention(node: Node, inputs: dict[int, Value], outputs: dict[int, Value]) -> Cost | None:
    query, result, past, present = (
        inputs[0],
        outputs[0],
        inputs.get(_ATTENTION[node.operator]),
        outputs.get(1),
    )
    if len(query.shape) > 4 or (1 in inputs and len(inputs[1].shape) > 4):
        return None
    if past and (not present or present.shape == past.shape):
        return None  # A buffer of the greatest length does not show how much of it is in use.
    if node.domain == "com.microsoft" and node.operator in ("Attention", "QAttention"):
        keys, matrix = (present or query).shape[-2], inputs[1]  # These have the three projections too.
        return Cost(math.prod(query.shape[:-1]) * matrix.size + 2 * result.size * keys, query, (matrix,))
    keys = (present or inputs.get(1, query)).shape[-2]
    return Cost(((query if 1 in inputs else result).size + result.size) * keys)


def _einsum(equation: str, left: Value, right: Value, result: Value) -> int:
    factors, _, kept = equation.replace(" ", "").partition("->")
    sizes = []
    for letters, value in zip(factors.split(","), (left, right)):  # noqa: B905 - Python 3.8
        head, _, tail = letters.partition("...")
        sizes.append({**dict(zip(head, value.shape)), **dict(zip(tail[::-1], value.shape[::-1]))})  # noqa: B905
    summed = [size for letter, size in sizes[0].items() if letter in sizes[1] and letter not in kept]
    return result.size * math.prod(summed) if summed else 0


def uses_as_weights(nodes: list[Node]) -> dict[str, Node | None]:
    """Each input that is no scale or zero point, with the node that unpacks it, if one does."""
    dynamic_scales = {node.outputs[1] for node in nodes if node.operator == "DynamicQuantizeLinear"}
    uses: dict[str, Node | None] = {}
    for node in nodes:
        if node.operator == "Mul" and dynamic_scales.intersection(node.inputs):
            continue
        for position, name in enumerate(node.inputs):
            if position not in _SCALES.get(node.operator, ()):
                uses[name] = node if position == _PACKED.get(node.operator) else uses.get(name)
    return uses


def unpacked_shape(tensor: Tensor, node: Node | None) -> tuple[int, ...]:
    if node is None or tensor.data_type != _UINT8:
        return tensor.shape
    if node.operator == "GatherBlockQuantized":
        return (*tensor.shape[:-1], tensor.shape[-1] * 8 // node.attributes.get("bits", 4))
    return node.attributes["K"], node.attributes["N"]
