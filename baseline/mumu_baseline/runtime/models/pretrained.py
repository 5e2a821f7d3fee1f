"""A base model on the hub or in a folder: loading all of its weights, and how it takes images and tokens."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor
from transformers.utils import cached_file

from ..settings import ModelConfig

BART_SPECIAL_TOKENS = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_FREQUENCIES = 12


class ModelError(ValueError):
    """The message is meant for the user."""


class ModelUnavailableError(ModelError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"Cannot get the model {name}: {reason}")


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def check_weights(name: str, **problems: list[str]) -> None:
    """Fail on any kind of weight that does not fit: it would stay random, or be lost, in silence."""
    lines = [
        f"\n  {len(keys)} {kind.replace('_', ' ')}, such as {', '.join(sorted(keys)[:5])}"
        for kind, keys in problems.items()
        if keys
    ]
    split_keys = (key.partition(".") for key in problems.get("unexpected", ()))
    if prefix := next((first for first, _, rest in split_keys if rest in problems.get("missing", ())), None):
        lines.append(f'\nIts keys start with "{prefix}.". Save the model without its wrapper.')
    if lines:
        raise ModelError(f"The weights of {name} do not fit its config.{''.join(lines)}")


@dataclass(frozen=True)
class Pretrained:
    name: str
    """A name on the hub, or a folder."""
    revision: str | None = None

    def __post_init__(self) -> None:
        # Whatever is wrong with a model is an error here, so transformers' reports are only noise.
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()

    def resolve(self) -> "Pretrained":
        """Its absolute folder, or its name and the commit that the name stands for now."""
        name = str(Path(self.name).expanduser()) if self.name.startswith("~") else self.name
        folder = Pretrained(name, self.revision).config_file.parent
        return Pretrained(str(folder.resolve())) if Path(name).is_dir() else Pretrained(name, folder.name)

    def file(self, file: str) -> Path | None:
        try:
            path = cached_file(
                self.name, file, revision=self.revision, _raise_exceptions_for_missing_entries=False
            )
        except Exception as error:  # The hub client raises HTTP, OS and value errors.
            raise ModelUnavailableError(self.name, first_line(error)) from error
        return Path(path) if path else None

    @cached_property
    def config_file(self) -> Path:
        name, path = self.name, Path(self.name)
        is_path = path.is_absolute() or path.exists() or name.startswith(".") or name.count("/") > 1
        if is_path and not path.is_dir():
            raise ModelUnavailableError(name, "there is no such folder.")
        if (file := self.file("config.json")) is None:
            raise ModelUnavailableError(name, "it has no config.json, or the hub cannot be reached.")
        return file

    @cached_property
    def config(self) -> dict[str, Any]:
        return transformers.PreTrainedConfig.get_config_dict(self.config_file)[0]

    def load(self, auto_class: Any, **options: Any) -> Any:
        """A processor or the like. No code of the model's runs."""
        return auto_class.from_pretrained(
            self.name, revision=self.revision, trust_remote_code=False, **options
        )

    def load_network(self, auto_class: Any, *, strict: bool = True, **options: Any) -> Any:
        """Without `strict`, the files may hold more than the network, such as a classifier."""
        # transformers would otherwise fetch kernels from the hub for some devices.
        options = {"dtype": torch.float32, "use_kernels": False, "output_loading_info": True} | options
        network, report = self.load(auto_class, **options)
        # A ViT's pooler is not saved with its classifier, and nothing here reads it.
        missing = [key for key in report["missing_keys"] if strict or not key.startswith("pooler.")]
        unexpected = list(report["unexpected_keys"]) if strict or missing else []
        check_weights(self.name, missing=missing, unexpected=unexpected)
        return network


def input_fields(image_processor: Any, config: ModelConfig, native_size: int, step: int) -> dict[str, Any]:
    """The fields of an Architecture that follow from the config, and from what the processor does to colours.

    Its attributes do not tell that: MobileViT's has an unused mean, and EfficientNet's divides twice.
    """
    size = config.image_size or native_size
    if size % step:
        raise ModelError(f"model.image_size must be a multiple of {step} for this model, not {size}.")

    def response(colour: str) -> np.ndarray:
        pixels = image_processor(Image.new("RGB", (256, 256), colour), return_tensors="pt")["pixel_values"]
        return pixels.flatten(0, -4)[0, :, pixels.shape[-2] // 2, pixels.shape[-1] // 2].double().numpy()

    black, white, red = map(response, ("black", "white", "red"))
    bgr = bool(np.argmax(red - black) == 2)
    std = 1 / (white - black)
    mean, std = (values[:: -1 if bgr else 1].round(6) + 0.0 for values in (-black * std, std))
    return {
        "image_size": size,
        "size_step": step,
        "mean": tuple(mean.tolist()),
        "std": tuple(std.tolist()),
        "bgr": bgr,
        "resample": int(getattr(image_processor, "resample", None) or Image.Resampling.BICUBIC),
        "tag_width": config.tag_width,
        "tag_pooling": config.tag_pooling,
        "tag_statistics": config.tag_statistics,
    }


def train_tokenizer(texts: Iterable[str], size: int) -> Tokenizer:
    """Byte-level BPE, so that it can write words that it has never seen."""
    tokenizer = Tokenizer(models.BPE())
    # With the prefix space, a word is the same token in a prompt and at the start of a label.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(BART_SPECIAL_TOKENS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def wrap_tokenizer(backend: Tokenizer, **options: Any) -> Any:
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **BART_SPECIAL_TOKENS, **options)


@torch.no_grad()
def grow_vocabulary(network: Any, size: int) -> None:
    """Make room for `size` tokens. New rows are zero."""
    known = network.get_input_embeddings().num_embeddings
    if size > known:
        network.resize_token_embeddings(size, mean_resizing=False)
        network.get_input_embeddings().weight[known:] = network.get_output_embeddings().weight[known:] = 0


def sinusoids(positions: int, count: int) -> Tensor:
    """[positions, 2 * count]: near positions get near vectors."""
    angles = (torch.arange(positions)[:, None] + 0.5) / positions * math.pi * torch.arange(1, count + 1)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def location_embeddings(bins: int, center: Tensor, norm: float) -> Tensor:
    """A row for each bin, on a smooth curve around `center`: what a bin learns holds for its neighbours."""
    count = min(_FREQUENCIES, len(center) // 2)
    curve = sinusoids(bins, count) / torch.arange(1, count + 1).repeat(2).sqrt()
    noise = torch.randn(len(center), 2 * count, generator=torch.Generator().manual_seed(0))
    return center + norm * torch.nn.functional.normalize(curve, dim=1) @ torch.linalg.qr(noise).Q.T
