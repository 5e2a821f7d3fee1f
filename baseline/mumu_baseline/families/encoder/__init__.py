"""Any image encoder of timm or transformers, with a small caption decoder that is trained from scratch."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer, LlamaConfig, LlamaForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_MAPPING_NAMES

from mumu_baseline.config import ModelConfig
from mumu_baseline.families.chat import causal_answer_logits
from mumu_baseline.families.checkpoints import Checkpoint
from mumu_baseline.families.loading import common_facts, grid_facts
from mumu_baseline.families.spec import Base, Example, Family
from mumu_baseline.families.tokenizers import learn_tokenizer, wrap_tokenizer
from mumu_baseline.runtime.backbones.encoder import CaptionedEncoder, EncoderBackbone, run_encoder
from mumu_baseline.runtime.settings import COUNTED_SIZE, Architecture
from mumu_scoring.common.errors import MumuError

_CONVOLUTIONAL_STRIDE = 32
_HEAD_WIDTH = 32


class ImageEncoder(Family):
    def recognise(self, config: dict[str, Any]) -> bool:
        return "pretrained_cfg" in config or config.get("model_type") in MODEL_FOR_IMAGE_MAPPING_NAMES

    def prepare(self, model: ModelConfig, texts: Iterable[str], folder: Path) -> None:
        wrap_tokenizer(learn_tokenizer(texts, model.decoder.vocabulary)).save_pretrained(folder)

    def load(self, checkpoint: Checkpoint, model: ModelConfig, prepared: Path) -> Base:
        torch.manual_seed(0)
        vision = checkpoint.load_network(AutoModel, whole=False, **_any_size(checkpoint.config)).eval()
        tokenizer, sizes = AutoTokenizer.from_pretrained(prepared), model.decoder
        facts = common_facts(_pixel_rules(checkpoint), model, COUNTED_SIZE, _size_step(vision))
        named = nn.ModuleDict({"vision": vision})
        facts |= grid_facts(named, partial(run_encoder, vision), facts["image_size"])
        if not facts["grid_layers"]:
            raise MumuError(f"{checkpoint.name} cannot be a backbone: none of its blocks gives a grid.")
        config = LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=sizes.width,
            intermediate_size=2 * sizes.width,
            num_hidden_layers=sizes.layers,
            num_attention_heads=sizes.width // _HEAD_WIDTH,
            attention_dropout=0.1,
            max_position_embeddings=256,
            tie_word_embeddings=True,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
        )
        width = sum(facts["grid_widths"])
        network = CaptionedEncoder(vision, width, LlamaForCausalLM(config)).eval()
        template = ("", "", tokenizer.bos_token)
        architecture = Architecture(family="encoder", feature_width=width, chat_template=template, **facts)
        return Base(network, tokenizer, architecture)

    def pretrained_parts(self, network: CaptionedEncoder, *, with_image_encoder: bool) -> list[nn.Module]:
        return [network.vision] * with_image_encoder

    def new_parts(self, network: CaptionedEncoder) -> list[nn.Module]:
        return [network.connector, network.decoder]

    def checkpoint_activations(self, network: CaptionedEncoder) -> None:
        network.decoder.activation_checkpointing_enable()

    def answer_logits(
        self, backbone: EncoderBackbone, image_tokens: Tensor, examples: Sequence[Example]
    ) -> Tensor:
        return causal_answer_logits(backbone, image_tokens, examples)

    def requirements(self, network: CaptionedEncoder) -> list[str]:
        return ["timm", "torchvision"] * (network.vision.config.model_type == "timm_wrapper")


def _any_size(config: dict[str, Any]) -> dict[str, Any]:
    """timm's ViTs take one size, unless they are built otherwise."""
    is_fixed = config.get("pretrained_cfg", {}).get("fixed_input_size")
    return {"model_args": (config.get("model_args") or {}) | {"dynamic_img_size": True}} if is_fixed else {}


def _size_step(vision: Any) -> int:
    patches = getattr(getattr(vision, "timm_model", None), "patch_embed", vision.config)
    size = getattr(patches, "patch_size", _CONVOLUTIONAL_STRIDE)
    return size if isinstance(size, int) else size[0]


def _pixel_rules(checkpoint: Checkpoint) -> Any:
    if timm := checkpoint.config.get("pretrained_cfg"):
        return SimpleNamespace(
            image_mean=timm["mean"], image_std=timm["std"], resample=Image.Resampling.BICUBIC
        )
    return checkpoint.load(AutoImageProcessor)


FAMILY = ImageEncoder()
