"""The text encoder and the teacher. Training and adding names need them, and no package holds them."""

import zlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import roi_align
from transformers import AutoModel, AutoProcessor

from mumu_baseline.config import ModelConfig
from mumu_baseline.families.checkpoints import Checkpoint, ModelUnavailableError, first_line, locate
from mumu_baseline.runs import digest_of
from mumu_baseline.runtime.model import best_device, cpu_has_bfloat16
from mumu_scoring.common.atomic import atomic_file
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.files import file_stamp
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.common.project_files import cache_folder

SPELLING = "spelling"
"""A text encoder that needs no download. It only knows that names which share words are alike."""

_SPELLING_WIDTH = 128
_PROMPT = "a photo of a {}."
_BATCH = 32


def find_model(name: str) -> Checkpoint:
    try:
        return locate(ModelConfig(name=name))
    except ModelUnavailableError as error:
        raise MumuError(
            f"{error.cause}\nThe box head needs it. Download it elsewhere and name its folder in "
            "heads.box.text_encoder and heads.box.teacher, or train without the head: --set heads.box=null"
        ) from error


@lru_cache(maxsize=1)
def load_dual_encoder(name: str) -> tuple[Any, Any]:
    checkpoint = find_model(name)
    try:
        network, processor = checkpoint.load_network(AutoModel), checkpoint.load(AutoProcessor)
    except (OSError, ValueError) as error:
        raise MumuError(f"Cannot load {name} for the box head: {first_line(error)}") from error
    if not (hasattr(network, "get_text_features") and hasattr(network, "get_image_features")):
        raise MumuError(f"{name} does not embed images and texts apart, as CLIP and SigLIP do.")
    device = best_device()
    dtype = torch.bfloat16 if device.type == "cpu" and cpu_has_bfloat16() else torch.float32
    # With frozen weights, torch copies those of SigLIP's pooling for each patch, which can double its time.
    return network.eval().to(device, dtype), processor


@lru_cache(maxsize=4)
def _fingerprint(model: str) -> str:
    checkpoint = find_model(model)
    files = [] if checkpoint.revision else sorted(Path(checkpoint.name).iterdir())
    return digest_of(checkpoint.name, checkpoint.revision, list(map(file_stamp, files)), _PROMPT)


def model_cache(model: str, kind: str) -> Path:
    return cache_folder() / kind / _fingerprint(model)


def embed_texts(model: str, texts: Sequence[str], progress: Progress = no_progress) -> Tensor:
    """A unit vector for each name. Each is computed once on a machine."""
    if model == SPELLING:
        return functional.normalize(torch.from_numpy(np.stack(list(map(_spelled, texts)))).float())
    folder = model_cache(model, "names")
    files = {text: folder / f"{digest_of(text)}.npy" for text in texts}
    missing = [text for text, file in files.items() if not file.is_file()]
    for start in range(0, len(missing), _BATCH):
        batch = missing[start : start + _BATCH]
        for text, row in zip(batch, _encode(model, batch), strict=True):
            with atomic_file(files[text]) as scratch, scratch.open("wb") as file:
                np.save(file, row)
        progress("Embedding the names", start + len(batch), len(missing))
    return functional.normalize(torch.from_numpy(np.stack([np.load(files[text]) for text in texts])).float())


def _spelled(text: str) -> np.ndarray:
    generators = (np.random.default_rng(zlib.crc32(word.encode())) for word in text.split())
    return np.sum([generator.standard_normal(_SPELLING_WIDTH) for generator in generators], axis=0)


@torch.no_grad()
def _encode(model: str, texts: Sequence[str]) -> np.ndarray:
    network, processor = load_dual_encoder(model)
    # SigLIP reads the last position, so the padding has to be that of its training.
    length = min(
        network.config.get_text_config().max_position_embeddings, processor.tokenizer.model_max_length
    )
    prompts = [_PROMPT.format(text) for text in texts]
    inputs = processor.tokenizer(
        prompts,
        padding="max_length",
        max_length=length,
        truncation=True,
        split_special_tokens=True,
        return_tensors="pt",
    )
    return (
        functional.normalize(network.get_text_features(**inputs.to(network.device)).pooler_output)
        .half()
        .cpu()
        .numpy()
    )


@torch.no_grad()
def embed_crops(model: str, pixels: Tensor, boxes: Tensor, size: int) -> Tensor:
    """uint8 [images, 3, side, side] and boxes [images, crops, 4] -> unit vectors [images, crops, width]"""
    network, processor = load_dual_encoder(model)
    rules = processor.image_processor
    statistics = torch.tensor([rules.image_mean, rules.image_std])[..., None, None]
    mean, std = statistics.to(network.device, non_blocking=True)
    images = (pixels.to(network.device, non_blocking=True) / 255 - mean) / std
    crops = roi_align(images, list(boxes.to(images) * pixels.shape[-1]), size, sampling_ratio=2, aligned=True)
    features = network.get_image_features(
        crops.to(network.dtype), interpolate_pos_encoding=True
    ).pooler_output
    return functional.normalize(features.float()).unflatten(0, boxes.shape[:2]).half()
