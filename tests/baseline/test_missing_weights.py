"""No loader leaves a weight random: not one that is missing, nor all of them under a wrapper's prefix."""

import pytest
import transformers
from safetensors.torch import load_file, save_file

from mumu_baseline.config import ModelConfig
from mumu_baseline.families.checkpoints import Checkpoint
from mumu_baseline.families.loading import load_base
from mumu_baseline.runtime.backbones.florence2 import FlorenceBackbone
from mumu_baseline.tasks.box.embeddings import load_dual_encoder
from mumu_scoring.common.errors import MumuError
from tests.baseline.helpers import save_tiny_chat, save_tiny_encoder, tiny_florence


def save_florence(folder):
    base = tiny_florence()
    base.network.save_pretrained(folder)
    base.processor.save_pretrained(folder)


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
    load_base(Checkpoint(str(folder)), ModelConfig(name=str(folder)))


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
    with pytest.raises(ValueError, match="lacks 1 weights"):
        FlorenceBackbone.load_network(tmp_path)
