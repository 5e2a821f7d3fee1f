"""Loading Florence-2 from Microsoft's original format, without running the code that comes with it."""

import logging
import re
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import (
    BartConfig,
    CLIPImageProcessor,
    Florence2Config,
    Florence2ForConditionalGeneration,
    Florence2VisionConfig,
)
from transformers.modeling_utils import load_state_dict

from mumu_baseline.families.checkpoints import Checkpoint, check_weights
from mumu_baseline.families.florence2.scratch import florence_processor
from mumu_baseline.families.locations import grow_vocabulary
from mumu_baseline.runtime.generation.tokens import location_tokens
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import read_json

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
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_log = logging.getLogger(__name__)


def is_legacy(config: dict[str, Any]) -> bool:
    """transformers' own conversion keeps `dim_embed`, and adds `embed_dim` beside it."""
    vision = config.get("vision_config") or {}
    return "dim_embed" in vision and "embed_dim" not in vision


def convert_config(old: dict[str, Any]) -> Any:
    vision, text = old["vision_config"], old["text_config"]
    if vision.get("image_feature_source", _FEATURE_SOURCES) != _FEATURE_SOURCES:
        raise MumuError(f"transformers' Florence-2 only has the image_feature_source {_FEATURE_SOURCES}.")
    own = {
        "embed_dim": vision["dim_embed"],
        "max_position_embeddings": vision.get("image_pos_embed", {}).get("max_pos_embeddings", 50),
        "max_temporal_embeddings": vision.get("visual_temporal_embedding", {}).get(
            "max_temporal_embeddings", 100
        ),
    }
    return Florence2Config(
        vision_config={key: vision[key] for key in Florence2VisionConfig.__annotations__ if key in vision}
        | own,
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
        raise MumuError("The checkpoint's word embeddings and output layer differ, but Florence-2 ties them.")
    return weights | (dict.fromkeys((_SHARED, *_TIED), present[0]) if present else {})


def _read_weights(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """From a safetensors or a PyTorch file, whole or in shards."""
    for file in _WEIGHT_FILES:
        if whole := checkpoint.file(file):
            return load_state_dict(str(whole))
        if index := checkpoint.file(f"{file}.index.json"):
            weights: dict[str, torch.Tensor] = {}
            for shard in sorted(set(read_json(index)["weight_map"].values())):
                if (path := checkpoint.file(shard)) is None:
                    raise MumuError(f"{checkpoint.name} lacks {shard}, which {index.name} lists.")
                weights |= load_state_dict(str(path))
            return weights
    raise MumuError(f"{checkpoint.name} has no {' or '.join(_WEIGHT_FILES)}.")


def _image_size(checkpoint: Checkpoint) -> int:
    try:
        settings, _ = CLIPImageProcessor.get_image_processor_dict(
            checkpoint.name, revision=checkpoint.revision
        )
        size = settings["size"]
    except (OSError, KeyError):
        _log.warning("%s states no image size, so Microsoft's %d is assumed.", checkpoint.name, _IMAGE_SIZE)
        return _IMAGE_SIZE
    return max(filter(None, size.values())) if isinstance(size, dict) else size


def load_legacy(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """Return the network and its processor."""
    name = checkpoint.name
    if (tokenizer_file := checkpoint.file("tokenizer.json")) is None:
        raise MumuError(f"{name} has no tokenizer.json.")
    weights = convert_weights(_read_weights(checkpoint))
    network = Florence2ForConditionalGeneration(convert_config(checkpoint.config))
    wanted = network.state_dict()
    check_weights(
        name,
        missing=[key for key in wanted if key not in weights],
        left_over=[key for key in weights if key not in wanted],
        of_another_shape=[
            key for key in wanted if key in weights and weights[key].shape != wanted[key].shape
        ],
    )
    network.load_state_dict(weights)
    processor = florence_processor(
        Tokenizer.from_file(str(tokenizer_file)), ADDED_TOKENS, network.config, _image_size(checkpoint)
    )
    if processor.image_token_id > len(weights[_SHARED]):
        raise MumuError(f"The tokenizer of {name} has more tokens than its weights have embeddings.")
    network.config.image_token_id = processor.image_token_id
    grow_vocabulary(network, len(processor.tokenizer))
    return network.eval(), processor
