"""Small models with random weights, of each family."""

from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from mumu_baseline import train
from mumu_baseline.config import load_config, parse_changes
from mumu_baseline.families.checkpoints import Checkpoint
from mumu_baseline.families.florence2 import florence_base
from mumu_baseline.families.florence2.scratch import build_from_scratch
from mumu_baseline.families.loading import load_base
from mumu_baseline.families.tokenizers import BART_SPECIAL_TOKENS, learn_tokenizer
from mumu_baseline.runs import BEST_FILE, Plan, Run, RunInfo

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUICK = (
    "model.tag_statistics=true",
    "train.steps=6",
    "train.batch_size=4",
    "train.validation_images=4",
    "predict.box_tokens=16",
    "predict.caption_tokens=12",
)
TEXTS = ["A man rides a horse on the beach.", "A dog and a cat sit by a red car."] * 5


def quick_config(*changes, model=None):
    return load_config("florence2-tiny", model=model, changes=parse_changes([*QUICK, *changes]))


def unsaved_run(config, folder=Path()):
    """Enough of a run to build a task from."""
    plan = Plan(
        config=config, rules={}, data_digest=None, validation_digest=None, steps=10, images_per_step=1
    )
    nothing = dict.fromkeys(("base_model", "base_revision", "data", "validation"))
    return Run(folder, RunInfo(plan=plan, generated=True, categories=(), **nothing))


def best_weights(folder):
    return load_file(folder / BEST_FILE)


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return max(float((first[name] - second[name]).abs().max()) for name in first)


def tiny_florence(*changes):
    model = quick_config(*changes).model
    network, processor = build_from_scratch(model, model.scratch, TEXTS, seed=1)
    return florence_base(network, processor, model)


def save_tiny_chat(folder, family):
    """A random Idefics3 or LLaVA with SmolVLM's chat template."""
    torch.manual_seed(0)
    template = transformers.AutoProcessor.from_pretrained(SMOLVLM).chat_template
    backend = learn_tokenizer(TEXTS, 330)
    # As in real chat models, a word's token carries the space before it.
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens(["<image>", "<end_of_utterance>", "<|im_start|>", "<global-img>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **BART_SPECIAL_TOKENS)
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


def tiny_chat(folder):
    return load_base(Checkpoint(str(folder)), quick_config(model=str(folder)).model)


def train_tiny_mobile(demo, folder, kind, *changes):
    """The mobile config on a random encoder, with nothing to download."""
    box = "{width: 16, embedding_width: 64, text_encoder: spelling, general_names: false, teacher_crops: 0}"
    small = [
        "model.image_size=128",
        "model.decoder={vocabulary: 400, width: 96, layers: 2}",
        f"heads.box={box}",
    ]
    quick = [*QUICK, "model.tag_statistics=false", "train.cache_features=false", "predict.proposals=20"]
    model = str(save_tiny_encoder(folder / "encoder", kind))
    config = load_config("mobile", model=model, changes=parse_changes([*quick, *small, *changes]))
    return train(config, demo.split("train").folder, folder / "run")
