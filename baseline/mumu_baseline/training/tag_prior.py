"""Fitting the tag head's prior to an image-text teacher, which needs photos and no labels."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mumu_baseline.config import Config
from mumu_baseline.data.feature_cache import FeatureCache
from mumu_baseline.runs import Plan
from mumu_baseline.runtime.images import UnreadableImageError, load_image, to_pixels
from mumu_baseline.runtime.models import UnifiedModel
from mumu_baseline.runtime.models.features import ImageFeatures, mean_and_std
from mumu_baseline.tag_teacher import TagTeacher
from mumu_baseline.training.splits import TrainingData
from mumu_scoring.common.progress import Progress

_PENALTIES = torch.logspace(-2, 2, 17, dtype=torch.float64)


def ridge_regression(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The weight [outputs, inputs] and the bias, at the penalty with the least leave-one-out error."""
    inputs, targets = inputs.double(), targets.double()
    mean, scale = inputs.mean(dim=0), inputs.shape[1] ** 0.5
    standard, centred = (inputs - mean) / scale, targets - targets.mean(dim=0)
    values, vectors = torch.linalg.eigh(standard @ standard.T)
    projected = vectors.T @ centred

    def error(penalty: Tensor) -> float:
        kept = values / (values + penalty)
        leverage = vectors**2 @ kept + 1 / len(inputs)
        residuals = centred - vectors @ (kept[:, None] * projected)
        return float((residuals / (1 - leverage).clamp_min(1e-8)[:, None]).square().sum())

    dual = vectors @ (projected / (values + min(_PENALTIES, key=error))[:, None])
    weight = dual.T @ standard / scale
    return weight.float(), (targets.mean(dim=0) - weight @ mean).float()


def tag_teacher(config: Config, tag_names: Sequence[str]) -> TagTeacher | None:
    """None if the run learns no tags from one."""
    if config.heads.tags is None or not (config.train.tasks.tags and config.train.loss_weights.tags):
        return None
    teacher = TagTeacher(config.heads.tags.teacher, tag_names)
    return teacher if teacher.tags else None


def teaching_photos(data: TrainingData, plan: Plan) -> list[tuple[Path, bool]]:
    """A sample of the training images, no larger than the run's own. With each, whether it needs its grid."""
    assert plan.config.heads.tags is not None
    count = min(plan.config.heads.tags.images, plan.steps * plan.images_per_step)
    rows = np.flatnonzero(
        ~data.index.same_photos(data.validation_rows[: 0 if data.has_validation_split else None])
    )
    rows = np.random.default_rng(0).permutation(rows)[:count]
    records = map(data.index.record, np.sort(rows).tolist())
    return [
        (data.index.split.image_path(r), r.objects is not None or bool(r.captions or r.model_labels))
        for r in records
    ]


@torch.no_grad()
def fit_tag_prior(
    model: UnifiedModel,
    teacher: TagTeacher,
    photos: Sequence[tuple[Path, bool]],
    cache: FeatureCache | None,
    progress: Progress,
) -> None:
    """It corrects the prior that the model has, so what earlier photos taught mostly stays."""
    prior, inputs, embeddings = model.tag_head.prior, [], []
    assert prior is not None
    for path, features in _encoded(model, photos, cache, progress):
        inputs.append(prior.inputs(features).float().cpu())
        embeddings.append(teacher.embed_file(path))
    prior.rivals.copy_(teacher.rivals)
    if not inputs:
        return
    with torch.autocast("cpu", enabled=False):
        stacked, wanted = torch.cat(inputs), teacher.similarities(torch.stack(embeddings))
        if not prior.weight.any():
            mean, std = mean_and_std(stacked)
            prior.mean.copy_(mean)
            prior.std.copy_(std)
            stacked = (stacked - mean) / std
        # Only the differences between texts count.
        missing = (
            wanted - wanted.mean(dim=1, keepdim=True) - stacked @ prior.weight.cpu().T - prior.bias.cpu()
        )
        weight, bias = ridge_regression(stacked, missing)
    prior.weight += weight.to(model.device)
    prior.bias += bias.to(model.device)


def _encoded(
    model: UnifiedModel, photos: Sequence[tuple[Path, bool]], cache: FeatureCache | None, progress: Progress
) -> Iterator[tuple[Path, ImageFeatures]]:
    architecture = model.settings.architecture
    for done, (path, needs_grid) in enumerate(photos, start=1):
        progress("Learning the tags from the teacher", done, len(photos))
        if cache and (cached := cache.read(path, None, False)):
            yield path, cached[0].to(model.device)
            continue
        try:
            image, geometry = load_image(path, architecture.image_size)
        except UnreadableImageError:
            continue  # Training names it.
        pixels = to_pixels(image, architecture)
        if cache:
            yield path, cache.features(model, pixels, path, None, geometry, needs_grid)
        else:
            yield path, model.encode(pixels[None])[0]
