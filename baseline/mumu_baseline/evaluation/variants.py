"""One checkpoint under several sets of `predict` options. The work that they have in common is done once."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from mumu_baseline.checkpoint import Checkpoint
from mumu_baseline.loading import changed_settings, check_image_size, load_checkpoint
from mumu_baseline.runs import digest_of
from mumu_baseline.runtime.images import UnreadableImageError
from mumu_baseline.runtime.postprocessing import RawOutput
from mumu_baseline.runtime.predictor import ImageInput, Predictor
from mumu_baseline.runtime.settings import Settings

# The model never reads these. An option that no list here names gets a model of its own, which is safe.
_PREDICTOR_OPTIONS = (
    *("tuned_thresholds", "consistent_tags", "tag_cues", "describe_for_cues", "boxes", "detect", "flip"),
    *("box_tokens", "constrained", "stop_probability", "confidences", "nms_iou", "ground_caption"),
    *("phrases_per_prompt", "map_labels", "caption_tokens", "beams", "agreement_weight"),
    *("no_repeat_ngram", "consensus"),
)
_HEAD_OPTIONS = ("proposals", "head_nms_iou")


class VariantRunner:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._models: dict[str, Any] = {}
        self._results: dict[Hashable, Any] = {}

    def predictor(self, changes: dict[str, Any]) -> Predictor:
        """For `run`. `changes` are laid over the `predict` options."""
        is_onnx = self.checkpoint.is_onnx
        free = _PREDICTOR_OPTIONS if is_onnx else (*_PREDICTOR_OPTIONS, *_HEAD_OPTIONS, "image_size")
        key = digest_of({name: value for name, value in changes.items() if name not in free})
        if key not in self._models:
            self._models[key] = load_checkpoint(self.checkpoint, changes).model
            settings = self._models[key].settings
        else:
            wanted = changed_settings(self.checkpoint, changes)
            settings = replace(
                self._models[key].settings, architecture=wanted.architecture, predict=wanted.predict
            )
            if not is_onnx:
                check_image_size(self._models[key], wanted.architecture.image_size)
        return Predictor(_MemoizedModel(self._models[key], settings, self._results))

    def run(
        self, predictors: Sequence[Predictor], images: Sequence[ImageInput]
    ) -> Iterator[tuple[RawOutput | UnreadableImageError, ...]]:
        """For each image in turn, what `Predictor.run` gives under each of them."""
        size = min((predictor.options.batch_size for predictor in predictors), default=1)
        for start in range(0, len(images), size):
            outputs = []
            for predictor in predictors:
                predictor.model.activate()
                outputs.append(list(predictor.run(images[start : start + size])))
            self._results.clear()
            yield from zip(*outputs, strict=True)


class _MemoizedModel:
    """`results` keeps all features and prefills alive, so their ids can serve as keys."""

    def __init__(self, model: Any, settings: Settings, results: dict[Hashable, Any]) -> None:
        self.model, self.settings, self._results = model, settings, results

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def activate(self) -> None:
        self.model.settings = self.settings

    def encode(self, pixels: np.ndarray) -> list[Any]:
        keys = [(self.settings.predict.precision, image.tobytes()) for image in pixels]
        return self._once(keys, lambda images: self.model.encode(np.stack(images)), pixels)

    def predict_boxes(self, features: Sequence[Any]) -> list[Any]:
        options = [getattr(self.settings.predict, name) for name in _HEAD_OPTIONS]
        keys = [("boxes", id(self.model), id(image), *options) for image in features]
        return self._once(keys, self.model.predict_boxes, features)

    def prefill(self, features: Sequence[Any]) -> list[Any]:
        keys = [("prefill", id(self.model), id(image)) for image in features]
        return self._once(keys, self.model.prefill, features)

    def generate(self, prefills: Sequence[Any], requests: Sequence[Any]) -> list[Any]:
        keys = list(zip(map(id, prefills), requests, strict=True))
        return self._once(keys, self.model.generate, prefills, requests)

    def _once(self, keys: Sequence[Hashable], compute: Callable[..., Any], *columns: Any) -> list[Any]:
        """Call `compute` on those rows of the columns whose keys are new."""
        if new := {key: row for row, key in enumerate(keys) if key not in self._results}:
            computed = compute(*([column[row] for row in new.values()] for column in columns))
            self._results.update(zip(new, computed, strict=True))
        return [self._results[key] for key in keys]
