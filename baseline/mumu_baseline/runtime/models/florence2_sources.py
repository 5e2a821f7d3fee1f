"""Florence-2 from other sources than transformers' format: Microsoft's original one, and random weights.

The code that comes with the original format never runs.
"""

import json
import logging
import math
import re
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import (
    BartConfig,
    CLIPImageProcessor,
    Florence2Config,
    Florence2ForConditionalGeneration,
    Florence2Processor,
    Florence2VisionConfig,
)
from transformers.modeling_utils import load_state_dict

from ..settings import ModelConfig, Scratch
from ..tokens import location_tokens
from .pretrained import (
    ModelError,
    Pretrained,
    check_weights,
    grow_vocabulary,
    location_embeddings,
    sinusoids,
    train_tokenizer,
    wrap_tokenizer,
)

# Microsoft's processor appends these to BART's tokenizer, in this order. The misspelling is theirs.
_PAIRED = (
    ("cap", "ncap", "dcap", "grounding", "seg"),
    ("region_cap", "region_to_desciption", "proposal", "poly"),
)
ADDED_TOKENS = [
    *("<od>", "</od>", "<ocr>", "</ocr>"),
    *location_tokens(1000),
    *(f"<{slash}{name}>" for name in _PAIRED[0] for slash in ("", "/")),
    "<sep>",
    *(f"<{slash}{name}>" for name in _PAIRED[1] for slash in ("", "/")),
    "<and>",
]
_RENAMES = (
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^language_model\.model\.", "model.language_model."),
    (r"^vision_tower\.", "model.vision_tower."),
    (r"(\.convs\.\d+)\.proj\.", r"\1.conv."),
    (r"\.(?:window|channel)_attn\.norm\.", ".norm1."),
    (r"\.ffn\.norm\.", ".norm2."),
    (r"\.fn(?:\.dw|\.net)?\.", "."),
    (r"^image_projection$", "image_projection.weight"),
    (r"^image_pos_embed\.", "image_position_embed."),
    (r"^(?=image_|visual_temporal_embed\.)", "model.multi_modal_projector."),
)
_SHARED = "model.language_model.shared.weight"
_TIED = (
    "lm_head.weight",
    *(f"model.language_model.{half}.embed_tokens.weight" for half in ("encoder", "decoder")),
)
_FEATURE_SOURCES = ["spatial_avg_pool", "temporal_avg_pool"]
_IMAGE_SIZE = 768
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
logger = logging.getLogger(__name__)


def is_legacy(config: dict[str, Any]) -> bool:
    """transformers' own conversion keeps `dim_embed`, and adds `embed_dim` beside it."""
    vision = config.get("vision_config") or {}
    return "dim_embed" in vision and "embed_dim" not in vision


def convert_config(old: dict[str, Any]) -> Any:
    vision, text = old["vision_config"], old["text_config"]
    if vision.get("image_feature_source", _FEATURE_SOURCES) != _FEATURE_SOURCES:
        raise ModelError(f"transformers' Florence-2 only has the image_feature_source {_FEATURE_SOURCES}.")
    renamed = {
        "embed_dim": vision["dim_embed"],
        "max_position_embeddings": vision.get("image_pos_embed", {}).get("max_pos_embeddings", 50),
        "max_temporal_embeddings": vision.get("visual_temporal_embedding", {}).get(
            "max_temporal_embeddings", 100
        ),
    }
    return Florence2Config(
        vision_config={key: vision[key] for key in Florence2VisionConfig.__annotations__ if key in vision}
        | renamed,
        text_config={key: text[key] for key in BartConfig.__annotations__ if key in text},
    )


def convert_weights(old: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    weights = {}
    for key, value in old.items():
        # BART's output bias is all zeros and has no place in the new classes. Any other is left over.
        if key == "language_model.final_logits_bias" and not value.any():
            continue
        value = value.T if key == "image_projection" else value
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        weights[key] = value
    # A safetensors file holds a tied weight under only one of its names.
    present = [weights[key] for key in (_SHARED, *_TIED) if key in weights]
    if any(not torch.equal(present[0], other) for other in present[1:]):
        raise ModelError(
            "The checkpoint's word embeddings and output layer differ, but Florence-2 ties them."
        )
    return weights | (dict.fromkeys((_SHARED, *_TIED), present[0]) if present else {})


def _read_weights(base: Pretrained) -> dict[str, torch.Tensor]:
    """From a safetensors or a PyTorch file, whole or in shards."""
    for file in _WEIGHT_FILES:
        if whole := base.file(file):
            return load_state_dict(str(whole))
        if index := base.file(f"{file}.index.json"):
            weights: dict[str, torch.Tensor] = {}
            for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
                if (path := base.file(shard)) is None:
                    raise ModelError(f"{base.name} lacks {shard}, which {index.name} lists.")
                weights |= load_state_dict(str(path))
            return weights
    raise ModelError(f"{base.name} has no {' or '.join(_WEIGHT_FILES)}.")


def _image_size(base: Pretrained) -> int:
    try:
        settings, _ = CLIPImageProcessor.get_image_processor_dict(base.name, revision=base.revision)
        size = settings["size"]
    except (OSError, KeyError):
        logger.warning("%s states no image size, so Microsoft's %d is assumed.", base.name, _IMAGE_SIZE)
        return _IMAGE_SIZE
    return max(filter(None, size.values())) if isinstance(size, dict) else size


def load_legacy(base: Pretrained) -> tuple[Any, Any]:
    """Return the network and its processor."""
    name = base.name
    if (tokenizer_file := base.file("tokenizer.json")) is None:
        raise ModelError(f"{name} has no tokenizer.json.")
    weights = convert_weights(_read_weights(base))
    network = Florence2ForConditionalGeneration(convert_config(base.config))
    wanted = network.state_dict()
    check_weights(
        name,
        missing=[key for key in wanted if key not in weights],
        unexpected=[key for key in weights if key not in wanted],
        of_another_shape=[
            key for key in wanted if key in weights and weights[key].shape != wanted[key].shape
        ],
    )
    network.load_state_dict(weights)
    processor = florence_processor(
        Tokenizer.from_file(str(tokenizer_file)), ADDED_TOKENS, network.config, _image_size(base)
    )
    if processor.image_token_id > len(weights[_SHARED]):
        raise ModelError(f"The tokenizer of {name} has more tokens than its weights have embeddings.")
    network.config.image_token_id = processor.image_token_id
    grow_vocabulary(network, len(processor.tokenizer))
    return network.eval(), processor


def florence_processor(backend: Tokenizer, added: list[str], config: Any, image_size: int) -> Any:
    """transformers' processor around a BART-like tokenizer, to which `added` and <image> are appended."""
    backend.add_special_tokens([*added, "<image>"])
    tokenizer = wrap_tokenizer(backend, extra_special_tokens={"image_token": "<image>"})
    images = CLIPImageProcessor(
        size={"height": image_size, "width": image_size},
        do_center_crop=False,
        image_mean=_IMAGENET_MEAN,
        image_std=_IMAGENET_STD,
        image_seq_length=(image_size // math.prod(config.vision_config.patch_stride)) ** 2 + 1,
    )
    tasks: dict[str, Any] = {
        task: {} for task in ("pure_text", "description_with_bboxes", "phrase_grounding")
    }
    return Florence2Processor(image_processor=images, tokenizer=tokenizer, post_processor_config=tasks)


def build_from_scratch(model: ModelConfig, scratch: Scratch, texts: list[str]) -> tuple[Any, Any]:
    """Return the network and its processor."""
    added = location_tokens(model.location_bins)
    try:
        config = Florence2Config(vision_config=dict(scratch.vision), text_config=dict(scratch.text))
        processor = florence_processor(
            train_tokenizer(texts, scratch.vocabulary),
            added,
            config,
            model.image_size or 0,
        )
        config.text_config.vocab_size = max(len(processor.tokenizer), scratch.text.get("vocab_size", 0))
        config.image_token_id = processor.image_token_id
        network = Florence2ForConditionalGeneration(config)
    except Exception as error:  # transformers checks its configs with several kinds of error.
        raise ModelError(f"model.scratch does not describe a Florence-2: {error}") from error
    if config.vision_config.projection_dim != config.text_config.d_model:
        raise ModelError("model.scratch: vision.projection_dim must equal text.d_model.")
    side = max(2, math.isqrt(processor.num_image_tokens - 1))
    _init_positions(network, processor.tokenizer.convert_tokens_to_ids(added), side)
    return network, processor


@torch.no_grad()
def _init_positions(network: Any, location_rows: list[int], side: int) -> None:
    """Smooth embeddings of positions spare a short training from first finding out which are neighbours."""
    words = network.get_input_embeddings().weight
    norm = float(words.norm(dim=1).mean())
    words[location_rows] = location_embeddings(len(location_rows), words[location_rows[0]].clone(), 2 * norm)
    # The image encoder's own positions drown as its features grow. These are added after they are normalized.
    positions = network.model.language_model.encoder.embed_positions
    line = sinusoids(side, 2)
    grid = torch.cat([line.repeat_interleave(side, dim=0), line.repeat(side, 1)], dim=1)
    cells = positions.weight[positions.offset + 1 :][: len(grid)]
    cells.copy_((grid - grid.mean(dim=0))[: len(cells)] @ torch.randn(grid.shape[1], cells.shape[1]) * 0.5)
