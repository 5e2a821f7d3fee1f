"""The processes that `accelerate launch` starts."""

import atexit
import gc
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from torch import distributed

from mumu_scoring.common.errors import MumuError

T = TypeVar("T")

# The others wait while the main process indexes a split or downloads a model.
PATIENCE = timedelta(hours=6)


def join_processes() -> Any:
    return PartialState(cpu=not torch.cuda.is_available(), timeout=PATIENCE)


@atexit.register
def _leave_processes() -> None:
    """End gloo's threads before Python ends: one that frees a tensor later aborts the process.

    NCCL is left alone, since its shutdown can wait for the others when only this process has failed.
    """
    if distributed.is_available() and distributed.is_initialized() and distributed.get_backend() == "gloo":
        gc.collect()  # A model that is not yet collected keeps the group alive.
        distributed.destroy_process_group()


def local_process_count() -> int:
    """How many of the processes run on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def on_main(work: Callable[[], T]) -> T:
    """Do `work` in the main process alone. Every process gets its result, or its error."""
    processes = join_processes()
    if processes.num_processes == 1:
        return work()
    outcome: list[Any] = [None, None]
    if processes.is_main_process:
        try:
            outcome[0] = work()
        except (MumuError, OSError) as error:
            outcome[1] = str(error)
    result, problem = broadcast_object_list(outcome)
    if problem is not None:
        raise MumuError(problem)
    return result
