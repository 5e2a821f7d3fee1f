"""Loading Florence-2 from Microsoft's original format, without running the code that comes with it."""

import re
from typing import Any

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import BartConfig, Florence2Config, Florence2ForConditionalGeneration, Florence2VisionConfig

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


def load_legacy(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """Return the network and its processor."""
    name, fetch = checkpoint.name, checkpoint.file
    tokenizer_file = fetch("tokenizer.json")
    weights_file = fetch("model.safetensors") or fetch("pytorch_model.bin")
    if tokenizer_file is None or weights_file is None:
        raise MumuError(f"{name} needs tokenizer.json, and model.safetensors or pytorch_model.bin.")
    is_safetensors = weights_file.name.endswith(".safetensors")
    old = load_file(weights_file) if is_safetensors else torch.load(weights_file, "cpu", weights_only=True)
    weights = convert_weights(old)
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
    preprocessor = fetch("preprocessor_config.json")
    size = read_json(preprocessor).get("size", {}).get("height", _IMAGE_SIZE) if preprocessor else _IMAGE_SIZE
    processor = florence_processor(
        Tokenizer.from_file(str(tokenizer_file)), ADDED_TOKENS, network.config, size
    )
    if processor.image_token_id > len(weights[_SHARED]):
        raise MumuError(f"The tokenizer of {name} has more tokens than its weights have embeddings.")
    network.config.image_token_id = processor.image_token_id
    grow_vocabulary(network, len(processor.tokenizer))
    return network.eval(), processor
