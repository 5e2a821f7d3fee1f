"""A tiny working predictor. Keep the class's name and its methods' arguments, and replace the rest."""

from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image
from safetensors.numpy import load_file

SIDE = 224


class UnifiedPredictor:
    def __init__(self, weight_path: str, config_path: str | None = None) -> None:
        """`weight_path` is the model/ folder. Load everything from there: a rerun has no network."""
        folder = Path(weight_path)
        self.config = yaml.safe_load(Path(config_path or folder / "config.yaml").read_text(encoding="utf-8"))
        self.weights = load_file(folder / "model.safetensors")
        # For a model that is not in PyTorch, work these out yourself. A PyTorch model is measured.
        self.model_info = {
            "parameters_m": sum(tensor.size for tensor in self.weights.values()) / 1e6,
            "gflops_224": (2 * SIDE * SIDE + self.weights["weight"].size) / 1e9,
            "peak_memory_gb": 0.1,
        }

    def predict(self, image_path: str) -> dict[str, Any]:
        # Boxes refer to the pixels as stored. If you turn an image upright, map your boxes back.
        with Image.open(image_path) as image:
            pixels = np.asarray(image.convert("L").resize((SIDE, SIDE))) / 255
        applies = self._forward(pixels) > 0
        quality = [
            tag for tag, is_on in zip(self.config["quality_tags"], applies, strict=True) if tag and is_on
        ]
        return {
            "tags": {"quality": quality, "scene": [], "event": []},
            # Each is {"label": "lower-case name", "score": 0.9, "bbox_xyxy": [x1, y1, x2, y2]}.
            "detections": [],
            "caption": f"A {'bright' if pixels.mean() > 0.5 else 'dark'} image.",
        }

    def forward_224(self) -> None:
        """The pass that GFLOPs are counted on.

        In your model: one 224x224 image through the image encoder, the text encoder with an eight-token
        prompt, one decoder step and all heads.
        """
        self._forward(np.zeros((SIDE, SIDE)))

    def _forward(self, pixels: np.ndarray) -> np.ndarray:
        return self.weights["weight"] @ [pixels.mean(), pixels.std()] + self.weights["bias"]
