"""The interface that organizers call."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .loop import predict_paths
from .onnx import GRAPHS_FILE
from .pipeline import Pipeline
from .settings import COUNTED_SIZE, SETTINGS_FILE, Settings, read_settings

_COUNTED_PROMPT_TOKENS = 8


def counted_size(settings: Settings) -> int:
    """224, or the next larger size that the encoder can take."""
    step = settings.architecture.size_step
    return math.ceil(COUNTED_SIZE / step) * step


def open_model(folder: Path, settings: Settings, device: Any = None) -> Any:
    """Load a model/ folder into torch, or into ONNX Runtime on the CPU. Only that library is imported."""
    if (folder / GRAPHS_FILE).is_file():
        from .onnx.model import OnnxModel

        return OnnxModel(folder, settings)
    from .model import load_model

    return load_model(folder, settings, device)


class Predictor:
    def __init__(self, weight_path: Path | str, config_path: Path | str | None = None) -> None:
        """`weight_path` is the model/ folder, or a weights file in it."""
        folder = Path(weight_path).parent if Path(weight_path).is_file() else Path(weight_path)
        self.settings = read_settings(Path(config_path or folder / SETTINGS_FILE))
        self.model = open_model(folder, self.settings)
        self.pipeline = Pipeline(self.model, self.settings)

    def predict(self, image_path: Path | str) -> dict[str, Any]:
        """Tags, detections and a caption. Boxes refer to the pixel grid as stored."""
        return self.predict_batch([image_path])[0]

    def predict_batch(self, image_paths: Sequence[Path | str]) -> list[dict[str, Any]]:
        return [outcome.result for outcome in predict_paths(self.pipeline, image_paths)]

    def forward_224(self) -> Any:
        """The pass that GFLOPs are counted on: 224x224 pixels, the heads, an eight-token prompt and one step.

        An encoder that cannot take 224 pixels gets the next larger size that it can.
        """
        backbone, size = self.model.backbone, counted_size(self.settings)
        with self.model.predicting():
            (features,) = self.model.encode(np.full((1, 3, size, size), 100, np.uint8))
            for head in self.model.heads.values():
                head.find([features], self.settings)
            prompt = (backbone.tokens.encode(backbone.prompts.detect or "a") * 8)[:_COUNTED_PROMPT_TOKENS]
            return backbone.start(list(backbone.prefill(features.tokens)), [prompt]).logits
