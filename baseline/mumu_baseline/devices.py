"""The device that work runs on, and the processes that `accelerate launch` starts."""

import atexit
import gc
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from importlib.metadata import version
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from torch import distributed

from mumu_scoring.common.errors import MumuError

T = TypeVar("T")

# The others wait while the main process indexes a split or downloads a model.
PROCESS_TIMEOUT = timedelta(hours=6)
_NO_GPU = "-1"


def select_device(name: str) -> None:
    """Make `cpu`, `cuda` or `cuda:N` the device of this process and its children. Call it before any work."""
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", name)):
        raise MumuError(f'--device is "{name}". Write cpu, cuda, or cuda:N for the GPU with that number.')
    if name == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = _NO_GPU
        return
    if match[1]:
        visible, number = os.environ.get("CUDA_VISIBLE_DEVICES"), int(match[1])
        chosen = visible.split(",")[number : number + 1] if visible else [match[1]]
        os.environ["CUDA_VISIBLE_DEVICES"] = chosen[0] if chosen else _NO_GPU
    if not torch.cuda.is_available():
        raise MumuError(f"There is no usable GPU for --device {name}. `mumu doctor` says why.")


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        return f"{properties.name} ({properties.total_memory / 2**30:.0f} GB)"
    threads = torch.get_num_threads()
    return f"the CPU ({threads} thread{'s' * (threads != 1)})"


def _driver_lists_gpu() -> bool:
    with suppress(OSError, subprocess.SubprocessError):
        if program := shutil.which("nvidia-smi"):
            return subprocess.run([program, "-L"], capture_output=True, timeout=20).stdout.startswith(b"GPU ")
    return False


def older_build() -> str:
    """The command that installs this torch for CUDA 12.6, which needs driver 525 and a Maxwell card."""
    pins = (f"{name}=={version(name).partition('+')[0]}+cu126" for name in ("torch", "torchvision"))
    return f"pip install {' '.join(pins)} --index-url https://download.pytorch.org/whl/cu126"


def unusable_gpu() -> str | None:
    """Why torch cannot use a GPU that NVIDIA's driver lists, and how to fix that."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if torch.cuda.is_available() or visible == _NO_GPU or not _driver_lists_gpu():
        return None
    if torch.version.cuda is None:
        cause = (
            f"torch {torch.__version__} was built without CUDA. See https://pytorch.org/get-started/locally/"
        )
    elif visible == "":
        cause = "CUDA_VISIBLE_DEVICES is empty, which hides it."
    else:
        cause = f"the driver may be too old for its CUDA {torch.version.cuda}. Update it, or: {older_build()}"
    return f"This machine has an NVIDIA GPU that torch cannot use: {cause}"


def fastest_precision() -> str:
    from mumu_baseline.runtime.models import cpu  # Late: transformers may start CUDA before `select_device`.

    if not torch.cuda.is_available():
        return "bfloat16" if cpu.has_bfloat16() else "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def distributed_state() -> Any:
    return PartialState(cpu=not torch.cuda.is_available(), timeout=PROCESS_TIMEOUT)


@atexit.register
def _destroy_process_group() -> None:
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
    state = distributed_state()
    if state.num_processes == 1:
        return work()
    outcome: list[Any] = [None, None]
    if state.is_main_process:
        try:
            outcome[0] = work()
        except (MumuError, OSError) as error:
            outcome[1] = str(error)
    result, problem = broadcast_object_list(outcome)
    if problem is not None:
        raise MumuError(problem)
    return result
