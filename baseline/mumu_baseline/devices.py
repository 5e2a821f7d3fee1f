"""The device that work runs on, in words."""

import os
import shutil
import subprocess
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import torch

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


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


def _has_card() -> bool:
    """Linux lists a card that has no driver too."""
    with suppress(OSError):
        for folder in _PCI_DEVICES.iterdir():
            vendor, kind = ((folder / name).read_bytes().decode() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS):
                return True
    return False


def older_build() -> str:
    """The command that installs this torch for CUDA 12.6, which needs driver 525 and a Maxwell card."""
    pins = (f"{name}=={version(name).partition('+')[0]}+cu126" for name in ("torch", "torchvision"))
    return f"pip install {' '.join(pins)} --index-url https://download.pytorch.org/whl/cu126"


def unusable_gpu() -> str | None:
    """Why torch cannot use an NVIDIA GPU that is present, and how to mend that."""
    if torch.cuda.is_available():
        return None
    has_driver, visible = _driver_lists_gpu(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if not (has_driver or _has_card()):
        return None
    if not has_driver:
        cause = (
            "nvidia-smi does not list it. Install NVIDIA's driver, or start the container with --gpus all."
        )
    elif torch.version.cuda is None:
        cause = (
            f"torch {torch.__version__} was built without CUDA. See https://pytorch.org/get-started/locally/"
        )
    elif visible in ("", "-1"):
        cause = f'CUDA_VISIBLE_DEVICES is "{visible}", which hides it.'
    else:
        cause = f"the driver may be too old for its CUDA {torch.version.cuda}. Update it, or: {older_build()}"
    return f"This machine has an NVIDIA GPU that torch cannot use: {cause}"
