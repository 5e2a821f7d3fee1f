"""Bringing batches from the loader's workers to the device."""

import io
import logging
import pickle
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from mumu_baseline.tasks.base import Sample
from mumu_scoring.common.cores import usable_cores

logger = logging.getLogger(__name__)

SHARED_MEMORY = Path("/dev/shm")
MOST_WORKERS = 8
_PREFETCHED = 2
_ALIGNMENT = 64


@dataclass
class PackedBatch:
    """Samples whose tensors lie in one block, so that a batch is shared and pinned in one piece."""

    pickled: bytes
    block: Any
    """uint8. A tensor leaves a worker through shared memory, and a NumPy array through its pipe."""
    places: list[tuple[int, torch.dtype, torch.Size]]

    def pin_memory(self) -> "PackedBatch":
        """The loader calls this, in a thread of its own."""
        return replace(self, block=torch.as_tensor(self.block).pin_memory())

    def samples(self) -> list[Sample]:
        tensors = [_view(torch.as_tensor(self.block), *place) for place in self.places]

        class Reader(pickle.Unpickler):
            def persistent_load(self, number: int) -> Tensor:
                return tensors[number]

        return Reader(io.BytesIO(self.pickled)).load()


def _view(block: Tensor, start: int, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return block[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)


def pack_batch(samples: list[Sample], *, shared: bool) -> PackedBatch:
    tensors: dict[int, tuple[int, Tensor]] = {}

    class Writer(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if isinstance(value, Tensor):
                return tensors.setdefault(id(value), (len(tensors), value))[0]
            return None

    Writer(pickled := io.BytesIO()).dump(samples)
    places, size = [], 0
    for _, tensor in tensors.values():
        places.append((size, tensor.dtype, tensor.shape))
        size += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    block = torch.empty(size, dtype=torch.uint8)
    for place, (_, tensor) in zip(places, tensors.values(), strict=True):
        _view(block, *place).copy_(tensor)
    return PackedBatch(pickled.getvalue(), block if shared else block.numpy(), places)


def default_workers() -> int:
    """Without a GPU, workers would only take cores from the model."""
    if not torch.cuda.is_available():
        return 0
    return min(MOST_WORKERS, usable_cores() // torch.cuda.device_count())


def shared_memory_needed(workers: int, batch_bytes: int) -> int:
    """For the batches that wait, the one in use and the one before it."""
    return (workers * _PREFETCHED + 2) * batch_bytes


def free_shared_memory() -> float:
    """In bytes. Only Linux sets it a limit of its own."""
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else float("inf")


def shared_memory_advice(workers: int, needed: int, free: float) -> str:
    return (
        f"{workers} workers need {needed / 2**20:.0f} MB of shared memory, and {SHARED_MEMORY} has "
        f"{free / 2**20:.0f} MB. They use pipes instead, which is slower. "
        f"In Docker, add --shm-size={needed // 2**30 + 1}g."
    )


def load_batches(
    samples: Dataset[Sample], schedule: Iterable[list[Any]], workers: int, batch_bytes: int
) -> Iterator[list[Sample]]:
    """`batch_bytes` is the size of one batch of each process on this machine."""
    pins = torch.cuda.is_available()
    if not (workers or pins):
        return iter(DataLoader(samples, batch_sampler=schedule, collate_fn=list))
    needed, free = shared_memory_needed(workers, batch_bytes), free_shared_memory()
    if workers and needed > free:
        logger.warning("%s", shared_memory_advice(workers, needed, free))
    loader: Iterable[Any] = DataLoader(
        samples,
        batch_sampler=schedule,
        num_workers=workers,
        collate_fn=partial(pack_batch, shared=needed <= free),
        pin_memory=pins,
        prefetch_factor=_PREFETCHED if workers else None,
    )
    return map(PackedBatch.samples, loader)
