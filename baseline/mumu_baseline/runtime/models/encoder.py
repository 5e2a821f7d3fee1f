"""Any image encoder of timm or transformers, with a small caption decoder that is trained from scratch."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_MAPPING_NAMES

from ..generation import Prompts
from ..settings import GFLOPS_IMAGE_SIZE, Architecture, DecoderConfig, ModelConfig
from .chat import ChatModel
from .features import ImageFeatures, align_grids, capture_outputs, choose_grid, concatenate, mean_and_std
from .pretrained import ModelError, Pretrained, input_fields, train_tokenizer, wrap_tokenizer

_DUAL_ENCODERS = ("clip", "siglip")
_CONNECTOR_FILE = "connector.safetensors"
_CONVOLUTIONAL_STRIDE = 32
_ATTENTION_HEAD_WIDTH = 32
_POOLED_SIDE = 6


class EncoderDecoder(nn.Module):
    """Answers to the same calls as transformers' image-text models."""

    base_model_prefix = ""

    def __init__(self, vision: Any, feature_width: int, decoder: Any) -> None:
        super().__init__()
        self.vision, self.decoder, self.config = vision, decoder, decoder.config
        width = decoder.config.hidden_size
        self.connector = nn.Sequential(nn.Dropout(0.3), nn.Linear(feature_width, width), nn.LayerNorm(width))

    def get_input_embeddings(self) -> nn.Embedding:
        return self.decoder.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Linear:
        return self.decoder.get_output_embeddings()

    def get_decoder(self) -> nn.Module:
        return self.decoder.get_decoder()

    def save_pretrained(self, folder: Path) -> None:
        self.vision.save_pretrained(folder / "vision")
        self.decoder.save_pretrained(folder)
        save_file(self.connector.state_dict(), folder / _CONNECTOR_FILE)

    def load_connector(self, folder: Path) -> None:
        weights = load_file(folder / _CONNECTOR_FILE)
        if "mean" in weights:
            self.set_token_statistics(weights["mean"], weights["scale"])
        self.connector.load_state_dict(weights)

    def set_token_statistics(self, mean: Tensor, scale: Tensor) -> None:
        """[tokens, width] each, for what the decoder reads."""
        self.connector.register_buffer("mean", mean.float())
        self.connector.register_buffer("scale", scale.float())


class EncoderModel(ChatModel):
    family = "encoder"
    answer_prefix = ""
    pretrained_tasks = ()
    answers_questions = False
    # It only writes captions, so it needs no words to be asked for one.
    prompts = Prompts(caption="", describe="", detect="", ground="{}")

    @classmethod
    def supports(cls, config: dict[str, Any]) -> bool:
        kind = str(config.get("model_type")).removesuffix("_vision_model")
        return "pretrained_cfg" in config or kind in MODEL_FOR_IMAGE_MAPPING_NAMES or kind in _DUAL_ENCODERS

    @classmethod
    def build_network(
        cls, base: Pretrained, config: ModelConfig, texts: Iterable[str]
    ) -> tuple[Any, Any, Architecture]:
        vision, native_size, step = _load_encoder(base)
        fields = input_fields(base.load(AutoImageProcessor), config, native_size, step)
        encode = partial(run_encoder, vision)
        fields |= choose_grid(nn.ModuleDict({"vision": vision}), encode, fields["image_size"])
        if not fields["grid_layers"]:
            raise ModelError(f"{base.name} cannot be a base model: none of its blocks gives a feature grid.")
        width, (decoder, tokenizer) = sum(fields["grid_widths"]), new_decoder(config.decoder, texts)
        template = ("", "", tokenizer.bos_token)
        architecture = Architecture(family=cls.family, feature_width=width, chat_template=template, **fields)
        return EncoderDecoder(vision, width, decoder), tokenizer, architecture

    @classmethod
    def load_network(cls, folder: Path, dtype: torch.dtype) -> EncoderDecoder:
        width = load_file(folder / _CONNECTOR_FILE)["1.weight"].shape[1]
        vision = Pretrained(str(folder / "vision")).load_network(AutoModel, dtype=dtype)
        decoder = Pretrained(str(folder)).load_network(AutoModelForCausalLM, dtype=dtype)
        network = EncoderDecoder(vision, width, decoder)
        network.load_connector(folder)
        return network

    @property
    def requirements(self) -> list[str]:
        return ["timm", "torchvision"] if _is_timm(self.network.vision) else []

    def image_encoder_modules(self) -> list[nn.Module]:
        return [self.network.vision]

    def task_modules(self) -> list[nn.Module]:
        return []

    def new_modules(self) -> list[nn.Module]:
        return [self.network.connector, self.network.decoder]

    def enable_activation_checkpointing(self) -> None:
        for part in (self.network.vision, self.network.decoder):
            if part.supports_activation_checkpointing:
                part.activation_checkpointing_enable()

    def run_image_encoder(self, pixel_values: Tensor) -> Tensor:
        return run_encoder(self.network.vision, pixel_values)

    def image_tokens_and_grid(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        with capture_outputs(self.network, self.settings.architecture.grid_layers) as outputs:
            self.run_image_encoder(pixel_values)
        grids = align_grids(list(outputs.values()))
        summary = torch.cat(list(map(_class_token_or_mean, outputs.values(), grids)), dim=-1)
        grid = torch.cat(grids, dim=-1)
        # Early layers are among the tokens, since blur and noise hardly reach the last one.
        pooled = functional.adaptive_avg_pool2d(grid.permute(0, 3, 1, 2), _POOLED_SIDE).flatten(2).mT
        return torch.cat([summary[:, None], pooled], dim=1), grid

    @torch.no_grad()
    def calibrate_captions(self, features: Sequence[ImageFeatures]) -> None:
        """Standardise the tokens. Photos differ by a tenth of what their tokens have in common."""
        mean, std = mean_and_std(_coarse_tokens(concatenate(features).tokens))
        # As in the box head, meaning is read from the deeper half of the layers.
        scale, widths = 1 / std, self.settings.architecture.grid_widths
        scale[:, : sum(widths[: len(widths) // 2])] = 0
        self.network.set_token_statistics(mean, scale)

    def language_tokens(self, features: Sequence[ImageFeatures]) -> Tensor:
        tokens, connector = concatenate(features).tokens, self.network.connector
        if not hasattr(connector, "mean"):
            return tokens
        return (_coarse_tokens(tokens) - connector.mean) * connector.scale

    def prefix_embeds(self, image_tokens: Tensor) -> Tensor:
        return super().prefix_embeds(self.network.connector(image_tokens.to(self.dtype)))


def _coarse_tokens(tokens: Tensor) -> Tensor:
    """The summary, the mean, and the pooled grid at half its side."""
    half = _POOLED_SIDE // 2
    cells = tokens[:, 1:].float().unflatten(1, (half, 2, half, 2)).mean(dim=(2, 4)).flatten(1, 2)
    return torch.cat([tokens[:, :1].float(), cells.mean(dim=1, keepdim=True), cells], dim=1)


def new_decoder(sizes: DecoderConfig, texts: Iterable[str]) -> tuple[Any, Any]:
    """A causal language model with random weights, and a tokenizer that is learned from `texts`."""
    tokenizer = wrap_tokenizer(train_tokenizer(texts, sizes.vocabulary))
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=sizes.width,
        intermediate_size=2 * sizes.width,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.width // _ATTENTION_HEAD_WIDTH,
        attention_dropout=0.1,
        max_position_embeddings=256,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return LlamaForCausalLM(config), tokenizer


def _is_timm(vision: Any) -> bool:
    return vision.config.model_type == "timm_wrapper"


def _load_encoder(base: Pretrained) -> tuple[Any, int, int]:
    """The encoder, its default image size, and the number that its image sizes are multiples of."""
    config, fixed_size = base.load(AutoConfig), None
    if config.model_type in _DUAL_ENCODERS:
        config = config.vision_config
    elif timm_config := base.config.get("pretrained_cfg"):
        # timm's `save_for_hf` records the size of the classifier, which transformers sets itself.
        config.model_args = {k: v for k, v in (config.model_args or {}).items() if k != "num_classes"}
        if timm_config.get("fixed_input_size") and _takes_any_size(config.architecture):
            config.model_args["dynamic_img_size"] = True
        elif timm_config.get("fixed_input_size"):
            fixed_size = timm_config["input_size"][-1]
    vision = base.load_network(AutoModel, strict=False, config=config).eval()
    if fixed_size:
        return vision, fixed_size, fixed_size
    patches = getattr(getattr(vision, "timm_model", None), "patch_embed", vision.config)
    patch_size = getattr(patches, "patch_size", _CONVOLUTIONAL_STRIDE)
    step = patch_size if isinstance(patch_size, int) else patch_size[0]
    return vision, GFLOPS_IMAGE_SIZE, step


def _takes_any_size(architecture: str) -> bool:
    """timm's ViTs do, if they are built so. Its other models with a fixed size have no such argument."""
    import timm

    try:
        with torch.device("meta"):
            return getattr(timm.create_model(architecture, dynamic_img_size=True), "dynamic_img_size", False)
    except (TypeError, RuntimeError):
        return False


def run_encoder(vision: Any, pixel_values: Tensor) -> Tensor:
    # Some ViTs take another size than their own only when told to. The other encoders ignore this.
    options = {} if _is_timm(vision) else {"interpolate_pos_encoding": True}
    return vision(pixel_values=pixel_values, **options).last_hidden_state


def _class_token_or_mean(output: Tensor, grid: Tensor) -> Tensor:
    if output.ndim == 3 and output.shape[1] > grid.shape[1] ** 2 and output.shape[2] == grid.shape[3]:
        return functional.layer_norm(output[:, 0], output.shape[-1:])
    return grid.mean(dim=(1, 2))
