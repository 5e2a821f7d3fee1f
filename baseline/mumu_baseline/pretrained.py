"""Loading a base model by name or from a folder, and finding out how it takes images and prompts."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.utils import cached_file

from mumu_baseline.config import TINY_CONFIG, ModelConfig
from mumu_baseline.legacy import check_weights, is_legacy, load_legacy
from mumu_baseline.locations import add_location_tokens
from mumu_baseline.runtime.chat import TILED_MODEL_TYPES, ChatBackbone
from mumu_baseline.runtime.settings import COUNTED_SIZE, Architecture
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import read_json

_PROMPT_MARK, _ANSWER_MARK = "PROMPTMARK", "ANSWERMARK"
_ROOM_FOR_PROMPTS = 32


class ModelUnavailableError(MumuError):
    def __init__(self, name: str, reason: str) -> None:
        self.cause = f"Cannot get the model {name}: {reason}"
        super().__init__(
            f"{self.cause}\nDownload it elsewhere and pass its folder as --model. Or take "
            f"--config smolvlm-256m (other pretrained weights) or --config {TINY_CONFIG} (no download)."
        )


@dataclass(frozen=True)
class Base:
    network: Any
    processor: Any
    architecture: Architecture


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _fetch(name: str, revision: str | None, file: str) -> Path | None:
    try:
        found = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
    except Exception as error:  # The hub client raises HTTP, OS and value errors.
        raise ModelUnavailableError(name, _first_line(error)) from error
    return Path(found) if found else None


def _config_file(name: str, revision: str | None) -> Path:
    path = Path(name)
    if not path.is_dir() and (
        path.is_absolute() or path.exists() or name.startswith(".") or name.count("/") > 1
    ):
        raise ModelUnavailableError(name, "there is no such folder.")
    found = _fetch(name, revision, "config.json")
    if found is None:
        raise ModelUnavailableError(name, "it has no config.json, or the hub cannot be reached.")
    return found


def locate(model: ModelConfig) -> tuple[str, str | None]:
    """The model's absolute folder, or its name and the commit that the name stands for now."""
    name = (
        str(Path(model.name).expanduser()) if model.name and model.name.startswith("~") else model.name or ""
    )
    folder = _config_file(name, model.revision).parent
    return (str(folder.resolve()), None) if Path(name).is_dir() else (name, folder.name)


def load_base(name: str, revision: str | None, model: ModelConfig) -> Base:
    """Load in float32. The result is the same every time, location tokens included."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = read_json(_config_file(name, revision))
    try:
        if is_legacy(config):
            network, processor = load_legacy(name, config, lambda file: _fetch(name, revision, file))
        else:
            network, processor = _load_native(name, revision)
    except MumuError:
        raise
    except OSError as error:
        raise ModelUnavailableError(name, _first_line(error)) from error
    except Exception as error:  # Damaged files and unknown model types surface as almost anything.
        raise MumuError(f"Cannot load {name} as an image-text model: {_first_line(error)}") from error
    if network.config.model_type == "florence2":
        return Base(network, processor, florence_architecture(network, processor, model))
    if "<loc_0>" not in processor.tokenizer.get_added_vocab():
        add_location_tokens(network, processor.tokenizer, model.location_bins)
    base = Base(network, processor, _chat_architecture(name, network, processor, model))
    if network.config.model_type not in TILED_MODEL_TYPES:
        check_chat_model(name, base)
    return base


def _load_native(name: str, revision: str | None) -> tuple[Any, Any]:
    source = {"revision": revision, "trust_remote_code": False}
    network, report = AutoModelForImageTextToText.from_pretrained(
        name, dtype=torch.float32, attn_implementation="sdpa", output_loading_info=True, **source
    )
    check_weights(name, missing=list(report["missing_keys"]), left_over=list(report["unexpected_keys"]))
    return network, AutoProcessor.from_pretrained(name, **source)


def _shared_facts(
    network: Any, processor: Any, model: ModelConfig, own_size: int, step: int
) -> dict[str, Any]:
    size, images = model.image_size or own_size, processor.image_processor
    if size % step:
        raise MumuError(f"model.image_size must be a multiple of {step} for this model, not {size}.")
    return {
        "image_size": size,
        "size_step": step,
        "mean": tuple(images.image_mean),
        "std": tuple(images.image_std),
        "resample": int(images.resample),
        "feature_width": network.get_input_embeddings().embedding_dim,
        "tag_width": model.tag_width,
        "tag_pooling": model.tag_pooling,
    }


def florence_architecture(network: Any, processor: Any, model: ModelConfig) -> Architecture:
    step = math.prod(network.config.vision_config.patch_stride)
    facts = _shared_facts(network, processor, model, processor.image_processor.size["height"], step)
    side = math.isqrt(network.config.text_config.max_position_embeddings - _ROOM_FOR_PROMPTS)
    largest = step * min(side, network.config.vision_config.max_position_embeddings)
    if largest < COUNTED_SIZE:
        raise MumuError(
            f"The model has too few positions for the {COUNTED_SIZE} pixels that GFLOPs are counted on."
        )
    if facts["image_size"] > largest:
        raise MumuError(
            f"model.image_size can be at most {largest} for this model, not {facts['image_size']}."
        )
    return Architecture(family="florence2", **facts)


def one_tile(network: Any) -> dict[str, Any]:
    """The processor's arguments that keep it from cutting an image into several."""
    return {"do_image_splitting": False} if network.config.model_type in TILED_MODEL_TYPES else {}


def _probe(network: Any, processor: Any, *, answered: bool) -> Any:
    """The processor's own inputs for a grey image and a marked prompt."""
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _PROMPT_MARK}]}]
    chat += [{"role": "assistant", "content": [{"type": "text", "text": _ANSWER_MARK}]}] * answered
    text = processor.apply_chat_template(chat, add_generation_prompt=not answered)
    image = Image.new("RGB", (64, 64), (90, 120, 150))
    return processor(text=[text], images=[[image]], return_tensors="pt", **one_tile(network))


def _unsupported(name: str, reason: str) -> MumuError:
    return MumuError(
        f"{name} cannot be a backbone: {reason}. Florence-2 works, and so do chat models that put one square "
        "image's features among the words of a causal language model, such as SmolVLM and LLaVA."
    )


def _chat_architecture(name: str, network: Any, processor: Any, model: ModelConfig) -> Architecture:
    tokenizer, config = processor.tokenizer, network.config
    try:
        asked, answered = (
            _probe(network, processor, answered=flag)["input_ids"][0].tolist() for flag in (False, True)
        )
        places = [place for place, token in enumerate(asked) if token == config.image_token_id]
        before, after = tokenizer.decode(asked[: places[0]]), tokenizer.decode(asked[places[-1] + 1 :])
        between, closing = after.split(_PROMPT_MARK)
        own_size = config.vision_config.image_size
        tiled = config.model_type in TILED_MODEL_TYPES
        step = config.vision_config.patch_size * config.scale_factor if tiled else own_size
    except Exception as error:  # Each processor has its own ways to refuse.
        raise _unsupported(name, _first_line(error)) from error
    ending = tokenizer.decode(answered).split(_ANSWER_MARK)[-1].strip()
    end_token = next(
        (token for token in tokenizer.get_added_vocab() if ending.startswith(token)), tokenizer.eos_token
    )
    facts = _shared_facts(network, processor, model, own_size, step)
    return Architecture(family="chat", chat_template=(before, between, closing), end_token=end_token, **facts)


@torch.no_grad()
def check_chat_model(name: str, base: Base) -> None:
    """Refuse a model whose own forward pass differs from ours, as with tiling or 2-D positions."""
    backbone = ChatBackbone(base.network, base.processor.tokenizer, base.architecture)
    inputs = _probe(base.network, base.processor, answered=False)
    try:
        contexts = backbone.contexts(backbone.embed_pixels(inputs["pixel_values"].flatten(0, -4)))
        ours = backbone.start(list(contexts), [backbone.tokens.encode(_PROMPT_MARK)]).logits[0]
        agrees = torch.allclose(ours, base.network(**inputs).logits[0, -1], atol=1e-2)
    except Exception as error:
        raise _unsupported(name, _first_line(error)) from error
    if not agrees:
        raise _unsupported(name, "it combines image and text in a way of its own")
