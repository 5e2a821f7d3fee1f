"""Plain image encoders, with the heads and a caption decoder from scratch."""

import json
import sys
from itertools import islice

import numpy as np
import pytest
import timm
import torch
import transformers
from timm.models._hub import save_for_hf
from torchvision.transforms.functional import pil_to_tensor

from benchmarks.prediction import generated_images
from mumu_baseline import load, pack, train
from mumu_baseline.runtime.images import load_image, to_pixels
from mumu_baseline.runtime.predictor import Predictor, load_model
from mumu_baseline.runtime.settings import read_settings
from tests.baseline.helpers import (
    UNVALIDATED,
    best_weights,
    changed_split,
    largest_difference,
    logged_losses,
    mobile_config,
    save_tiny_encoder,
    untrained_model,
)

pytestmark = pytest.mark.slow

SMALL = ("model.decoder={width: 32, layers: 1}", "train.precision=float32", UNVALIDATED)
TRANSFORMER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWERS = {"text_config": TRANSFORMER | {"vocab_size": 9}, "vision_config": TRANSFORMER | {"patch_size": 32}}
LEVIT = {"hidden_sizes": [32, 32, 32], "depths": [1, 1, 1], "num_attention_heads": [2, 2, 2]}
MOBILEVIT = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7}
EFFICIENTNET = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}
OF_TRANSFORMERS = {
    "Siglip": TOWERS,
    "CLIP": TOWERS,
    "Levit": LEVIT,
    "MobileViT": MOBILEVIT,
    "EfficientNet": EFFICIENTNET,
}
OF_TIMM = ("test_resnet", "test_vit", "levit_128s", "efficientformerv2_s0")


@torch.no_grad()
def with_batch_statistics(network):
    """Without them, random convolutions give features that vanish."""
    norms = [module for module in network.modules() if hasattr(module, "running_var")]
    for norm in norms:
        norm.momentum = 1.0
        norm.weight.fill_(1)
    if norms:
        network.train()(torch.randn(4, 3, 224, 224))
    return network.eval()


def save_encoder(name, folder):
    """Save one with random weights. Returns the function that gives its last features."""
    torch.manual_seed(0)
    if name in OF_TIMM:
        network = with_batch_statistics(timm.create_model(name))
        save_for_hf(network, folder, safe_serialization=name != "test_resnet")
        return network.forward_features
    config = getattr(transformers, f"{name}Config")(**OF_TRANSFORMERS[name])
    (network := with_batch_statistics(transformers.AutoModel.from_config(config))).save_pretrained(folder)
    getattr(transformers, f"{name}ImageProcessor")().save_pretrained(folder)
    return lambda pixels: getattr(network, "vision_model", network)(pixel_values=pixels).last_hidden_state


@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize("name", [*OF_TRANSFORMERS, *OF_TIMM])
def test_an_encoder_trains_packs_and_predicts_with_its_own_features(name, demo, tmp_path):
    original, split = save_encoder(name, tmp_path / "encoder"), demo.split("train")
    data = changed_split(split, tmp_path / "data", split.categories, [{}] * 2)
    config = mobile_config(tmp_path / "encoder", *SMALL, "train.steps=1", "model.image_size=null")
    run = train(config, data, tmp_path / "run")
    package = pack(run.folder, data, tmp_path / "package", as_zip=False).path
    assert ("timm==" in (package / "requirements.txt").read_text()) == (name in OF_TIMM)
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in package.rglob("*.*"))

    predictor = Predictor(load_model(package / "model", read_settings(package / "model/config.yaml"), "cpu"))
    assert predictor.predict(next(data.glob("*.jpg")))["detections"]
    assert predictor.forward_224().isfinite().all()
    size = 160 if name == "test_vit" else 224
    with torch.no_grad():
        ours = load(run.folder, device="cpu").model.run_image_encoder(pixels := torch.randn(1, 3, size, size))
        theirs = original(pixels)
    assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


@pytest.mark.parametrize("name", ["MobileViT", "EfficientNet", "Siglip"])
def test_pixels_are_those_of_the_encoders_processor(name, tmp_path):
    save_encoder(name, tmp_path)
    model, (image,) = untrained_model(mobile_config(tmp_path, *SMALL)), generated_images(1, 128)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    expected = processor(image, do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(model.normalize(pil_to_tensor(image)[None]), expected, atol=1e-3, rtol=1e-4)


def test_captions_read_standardised_tokens_of_the_deeper_layers(mobile_run, demo):
    model, split = load(mobile_run.folder, device="cpu").model, demo.split("train")
    images = (load_image(split.image_path(record))[0] for record in islice(split.records(), 40))
    pixels = np.stack([to_pixels(image, model.settings.architecture) for image in images])
    with torch.no_grad():
        early, deep = model.language_tokens(model.encode(pixels)).chunk(2, dim=-1)
    std, mean = torch.std_mean(deep, dim=0)
    assert not early.any() and mean.abs().mean() < 0.3 and 0.6 < std.mean() < 1.3


def test_words_of_a_new_decoder_start_from_the_box_heads_text_encoder(demo, tmp_path, monkeypatch):
    def embed(_, words, __):
        return torch.tensor([[word in ("the", "and"), len(word) > 3] for word in words]).float()

    monkeypatch.setattr("mumu_baseline.training.decoder_start.embed_texts", embed)
    config = mobile_config(
        save_tiny_encoder(tmp_path / "vit", "vit"), *SMALL, "train.steps=1", "train.head_learning_rate=1.0e-9"
    )
    model = load(train(config, demo.split("train").folder, tmp_path / "run").folder, device="cpu").model
    first, second = model.embed_tokens(torch.tensor(model.tokens.encode(" the and")))
    assert torch.cosine_similarity(first, second, 0) > 0.99


@pytest.mark.parametrize("kind", ["vit", "resnet", "timm/resnet18.a1_in1k"])
def test_a_frozen_encoder_stays_as_it_is_while_all_three_tasks_are_learned(kind, demo, tmp_path):
    data = changed_split(split := demo.split("train"), tmp_path / "data", split.categories, [{}] * 4)
    encoder = kind if "/" in kind else save_tiny_encoder(tmp_path / "encoder", kind)
    config = mobile_config(
        encoder, *SMALL, "model.image_size=64", "train.steps=20", "train.cache_features=true"
    )
    run = train(config, data, tmp_path / "run")
    for name in ("tags", "caption", "proposals"):
        values = [step[name] for step in logged_losses(run.folder) if name in step]
        assert sum(values[-4:]) < sum(values[:4]), name
    models = untrained_model(config), load(run.folder, device="cpu").model
    assert largest_difference(*(model.network.vision.state_dict() for model in models)) == 0


def test_reproduce_finds_one_encoder_and_counts_the_class_embeddings(demo, mumu, bubblewrap, tmp_path):
    split, encoder = demo.split("train"), save_tiny_encoder(tmp_path / "encoder", "vit")
    data = changed_split(split, tmp_path / "data", split.categories, [{}] * 3)
    run = train(mobile_config(encoder, *SMALL, "heads.box.general_names=true"), data, tmp_path / "run")
    packed = pack(run.folder, data, tmp_path / "mobile.zip")
    mumu("reproduce", packed.path, "--images", data, "--out", tmp_path / "out", "--python", sys.executable)
    verdict = json.loads((tmp_path / "out/verdict.json").read_text())
    assert (verdict["verdict"], verdict["reasons"]) == ("pass", [])

    table = best_weights(run.folder)["box_head/class_embeddings"].numel()
    parameters = sum(parameter.numel() for parameter in load(run.folder).model.parameters())
    assert table > 1150 * 128 and verdict["measured"]["parameters_m"] * 1e6 >= parameters + table - 1e3
