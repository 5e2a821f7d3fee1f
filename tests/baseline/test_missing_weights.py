"""No loader leaves a weight random: not one that is missing, nor all of them under a wrapper's prefix."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mumu_baseline.classes import load_dual_encoder
from mumu_baseline.runtime.models import Florence2Model
from mumu_scoring.common.errors import MumuError
from tests.baseline.helpers import (
    quick_config,
    save_tiny_chat,
    save_tiny_encoder,
    tiny_florence,
    untrained_model,
)


def save_florence(folder):
    tiny_florence().save(folder)


def save_clip(folder):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes)
    transformers.CLIPModel(config).save_pretrained(folder)


def damage(folder, prefix):
    weights = load_file(folder / "model.safetensors")
    if not prefix:
        del weights[max(key for key in weights if "norm" in key and key.endswith(".weight"))]
    save_file({prefix + key: value.clone() for key, value in weights.items()}, folder / "model.safetensors")


def as_base(folder):
    untrained_model(quick_config(model=str(folder)))


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod."])
@pytest.mark.parametrize(
    ("save", "load"),
    [
        pytest.param(save_florence, as_base, id="florence2"),
        pytest.param(lambda folder: save_tiny_chat(folder, "idefics3"), as_base, id="chat"),
        pytest.param(lambda folder: save_tiny_encoder(folder, "resnet"), as_base, id="encoder"),
        pytest.param(save_clip, lambda folder: load_dual_encoder(str(folder)), id="text encoder and teacher"),
    ],
)
def test_base_models(tmp_path, save, load, prefix):
    save(tmp_path)
    damage(tmp_path, prefix)
    with pytest.raises(MumuError, match=f'keys start with "{prefix}"' if prefix else "  1 missing"):
        load(tmp_path)


def test_a_packed_model(tmp_path):
    save_florence(tmp_path)
    damage(tmp_path, "")
    with pytest.raises(ValueError, match="  1 missing"):
        Florence2Model.load_network(tmp_path, torch.float32)
