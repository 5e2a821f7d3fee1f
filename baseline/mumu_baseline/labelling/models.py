"""Teachers that run on this machine: models of the hub, runs and submissions."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES

from mumu_baseline.building import create_model
from mumu_baseline.checkpoint import Checkpoint, model_path
from mumu_baseline.classes import add_detector_classes, dual_encoder_digest, load_dual_encoder
from mumu_baseline.config import SIGLIP, Config, load_config
from mumu_baseline.data.feature_cache import FeatureCache
from mumu_baseline.data.model_labels import vocabulary_of
from mumu_baseline.devices import distributed_state, fastest_precision, free_memory
from mumu_baseline.evaluation.predicting import Model, open_model
from mumu_baseline.labelling.teacher import Question, Task, Teacher, Wanted
from mumu_baseline.loading import load_checkpoint
from mumu_baseline.runs import PROVENANCE_FILE, digest_of
from mumu_baseline.runtime import settings
from mumu_baseline.runtime.images import UnreadableImageError, load_image
from mumu_baseline.runtime.models import MODELS
from mumu_baseline.runtime.models.chat import ChatModel
from mumu_baseline.runtime.models.features import ImageFeatures
from mumu_baseline.runtime.models.pretrained import ModelError, Pretrained
from mumu_baseline.runtime.postprocessing import FALLBACK_CAPTION, RawOutput, legal_caption
from mumu_baseline.runtime.predictor import ImageInput, Predictor
from mumu_baseline.tag_teacher import TagTeacher
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.files import is_litter
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.predictions import Detection
from mumu_scoring.split import Category, ModelBox, ModelBoxes, ModelCaption, ModelLabels, ModelTags
from mumu_scoring.text_rules import normalize_label, single_line

OWL_VIT = "google/owlvit-base-patch32"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_TEACHERS: dict[Task, str] = {"boxes": OWL_VIT, "tags": SIGLIP, "caption": SMOLVLM}
CAPTION_PROMPT = "Write a short caption for this image."
"""For chat models. Asked to describe it, SmolVLM starts most answers with "In this image, there is"."""
_SENTENCE_END = re.compile(r"(?<=[a-z]{3}[.!?]) (?=[A-Z])")
_OPTIONS = {"boxes": "--boxes", "tags": "--tags", "caption": "--captions"}
_CONFIGS = {"owlvit": "owlvit", "florence2": "zero-shot", "chat": "smolvlm-256m"}
_FAMILY_TASKS = {"owlvit": ("boxes",), "florence2": ("boxes", "caption"), "chat": ("caption",)}
_DECIMALS = 4
_TAG_BATCH, _TAG_DECODED_SIZE, _READING_THREADS = 24, 384, 8


def _round_size() -> int:
    """A stop loses a round at most, and a GPU waits for the first photos of each."""
    return 256 if torch.cuda.is_available() else 24


def _model_boxes(teacher: str, detections: Sequence[Detection], min_score: float) -> ModelBoxes:
    kept = (box for box in detections if box.score >= min_score)
    return ModelBoxes(teacher, [ModelBox(b.label, b.bbox_xyxy, round(b.score, _DECIMALS)) for b in kept])


@dataclass
class PredictorTeacher(Teacher):
    """Any model that MUMU's own code runs."""

    name: str
    digest: str
    load: Callable[[], Predictor]
    min_score: float
    tags: Sequence[str] = ()
    trained_on: Sequence[str] = ()
    _predictor: Predictor | None = None

    def __post_init__(self) -> None:
        self.round_size = _round_size()

    def unload(self) -> None:
        self._predictor = None
        free_memory()

    def answers(self, questions: Sequence[Question]) -> Iterator[tuple[Question, ModelLabels | Exception]]:
        predictor = self._predictor = self._predictor or self.load()
        inputs = [
            ImageInput(Path(q.path), "boxes" in q.tasks, "caption" in q.tasks, q.size) for q in questions
        ]
        for question, output in zip(questions, predictor.run(inputs), strict=True):
            yield question, output if isinstance(output, Exception) else self._labels(predictor, output)

    def _labels(self, predictor: Predictor, output: RawOutput) -> ModelLabels:
        answer, limits = predictor.postprocess(output), predictor.settings.limits
        boxes = _model_boxes(
            self.name, msgspec.convert(answer["detections"], list[Detection]), self.min_score
        )
        confidences: dict[str, float | None] = {}
        for tag in self.tags:  # Shifted, so that the tag's own threshold comes to lie at 0.5.
            probability = output.tag_probabilities[tag]
            threshold = predictor.postprocess.threshold(tag, is_named=False)
            yes, no = probability * (1 - threshold), (1 - probability) * threshold
            confidences[tag] = round(yes / (yes + no + 1e-12), _DECIMALS)
        is_probability = not predictor.options.consensus or predictor.options.beams == 1
        captions = (
            ModelCaption(
                self.name,
                _SENTENCE_END.split(answer["caption"])[0],
                round(math.exp(beam.score), _DECIMALS) if is_probability else None,
            )
            for beam in output.captions
            if legal_caption(beam.text, limits, ended=beam.ended) == answer["caption"]
        )
        return ModelLabels(boxes, ModelTags(self.name, confidences), next(captions, None))


@dataclass
class PackageTeacher(Teacher):
    """Another team's submission, whose code runs in the sandbox. It tells no confidence but its boxes'."""

    name: str
    digest: str
    package: Model
    min_score: float
    tags: Sequence[str] = ()
    round_size: int = 4096  # Each round starts it anew.

    def answers(self, questions: Sequence[Question]) -> Iterator[tuple[Question, ModelLabels | Exception]]:
        images = {str(row): Path(question.path) for row, question in enumerate(questions)}
        with closing(self.package.predict(images)) as results:
            for question, result in zip(questions, results, strict=True):
                if isinstance(result, UnreadableImageError):
                    yield question, result
                    continue
                named = msgspec.to_builtins(result.tags)
                given = {f"{namespace}:{label}" for namespace, labels in named.items() for label in labels}
                text = single_line(result.caption)
                yield (
                    question,
                    ModelLabels(
                        _model_boxes(self.name, result.detections, self.min_score),
                        ModelTags(self.name, {tag: 1.0 if tag in given else None for tag in self.tags}),
                        ModelCaption(self.name, text) if text not in ("", FALLBACK_CAPTION) else None,
                    ),
                )


class ImageTextTeacher(Teacher):
    """A model such as SigLIP, which compares a photo with the names of the tags."""

    def __init__(self, base: Pretrained, wanted: Wanted) -> None:
        self._teacher = TagTeacher(base.name, wanted.tags)
        self.name, self.tags, self.round_size = _public_name(base), self._teacher.tags, _round_size()
        self.digest = digest_of(dual_encoder_digest(base.name), self.tags, self._teacher.texts)

    def unload(self) -> None:
        load_dual_encoder.cache_clear()
        free_memory()

    def answers(self, questions: Sequence[Question]) -> Iterator[tuple[Question, ModelLabels | Exception]]:
        for start in range(0, len(questions), _TAG_BATCH):
            with ThreadPoolExecutor(_READING_THREADS) as pool:
                loaded = list(pool.map(_read, batch := questions[start : start + _TAG_BATCH]))
            images = [image for image in loaded if not isinstance(image, Exception)]
            rows = iter(self._teacher.probabilities(self._teacher.embed(images)) if images else ())
            for question, image in zip(batch, loaded, strict=True):
                if isinstance(image, Exception):
                    yield question, image
                else:
                    values = [round(value, _DECIMALS) for value in next(rows)[self._teacher.columns].tolist()]
                    yield (
                        question,
                        ModelLabels(tags=ModelTags(self.name, dict(zip(self.tags, values, strict=True)))),
                    )


def _read(question: Question) -> Any:
    try:
        return load_image(question.path, _TAG_DECODED_SIZE)[0]
    except UnreadableImageError as error:
        return error


class _ReadOnlyCache(FeatureCache):
    """Features that training has stored are used. A million new ones would fill the disk."""

    def features(self, model: Any, content: Any, *_: Any, **__: Any) -> ImageFeatures:
        is_cached = isinstance(content, ImageFeatures)
        return content.to(model.device) if is_cached else model.encode(content[None])[0]


def _public_name(base: Pretrained) -> str:
    return base.name if base.revision else Path(base.name).name


def _listed(categories: Sequence[Category]) -> list[dict[str, Any]]:
    return [{"name": category.name, "synonyms": category.synonyms} for category in categories]


def _hub_config(base: Pretrained, family: str, wanted: Wanted, finds_boxes: bool) -> Config:
    changes: dict[str, Any] = {"predict": {"precision": fastest_precision(), "tag_cues": "none"}}
    changes["predict"]["describe_for_cues"] = False
    if family == "owlvit":
        changes["heads"] = {"box": {"general_names": not wanted.only}}
    elif family == "chat":
        # Only SmolVLM is known to caption as well at the smaller size of its config.
        size = {} if base.name == SMOLVLM else {"image_size": None}
        changes["model"] = {"tag_statistics": False, **size}
    elif finds_boxes:
        changes["predict"] |= {"categories": _listed(wanted.categories), "only_listed": wanted.only}
    return load_config(_CONFIGS[family], model=base.name, changes=changes)


def _load_from_hub(base: Pretrained, config: Config, wanted: Wanted) -> Predictor:
    model, cache = create_model(config, wanted.rules, base), None
    if model.is_detector:
        listed = msgspec.convert(_listed(wanted.categories), tuple[settings.Category, ...])
        model.settings = msgspec.structs.replace(model.settings, trained_categories=listed)
        head = add_detector_classes(model, config).box_head
        # No name has had training here, so none is to be preferred.
        head.settings = msgspec.structs.replace(head.settings, base_classes=0)
        load_dual_encoder.cache_clear()
        cache = _ReadOnlyCache.of(model, config.predict.precision)
    if isinstance(model, ChatModel):
        model.prompts = model.prompts._replace(caption=CAPTION_PROMPT)
    cache = cache if cache and cache.folder.is_dir() else None
    return Predictor(model.for_inference(distributed_state().device), cache=cache)


def _hub_teacher(name: str, task: Task, tasks: Collection[Task], wanted: Wanted) -> Teacher:
    try:
        base = Pretrained(name).resolve()
    except ModelError as error:
        raise MumuError(
            f"{error}\n{_OPTIONS[task]} takes a model's name on the hub or its folder, a run or a submission."
        ) from error
    if (
        task == "tags"
        and base.config.get("model_type") in MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES
    ):
        return ImageTextTeacher(base, wanted)
    family = next((family for family, model in MODELS.items() if model.supports(base.config)), "")
    if task not in _FAMILY_TASKS.get(family, ()):
        raise MumuError(
            f"{name} cannot be the teacher of {_OPTIONS[task]}. Take one such as {DEFAULT_TEACHERS[task]}."
        )
    config = _hub_config(base, family, wanted, "boxes" in tasks)
    looks_for = (_listed(wanted.categories), wanted.stored_score) if "boxes" in tasks else ()
    digest = digest_of(
        dual_encoder_digest(base.name), config.portable(), looks_for, CAPTION_PROMPT, wanted.rules.limits
    )
    load = partial(_load_from_hub, base, config, wanted)
    return PredictorTeacher(_public_name(base), digest, load, wanted.stored_score)


def checkpoint_tasks(checkpoint: Checkpoint) -> list[Task]:
    stored = checkpoint.settings
    able: dict[Task, object] = {
        "boxes": stored.box_source,
        "tags": stored.thresholds,
        "caption": stored.generates_captions,
    }
    return [task for task, has_learned in able.items() if has_learned]


def checkpoint_teacher(checkpoint: Checkpoint, tasks: Collection[Task], wanted: Wanted) -> Teacher:
    if unlearned := [task for task in tasks if task not in checkpoint_tasks(checkpoint)]:
        raise MumuError(f"{checkpoint.path} never learned what {_OPTIONS[unlearned[0]]} asks of it.")
    stored, changes = checkpoint.settings, {}
    known = vocabulary_of(Category(c.name, c.synonyms) for c in stored.trained_categories).lookup
    new = [category for category in wanted.categories if not known(normalize_label(category.name).split())]
    if new and "boxes" in tasks and not checkpoint.is_onnx:
        changes["categories"] = [*msgspec.to_builtins(stored.predict.categories), *_listed(new)]
    return PredictorTeacher(
        f"{checkpoint.path.resolve().name} ({stored.base_model})",
        digest_of(checkpoint.fingerprint, changes, wanted.tags, wanted.stored_score),
        lambda: load_checkpoint(checkpoint, changes, distributed_state().device).predictor,
        wanted.stored_score,
        [tag for tag in wanted.tags if tag in stored.thresholds],
        checkpoint.provenance.train_digests,
    )


def open_teachers(names: Mapping[Task, str], wanted: Wanted, *, sandbox: bool) -> dict[Task, Teacher]:
    """A model that is named for several tasks sees each photo once."""
    teachers: dict[Task, Teacher] = {}
    for task, name in names.items():
        path, tasks = model_path(Path(name).expanduser()), [other for other in names if names[other] == name]
        is_base_model = (path / "config.json").is_file() and not (path / PROVENANCE_FILE).is_file()
        if not path.exists() or (is_base_model and not (path / "inference.py").is_file()):
            teacher = _hub_teacher(name, task, tasks, wanted)
        elif (model := open_model(path, sandbox=sandbox)).checkpoint:
            teacher = checkpoint_teacher(model.checkpoint, tasks, wanted)
        elif model.is_predictions_file:
            raise MumuError(f"{name} holds predictions and no model. Name the submission that made them.")
        else:
            digest = digest_of(fingerprint(path, skip=is_litter), wanted.tags, wanted.stored_score)
            teacher = PackageTeacher(path.resolve().name, digest, model, wanted.stored_score, wanted.tags)
        teachers[task] = next((same for same in teachers.values() if same.digest == teacher.digest), teacher)
    return teachers
