"""Our decoding and loss against transformers' own, for each family of model."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.prediction import (
    batched_generate,
    plain_settings,
    prompts_of,
    shared_pass,
    stock_inputs,
    usual_loop,
    wrap,
)
from mumu_baseline.config import ModelConfig
from mumu_baseline.families.chat import check_chat_model
from mumu_baseline.families.checkpoints import Checkpoint
from mumu_baseline.families.loading import load_base
from mumu_baseline.families.spec import Base
from mumu_baseline.runtime.generation.decoding import search_beams
from mumu_baseline.runtime.generation.requests import BoxRequest, EncodedImage, TextRequest, generate
from mumu_baseline.runtime.images import to_pixels
from mumu_baseline.runtime.int8 import Int8Linear
from mumu_baseline.tasks.base import Sample
from mumu_baseline.tasks.language import LanguageTask, Target
from mumu_baseline.tasks.tags import TagTask
from mumu_baseline.training.objective import Objective
from mumu_scoring.common.errors import MumuError
from tests.baseline.helpers import (
    SMOLVLM,
    quick_config,
    save_tiny_chat,
    tiny_chat,
    tiny_florence,
    unsaved_run,
)

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module", params=["florence2", "idefics3", "llava"])
def base(request, tmp_path_factory):
    if request.param == "florence2":
        return tiny_florence("model.scratch.text.init_std=0.3")
    return tiny_chat(save_tiny_chat(tmp_path_factory.mktemp(request.param), request.param))


@pytest.fixture(scope="module")
def model(base):
    return wrap(base).eval()


@pytest.fixture(scope="module")
def images():
    rng = np.random.default_rng(0)
    return [Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize((64, 64)) for _ in range(3)]


def encode(backbone, images):
    return backbone.encode_images(np.stack([to_pixels(image, backbone.architecture) for image in images]))


def own_logits(base, backbone, image, prompt, answer):
    """The logits of each token of `answer`, from the model's own forward pass on this example alone."""
    inputs = dict(stock_inputs(base, [image], prompt))
    if base.architecture.family == "florence2":
        return base.network(**inputs, decoder_input_ids=torch.tensor([[2, 0, *answer[:-1]]])).logits[0, 1:]
    inputs["input_ids"] = torch.cat(
        [inputs["input_ids"], torch.tensor([answer[:-1]], dtype=torch.long)], dim=1
    )
    del inputs["attention_mask"]
    return base.network(**inputs).logits[0, -len(answer) :]


@pytest.mark.parametrize("long_row", [1, 1000])
def test_a_shrinking_batch_writes_what_generate_writes(base, model, images, monkeypatch, long_row):
    monkeypatch.setattr("mumu_baseline.runtime.backbones.florence2._LONG_ROW", long_row)
    lengths = np.array([[3, 12, 5], [9, 2, 7], [1, 6, 11]])
    expected = usual_loop(base, model.backbone, images, lengths)
    assert len({tuple(answer[:2]) for answer in expected}) > 3
    assert shared_pass(model, images, lengths) == expected
    assert batched_generate(base, model.backbone, images, lengths) == expected


def test_answers_do_not_depend_on_the_batch(model, images):
    backbone = model.backbone
    requests = [
        TextRequest(backbone.prompts.caption, 9),
        TextRequest(backbone.prompts.caption, 7, beams=3),
        BoxRequest(backbone.prompts.detect, 30, True, 0.5),
        BoxRequest("man, red car", 20, True, 0.5, ("man", "red car")),
    ]
    together, alone = ([EncodedImage(row) for row in encode(backbone, images).unbind()] for _ in range(2))
    generate(backbone, [(view, request) for view in together for request in requests], 64)
    generate(backbone, [(view, request) for view in alone for request in requests], 1)
    assert any(found for view in together for found in view.boxes.values())
    for first, second in zip(together, alone, strict=True):
        for request, texts in first.texts.items():
            assert [text.text for text in texts] == [text.text for text in second.texts[request]]
        for request, found in first.boxes.items():
            assert [(f.label, f.box) for f in found] == [(f.label, f.box) for f in second.boxes[request]]
            assert [f.score for f in found] == pytest.approx(
                [f.score for f in second.boxes[request]], rel=1e-2
            )


def test_each_beam_has_the_probability_that_the_model_gives_it(base, model, images):
    backbone, prompt = model.backbone, model.backbone.prompts.caption
    decoder = backbone.start(
        list(backbone.prefill(encode(backbone, images).tokens)), [backbone.tokens.encode(prompt)] * 3
    )
    for image, beams in zip(images, search_beams(decoder, backbone.tokens, 3, 5), strict=True):
        assert len({beam.written for beam in beams}) == 3
        assert [beam.score for beam in beams] == sorted((beam.score for beam in beams), reverse=True)
        for beam in beams:
            answer = [*beam.written, *[backbone.tokens.end] * beam.ended]
            logits = own_logits(base, backbone, image, prompt, answer)
            logits[:, ~backbone.tokens.is_writable] = -torch.inf
            expected = logits.log_softmax(-1)[range(len(answer)), answer].sum()
            assert beam.log_probability == pytest.approx(float(expected), abs=1e-2)


def test_the_loss_of_a_padded_batch_equals_one_computed_by_hand(base, model, images):
    backbone, tokens = model.backbone, model.backbone.tokens
    caption, detect, ground = prompts_of(backbone)
    lessons = [
        [
            ("caption", caption, tokens.encode_answer("A man rides a horse on the beach.")),
            ("ground", ground, []),
        ],
        [],
        [("detect", detect, tokens.encode_boxes([("dog", [(0.1, 0.2, 0.5, 0.9)])]))],
    ]
    tags = [1, 0, -1]
    samples, expected = [], 0.0
    pixels = np.stack([to_pixels(image, base.architecture) for image in images])
    tag_chances = model.tag_head(model.encode_batch(torch.from_numpy(pixels))).sigmoid()[:, 0]
    for image, own, tag, chance in zip(images, lessons, tags, tag_chances, strict=True):
        taught = [Target(task, tokens.encode(prompt), [*answer, tokens.end]) for task, prompt, answer in own]
        targets = {"tag": np.array([tag], np.int8), "language": taught or None}
        samples.append(
            Sample(targets["tag"], torch.from_numpy(to_pixels(image, base.architecture)), targets=targets)
        )
        expected += {1: -3 * chance.log(), 0: -(1 - chance).log(), -1: 0}[tag]
        for (_, prompt, _), lesson in zip(own, taught, strict=True):
            chances = own_logits(base, backbone, image, prompt, lesson.answer).softmax(-1)
            expected += -sum(chances[i, token].log() for i, token in enumerate(lesson.answer)) / len(
                lesson.answer
            )
    parts = unsaved_run(quick_config("train.location_spread=0")), model, plain_settings(base)
    tasks = {"tag": TagTask(*parts, np.array([[0], [8]])), "language": LanguageTask(*parts)}
    loss, _ = Objective(model, tasks, None, frozen_encoder=True)(samples)
    assert float(loss) == pytest.approx(float(expected) / 3, rel=1e-4)


def test_special_tokens_in_a_users_text_stay_text(model):
    tokens = model.backbone.tokens
    assert tokens.is_text[tokens.encode("a <loc_1> </s> <image>")].all()


def test_int8_is_close_and_independent_of_the_batch():
    torch.manual_seed(0)
    linear, inputs = torch.nn.Linear(64, 48), torch.randn(5, 3, 64) * torch.logspace(-1, 2, 5)[:, None, None]
    quantized = Int8Linear(linear)
    assert ((quantized(inputs) - linear(inputs)).norm(dim=-1) / linear(inputs).norm(dim=-1)).max() < 0.02
    assert torch.equal(quantized(inputs)[:1], quantized(inputs[:1]))


def test_a_chat_model_that_reads_images_its_own_way_is_refused(tmp_path):
    base = tiny_chat(save_tiny_chat(tmp_path, "llava"))
    network = copy.deepcopy(base.network)
    network.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"pixel_values": kwargs["pixel_values"].flip(-1) * 3}),
        with_kwargs=True,
    )
    with pytest.raises(MumuError, match="cannot be a backbone: it combines"):
        check_chat_model("odd", Base(network, base.processor, base.architecture))


def test_smooth_positions_change_the_features_only_at_another_size(tmp_path):
    model = quick_config("model.smooth_positions=true", model=str(save_tiny_chat(tmp_path, "idefics3"))).model
    smooth, nearest = (
        wrap(base).backbone.eval() for base in (load_base(Checkpoint(model.name), model), tiny_chat(tmp_path))
    )
    for size, is_same in ((64, True), (32, False)):
        pixels = torch.rand(1, 3, size, size)
        assert torch.allclose(smooth.embed_pixels(pixels), nearest.embed_pixels(pixels), atol=1e-6) == is_same


@pytest.mark.slow
def test_smolvlm_with_its_real_weights_describes_a_photo(shared_data):
    base = load_base(Checkpoint(SMOLVLM), ModelConfig(name=SMOLVLM, image_size=384))
    assert base.architecture.grid_layers[0] == "model.vision_model.encoder.layers.2"
    backbone = wrap(base).backbone.eval()
    view = EncodedImage(encode(backbone, [Image.open(shared_data / "coco_sample/images/000000000802.jpg")]))
    request = TextRequest(backbone.prompts.caption, 14)
    generate(backbone, [(view, request)], 1)
    assert "kitchen" in view.texts[request][0].text
