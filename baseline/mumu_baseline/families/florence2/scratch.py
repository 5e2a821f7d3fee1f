"""A Florence-2 with random weights, and a tokenizer learned from the training split."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import (
    CLIPImageProcessor,
    Florence2Config,
    Florence2ForConditionalGeneration,
    Florence2Processor,
)

from mumu_baseline.config import ModelConfig, Scratch
from mumu_baseline.families.locations import smooth_embeddings, waves
from mumu_baseline.families.tokenizers import learn_tokenizer, wrap_tokenizer
from mumu_baseline.runtime.backbones.florence2 import FlorenceBackbone
from mumu_baseline.runtime.generation.tokens import location_tokens
from mumu_scoring.common.errors import MumuError

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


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


def build_from_scratch(
    model: ModelConfig, scratch: Scratch, texts: Iterable[str], seed: int
) -> tuple[Any, Any]:
    """Return the network and its processor."""
    torch.manual_seed(seed)
    added = location_tokens(model.location_bins)
    try:
        config = Florence2Config(vision_config=dict(scratch.vision), text_config=dict(scratch.text))
        processor = florence_processor(
            learn_tokenizer([*texts, *FlorenceBackbone.prompts * 100], scratch.vocabulary),
            added,
            config,
            model.image_size or 0,
        )
        config.text_config.vocab_size = max(len(processor.tokenizer), scratch.text.get("vocab_size", 0))
        config.image_token_id = processor.image_token_id
        network = Florence2ForConditionalGeneration(config)
    except Exception as error:  # transformers checks its configs with several kinds of error.
        raise MumuError(f"model.scratch does not describe a Florence-2: {error}") from error
    if config.vision_config.projection_dim != config.text_config.d_model:
        raise MumuError("model.scratch: vision.projection_dim must equal text.d_model.")
    side = max(2, math.isqrt(processor.num_image_tokens - 1))
    _start_with_geometry(network, processor.tokenizer.convert_tokens_to_ids(added), side)
    return network, processor


@torch.no_grad()
def _start_with_geometry(network: Any, location_rows: list[int], side: int) -> None:
    """Smooth embeddings of places spare a short training from first finding out which are neighbours."""
    words = network.get_input_embeddings().weight
    norm = float(words.norm(dim=1).mean())
    words[location_rows] = smooth_embeddings(len(location_rows), words[location_rows[0]].clone(), 2 * norm)
    # The image encoder's own positions drown as its features grow. These are added after they are normalized.
    places = network.model.language_model.encoder.embed_positions
    line = waves(side, 2)
    grid = torch.cat([line.repeat_interleave(side, dim=0), line.repeat(side, 1)], dim=1)
    cells = places.weight[places.offset + 1 :][: len(grid)]
    cells.copy_((grid - grid.mean(dim=0))[: len(cells)] @ torch.randn(grid.shape[1], cells.shape[1]) * 0.5)
