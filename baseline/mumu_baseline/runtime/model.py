"""The one model: a backbone, and a tag head on its image features."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForImageTextToText, AutoTokenizer

from . import onednn
from .backbone import Backbone
from .chat import ChatBackbone
from .florence import FlorenceBackbone
from .int8 import quantize
from .settings import Precision, Settings
from .tag_head import TagHead

TAG_HEAD_FILE = "tag_head.safetensors"


def best_device(precision: Precision = "float32") -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() and precision != "int8" else "cpu")


def _dtype(precision: Precision) -> torch.dtype:
    return torch.float32 if precision == "int8" else getattr(torch, precision)


class UnifiedModel(nn.Module):
    def __init__(self, network: Any, tokenizer: Any, settings: Settings) -> None:
        super().__init__()
        family = FlorenceBackbone if settings.architecture.family == "florence2" else ChatBackbone
        self.backbone: Backbone = family(network, tokenizer, settings.architecture)
        self.tag_head = TagHead(settings.architecture, len(settings.tag_names))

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
    network = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=_dtype(precision), attn_implementation="sdpa", local_files_only=True
    )
    model = UnifiedModel(network, AutoTokenizer.from_pretrained(folder, local_files_only=True), settings)
    model.tag_head.load_state_dict(load_file(folder / TAG_HEAD_FILE))
    return model.for_inference(precision, device or best_device(precision))
