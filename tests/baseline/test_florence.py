"""The real Florence-2: its generations, its old format and, where at hand, its weights."""

import gzip
import json
import os
import re

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer
from transformers import AutoTokenizer, Florence2Config, Florence2ForConditionalGeneration
from transformers.utils import cached_file

import mumu_baseline
from benchmarks.prediction import processor_inputs
from mumu_baseline.building import BaseModelUnavailableError
from mumu_baseline.runtime.generation import parse_boxes
from mumu_baseline.runtime.images import ImageGeometry
from mumu_baseline.runtime.models.florence2_sources import ADDED_TOKENS, florence_processor
from mumu_baseline.runtime.models.pretrained import train_tokenizer
from mumu_baseline.runtime.postprocessing import Postprocessor, legal_caption
from mumu_baseline.runtime.settings import OutputLimits
from mumu_baseline.runtime.tokens import Tokens
from mumu_scoring.common.errors import MumuError
from mumu_scoring.rules import load_rules
from mumu_scoring.submission.checks import prediction_faults
from tests.baseline.helpers import TEXTS, tiny_florence, untrained_model

LIMITS = OutputLimits(detections=300, label_characters=200, caption_tokens=30, caption_characters=300)


@pytest.fixture(scope="module")
def generations(shared_data):
    with gzip.open(shared_data / "florence2_outputs/florence2_base_official.jsonl.gz", "rt") as file:
        return [json.loads(line) for line in file]


@pytest.fixture(scope="module")
def processor():
    """Florence-2's tokenizer is BART's with tokens added."""
    bart = Tokenizer.from_file(cached_file("facebook/bart-large-cnn", "tokenizer.json"))
    return florence_processor(bart, ADDED_TOKENS, Florence2Config(), 768)


def faults(detections, caption):
    tags = {"quality": [], "scene": [], "event": []}
    value = {"image_id": "a", "tags": tags, "detections": detections, "caption": caption}
    return prediction_faults(value, load_rules())


def test_added_tokens_get_the_ids_of_the_converted_model(processor):
    assert processor.image_token_id == Florence2Config().image_token_id
    assert processor.num_image_tokens == 577


@pytest.mark.slow
def test_real_detections_are_parsed_as_the_official_processor_does_and_become_legal(generations, processor):
    tokens, total = Tokens(processor.tokenizer, 51328, "</s>"), 0
    postprocess = Postprocessor(tiny_florence().settings)
    for row in (row for row in generations if row["prompt"] == "<OD>"):
        token_ids = processor.tokenizer.encode(row["raw_output"], add_special_tokens=False)
        boxes = parse_boxes(token_ids, [1.0] * len(token_ids), tokens)
        assert [item.label for item in boxes] == row["prediction"]["labels"]
        total += len(boxes)
        if not boxes:
            continue
        # The file does not give the image's size, but any one box does.
        official = np.array(row["prediction"]["bboxes"])
        geometry = ImageGeometry(*np.rint(official[0].reshape(2, 2).max(axis=0) / boxes[0].box[2:]))
        assert np.allclose([geometry.to_pixels(item.box) for item in boxes], official, atol=0.01)
        detections = postprocess.detections(
            postprocess.map_labels(boxes), ImageGeometry(int(geometry.width), int(geometry.height))
        )
        assert detections and faults(detections, "A dog.") == []
    assert total == 22108


@pytest.mark.slow
def test_real_captions_become_legal_and_keep_their_beginning(generations, processor):
    tokens, shortened, whole_sentences = Tokens(processor.tokenizer, 51328, "</s>"), 0, 0
    for row in (row for row in generations if row["prompt"] != "<OD>"):
        token_ids = processor.tokenizer.encode(row["raw_output"], add_special_tokens=False)
        text = tokens.decode([token for token in token_ids if tokens.is_text[token]])
        assert text == row["prediction"].strip()
        caption = legal_caption(text, LIMITS)
        assert faults([], caption) == []
        assert " ".join(text.split()).startswith(caption[:-1])
        shortened += len(caption) < len(text) - 5
        whole_sentences += len(caption) < len(text) - 5 and text.startswith(caption)
    assert shortened > 1900
    assert whole_sentences > 0.9 * shortened


# Each part of a block has another name in Microsoft's format.
OLD_PARTS = {
    "conv1": "conv1.fn.dw",
    "conv2": "conv2.fn.dw",
    "norm2": "ffn.norm",
    "ffn.fc1": "ffn.fn.net.fc1",
    "ffn.fc2": "ffn.fn.net.fc2",
    **{
        f"{kind}_attn.{layer}": f"{kind}_attn.fn.{layer}"
        for kind in ("window", "channel")
        for layer in ("qkv", "proj")
    },
}
OLD_PROJECTOR = {
    "image_projection.weight": "image_projection",
    "image_position_embed.row_embeddings.weight": "image_pos_embed.row_embeddings.weight",
    "image_position_embed.column_embeddings.weight": "image_pos_embed.column_embeddings.weight",
}


def old_name(key):
    if block := re.fullmatch(
        r"model\.(vision_tower\.blocks\.\d+\.\d+\.(spatial|channel)_block)\.(.*)\.(\w+)", key
    ):
        norm = {"spatial": "window_attn.norm", "channel": "channel_attn.norm"}[block[2]]
        return f"{block[1]}.{(OLD_PARTS | {'norm1': norm})[block[3]]}.{block[4]}"
    if key.startswith("model.multi_modal_projector."):
        return OLD_PROJECTOR.get(key.split(".", 2)[2], key.split(".", 2)[2])
    if key.startswith("model.vision_tower."):
        return key.removeprefix("model.").replace(".conv.", ".proj.")
    return "language_model." + key.replace("model.language_model.", "model.")


@pytest.fixture
def old_model(tmp_path):
    """Writes a folder in Microsoft's format, whose own code fails if anyone runs it."""
    tokenizer = train_tokenizer(TEXTS, 300)
    size = tokenizer.get_vocab_size() + len(ADDED_TOKENS)
    base = tiny_florence(f"model.scratch.text.vocab_size={size}")
    config = base.network.config.to_dict()
    vision = config["vision_config"] | {
        "model_type": "davit",
        "dim_embed": config["vision_config"]["embed_dim"],
    }
    del vision["embed_dim"]
    config |= {"vision_config": vision, "auto_map": {"AutoConfig": "configuration_florence2.Florence2Config"}}
    config["text_config"] |= {"model_type": "florence2_language", "num_beams": 3, "no_repeat_ngram_size": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "configuration_florence2.py").write_text("raise SystemExit('remote code ran')")
    (tmp_path / "preprocessor_config.json").write_text('{"size": {"height": 64, "width": 64}}')
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    weights = {old_name(key): value.clone() for key, value in base.network.state_dict().items()}
    weights["image_projection"] = weights["image_projection"].T.contiguous()
    weights["language_model.final_logits_bias"] = torch.zeros(1, size)
    return tmp_path, base, weights


def load(folder):
    return untrained_model(mumu_baseline.load_config("zero-shot", model=str(folder)))


@pytest.mark.parametrize("file", ["pytorch_model.bin", "model.safetensors"])
def test_the_old_format_loads_as_the_same_model(old_model, file):
    folder, original, weights = old_model
    if file.endswith(".bin"):
        torch.save(weights, folder / file)
    else:
        save_file(
            {k: v for k, v in weights.items() if "embed_tokens" not in k and "lm_head" not in k},
            folder / file,
        )
    converted = load(folder)
    inputs = processor_inputs(original, Image.effect_noise((64, 64), 60).convert("RGB"), "A dog")
    expected = original.network(**inputs).logits
    inputs["input_ids"][inputs["input_ids"] == original.processor.image_token_id] = (
        converted.processor.image_token_id
    )
    assert torch.allclose(converted.network(**inputs).logits[..., :-1], expected, atol=1e-5)
    assert converted.tokens.bins == 1000


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("image_proj_norm.bias", None, "1 missing, such as model.multi_modal_projector.image_proj_norm.bias"),
        ("vision_tower.head.weight", torch.ones(1), "1 unexpected, such as model.vision_tower.head.weight"),
        (
            "language_model.final_logits_bias",
            torch.ones(1),
            "1 unexpected, such as language_model.final_logits_bias",
        ),
        ("image_proj_norm.bias", torch.ones(1), "1 of another shape"),
        ("language_model.lm_head.weight", torch.ones(1), "ties them"),
    ],
)
def test_a_weight_that_does_not_fit_is_an_error(old_model, key, value, message):
    folder, _, weights = old_model
    torch.save(
        {k: v for k, v in (weights | {key: value}).items() if v is not None}, folder / "pytorch_model.bin"
    )
    with pytest.raises(MumuError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("preprocessor_config.json", {"size": 96}),
        ("preprocessor_config.json", {"size": {"shortest_edge": 96}}),
        ("processor_config.json", {"image_processor": {"size": {"height": 96, "width": 96}}}),
    ],
)
def test_the_old_format_in_shards_and_at_another_size(old_model, file, settings):
    folder, original, weights = old_model
    shards = {key: f"model-{place % 2}.safetensors" for place, key in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({key: weights[key] for key in weights if shards[key] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "preprocessor_config.json").unlink()
    (folder / file).write_text(json.dumps(settings))
    loaded = load(folder)
    assert loaded.settings.architecture.image_size == 96
    assert torch.equal(loaded.network.lm_head.weight[:-1], original.network.lm_head.weight)
    (folder / shard).unlink()
    with pytest.raises(MumuError, match=f"lacks {shard}"):
        load(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("shard", "size"), [("1GB", 768), ("1MB", 384)])
def test_a_replica_of_transformers_conversion(tmp_path, shard, size):
    """As its script leaves it: float16, the old keys beside the new, BART's tokenizer, padded embeddings."""
    tokenizer = AutoTokenizer.from_pretrained("facebook/bart-large-cnn")
    tokenizer.add_tokens([*ADDED_TOKENS, "<image>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "tokenizer_config.json").read_text())
    saved |= {"extra_special_tokens": {"image_token": "<image>"}, "tokenizer_class": "BartTokenizer"}
    images = {"image_processor_type": "CLIPImageProcessor", "processor_class": "Florence2Processor"}
    images |= {"size": {"height": size, "width": size}, "do_center_crop": False}
    images |= {"image_seq_length": (size // 32) ** 2 + 1}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(saved))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(images))
    vision = {"embed_dim": [8] * 4, "num_heads": [1] * 4, "num_groups": [1] * 4, "depths": [1] * 4}
    vision |= {"projection_dim": 16, "dim_embed": [8] * 4, "image_pos_embed": {"max_pos_embeddings": 50}}
    text = {
        f"{half}_{key}": 1
        for half in ("encoder", "decoder")
        for key in ("layers", "attention_heads", "ffn_dim")
    }
    config = Florence2Config(vision_config=vision, text_config=text | {"d_model": 16, "vocab_size": 51328})
    network = Florence2ForConditionalGeneration(config).half()
    network.save_pretrained(tmp_path, max_shard_size=shard)
    assert "dim_embed" in (tmp_path / "config.json").read_text()
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard == "1MB")

    loaded = load(tmp_path)
    assert loaded.settings.architecture.image_size == size
    weights = loaded.network.state_dict()
    assert all(torch.equal(weights[key], value.float()) for key, value in network.state_dict().items())
    assert loaded.tokens.bins == 1000 and loaded.processor.image_token_id == config.image_token_id
    assert loaded.tokens.encode("A dog") == tokenizer.encode("A dog", add_special_tokens=False)
    pixels = torch.zeros(1, 3, size, size, dtype=torch.uint8)
    with torch.no_grad():
        assert loaded.encode(pixels)[0].tokens.shape[1] == images["image_seq_length"]


@pytest.mark.slow
def test_real_weights_work_without_training(shared_data, tmp_path):
    """Runs where the default model can be downloaded, or where MUMU_FLORENCE2 names it or its folder."""
    given = os.environ.get("MUMU_FLORENCE2")
    try:
        run = mumu_baseline.train(mumu_baseline.load_config("zero-shot", model=given), None, tmp_path / "run")
    except BaseModelUnavailableError as error:
        if given:
            raise
        pytest.skip(error.cause)
    predictor = mumu_baseline.load(run.folder).predictor
    result = predictor.predict(shared_data / "coco_sample/images/000000000802.jpg")
    assert "kitchen" in result["caption"].lower()
    assert "kitchen" in result["tags"]["scene"]
    assert "refrigerator" in {detection["label"] for detection in result["detections"]}
    assert faults(result["detections"], result["caption"]) == []
