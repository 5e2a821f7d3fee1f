"""Small models with random weights, of each family."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import mumu_baseline
from mumu_baseline.building import create_model, find_base_model
from mumu_baseline.config import SIGLIP, load_config, parse_changes
from mumu_baseline.runtime.models.pretrained import train_tokenizer, wrap_tokenizer
from mumu_scoring.rules import load_rules
from mumu_scoring.split import write_split_files

OWL_VIT = "google/owlvit-base-patch32"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUICK = (
    "model.tag_statistics=true",
    "train.steps=6",
    "train.batch_size=4",
    "train.validation_images=4",
    "predict.box_tokens=16",
    "predict.caption_tokens=12",
)
NO_BOXES = dict.fromkeys(("objects", "covers", "absent", "partial"))
UNVALIDATED = "train.validation_images=0"
"""Validation starts Java, which takes longer than a few steps."""
TEXTS = ["A man rides a horse on the beach.", "A dog and a cat sit by a red car."] * 5
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU that torch can use")


def quick_config(*changes, model=None):
    return load_config("florence2-tiny", model=model, changes=parse_changes([*QUICK, *changes]))


def mobile_config(encoder, *changes):
    """The mobile config at a tiny size, with nothing to download."""
    box = "{width: 16, embedding_width: 64, text_encoder: spelling, general_names: false, teacher_crops: 0}"
    small = [
        "model.image_size=128",
        "model.decoder={vocabulary: 400, width: 96, layers: 2}",
        f"heads.box={box}",
        "heads.tags=null",
        "train.language_every=1",
    ]
    quick = [*QUICK, "model.tag_statistics=false", "train.cache_features=false", "predict.proposals=20"]
    return load_config("mobile", model=str(encoder), changes=parse_changes([*quick, *small, *changes]))


def best_weights(run_folder):
    """Every tensor of a run's checkpoint, as `FILE/NAME`: tag_head/classify.1.bias, vision/model/..."""
    folder = run_folder / "model"
    return {
        f"{file.relative_to(folder).with_suffix('').as_posix()}/{name}": tensor
        for file in folder.rglob("*.safetensors")
        for name, tensor in load_file(file).items()
    }


def logged_losses(run_folder):
    return json.loads((run_folder / "history.json").read_text())["losses"]


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return max(float((first[name] - second[name]).abs().max()) for name in first)


def untrained_model(config):
    """A UnifiedModel without a box head."""
    return create_model(config, load_rules(), find_base_model(config), TEXTS)


def stop_after(step):
    """A `progress` that presses Ctrl-C."""

    def progress(stage, done, total):
        if (stage, done) == ("Training", step):
            raise KeyboardInterrupt

    return progress


def write_split(folder, categories, records):
    folder.mkdir(exist_ok=True)
    write_split_files(folder, categories, records)
    return folder


def changed_split(split, folder, categories, changes):
    """Copies of a split's first images, each with one of `changes` to its record."""
    folder.mkdir()
    records = [
        msgspec.structs.replace(
            record, image=Path(shutil.copy(split.image_path(record), folder)).name, **change
        )
        for record, change in zip(split.records(), changes, strict=False)
    ]
    return write_split(folder, categories, records)


def tiny_florence(*changes):
    return untrained_model(quick_config("train.seed=1", *changes))


def save_tiny_chat(folder, family):
    """A random Idefics3 or LLaVA with SmolVLM's chat template."""
    torch.manual_seed(0)
    template = transformers.AutoProcessor.from_pretrained(SMOLVLM).chat_template
    backend = train_tokenizer(TEXTS, 330)
    # As in real chat models, a word's token carries the space before it.
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens(["<image>", "<end_of_utterance>", "<|im_start|>", "<global-img>"])
    tokenizer = wrap_tokenizer(backend)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = {"model_type": "llama", "vocab_size": len(tokenizer) + 8, "num_key_value_heads": 2, **sizes}
    text |= {"initializer_range": 0.3, "pad_token_id": 1}
    vision = {"image_size": 64, "patch_size": 16, **sizes}
    if family == "idefics3":
        images = transformers.Idefics3ImageProcessor(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 64}
        )
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
        config = transformers.Idefics3Config(
            text_config=text, vision_config=vision, scale_factor=2, pad_token_id=1
        )
    else:
        images = transformers.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size=64)
        processor = transformers.LlavaProcessor(
            images, tokenizer, 16, "default", template, num_additional_image_tokens=1
        )
        config = transformers.LlavaConfig(
            text_config=text, vision_config={"model_type": "clip_vision_model", **vision}
        )
        config.image_token_index = processor.image_token_id
    config.image_token_id = processor.image_token_id
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def save_tiny_detector(folder, config_class, image_processor=None):
    processor = transformers.AutoProcessor.from_pretrained(OWL_VIT)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    vision = {"image_size": 128, "patch_size": 32, "num_hidden_layers": 4, **sizes}
    config = config_class(
        text_config={"num_hidden_layers": 1, **sizes}, vision_config=vision, projection_dim=32
    )
    torch.manual_seed(0)
    network = transformers.AutoModelForZeroShotObjectDetection.from_config(config)
    for layer in (*network.box_head.modules(), *network.class_head.modules()):
        if isinstance(layer, torch.nn.Linear):
            layer.reset_parameters()
    network.save_pretrained(folder)
    if image_processor:
        processor = transformers.Owlv2Processor(image_processor, processor.tokenizer)
    processor.save_pretrained(folder)
    return folder


def save_tiny_teachers(folder):
    """A random OWL-ViT, SigLIP and chat model, by task."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.SiglipConfig(text_config=sizes, vision_config=sizes | {"patch_size": 56})
    torch.manual_seed(0)
    transformers.SiglipModel(config).save_pretrained(folder / "siglip")
    transformers.AutoProcessor.from_pretrained(SIGLIP).save_pretrained(folder / "siglip")
    return {
        "boxes": str(save_tiny_detector(folder / "owl", transformers.OwlViTConfig)),
        "tags": str(folder / "siglip"),
        "caption": str(save_tiny_chat(folder / "chat", "idefics3")),
    }


def save_tiny_encoder(folder, kind):
    """A random ViT with a classifier, or a random ResNet."""
    torch.manual_seed(0)
    if kind == "vit":
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
        network = transformers.ViTForImageClassification(
            transformers.ViTConfig(image_size=32, patch_size=8, **sizes)
        )
    else:
        sizes = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1] * 4}
        network = transformers.ResNetModel(transformers.ResNetConfig(**sizes))
    network.save_pretrained(folder)
    transformers.ViTImageProcessor().save_pretrained(folder)
    return folder


def tiny_chat(folder, *changes):
    return untrained_model(quick_config(*changes, model=str(folder)))


def train_tiny_mobile(demo, folder, kind, *changes):
    config = mobile_config(save_tiny_encoder(folder / "encoder", kind), *changes)
    return mumu_baseline.train(config, demo.split("train").folder, folder / "run")
