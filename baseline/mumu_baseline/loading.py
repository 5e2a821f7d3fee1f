"""Loading a trained model once, and predicting with it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import msgspec
import numpy as np
from PIL import Image

from mumu_baseline.checkpoint import Checkpoint, open_checkpoint
from mumu_baseline.config import changed, config_names, flattened, ignored_keys, load_config
from mumu_baseline.drawing import draw_prediction
from mumu_baseline.runtime.images import ImageSource, UnreadableImageError, as_rgb
from mumu_baseline.runtime.predictor import ImageInput, Predictor, load_model
from mumu_baseline.runtime.settings import Settings
from mumu_scoring.common.errors import MumuError, require
from mumu_scoring.predictions import Detection, Prediction, Tags
from mumu_scoring.rules import load_rules
from mumu_scoring.split import Record, Split

if TYPE_CHECKING:
    from mumu_baseline.runtime.models import UnifiedModel

logger = logging.getLogger(__name__)

_FIXED_IN_GRAPHS = frozenset(
    {"categories", "head_nms_iou", "image_size", "only_listed", "precision", "proposals"}
)


@dataclass(frozen=True)
class Result:
    tags: Tags
    detections: list[Detection]
    """Best first, in pixels of the image as stored."""
    caption: str
    tag_probabilities: dict[str, float]
    """By `namespace:label`, for the tags that the model has learned."""
    image: ImageSource = field(repr=False)

    def plot(self, min_score: float | None = None) -> Image.Image:
        """The upright image with its best boxes, or all from `min_score` up, and its caption and tags."""
        prediction = Prediction("", self.tags, self.detections, self.caption)
        return draw_prediction(self.image, prediction, min_score=min_score)


class LoadedModel:
    def __init__(self, model: Any, checkpoint: Checkpoint | None = None) -> None:
        """`model` is a `UnifiedModel` or an `OnnxModel`, which may go on reading the `checkpoint`'s files."""
        self.model, self.checkpoint, self.predictor = model, checkpoint, Predictor(model)

    @overload
    def predict(self, images: ImageSource) -> Result: ...

    @overload
    def predict(self, images: list[ImageSource] | tuple[ImageSource, ...]) -> list[Result]: ...

    def predict(self, images: Any) -> Result | list[Result]:
        """Predict a path, a Pillow image or a uint8 RGB array, or a list of them in batches."""
        is_single = isinstance(images, Path | str | Image.Image | np.ndarray)
        sources, results = [images] if is_single else list(images), []
        for source, output in zip(sources, self.predictor.run(list(map(ImageInput, sources))), strict=True):
            if isinstance(output, UnreadableImageError):
                raise MumuError(str(output)) from output
            answer = as_prediction("", self.predictor.postprocess(output))
            learned = {tag: output.tag_probabilities[tag] for tag in self.model.settings.thresholds}
            results.append(Result(answer.tags, answer.detections, answer.caption, learned, source))
        return results[0] if is_single else results

    def predictions(self, images: Mapping[str, ImageInput]) -> Iterator[Prediction | UnreadableImageError]:
        """For each image id in turn, its prediction, or why it cannot be read."""
        for image_id, output in zip(images, self.predictor.run(list(images.values())), strict=True):
            if isinstance(output, UnreadableImageError):
                yield output
            else:
                yield as_prediction(image_id, self.predictor.postprocess(output))

    def answer(self, parts: Sequence[str | Image.Image], max_new_tokens: int) -> str:
        """Answer a free question of texts and images, greedily."""
        if not getattr(self.model, "answers_questions", False):
            raise MumuError("An ONNX export, and a model on a plain image encoder, cannot answer questions.")
        return self.model.answer([p if isinstance(p, str) else as_rgb(p) for p in parts], max_new_tokens)


def load(
    model: Path | str, *, changes: dict[str, Any] | None = None, device: str | None = None
) -> LoadedModel:
    """Load a run, an export, a submission's folder or ZIP, or a config's name for its base model as it comes.

    `changes` are laid over the `predict` options. `device` is torch's, by default the GPU if there is one.
    MUMU's own code runs the weights: nothing in a package is executed.
    """
    if str(model) in config_names() and not Path(model).exists():
        from mumu_baseline.building import create_model, find_base_model
        from mumu_baseline.classes import add_detector_classes, add_listed_classes, text_encoder_of

        config = load_config(model, changes={"predict": changes or {}})
        untrained = add_detector_classes(create_model(config, load_rules(), find_base_model(config)), config)
        add_listed_classes(untrained, text_encoder_of(config, untrained))
        check_box_source(untrained.settings, model)
        report_untrained_tasks(untrained.settings, model)
        return LoadedModel(untrained.for_inference(device))
    return load_checkpoint(open_checkpoint(model), changes, device)


def load_checkpoint(
    checkpoint: Checkpoint, changes: dict[str, Any] | None = None, device: Any = None
) -> LoadedModel:
    if not checkpoint.is_onnx:
        model = load_torch_model(checkpoint, changes).for_inference(device)
    else:
        require("onnxruntime", "onnx")
        if fixed := sorted(_FIXED_IN_GRAPHS.intersection(changes or ())):
            key = "model.image_size" if fixed[0] == "image_size" else f"predict.{fixed[0]}"
            raise MumuError(f"{checkpoint.path} is an export, whose graphs fix {key}. Export it again.")
        model = load_model(checkpoint.folder, changed_settings(checkpoint, changes))
    report_untrained_tasks(model.settings, checkpoint.path)
    return LoadedModel(model, checkpoint)


def load_torch_model(checkpoint: Checkpoint, changes: dict[str, Any] | None = None) -> "UnifiedModel":
    """In float32 on the CPU, with the listed categories in its box head."""
    if checkpoint.is_onnx:
        raise MumuError(
            f"{checkpoint.path} is an ONNX export. This needs its run, or a package made of that."
        )
    building = require("mumu_baseline.building", "baseline")
    settings = changed_settings(checkpoint, changes)
    model = building.load_from_folder(checkpoint.folder, settings, checkpoint.path)
    check_image_size(model, settings.architecture.image_size)
    if _lacks_listed_classes(settings, checkpoint.settings):
        from mumu_baseline.classes import add_listed_classes, text_encoder_of

        add_listed_classes(model, text_encoder_of(checkpoint.config, model))
    return model


def _lacks_listed_classes(settings: Settings, stored: Settings) -> bool:
    if (head := stored.box_head) is None:
        return False
    now, before = settings.predict, stored.predict
    is_stale = (now.categories, now.only_listed) != (before.categories, before.only_listed)
    return is_stale or bool(now.categories and not (head.listed_classes or head.only_classes))


def changed_settings(checkpoint: Checkpoint, changes: dict[str, Any] | None) -> Settings:
    """`changes` holds keys of the `predict` section, and `image_size`."""
    before, options = checkpoint.settings, dict(changes or {})
    size = {"image_size": options.pop("image_size", before.architecture.image_size)}
    settings = msgspec.structs.replace(
        before,
        architecture=changed(before.architecture, size, "The model"),
        predict=changed(before.predict, options, "The predict options"),
    )
    check_box_source(settings, checkpoint.path)
    values = flattened({"predict": settings.predict}) | {"predict.boxes": settings.box_source}
    for warning in ignored_keys(values, flattened({"predict": before.predict})):
        logger.warning("%s", warning)
    return settings


def check_image_size(model: "UnifiedModel", size: int) -> None:
    if size % (step := model.settings.architecture.size_step):
        raise MumuError(f"model.image_size must be a multiple of {step} for this model, not {size}.")
    if model.max_image_size and size > model.max_image_size:
        raise MumuError(f"model.image_size can be at most {model.max_image_size} for this model, not {size}.")


def check_box_source(settings: Settings, name: object) -> None:
    if (source := settings.predict.boxes) not in ("auto", *settings.box_sources):
        lack = (
            "has no box head"
            if source != "generated" and not settings.box_head
            else "never learned to generate boxes"
        )
        raise MumuError(f"predict.boxes={source} does not work: {name} {lack}.")


def report_untrained_tasks(settings: Settings, name: object) -> None:
    if settings.box_source is None:
        logger.warning("%s was never trained to detect, so it gives no boxes.", name)
    if not settings.generates_captions:
        logger.warning("%s was never trained to caption, so it gives every image the same placeholder.", name)
    if not settings.thresholds:
        logger.warning("%s was never trained to tag, so it gives only the tags that its caption names.", name)
    elif len(settings.tags_with_labels) < len(settings.tag_names):
        logger.info("%s: %s", name, settings.tag_coverage)


def load_answerer(run_folder: Path | str, *, adapted: bool = True) -> LoadedModel:
    """A model whose `answer` takes free questions. Without `adapted`, its base model as it came."""
    checkpoint = open_checkpoint(run_folder)
    model = load_torch_model(checkpoint) if adapted else load_untrained(checkpoint)
    return LoadedModel(model.for_inference())


def load_untrained(checkpoint: Checkpoint) -> "UnifiedModel":
    from mumu_baseline.building import create_model, find_base_model
    from mumu_baseline.classes import add_detector_classes
    from mumu_baseline.runtime.models.pretrained import Pretrained

    if checkpoint.config is None:
        raise MumuError(f"{checkpoint.path} does not say how it was trained. Name its run.")
    info = checkpoint.run.info if checkpoint.run else None
    base = Pretrained(info.base_model, info.base_revision) if info and info.base_model else None
    config = changed(checkpoint.config, {"predict": {"boxes": "auto"}})
    return add_detector_classes(
        create_model(config, checkpoint.rules, base or find_base_model(config)), config
    )


def as_prediction(image_id: str, result: Mapping[str, Any]) -> Prediction:
    return msgspec.convert({"image_id": image_id, **result}, Prediction)


def labelled_input(split: Split, record: Record, predictor: Predictor) -> ImageInput:
    """It asks only for what the image's labels can score."""
    tagged = tuple(f"{namespace}:" for namespace, labels in (record.tags or {}).items() if labels is not None)
    cued = any(
        predictor.postprocess.takes_cue(tag) for tag in predictor.settings.tag_names if tag.startswith(tagged)
    )
    wants_boxes, wants_caption = record.objects is not None, bool(record.captions) or cued
    return ImageInput(split.image_path(record), wants_boxes, wants_caption, (record.width, record.height))
