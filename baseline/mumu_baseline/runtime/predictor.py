"""The interface that organizers call."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .images import UnreadableImageError
from .loop import ImageInput, predict_images
from .model import load_model
from .pipeline import Pipeline
from .settings import COUNTED_SIZE, SETTINGS_FILE, read_settings

_COUNTED_PROMPT_TOKENS = 8


class Predictor:
    def __init__(self, weight_path: Path | str, config_path: Path | str | None = None) -> None:
        """`weight_path` is the model/ folder, or a weights file in it."""
        folder = Path(weight_path).parent if Path(weight_path).is_file() else Path(weight_path)
        self.settings = read_settings(Path(config_path or folder / SETTINGS_FILE))
        self.model = load_model(folder, self.settings)
        self.pipeline = Pipeline(self.model, self.settings)

    def predict(self, image_path: Path | str) -> dict[str, Any]:
        """Tags, detections and a caption. Boxes refer to the pixel grid as stored."""
        return self.predict_batch([image_path])[0]

    def predict_batch(self, image_paths: Sequence[Path | str]) -> list[dict[str, Any]]:
        results = []
        for outcomes in predict_images([self.pipeline], [ImageInput(Path(path)) for path in image_paths]):
            if isinstance(outcomes, UnreadableImageError):
                raise outcomes
            results.append(outcomes[0].result)
        return results

    @torch.no_grad()
    def forward_224(self) -> torch.Tensor:
        """The pass that GFLOPs are counted on: 224x224 pixels, the heads, an eight-token prompt and one step.

        An encoder that cannot take 224 pixels gets the next larger size that it can.
        """
        backbone, step = self.model.backbone, self.settings.architecture.size_step
        size = math.ceil(COUNTED_SIZE / step) * step
        (features,) = self.model.encode(torch.full((1, 3, size, size), 100, dtype=torch.uint8))
        for head in self.model.heads.values():
            head.predict(features, self.settings)
        prompt = (backbone.tokens.encode(backbone.prompts.detect or "a") * 8)[:_COUNTED_PROMPT_TOKENS]
        return backbone.start(list(backbone.prefill(features.tokens)), [prompt]).logits
