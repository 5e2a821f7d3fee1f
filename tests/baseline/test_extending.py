"""A toy model that the product has never seen: one subclass, added to `MODELS`."""

import pytest
import transformers
from torch import nn

from mumu_baseline import load, train
from mumu_baseline.runtime.models import MODELS, ChatModel
from mumu_baseline.runtime.models.features import choose_grid
from mumu_baseline.runtime.models.pretrained import Pretrained, input_fields, train_tokenizer, wrap_tokenizer
from mumu_baseline.runtime.settings import Architecture
from mumu_scoring.common.errors import MumuError
from tests.baseline.helpers import TEXTS, UNVALIDATED, best_weights, logged_losses, quick_config

pytestmark = pytest.mark.slow


class ToyNetwork(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.patches = nn.Sequential(nn.Conv2d(3, config.hidden_size, 16, stride=16))


class ToyModel(ChatModel):
    family = "toy"
    answer_prefix = ""

    @classmethod
    def supports(cls, config):
        return config.get("is_toy", False)

    @classmethod
    def build_network(cls, base, config, texts):
        network = base.load_network(ToyNetwork)
        fields = input_fields(transformers.ViTImageProcessor(), config, native_size=64, step=16)
        fields |= choose_grid(network, network.patches, fields["image_size"])
        architecture = Architecture(
            family=cls.family, feature_width=32, chat_template=("", "", "<s>"), **fields
        )
        return network, base.load(transformers.AutoTokenizer), architecture

    @classmethod
    def load_network(cls, folder, dtype):
        return Pretrained(str(folder)).load_network(ToyNetwork, dtype=dtype)

    def image_encoder_modules(self):
        return [self.network.patches]

    def run_image_encoder(self, pixel_values):
        return self.network.patches(pixel_values).flatten(2).mT


@pytest.fixture
def toy(monkeypatch, tmp_path):
    monkeypatch.setitem(MODELS, ToyModel.family, ToyModel)
    tokenizer = wrap_tokenizer(train_tokenizer(TEXTS, 300))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    network = ToyNetwork(transformers.LlamaConfig(vocab_size=len(tokenizer), is_toy=True, **sizes))
    for part in (network, tokenizer):
        part.save_pretrained(tmp_path / "toy")
    return str(tmp_path / "toy")


def test_a_toy_model_learns_with_lora_and_predicts(toy, train_split, tmp_path):
    run = train(quick_config("train.lora.rank=2", UNVALIDATED, model=toy), train_split, tmp_path / "run")
    assert {"tags", "caption", "proposals"} <= logged_losses(run.folder)[0].keys()
    name = "model.layers.0.mlp.up_proj.weight"
    assert not best_weights(run.folder)[f"model/{name}"].equal(
        ToyNetwork.from_pretrained(toy).state_dict()[name]
    )
    model = load(run.folder)
    result = model.predict(next((train_split / "images").iterdir()))
    assert isinstance(model.model, ToyModel) and result.detections and result.caption
    assert model.predictor.forward_224().isfinite().all()


def test_an_encoder_without_a_grid_names_the_keys_that_need_one(toy, train_split, monkeypatch, tmp_path):
    monkeypatch.setitem(globals(), "choose_grid", lambda *_: {})
    changes = ["train.steps=1", UNVALIDATED]
    for remedy in ("model.tag_statistics=false", "heads.box=null"):
        with pytest.raises(MumuError, match=f"gives no feature grid. Set .*{remedy}"):
            train(quick_config(*changes, model=toy), train_split, tmp_path / "run")
        assert not (tmp_path / "run").exists()
        changes.append(remedy)
    assert train(quick_config(*changes, model=toy), train_split, tmp_path / "run").info.finished


def test_an_unknown_architecture_is_refused_by_name(train_split, tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path / "gpt2")
    with pytest.raises(MumuError, match=r"architecture \(gpt2\) is in none of the families chat, encoder"):
        train(quick_config(model=str(tmp_path / "gpt2")), train_split, tmp_path / "run")
    assert not (tmp_path / "run").exists()
