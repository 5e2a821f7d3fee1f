"""Our decoding and loss against transformers' own, for each family of model."""

import numpy as np
import pytest
import torch

from benchmarks.prediction import (
    Stopwatch,
    generate_loop,
    generated_images,
    processor_inputs,
    shared_pass,
    three_prompts,
)
from mumu_baseline import load_config
from mumu_baseline.data.batches import ImageInfo, Item, collate
from mumu_baseline.data.prompts import TextTarget
from mumu_baseline.loading import LoadedModel
from mumu_baseline.runtime.beams import beam_search
from mumu_baseline.runtime.generation import BoxRequest, TextRequest
from mumu_baseline.runtime.images import to_pixels
from mumu_baseline.runtime.models.chat import check_forward_pass
from mumu_baseline.runtime.models.pretrained import ModelError
from mumu_baseline.training.criterion import Criterion, ModelWithLoss, StepInput
from tests.baseline.helpers import quick_config, save_tiny_chat, tiny_chat, tiny_florence, untrained_model

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module", params=["florence2", "idefics3", "llava"])
def model(request, tmp_path_factory):
    if request.param == "florence2":
        return tiny_florence("model.scratch.text.init_std=0.3")
    return tiny_chat(save_tiny_chat(tmp_path_factory.mktemp(request.param), request.param))


@pytest.fixture(scope="module")
def images():
    return generated_images(3, 64)


def pixels_of(model, images):
    return torch.from_numpy(np.stack([to_pixels(image, model.settings.architecture) for image in images]))


def reference_logits(model, image, prompt, answer):
    """The logits of each token of `answer`, from transformers' forward pass on this example alone."""
    inputs = dict(processor_inputs(model, image, prompt))
    if model.family == "florence2":
        return model.network(**inputs, decoder_input_ids=torch.tensor([[2, 0, *answer[:-1]]])).logits[0, 1:]
    inputs["input_ids"] = torch.cat(
        [inputs["input_ids"], torch.tensor([answer[:-1]], dtype=torch.long)], dim=1
    )
    del inputs["attention_mask"]
    return model.network(**inputs).logits[0, -len(answer) :]


def test_a_shrinking_batch_writes_what_generate_writes(model, images, monkeypatch):
    lengths = np.array([[3, 12, 5], [9, 2, 7], [1, 6, 11]])
    expected = generate_loop(model, images, lengths)
    assert len({tuple(answer[:2]) for answer in expected}) > 3
    for long_row in (1, 1000):
        monkeypatch.setattr("mumu_baseline.runtime.models.florence2._LONG_ROW", long_row)
        assert shared_pass(model, images, lengths, Stopwatch()) == expected


def test_answers_do_not_depend_on_the_batch(model, images):
    requests = [
        TextRequest(model.prompts.caption, 9),
        TextRequest(model.prompts.caption, 7, beams=3),
        BoxRequest(model.prompts.detect, 30, True, 0.5),
        BoxRequest("man, red car", 20, True, 0.5, ("man", "red car")),
    ]
    prefills = model.prefill(model.encode(pixels_of(model, images)))
    jobs = [(prefill, request) for prefill in prefills for request in requests]
    together = model.generate(*zip(*jobs, strict=True))
    assert any(together[2::4] + together[3::4])
    for (prefill, request), answers in zip(jobs, together, strict=True):
        (alone,) = model.generate([prefill], [request])
        assert [a._replace(score=0) for a in answers] == [a._replace(score=0) for a in alone]
        assert [a.score for a in answers] == pytest.approx([a.score for a in alone], rel=1e-2)


def test_each_beam_has_the_probability_that_the_model_gives_it(model, images):
    tokens, prompt = model.tokens, model.prompts.caption
    prefills = model.prefill(model.encode(pixels_of(model, images)))
    decoder = model.start_decoding(prefills, [tokens.encode(prompt)] * 3)
    for image, beams in zip(images, beam_search(decoder, tokens, 3, 5), strict=True):
        assert len({beam.token_ids for beam in beams}) == 3
        assert [beam.score for beam in beams] == sorted((beam.score for beam in beams), reverse=True)
        for beam in beams:
            answer = [*beam.token_ids, *[tokens.end] * beam.ended]
            logits = reference_logits(model, image, prompt, answer)
            logits[:, ~tokens.is_allowed] = -torch.inf
            expected = logits.log_softmax(-1)[range(len(answer)), answer].sum()
            assert beam.score * len(answer) == pytest.approx(float(expected), abs=1e-2)


def test_the_loss_of_a_padded_batch_equals_one_computed_by_hand(model, images):
    tokens, (caption, detect, ground) = model.tokens, three_prompts(model)
    examples = [
        [("caption", caption, tokens.encode_answer("A man rides a horse.")), ("ground", ground, [])],
        [],
        [("detect", detect, tokens.encode_boxes([("dog", [(0.1, 0.2, 0.5, 0.9)])]))],
    ]
    tag_count, pixels, items, expected = len(model.settings.tag_names), pixels_of(model, images), [], 0.0
    for row, (probability, *_) in enumerate(model.predict_tags(model.encode(pixels))):
        tags = np.array([(1, 0, -1)[row]] + [-1] * (tag_count - 1), np.int8)
        expected += (-3 * np.log(probability), -np.log(1 - probability), 0)[row]
        texts = []
        for loss, prompt, answer in examples[row]:
            texts.append(TextTarget(loss, tokens.encode(prompt), answer := [*answer, tokens.end]))
            logits = reference_logits(model, images[row], prompt, answer)
            expected += float(torch.nn.functional.cross_entropy(logits, torch.tensor(answer)))
        items.append(Item(pixels[row], ImageInfo(None), tags, texts))
    criterion = Criterion(model, quick_config("train.location_spread=0"), torch.full([tag_count], 3.0))
    loss, _ = ModelWithLoss(model, criterion)(StepInput(collate(items)))
    assert float(loss) == pytest.approx(expected / 3, rel=1e-4)


def test_special_tokens_in_a_users_text_stay_text(model):
    assert model.tokens.is_text[model.tokens.encode("a <loc_1> </s> <image>")].all()


def test_cudnn_attention_is_off_while_decoding_and_only_then(model, images):
    enabled, head = [], model.network.get_output_embeddings()
    with head.register_forward_hook(lambda *_: enabled.append(torch.backends.cuda.cudnn_sdp_enabled())):
        model.generate(
            model.prefill(model.encode(pixels_of(model, images[:1]))), [TextRequest("Describe.", 3)]
        )
        steps = len(enabled)
        model.answer(["What is this?", images[0]], 2)
    assert 0 < steps < len(enabled) and not any(enabled) and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_chat_model_that_reads_images_its_own_way_is_refused(tmp_path):
    model = tiny_chat(save_tiny_chat(tmp_path, "llava"))
    model.network.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"pixel_values": kwargs["pixel_values"].flip(-1) * 3}),
        with_kwargs=True,
    )
    with pytest.raises(ModelError, match="cannot be a base model: it combines"):
        check_forward_pass("odd", model.network, model.processor, model.settings.architecture)


def test_smooth_positions_change_the_features_only_at_another_size(tmp_path):
    nearest = tiny_chat(save_tiny_chat(tmp_path, "idefics3"))
    smooth = tiny_chat(tmp_path, "model.smooth_positions=true")
    for size, is_same in ((64, True), (32, False)):
        pixels = torch.rand(1, 3, size, size)
        features = (model.run_image_encoder(pixels) for model in (smooth, nearest))
        assert torch.allclose(*features, atol=1e-6) == is_same


@pytest.mark.slow
def test_smolvlm_with_its_real_weights_describes_a_photo(shared_data):
    model = untrained_model(load_config("smolvlm-256m", changes={"predict": {"caption_tokens": 14}}))
    assert model.settings.architecture.grid_layers[0] == "model.vision_model.encoder.layers.2"
    result = LoadedModel(model).predict(shared_data / "coco_sample/images/000000000802.jpg")
    assert "kitchen" in result.caption and not result.detections
