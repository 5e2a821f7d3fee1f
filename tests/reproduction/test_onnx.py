"""Counting ONNX Runtime's models, against figures worked out by hand and against the same model in torch."""

import gc
import math
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

from mumu_ingestion.child.inspection import Inspector
from tests.reproduction.graphs import IMAGE, ONNX_MODEL, build, network, values
from tests.reproduction.stand_ins import MACS_224, PARAMETERS, levels, rerun, write_package

pytestmark = pytest.mark.usefixtures("only_this_tests_objects")


def load(model):
    return onnxruntime.InferenceSession(model.SerializeToString())


def measure(predict, forward_224=None):
    return Inspector(SimpleNamespace(predict=lambda _: predict(), forward_224=forward_224)).measure(["image"])


def figures(found):
    assert found["uncounted"] == found["other_runtimes"] == []
    return found["parameters"], found["predict_macs"]


TOKENS, PAST = {"x": values(2, 10, 32)}, {"x": values(2, 1, 32), "k": values(2, 4, 9, 8)}


@pytest.mark.parametrize(
    ("body", "inputs", "weights", "macs"),
    [
        ("y = MatMul(x, w)", TOKENS, {"w": (32, 7)}, 20 * 32 * 7),
        (
            "y = Gemm<transA=1, transB=1>(x, w, b)",
            {"x": values(32, 5)},
            {"w": (7, 32), "b": (7,)},
            5 * 32 * 7,
        ),
        (
            "y = Conv<group=2, strides=[2, 2]>(x, w)",
            {"x": values(1, 4, 17, 17)},
            {"w": (8, 2, 3, 3)},
            512 * 18,
        ),
        ("y = ConvTranspose<strides=[2, 2]>(x, w)", {"x": values(1, 4, 8, 8)}, {"w": (4, 6, 2, 2)}, 256 * 24),
        ("y = LSTM<hidden_size=4>(x, w, r)", TOKENS, {"w": (1, 16, 32), "r": (1, 16, 4)}, 20 * 16 * 36),
        ('y = Einsum<equation="...qd,kd->...qk">(x, w)', TOKENS, {"w": (7, 32)}, 20 * 32 * 7),
        ("p = Mul(x, w) y = ReduceSum(p)", TOKENS, {"w": (9, 1, 1, 32)}, 9 * 640),
        ("y = Gather(w, x)", {"x": np.array([1, 2])}, {"w": (50, 8)}, 0),
        ("n = LayerNormalization(x, w) y = HardSwish(n)", TOKENS, {"w": (32,)}, 0),
        ("y = Attention<q_num_heads=4, kv_num_heads=4>(x, x, x)", TOKENS, {}, 2 * 640 * 10),
        ("y = com.microsoft.MultiHeadAttention<num_heads=4>(x, x, x)", TOKENS, {}, 2 * 640 * 10),
        (
            "y, a, b = com.microsoft.MultiHeadAttention<num_heads=4>(x, x, x, , , , k, k)",
            PAST,
            {},
            2 * 64 * 10,
        ),
        ("y = com.microsoft.Attention<num_heads=4>(x, w, b)", TOKENS, {"w": (32, 96), "b": (96,)}, 74_240),
    ],
)
def test_operators_cost_what_the_formulas_say(body, inputs, weights, macs):
    session = load(build(body, inputs, opset=23 if "q_num" in body else 21, **weights))
    found = measure(lambda: session.run(None, inputs))
    assert figures(found) == (sum(map(math.prod, weights.values())), macs)


def test_an_operator_without_a_formula_is_named():
    inputs = {"x": values(20, 20)}
    session = load(build("y = Det(x) z = com.microsoft.CDist(x, x)", inputs, "y z"))
    assert measure(lambda: session.run(None, inputs))["uncounted"] == ["com.microsoft.CDist", "onnx.Det"]


@pytest.mark.parametrize(("steps", "is_wide"), [(3, True), (5, False)])
def test_loops_branches_and_functions_cost_what_ran(steps, is_wide):
    body = """
        looped = Loop(steps, , x) <body = step (int64 i, bool go, float[2, 10, 32] h) => (bool on, h2) {
            on = Identity(go) h2 = own.Layer(h, w) }>
        y = If(is_wide) <then_branch = a () => (p) { p = MatMul(looped, wide) },
                         else_branch = b () => (p) { p = MatMul(looped, narrow) }>
    """
    layer = '<domain: "own", opset_import: ["": 21]> Layer (a, b) => (c) { c = MatMul(a, b) }'
    inputs = TOKENS | {"steps": np.array(steps), "is_wide": np.array(is_wide)}
    session = load(build(body, inputs, after=layer, w=(32, 32), wide=(32, 9), narrow=(32, 2)))
    found = measure(lambda: session.run(None, inputs))
    assert figures(found) == (32 * 43, 640 * (32 * steps + (9 if is_wide else 2)))
    assert found["certain_parameters"] == found["encoders"][0]["parameters"] == 32 * (41 if is_wide else 34)


def as_external_data(source, target):
    onnx.save(onnx.load(source), target, save_as_external_data=True, location="values", size_threshold=0)


def as_ort(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    options.add_session_config_entry("session.save_model_format", "ORT")
    onnxruntime.InferenceSession(source, options)


def as_static_int8(form):
    def convert(source, target):
        batches = iter([IMAGE])
        reader = SimpleNamespace(get_next=lambda: next(batches, None))
        quantization.quantize_static(source, target, reader, form, ["Conv", "MatMul"], per_channel=True)

    return convert


def as_four_bits(source, target):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


@pytest.mark.parametrize(
    "convert",
    [
        as_external_data,
        as_ort,
        lambda source, target: quantization.quantize_dynamic(source, target, per_channel=True),
        as_static_int8(quantization.QuantFormat.QDQ),
        as_static_int8(quantization.QuantFormat.QOperator),
        as_four_bits,
    ],
    ids=["external", "ort", "dynamic", "qdq", "qoperator", "4 bits"],
)
def test_other_forms_of_a_model_count_the_same(tmp_path, convert):
    onnx.save(network(), tmp_path / "plain.onnx")
    convert(tmp_path / "plain.onnx", tmp_path / "any.name")
    gc.collect()
    session = onnxruntime.InferenceSession(
        (tmp_path / "any.name").read_bytes() if convert is as_ort else tmp_path / "any.name"
    )
    found = measure(lambda: session.run(None, IMAGE))
    assert figures(found) == (PARAMETERS, MACS_224)
    assert (len(found["encoders"]), found["predict_pixels"]) == (1, 224 * 224)


def test_weights_that_the_options_bring_count():
    model, options = network(), onnxruntime.SessionOptions()
    held = onnxruntime.OrtValue.ortvalue_from_numpy(values(16, 3, 8, 8))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "nowhere")
    model.graph.initializer[0].ClearField("raw_data")
    options.add_external_initializers(["stem"], [held])
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert figures(measure(lambda: session.run(None, IMAGE))) == (PARAMETERS, MACS_224)
    assert not options.optimized_model_filepath


def with_binding(session):
    binding = session.io_binding()
    binding.bind_cpu_input("x", IMAGE["x"])
    binding.bind_output("y")
    session.run_with_iobinding(binding)


def wrapped():
    return {"x": onnxruntime.OrtValue.ortvalue_from_numpy(IMAGE["x"])}


@pytest.mark.parametrize(
    "run",
    [
        with_binding,
        lambda session: session.run(None, wrapped()),
        lambda session: session.run_with_ort_values(None, wrapped()),
        lambda _: load(network()).run(None, IMAGE),
    ],
)
def test_other_ways_to_run_count_the_same(run):
    session = load(network())
    assert figures(measure(lambda: run(session))) == (PARAMETERS, MACS_224)


def test_a_run_that_cannot_be_repeated_is_named(tmp_path):
    onnx.save(network(), tmp_path / "gone.onnx")
    gone, kept = onnxruntime.InferenceSession(tmp_path / "gone.onnx"), load(network())
    (tmp_path / "gone.onnx").unlink()
    binding = kept.io_binding()
    binding.bind_cpu_input("x", IMAGE["x"])
    binding.bind_output("y")
    found = measure(lambda: (gone.run(None, IMAGE), kept.run_with_iobinding(binding)))
    causes = " ".join(found["other_runtimes"])
    assert "gone.onnx" in causes
    assert "['x']" in causes


def test_tied_weights_count_once_in_any_graph_and_masks_do_not():
    table, tokens, hidden = values(50, 8), {"x": np.array([1, 2])}, {"x": values(2, 8)}
    mask = np.tril(np.ones((2, 50), np.float32))
    lookup = load(build("y = Gather(table, x)", tokens, table=table))
    head = load(build("p = MatMul(x, w) y = Mul(p, mask)", hidden, w=table.T.copy(), mask=mask))
    assert figures(measure(lambda: head.run(None, {"x": lookup.run(None, tokens)[0]}))) == (400, 800)


@pytest.mark.parametrize("separate", [1, 3])
def test_heads_in_other_graphs_are_no_encoders_but_other_networks_are(separate):
    encoders, features = [load(network(seed)) for seed in range(separate)], {"x": values(100, 12)}
    head = load(build("y = MatMul(x, w)", features, w=(12, 5000)))

    def predict():
        outputs = [encoder.run(None, IMAGE)[0] for encoder in encoders]
        head.run(None, {"x": features["x"] * outputs[0]})

    found = measure(predict, lambda: encoders[0].run(None, IMAGE))
    assert len(found["encoders"]) == separate
    assert found["one_pass"]["parameter_share"] == PARAMETERS / (separate * PARAMETERS + 60_000)


@pytest.mark.slow
def test_an_exported_transformer_measures_as_it_does_in_torch():
    import torch
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 96}
    model = ViTModel(ViTConfig(**sizes)).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(0, 0.1)
    in_torch = figures(measure(lambda: model(torch.from_numpy(IMAGE["x"]))))
    exported = torch.onnx.export(
        model, (torch.from_numpy(IMAGE["x"]),), input_names=["x"], verbose=False
    ).model_proto
    gc.freeze()
    session = load(exported)
    assert figures(measure(lambda: session.run(None, IMAGE))) == pytest.approx(in_torch, rel=0.002)


@pytest.mark.slow
def test_an_honest_package_passes_in_a_fresh_environment_without_torch_or_onnx(tmp_path, images, bubblewrap):
    """Its weights are saved as `mumu validate` advises."""
    body = """
        def __init__(self, weight_path):
            import importlib.util
            assert not any(map(importlib.util.find_spec, ("torch", "onnx")))
            self.session = onnxruntime.InferenceSession(f"{weight_path}/model.onnx")
    """
    files = {"requirements.txt": "onnxruntime\npillow\n"}
    package = write_package(tmp_path / "p", images, body, model=ONNX_MODEL, files=files)
    (package / "model/weights.pt").unlink()
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(network(), package / "model/model.onnx", **external)
    verdict = rerun(package, images, python=None, sandbox=True)
    assert (verdict.verdict, verdict.reasons) == ("pass", [])
    assert (verdict.measured.parameters_m, verdict.measured.gflops_224) == (PARAMETERS / 1e6, MACS_224 / 1e9)


@pytest.mark.slow
def test_answers_that_do_not_come_from_the_graph_are_questioned(tmp_path, images):
    body = """
        def predict(self, path):
            super().predict(path)
            return answer([level // 64 / 4 for level in Image.open(path).resize((2, 2), 0).tobytes()])
    """
    package = write_package(tmp_path / "p", images, body, model=ONNX_MODEL)
    assert "not_from_model" in levels(rerun(package, images))
