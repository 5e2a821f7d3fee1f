"""A start for a new caption decoder, at which it already knows which words are alike."""

from typing import Any

import torch
from torch.nn import functional

from mumu_baseline.classes import embed_texts
from mumu_scoring.common.progress import Progress

_WORD_STD, _COPY_GAIN = 0.08, 0.3


@torch.no_grad()
def start_from_text_embeddings(model: Any, text_encoder: str, progress: Progress) -> None:
    """Words start as a projection of their text embeddings, which a detector's classes share.

    The last attention starts out copying. A word that few captions have then behaves like its neighbours.
    """
    network = model.network
    weight = network.get_input_embeddings().weight
    texts = (model.tokens.decode([token]).lower() for token in range(len(weight)))
    words = {token: text for token, text in enumerate(texts) if text.isalpha() and len(text) > 2}
    if not words:
        return
    embeddings = embed_texts(text_encoder, list(words.values()), progress)
    embeddings -= embeddings.mean(dim=0)
    width = weight.shape[1]
    table = model.box_head.class_embeddings if model.is_detector else embeddings[:0]
    rows = torch.cat([embeddings, table - table.mean(dim=0)])
    components = torch.linalg.svd(rows, full_matrices=False).Vh[:width]
    # Rotated at random, so that all channels have about the same variance.
    projection = torch.linalg.qr(torch.randn(width, width)).Q[:, : len(components)] @ components
    weight.normal_(0, 0.75 * _WORD_STD)
    weight[list(words)] = _WORD_STD * width**0.5 * functional.normalize(embeddings @ projection.T)
    if model.is_detector:
        connector, start = network.connector[1].weight.mul_(0.5), model.settings.architecture.feature_width
        connector[:, start : start + table.shape[1]] = projection
    attention = network.get_decoder().layers[-1].self_attn
    for layer in (attention.v_proj, attention.o_proj):
        layer.weight += _COPY_GAIN * torch.eye(width)
