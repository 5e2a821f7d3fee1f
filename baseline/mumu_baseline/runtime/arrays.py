"""The few operations in which NumPy and torch differ. Decoding works with both, and imports no torch."""

import sys
from typing import Any

import numpy as np

Array = Any
"""A NumPy array, or a torch tensor on any device."""


def namespace(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def to_device_of(array: Array, values: Any) -> Array:
    """Put the host's `values` where `array` is, without waiting for the device."""
    if isinstance(array, np.ndarray):
        return np.asarray(values)
    tensor = values if namespace(array).is_tensor(values) else namespace(array).from_numpy(np.asarray(values))
    if array.is_cuda and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(array.device, non_blocking=True)


def softmax(logits: Array, allowed: Array) -> Array:
    """float32 probabilities of the `allowed` columns of each row."""
    if not isinstance(logits, np.ndarray):
        return logits.float().nan_to_num().masked_fill_(~allowed, -np.inf).softmax(dim=1)
    logits = np.where(allowed, np.nan_to_num(logits.astype(np.float32)), -np.inf)
    with np.errstate(over="ignore"):
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def top_k(values: Array, count: int) -> Array:
    """The columns of each row's largest values, the largest first."""
    if isinstance(values, np.ndarray):
        return np.argsort(-values, axis=1, kind="stable")[:, :count]
    return values.topk(count).indices


def to_host(tokens: Array, probabilities: Array) -> tuple[list[Any], list[Any]]:
    """Bring both to the host in one transfer. float32 holds every token's number exactly."""
    xp = namespace(tokens)
    both = np.array(xp.stack([xp.asarray(tokens, dtype=xp.float32), probabilities]).tolist())
    return both[0].astype(int).tolist(), both[1].tolist()
