"""CLIP's text tower, computing each shared beginning once.

The tower is causal: a token's state depends only on the tokens before it. So padding can go, and
"A photo depicts a man" is the same in every caption that starts with it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional


def encode_causal_texts(clip: Any, sequences: Sequence[Sequence[int]]) -> torch.Tensor:
    """What `clip.encode_text` gives, for token sequences that stop at their end token."""
    device = clip.positional_embedding.device
    paths, owners, depths, tokens = (torch.tensor(part, device=device) for part in _tree(sequences))
    ends = paths[:, -1]
    states = clip.token_embedding(tokens) + clip.positional_embedding[depths]  # [nodes, width]
    blocks = clip.transformer.resblocks
    for number, block in enumerate(blocks, 1):
        attention = block.attn
        projected = functional.linear(block.ln_1(states), attention.in_proj_weight, attention.in_proj_bias)
        # Only attention needs whole sequences: [3, texts, heads, length, head width].
        queries, keys, values = (
            projected[paths].unflatten(-1, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        if number == len(blocks):  # From here on, only the end tokens matter.
            states, owners, depths = states[ends], owners[ends], depths[ends]
        states = states + block.ls_1(attention.out_proj(attended[owners, :, depths].flatten(1)))
        states = states + block.ls_2(block.mlp(block.ln_2(states)))
    return clip.ln_final(states) @ clip.text_projection


def _tree(sequences: Sequence[Sequence[int]]) -> tuple[list[list[int]], list[int], list[int], list[int]]:
    """Each sequence's nodes, padded with its last; and each node's first sequence, depth and token."""
    longest = max(map(len, sequences))
    nodes: dict[tuple[int, int], int] = {}
    paths, owners, depths = [], [], []
    tokens: list[int] = []
    for owner, sequence in enumerate(sequences):
        path, node = [], -1
        for depth, token in enumerate(sequence):
            node = nodes.setdefault((node, token), len(nodes))
            if node == len(tokens):
                owners.append(owner)
                depths.append(depth)
                tokens.append(token)
            path.append(node)
        paths.append(path + [node] * (longest - len(path)))
    return paths, owners, depths, tokens
