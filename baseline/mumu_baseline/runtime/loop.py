"""The one prediction loop, for inference.py, packing, validation and experiments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from .generation.requests import EncodedImage
from .images import ImageGeometry, UnreadableImageError, open_upright, to_pixels
from .pipeline import ImageJob, Outcome, Pipeline

if TYPE_CHECKING:
    from .backbones.base import ImageFeatures

_READING_THREADS = 4


class ImageInput(NamedTuple):
    """An image to predict for. With labels at hand, the tasks that they cannot score are turned off."""

    path: Path
    wants_boxes: bool = True
    wants_caption: bool = True
    size: tuple[int, int] | None = None
    """The width and height that boxes refer to, if not the file's own."""


class FeatureStore(Protocol):
    def read(
        self, path: Path, variant: object, *, with_grid: bool
    ) -> tuple[ImageFeatures, ImageGeometry] | None:
        """`variant` names what was done to the pixels."""

    def write(
        self, path: Path, variant: object, features: ImageFeatures, geometry: ImageGeometry
    ) -> ImageFeatures:
        """Return the features as `read` will give them."""


class _View(NamedTuple):
    """An image or its mirror image: its stored features, or else its pixels."""

    content: ImageFeatures | np.ndarray
    geometry: ImageGeometry
    variant: str | None


def predict_images(
    pipelines: Sequence[Pipeline], inputs: Sequence[ImageInput], store: FeatureStore | None = None
) -> Iterator[list[Outcome] | UnreadableImageError]:
    """Yield, for each input in turn, one outcome for each pipeline.

    The pipelines have one model. An image is encoded once, and a prompt that they share is answered once.
    """
    size = pipelines[0].options.batch_size
    with ThreadPoolExecutor(_READING_THREADS) as pool:

        def start_reading(start: int) -> Iterator[list[_View] | UnreadableImageError]:
            return pool.map(lambda each: _read(each, pipelines, store), inputs[start : start + size])

        ahead = start_reading(0)
        for start in range(0, len(inputs), size):
            # The next batch is read while the model works on this one.
            batch, ahead = list(ahead), start_reading(start + size)
            pairs = zip(inputs[start : start + size], batch, strict=True)
            readable = [(each, views) for each, views in pairs if isinstance(views, list)]
            with pipelines[0].model.predicting():
                jobs = _encode(readable, pipelines[0], store)
                outcomes = zip(*[pipeline.predict(jobs) for pipeline in pipelines], strict=True)
            yield from (list(next(outcomes)) if isinstance(views, list) else views for views in batch)


def predict_paths(pipeline: Pipeline, paths: Sequence[Path | str]) -> Iterator[Outcome]:
    """For callers that stop at an unreadable image."""
    for outcomes in predict_images([pipeline], [ImageInput(Path(path)) for path in paths]):
        if isinstance(outcomes, UnreadableImageError):
            raise outcomes
        yield outcomes[0]


def _wants_grid(image: ImageInput, pipeline: Pipeline) -> bool:
    return image.wants_boxes and pipeline.model.needs_grid


def _read(
    image: ImageInput, pipelines: Sequence[Pipeline], store: FeatureStore | None
) -> list[_View] | UnreadableImageError:
    mirrored = image.wants_boxes and any(pipeline.options.flip for pipeline in pipelines)
    views, opened, architecture = [], None, pipelines[0].settings.architecture
    for variant in (None, "flip") if mirrored else (None,):
        if store and (stored := store.read(image.path, variant, with_grid=_wants_grid(image, pipelines[0]))):
            views.append(_View(*stored, variant))
            continue
        try:
            opened = opened or open_upright(image.path, architecture.image_size)
        except UnreadableImageError as error:
            return error
        pixels = to_pixels(opened[0], architecture)
        views.append(_View(pixels[..., ::-1] if variant else pixels, opened[1], variant))
    return views


def _encode(
    batch: Sequence[tuple[ImageInput, list[_View]]], pipeline: Pipeline, store: FeatureStore | None
) -> list[ImageJob]:
    pixels = [view.content for _, views in batch for view in views if isinstance(view.content, np.ndarray)]
    # What is stored must not depend on the batch that first needed it.
    groups = [[each] for each in pixels] if store else [pixels] * bool(pixels)
    fresh = (features for group in groups for features in pipeline.model.encode(np.stack(group)))
    jobs = []
    for image, views in batch:
        encoded = []
        for features, geometry, variant in views:
            if isinstance(features, np.ndarray):
                features = next(fresh)
                if pipeline.model.needs_grid and not image.wants_boxes:
                    features = features._replace(grid=None)
                features = store.write(image.path, variant, features, geometry) if store else features
            encoded.append(EncodedImage(features.to(pipeline.model.backbone.device) if store else features))
        geometry = ImageGeometry(*image.size, geometry.orientation) if image.size else geometry
        jobs.append(ImageJob(geometry, encoded, image.wants_boxes, image.wants_caption))
    return jobs
