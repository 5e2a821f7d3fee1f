"""The model before the first step: a base model or an earlier checkpoint, with heads that fit the data."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import torch
from torch import Tensor

from mumu_baseline.building import (
    adapted_modules,
    create_model,
    load_from_folder,
    model_errors,
    rule_settings,
)
from mumu_baseline.checkpoint import Checkpoint
from mumu_baseline.classes import add_detector_classes, find_dual_encoder, plan_box_head, text_encoder_of
from mumu_baseline.config import Config, TrainConfig, flattened
from mumu_baseline.data.batches import TrainingDataset, collate
from mumu_baseline.data.feature_cache import FeatureCache
from mumu_baseline.data.index import digests_with_origins
from mumu_baseline.data.sampler import SampleKey
from mumu_baseline.devices import distributed_state
from mumu_baseline.loading import check_box_source, check_image_size
from mumu_baseline.runs import Plan, Provenance, Stage
from mumu_baseline.runtime.models import EncoderModel, UnifiedModel
from mumu_baseline.runtime.models.features import concatenate
from mumu_baseline.runtime.models.pretrained import Pretrained
from mumu_baseline.training.criterion import model_input
from mumu_baseline.training.decoder_start import start_from_text_embeddings
from mumu_baseline.training.optimizer import training_precision
from mumu_baseline.training.splits import TrainingData
from mumu_baseline.training.tag_prior import fit_tag_prior, tag_teacher, teaching_photos
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress
from mumu_scoring.rules import Rules

logger = logging.getLogger(__name__)

_CALIBRATION_IMAGES = 64
# The box head's weights depend on these.
_FIXED_BOX_KEYS = ("heads.box.width", "heads.box.embedding_width", "heads.box.text_encoder")
_TAG_ROWS = ("classify.1.weight", "classify.1.bias", "classify_statistics.weight")


def initial_model(
    plan: Plan,
    rules: Rules,
    data: TrainingData | None,
    base: Pretrained | None,
    init: Checkpoint | None,
    progress: Progress,
) -> UnifiedModel:
    config = plan.config
    if init is None:
        earlier = create_model(config, rules, base, data.tokenizer_texts() if data else ())
    else:
        earlier = _load_earlier(init, plan)
    if data is None or not plan.steps:
        check_box_source(add_detector_classes(earlier, config).settings, "this model")
        # The split's categories still give the model's free text their names.
        categories = data.categories if data else ()
        earlier.settings = msgspec.structs.replace(earlier.settings, trained_categories=categories)
        return earlier

    before, weights, box = earlier.settings, config.train.loss_weights, config.heads.box
    categories = data.categories if data.teaches("detect") else before.trained_categories or data.categories
    head, embeddings = None, None
    if earlier.is_detector or (box and (data.teaches("detect") or before.box_head)):
        if box and box.distills and not earlier.is_detector:
            find_dual_encoder(box.teacher)
        head, embeddings = plan_box_head(config, earlier, categories, data.held_out_categories, progress)
    learns_boxes = data.teaches("detect") and bool(earlier.tokens.bins and (weights.detect or weights.ground))
    tag_names = [":".join(tag) for tag in rules.tag_labels]
    teacher, labelled = tag_teacher(config, tag_names), {*before.tags_with_labels, *data.learned_tags}
    kept_prior = before.teacher_tags if set(before.teacher_tags) <= set(tag_names) else ()
    settings = msgspec.structs.replace(
        before,
        thresholds={tag: value for tag, value in before.thresholds.items() if tag in tag_names},
        trained_categories=categories,
        box_head=head,
        generates_boxes=before.generates_boxes or learns_boxes,
        generates_captions=before.generates_captions or (data.teaches("caption") and bool(weights.caption)),
        labelled_tags=tuple(tag for tag in tag_names if tag in labelled),
        teacher_tags=tuple(teacher.tags) if teacher else kept_prior,
        teacher_texts=len(teacher.texts) if teacher else before.teacher_texts * bool(kept_prior),
        validated_box_source=None,
        predict=config.predict,
        **rule_settings(rules),
    )
    if teacher:
        settings = msgspec.structs.replace(
            settings, contradictions=settings.contradictions + teacher.contradictions
        )
    check_box_source(settings, "this model")
    torch.manual_seed(config.train.seed)
    with model_errors(settings.base_model):
        model = type(earlier)(earlier.network, earlier.processor, settings).eval()
    if init is not None:
        _copy_tag_head(earlier, model)
    if model.box_head and embeddings is not None:
        _set_classes(model, earlier, embeddings)
    starts_captions = settings.generates_captions and not before.generates_captions
    starts_captions &= isinstance(model, EncoderModel)
    # Without a box head, a run must not need a text encoder.
    if starts_captions and (box or model.is_detector):
        start_from_text_embeddings(model, text_encoder_of(config, model), progress)
    _calibrate(
        model,
        data,
        tag_head=init is None,
        captions=starts_captions,
        box_head=bool(head and not before.box_head and not model.is_detector),
    )
    if teacher:
        with _on_device(model, config.train) as cache:
            fit_tag_prior(model, teacher, teaching_photos(data, plan), cache, progress)
    _warn_if_nothing_is_adapted(model, config.train)
    return model


def _load_earlier(init: Checkpoint, plan: Plan) -> UnifiedModel:
    """Refuse a config in which something that `init` learned would have no place."""
    config = plan.config
    if not plan.steps:
        raise MumuError(f"--init needs steps to train. To use {init.path} as it is, pack it.")
    if init.is_onnx:
        raise MumuError(f"{init.path} is an ONNX export, which cannot be trained. Name its run.")
    ours, theirs = flattened(config.portable()), flattened((init.config or config).portable())
    fixed = [key for key in ours | theirs if key.startswith("model.") and key != "model.image_size"]
    if config.heads.box and init.settings.box_head:
        fixed += _FIXED_BOX_KEYS
    elif init.settings.box_head:
        logger.warning("The config has no box head, so that of %s is dropped.", init.path)
    if different := [key for key in fixed if ours.get(key) != theirs.get(key)]:
        raise MumuError(
            f"The weights of {init.path} do not fit a config with another {', '.join(different[:6])}. "
            "Leave that as it was, or leave out --init."
        )
    logger.info("Starting from the weights of %s.", init.path)
    size = config.model.image_size or init.settings.architecture.image_size
    architecture = msgspec.structs.replace(init.settings.architecture, image_size=size)
    settings = msgspec.structs.replace(init.settings, architecture=architecture)
    check_image_size(model := load_from_folder(init.folder, settings, init.path), size)
    return model


@torch.no_grad()
def _set_classes(model: UnifiedModel, earlier: UnifiedModel, embeddings: Tensor) -> None:
    head = model.box_head
    assert head is not None
    if earlier.box_head:
        head.load_state_dict(earlier.box_head.state_dict() | {"class_embeddings": embeddings})
    elif len(embeddings) > 1 and not model.is_detector:
        head.text_mean.copy_(embeddings.mean(dim=0))
    head.class_embeddings.copy_(head.class_rows(embeddings))


def _copy_tag_head(earlier: UnifiedModel, model: UnifiedModel) -> None:
    """Under other rules, each tag that both have keeps its row."""
    ours, theirs = model.settings.tag_names, earlier.settings.tag_names
    shared = [tag for tag in ours if tag in theirs]
    state, fresh = earlier.tag_head.state_dict(), model.tag_head.state_dict()
    if model.settings.teacher_tags != earlier.settings.teacher_tags:
        state = fresh | {name: value for name, value in state.items() if not name.startswith("prior.")}
    for name in state.keys() & set(_TAG_ROWS):
        fresh[name][list(map(ours.index, shared))] = state[name][list(map(theirs.index, shared))]
        state[name] = fresh[name].clone()
    model.tag_head.load_state_dict(state)


@contextmanager
def _on_device(model: UnifiedModel, train: TrainConfig) -> Iterator[FeatureCache | None]:
    """The model runs in this block as it will in training."""
    device, precision = distributed_state().device, training_precision(train)
    cache = FeatureCache.of(model, precision) if train.uses_feature_cache else None
    model.to(device)
    with torch.autocast(device.type, getattr(torch, precision), enabled=precision != "float32"):
        yield cache
    model.cpu()


@torch.no_grad()
def _calibrate(
    model: UnifiedModel, data: TrainingData, *, tag_head: bool, box_head: bool, captions: bool
) -> None:
    """Fit the new heads' input statistics to a few training images."""
    if not (box_head or captions or (tag_head and model.settings.architecture.tag_statistics)):
        return
    task = "caption" if captions and not box_head else "detect"
    pools = [pool for pool in data.pools if pool.task == task] or data.pools
    stride = math.ceil(sum(len(pool.rows) for pool in pools) / _CALIBRATION_IMAGES)
    keys = [SampleKey(row, pool.task, (0, 0, row)) for pool in pools for row in pool.rows[::stride].tolist()]
    images: list[Any] = []
    with _on_device(model, data.reader.train) as cache:
        dataset = TrainingDataset(data.reader, model, cache)
        for key in keys:
            inputs = model_input(model, collate([dataset[key]]), cache)
            images += model.encode(inputs) if cache is None else inputs
    images = [image.to(model.device) for image in images]
    features = concatenate(images, with_grid=box_head)
    if tag_head:
        model.tag_head.calibrate(features)
    if captions and isinstance(model, EncoderModel):
        model.calibrate_captions(images)
    if box_head and model.box_head and features.grid is not None:
        model.box_head.calibrate(features.grid.float())


def _warn_if_nothing_is_adapted(model: UnifiedModel, train: TrainConfig) -> None:
    keys = [
        f"train.{key}"
        for key in ("learning_rate", "lora")
        if getattr(train, key) != getattr(TrainConfig(), key)
    ]
    if keys and not adapted_modules(model, train):
        logger.warning(
            "%s will have no effect, because train.freeze_image_encoder fixes all pretrained weights. "
            "The rest learns at train.head_learning_rate.",
            ", ".join(keys),
        )


def provenance(
    plan: Plan,
    model: UnifiedModel,
    data: TrainingData | None,
    init: Checkpoint | None,
) -> Provenance:
    config: Config = plan.config
    earlier = init.provenance if init else Provenance(rules={})
    if data is None or not plan.steps:
        return Provenance(config=config.portable(), rules=plan.rules)
    labelling = data.index.split.info.labelling
    trained_on = sorted(digest for part in data.index.parts for digest in digests_with_origins(part))
    stage = Stage(
        steps=plan.steps,
        images_per_step=plan.images_per_step,
        lora_rank=config.train.lora.rank if adapted_modules(model, config.train) else 0,
        generated_data=data.index.split.info.generated,
        teacher=", ".join(labelling.teachers) if labelling and config.train.model_label_weight else None,
    )
    validation = (data.validation.digest,) if data.has_validation_split else ()
    return Provenance(
        config=config.portable(),
        rules=plan.rules,
        stages=(*earlier.stages, stage),
        train_digests=(*earlier.train_digests, *trained_on),
        validation_digests=(*earlier.validation_digests, *validation),
        description=earlier.description,
    )
