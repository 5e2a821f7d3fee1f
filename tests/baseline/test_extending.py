"""The page on extending, followed with a toy family and a toy head that the product has never seen."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import transformers

from mumu_baseline import families, pack, tasks, train
from mumu_baseline.families.tokenizers import learn_tokenizer, wrap_tokenizer
from mumu_baseline.runtime import backbones, heads
from mumu_scoring import read_submission
from mumu_scoring.common.errors import MumuError
from tests.baseline.helpers import TEXTS, best_weights, quick_config

pytestmark = pytest.mark.slow


@pytest.fixture
def toy(monkeypatch, tmp_path):
    for package in (families, backbones, heads, tasks):
        own = Path(__file__).with_name("toy") / package.__name__.rpartition(".")[2]
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(own)])
    tokenizer = wrap_tokenizer(learn_tokenizer(TEXTS, 300))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), is_toy=True, **sizes)
    network = importlib.import_module(f"{backbones.__name__}.toy").ToyNetwork(config)
    for part in (network, tokenizer):
        part.save_pretrained(tmp_path / "toy")
    return str(tmp_path / "toy")


def test_a_toy_family_with_a_toy_head_trains_packs_and_is_reproduced(toy, demo, mumu, bubblewrap, tmp_path):
    changes = "heads={box: null, largest: {label: kite}}", "train.lora.rank=2"
    run = train(quick_config(*changes, model=toy), demo.split("train").folder, tmp_path / "run")
    weights = best_weights(run.folder)
    assert weights["largest_head.locate.weight"].abs().sum() > 0
    assert any("lora_B" in name and value.abs().sum() > 0 for name, value in weights.items())

    images = demo.split("validation").folder
    packed = pack(run.folder, images, tmp_path / "toy.zip")
    labels = {box.label for each in read_submission(packed.path).predictions() for box in each.detections}
    assert labels == {"kite"}
    mumu("reproduce", packed.path, "--images", images, "--out", tmp_path / "out", "--python", sys.executable)
    verdict = json.loads((tmp_path / "out/verdict.json").read_text())
    assert (verdict["verdict"], verdict["reasons"]) == ("pass", [])


def test_an_encoder_without_a_grid_names_the_keys_that_need_one(toy, demo, monkeypatch, tmp_path):
    monkeypatch.setattr(f"{families.__name__}.toy.grid_facts", lambda *_: {})
    split, changes = demo.split("train").folder, ["train.lora.rank=2"]
    for remedy in ("model.tag_statistics=false", "heads.box=null"):
        with pytest.raises(MumuError, match=f"gives no grid .* Set {remedy}"):
            train(quick_config(*changes, model=toy), split, tmp_path / "run")
        assert not (tmp_path / "run").exists()
        changes.append(remedy)
    assert train(quick_config(*changes, model=toy), split, tmp_path / "run").info.finished


def test_an_unknown_architecture_or_head_is_refused_by_name(demo, tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path / "gpt2")
    with pytest.raises(MumuError, match=r"architecture \(gpt2\) is in none of the families chat, encoder"):
        train(quick_config(model=str(tmp_path / "gpt2")), demo.split("train").folder, tmp_path / "run")
    with pytest.raises(MumuError, match=r'no head "boxx"\. Did you mean "box"'):
        quick_config("heads.boxx={}")
