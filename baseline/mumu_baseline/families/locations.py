"""Location tokens for models that were not pretrained with them."""

import math
from typing import Any

import torch
from torch import Tensor

from mumu_baseline.runtime.generation.tokens import location_tokens

_WAVES = 12


def waves(positions: int, count: int) -> Tensor:
    """[positions, 2 * count]: sines and cosines, so that near positions get near vectors."""
    angles = (torch.arange(positions)[:, None] + 0.5) / positions * math.pi * torch.arange(1, count + 1)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def smooth_embeddings(bins: int, centre: Tensor, norm: float) -> Tensor:
    """A row for each bin, on a smooth curve around `centre`: what a bin learns holds for its neighbours."""
    count = min(_WAVES, len(centre) // 2)
    curve = waves(bins, count) / torch.arange(1, count + 1).repeat(2).sqrt()
    noise = torch.randn(len(centre), 2 * count, generator=torch.Generator().manual_seed(0))
    return centre + norm * torch.nn.functional.normalize(curve, dim=1) @ torch.linalg.qr(noise).Q.T


@torch.no_grad()
def grow_vocabulary(network: Any, size: int) -> None:
    """Make room for `size` tokens. New rows are zero."""
    known = network.get_input_embeddings().num_embeddings
    if size > known:
        network.resize_token_embeddings(size, mean_resizing=False)
        network.get_input_embeddings().weight[known:] = network.get_output_embeddings().weight[known:] = 0


@torch.no_grad()
def add_location_tokens(network: Any, tokenizer: Any, bins: int) -> None:
    """Give a chat model <loc_N> tokens that start out near its digits. LoRA then learns to use them."""
    digits = [tokenizer.encode(str(digit), add_special_tokens=False)[-1] for digit in range(10)]
    tokenizer.add_tokens(location_tokens(bins), special_tokens=True)
    grow_vocabulary(network, len(tokenizer))
    rows = tokenizer.convert_tokens_to_ids(location_tokens(bins))
    for weight in (network.get_input_embeddings().weight, network.get_output_embeddings().weight):
        like = weight[digits].float()
        weight[rows] = smooth_embeddings(bins, like.mean(dim=0), float(like.norm(dim=1).mean())).to(weight)
