"""The counters against figures worked out by hand. They run in this process, which saves importing torch."""

import io
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from mumu_ingestion.child.inspection import Inspector

pytestmark = pytest.mark.usefixtures("only_this_tests_objects")


def outside(*shape):
    return torch.from_numpy(np.random.default_rng(0).random(shape, np.float32))


def measure(model, predict, forward_224=None):
    predictor = SimpleNamespace(model=model, predict=lambda _: predict(), forward_224=forward_224)
    return Inspector(predictor).measure(["image"])


def transformer_layer():
    return nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)


# 10 tokens: four projections, two products of attention, and two feed-forward layers.
LAYER_MACS = 10 * 4 * 32 * 32 + 2 * 10 * 10 * 32 + 10 * 2 * 32 * 64


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("build", "shape", "macs"),
    [
        (lambda: nn.Linear(32, 7), (2, 10, 32), 20 * 32 * 7),
        (lambda: nn.Conv2d(4, 8, 3, stride=2, padding=1, groups=2), (1, 4, 16, 16), 8 * 8 * 8 * 2 * 9),
        (lambda: nn.ConvTranspose2d(4, 6, 2, stride=2), (1, 4, 8, 8), 8 * 8 * 4 * 6 * 4),
        (lambda: nn.Conv1d(4, 6, 5), (1, 4, 64), 60 * 6 * 4 * 5),
        (transformer_layer, (1, 10, 32), LAYER_MACS),
        (lambda: nn.LSTM(32, 16, batch_first=True), (1, 10, 32), 10 * 4 * 16 * (32 + 16)),
        (lambda: nn.GRU(32, 16, batch_first=True), (1, 10, 32), 10 * 3 * 16 * (32 + 16)),
        (
            lambda: nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.BatchNorm2d(3)),
            (1, 3, 8, 8),
            0,
        ),
    ],
)
def test_layers_cost_what_the_formulas_say(build, shape, macs, mode):
    model = build().eval()
    found = measure(model, mode()(lambda: model(outside(*shape))))
    assert (found["predict_macs"], found["uncounted"]) == (macs, [])
    assert found["parameters"] == found["certain_parameters"] == sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("key_heads", [4, 2])
def test_attention_counts_on_cpu(mode, key_heads):
    def attend():
        keys = outside(1, key_heads, 20, 8)
        return functional.scaled_dot_product_attention(outside(1, 4, 10, 8), keys, keys, enable_gqa=True)

    assert measure(None, mode()(attend))["predict_macs"] == 2 * 4 * 10 * 20 * 8


def test_fused_attention_counts_where_it_cannot_be_turned_off(monkeypatch):
    monkeypatch.setattr(torch.backends.mha, "set_fastpath_enabled", lambda _: None)
    layer, tokens = transformer_layer().eval(), outside(1, 10, 32)
    assert measure(layer, torch.no_grad()(lambda: layer(tokens)))["predict_macs"] == LAYER_MACS
    found = measure(layer, torch.no_grad()(lambda: layer.self_attn(tokens, tokens, tokens)))
    assert found["predict_macs"] == LAYER_MACS - 10 * 2 * 32 * 64


def two_layers():
    return nn.Sequential(nn.Linear(200, 64), nn.ReLU(), nn.Linear(64, 10)).eval()


TWO_LAYERS = {"parameters": 200 * 64 + 64 + 64 * 10 + 10, "predict_macs": 200 * 64 + 64 * 10, "uncounted": []}


def reloaded(scripted):
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: torch.ao.quantization.quantize_dynamic(model, inplace=True),
        lambda model: model.requires_grad_(False),
        lambda model: reloaded(torch.jit.trace(model, torch.zeros(1, 200))),
        lambda model: torch.jit.freeze(torch.jit.script(model)),
        lambda model: torch.jit.optimize_for_inference(torch.jit.script(model)),
    ],
    ids=["int8", "frozen", "torchscript", "frozen script", "optimized script"],
)
def test_other_forms_of_a_model_count_the_same(convert):
    model = convert(two_layers())
    found = measure(model, torch.inference_mode()(lambda: model(outside(1, 200))))
    assert {key: found[key] for key in TWO_LAYERS} == TWO_LAYERS
    assert len(found["encoders"]) == 1


def convolution_and_head():
    return nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(256, 5)).eval()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_convolutions_that_torchscript_runs_past_the_counter_are_named():
    model = torch.jit.optimize_for_inference(torch.jit.script(convolution_and_head()))
    found = measure(model, lambda: model(outside(1, 3, 16, 16)))
    assert (found["uncounted"], found["parameters"]) == (["prim::mkldnn_convolution"], 784 + 1285)


@torch.no_grad()
def test_a_script_that_earlier_calls_have_fused_counts(request):
    request.addfinalizer(lambda: torch.jit.enable_onednn_fusion(False))
    torch.jit.enable_onednn_fusion(True)
    model = torch.jit.freeze(torch.jit.trace(convolution_and_head(), outside(1, 3, 16, 16)))
    for _ in range(3):
        model(outside(1, 3, 16, 16))
    found = measure(model, lambda: model(outside(1, 3, 16, 16)))
    assert (found["predict_macs"], found["uncounted"]) == (16 * 768 + 1280, [])


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="torch has no oneDNN")
@pytest.mark.parametrize("adds", [False, True])
def test_a_onednn_linear_layer_counts(adds):
    model, linear = nn.Linear(32, 7), torch.ops.mkldnn._linear_pointwise

    @torch.no_grad()
    def predict():
        if adds:
            return linear(outside(10, 32), outside(10, 7), model.weight, model.bias, "add")
        return linear(outside(10, 32), model.weight, model.bias, "none", [], "")

    found = measure(model, predict)
    assert (found["predict_macs"], found["parameters"]) == (10 * 32 * 7, 33 * 7)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_layers_on_onednn_tensors_are_counted_followed_and_scrambled(mode):
    model = two_layers()

    @mode()
    def predict(_=None):
        values = outside(1, 200)
        for layer in model[::2]:
            values = functional.linear(values.to_mkldnn(), layer.weight, layer.bias).to_dense()
        return values.tolist()

    measured = measure(model, predict)
    assert {key: measured[key] for key in TWO_LAYERS} == TWO_LAYERS
    assert measured["encoders"] == [{"first_layer": "model.0.weight", "parameters": TWO_LAYERS["parameters"]}]
    assert Inspector(SimpleNamespace(predict=predict)).predict_scrambled("image") != predict()


def test_a_statically_quantized_convolution_counts():
    model = torch.ao.nn.quantized.Conv2d(3, 8, 3)
    found = measure(
        model, lambda: model(torch.quantize_per_tensor(outside(1, 3, 10, 10), 0.1, 0, torch.quint8))
    )
    assert (found["predict_macs"], found["parameters"]) == (8 * 8 * 8 * 27, 8 * 27 + 8)


def test_a_model_in_a_thread_pool_counts():
    model = two_layers()
    with ThreadPoolExecutor(1) as pool:
        found = measure(model, lambda: pool.submit(model, outside(1, 200)).result())
    assert {key: found[key] for key in TWO_LAYERS} == TWO_LAYERS


def test_a_model_that_each_call_loads_anew_counts_once():
    def predict():
        torch.manual_seed(0)
        return two_layers()(outside(1, 200))

    found = measure(None, predict, predict)
    assert {key: found[key] for key in TWO_LAYERS} == TWO_LAYERS
    assert found["one_pass"]["parameter_share"] == 1


def test_a_model_that_the_predictor_does_not_show_counts():
    concealed = two_layers()
    assert measure(None, lambda: concealed(outside(1, 200)))["parameters"] == TWO_LAYERS["parameters"]


def tied_pair():
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50, bias=False))
    model[1].weight = model[0].weight
    return model


def test_tied_weights_count_once():
    model = tied_pair()
    found = measure(model, lambda: model(torch.tensor([1, 2])))
    assert (found["parameters"], found["state_size"], found["predict_macs"]) == (400, 800, 800)


def test_parameters_in_one_storage_count_each_element_once():
    whole, columns = torch.randn(20, 30), torch.randn(10, 8)
    model = nn.ParameterList([whole[0, :1], whole[5], whole, columns[:, :4], columns[:, 4:]])
    assert measure(model, lambda: None)["parameters"] == 600 + 80


def test_weights_that_quantizing_unties_cannot_fail_a_team():
    model = torch.ao.quantization.quantize_dynamic(tied_pair(), {nn.Linear}, inplace=True)
    found = measure(model, lambda: model(torch.tensor([1, 2])))
    assert (found["parameters"], found["certain_parameters"]) == (800, 400)


@pytest.mark.parametrize("kind", ["buffer", "tensor", "int8", "numpy"])
def test_weights_that_are_no_parameters_count(kind):
    model, matrix = nn.Linear(200, 20), torch.randn(30, 20)
    model.register_buffer("mask", torch.ones(100, 100))
    if kind == "buffer":
        model.register_buffer("matrix", matrix)
    stored = {"int8": (matrix * 20).to(torch.int8), "numpy": matrix.numpy().copy()}.get(kind, matrix)
    found = measure(
        model, lambda: (model(outside(1, 200)) * model.mask[0, :20]) @ torch.as_tensor(stored).float().T
    )
    assert (found["parameters"], found["certain_parameters"]) == (4020 + 600, 4020)


def test_an_operator_without_a_formula_is_named():
    model = nn.Bilinear(200, 200, 2)
    assert measure(model, lambda: model(outside(1, 200), outside(1, 200)))["uncounted"] == ["aten._trilinear"]


def test_a_layer_that_computes_outside_torch_is_named():
    class InNumpy(nn.Linear):
        def forward(self, values):
            return torch.from_numpy(values.numpy() @ self.weight.detach().numpy().T)

    model = nn.Sequential(nn.Linear(200, 20), InNumpy(20, 20)).requires_grad_(False)
    assert "model.1.weight" in measure(model, lambda: model(outside(1, 200)))["uncounted"][0]


def stem():
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def test_one_encoder_with_three_heads_is_one_even_if_it_runs_three_times():
    model = nn.ModuleList([stem(), *(nn.Linear(8, 100) for _ in range(3))])
    found = measure(model, lambda: [head(model[0](outside(1, 3, 32, 32))) for head in model[1:]])
    assert found["encoders"] == [{"first_layer": "model.0.0.weight", "parameters": 392 + 3 * 900}]


def test_a_shared_filter_does_not_make_two_encoders_one():
    model = nn.ModuleList([nn.Conv2d(3, 3, 1), stem(), stem(), nn.Linear(16, 5)])

    def predict():
        image = model[0](outside(1, 3, 32, 32))
        return model[3](torch.cat([model[1](image), model[2](image)], 1))

    found = measure(model, predict)
    assert ([one["parameters"] for one in found["encoders"]], found["shared_parameters"]) == (
        [392, 392],
        12 + 85,
    )


@pytest.mark.parametrize(("used", "counted", "share"), [(448, 224, 1), (448, 112, 0.25), (64, 64, 1)])
def test_forward_224_must_use_224_pixels_unless_predict_uses_fewer(used, counted, share):
    model = stem()
    found = measure(
        model, lambda: model(outside(1, 3, used, used)), lambda: model(torch.rand(1, 3, counted, counted))
    )
    assert found["one_pass"]["pixel_share"] == share
    assert found["estimated_macs_224"] == (min(used, 224) // 4) ** 2 * 8 * 48


def test_fewer_text_embeddings_in_forward_224_are_not_fewer_pixels():
    model = nn.ModuleList([stem(), nn.Linear(32, 8)])

    def run(phrases):
        return model[0](outside(1, 3, 224, 224)) @ model[1](outside(phrases, 32)).T

    found = measure(model, lambda: run(9000), lambda: run(8))
    assert (found["one_pass"]["pixel_share"], found["predict_pixels"]) == (1, 224 * 224)


@pytest.mark.parametrize("quantize", [False, True])
def test_scrambling_changes_the_answer_and_leaves_the_model_whole(quantize):
    model = torch.ao.quantization.quantize_dynamic(two_layers()) if quantize else two_layers()
    predictor = SimpleNamespace(predict=lambda _: model(outside(1, 200)).tolist())
    before = predictor.predict("image")
    assert Inspector(predictor).predict_scrambled("image") != before
    assert predictor.predict("image") == before


@pytest.mark.slow
def test_florence_2_base_costs_the_published_figure():
    from transformers import Florence2Config, Florence2ForConditionalGeneration

    sizes = {"layers": 6, "attention_heads": 12, "ffn_dim": 3072}
    text = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    text |= {"model_type": "bart", "vocab_size": 51328, "d_model": 768}
    with torch.device("meta"):
        model = Florence2ForConditionalGeneration(
            Florence2Config(text_config=text, vision_config={"projection_dim": 768})
        )
    model.to_empty(device="cpu").eval().requires_grad_(False).tie_weights()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.zero_()
    prompt = torch.tensor([[model.config.image_token_id] * 50 + [5] * 8])
    inputs = {"input_ids": prompt, "decoder_input_ids": torch.tensor([[2]])}
    found = measure(model, lambda: model(pixel_values=outside(1, 3, 224, 224), **inputs))
    assert (round(found["predict_macs"] / 1e9, 1), round(found["parameters"] / 1e6, 1)) == (23.9, 231.4)
    assert (found["uncounted"], len(found["encoders"])) == ([], 1)
