"""A tiny model of random weights with SmolVLM's real tokenizer and processor."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mumu_scoring.common.errors import MumuError
from mumu_tracks import SAMPLES, Generation, Prompt, TransformersModel, run_track
from mumu_tracks.files.pictures import Picture

pytestmark = pytest.mark.slow
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture
def folder(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLVLM)
    tokenizer.add_tokens(["<think>", "</think>", "<|channel>", "<channel|>"], special_tokens=True)
    tokenizer.chat_template = "<|im_start|>{{ messages[0].content }}<|im_end|><think>\n"
    tokenizer.save_pretrained(tmp_path / "tiny")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "tiny")
    return tmp_path / "tiny"


def test_weights_under_a_prefix_get_no_score(folder):
    weights = load_file(folder / "model.safetensors")
    for prefix in ("module.", "_orig_mod."):
        save_file({prefix + key: value for key, value in weights.items()}, folder / "model.safetensors")
        with pytest.raises(MumuError, match=f'lacks 1\\d weights.*start with "{prefix}"'):
            run_track("mmlu-pro", TransformersModel(str(folder)), data=SAMPLES)


def test_the_marks_of_thinking_are_kept(folder):
    model = TransformersModel(str(folder))
    result = run_track("mmlu-pro", model, data=SAMPLES, limit=1, generation=Generation(max_tokens=2))
    assert result.errors == 0 and model.ask(Prompt(("Hi",)), Generation(max_tokens=2)).text.startswith(
        "<think>"
    )
    for text in ("A</think>B", "<|channel>thought\nA<channel|>B"):
        assert model._decode(model._tokenizer.encode(f"{text}<|im_end|>")) == text


def test_special_tokens_in_a_question_stay_text():
    model = TransformersModel(SMOLVLM, processor_args={"do_image_splitting": False})
    picture = Picture("mmmu-pro/images/red_circle.png", SAMPLES, "the picture")
    text = "Is <image> or <end_of_utterance> like <|im_start|>?"
    plain, marked = (model._encode(Prompt((picture, words))) for words in ("Is it?", text))
    ids, special = marked["input_ids"][0].tolist(), model._tokenizer.added_tokens_decoder
    assert [n for n in ids if n in special] == [n for n in plain["input_ids"][0].tolist() if n in special]
    assert text in model._tokenizer.decode(ids) and marked["attention_mask"].shape == (1, len(ids))
