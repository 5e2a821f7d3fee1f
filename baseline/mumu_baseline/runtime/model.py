"""The one model: a backbone, and heads on its image features."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoTokenizer

from . import onednn
from .attention import quick_attention
from .backbones.base import Backbone, ImageFeatures, backbone_class
from .generation.arrays import Array
from .heads.base import Head
from .int8 import quantize
from .settings import Precision, Settings


def best_device(precision: Precision = "float32") -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() and precision != "int8" else "cpu")


def cpu_has_bfloat16() -> bool:
    return hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _dtype(precision: Precision) -> torch.dtype:
    return torch.float32 if precision == "int8" else getattr(torch, precision)


def head_file(name: str) -> str:
    return f"{name}_head.safetensors"


class UnifiedModel(nn.Module):
    def __init__(self, network: Any, tokenizer: Any, settings: Settings) -> None:
        super().__init__()
        architecture = settings.architecture
        self.backbone: Backbone = backbone_class(architecture.family)(network, tokenizer, architecture)
        self.heads: dict[str, Head] = {}
        self.set_head("tag", settings)
        # The random weights that are drawn after this are the same with and without the other heads.
        with torch.random.fork_rng(devices=[]):
            for name in settings.heads:
                self.set_head(name, settings)

    def set_head(self, name: str, settings: Settings) -> Head:
        """Build the head that the module `heads.NAME` defines. Its weights are called `NAME_head.*`."""
        head = importlib.import_module(f"..heads.{name}", __name__).HEAD
        if head.needs_grid and not settings.architecture.grid_layers:
            raise ValueError(f"its image encoder gives no grid for the {name} head. Set heads.{name}=null")
        self.heads[name] = head(settings)
        self.add_module(f"{name}_head", self.heads[name])
        return self.heads[name]

    @property
    def needs_grid(self) -> bool:
        return any(head.needs_grid for head in self.heads.values())

    @contextmanager
    def predicting(self) -> Iterator[None]:
        """No gradients, and no TF32: a GPU would round convolutions to 10 bits, and so drift from a CPU."""
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield

    def encode(self, pixels: Array) -> list[ImageFeatures]:
        """uint8 [images, 3, size, size] -> each image's features."""
        # One layout, however the pixels came, since kernels round by layout.
        pixels = self.backbone.upload(pixels).contiguous()
        # On a CPU, large images go faster one by one: their activations then stay near the cache.
        singly = self.backbone.device.type == "cpu" and pixels.shape[-1] > 224 and not torch.is_grad_enabled()
        parts = pixels.split(1) if singly else [pixels]
        with quick_attention(self.backbone.device, self.backbone.dtype):
            encoded = [self.encode_batch(part) for part in parts]
        return [one for features in encoded for one in features.unbind()]

    def encode_batch(self, pixels: Tensor) -> ImageFeatures:
        """One pass of the image encoder, which keeps what the heads read."""
        summarises = self.backbone.architecture.tag_statistics
        features = self.backbone.encode_images(pixels, with_grid=self.needs_grid or summarises)
        if not summarises or features.grid is None:
            return features
        spread, centre = torch.std_mean(features.grid.float().flatten(1, 2), dim=1, correction=0)
        grid = features.grid if self.needs_grid else None
        return ImageFeatures(features.tokens, grid, torch.cat([centre, spread], dim=1))

    def for_inference(self, precision: Precision, device: torch.device) -> "UnifiedModel":
        # Only parameters are cast. Rotary position tables lose too much in half precision.
        for parameter in self.backbone.parameters():
            parameter.data = parameter.data.to(_dtype(precision))
        for name, buffer in self.backbone.named_buffers():
            if buffer.is_floating_point() and "inv_freq" not in name:
                buffer.data = buffer.data.to(_dtype(precision))
        if precision == "int8":
            quantize(self.backbone.network)
        if device.type == "cpu":
            onednn.use_if_quicker(self.backbone.network)
        return self.requires_grad_(False).eval().to(device)


def load_model(folder: Path, settings: Settings, device: torch.device | None = None) -> UnifiedModel:
    """Load a package's model/ folder. Nothing is downloaded."""
    precision = settings.predict.precision
    network = backbone_class(settings.architecture.family).load_network(
        folder, dtype=_dtype(precision), local_files_only=True
    )
    model = UnifiedModel(network, AutoTokenizer.from_pretrained(folder, local_files_only=True), settings)
    for name, head in model.heads.items():
        head.load_state_dict(load_file(folder / head_file(name)))
    return model.for_inference(precision, device or best_device(precision))
