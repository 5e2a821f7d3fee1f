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

from unified_runtime.predictor import Predictor  # noqa: E402


class UnifiedPredictor(Predictor):
    """Has `predict(image_path)`, `predict_batch(image_paths)` and `forward_224()`."""


if __name__ == "__main__":
    for result in UnifiedPredictor(_PACKAGE / "model").predict_batch(sys.argv[1:]):
        sys.stdout.write(json.dumps(result) + "\n")
