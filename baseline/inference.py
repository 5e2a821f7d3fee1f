"""The entry point of a submission. The packer puts `unified_runtime` beside it.

predictor = UnifiedPredictor("model")
predictor.predict("photo.jpg")  # {"tags": ..., "detections": ..., "caption": ...}

From a shell: python inference.py IMAGE...
"""

import json
import sys
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
sys.path.insert(0, str(_PACKAGE))

from unified_runtime.predictor import Predictor, load_model  # noqa: E402
from unified_runtime.settings import SETTINGS_FILE, read_settings  # noqa: E402


class UnifiedPredictor(Predictor):
    """Has `predict(image_path)`, `predict_batch(image_paths)` and `forward_224()`."""

    def __init__(self, weight_path: Path | str, config_path: Path | str | None = None) -> None:
        """`weight_path` is the model/ folder, or a weights file in it."""
        folder = Path(weight_path).parent if Path(weight_path).is_file() else Path(weight_path)
        super().__init__(load_model(folder, read_settings(Path(config_path or folder / SETTINGS_FILE))))


if __name__ == "__main__":
    for result in UnifiedPredictor(_PACKAGE / "model").predict_batch(sys.argv[1:]):
        sys.stdout.write(json.dumps(result) + "\n")
