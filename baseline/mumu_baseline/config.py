"""A run's config. docs/reference/config.md explains each key."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from mumu_baseline.runtime.settings import Count, ModelConfig, PredictOptions, Section, Share, Weight, Whole
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.project_files import project_file
from mumu_scoring.common.textfiles import convert, did_you_mean, parse_yaml, read_yaml
from mumu_scoring.rules import overlay

logger = logging.getLogger(__name__)

DEFAULT_CONFIG = "florence2-base"
TINY_CONFIG = "florence2-tiny"
SIGLIP = "google/siglip-base-patch16-224"
SPELLING = "spelling"
"""A text encoder that needs no download. It only knows that classes which share words are alike."""

Rate = Annotated[float, msgspec.Meta(gt=0, le=1)]
S = TypeVar("S", bound=Section)


class BoxConfig(Section, frozen=True):
    width: Count = 128
    embedding_width: Count = 512
    dropout: Share = 0.1
    text_encoder: str = SIGLIP
    general_names: bool = True
    teacher: str = SIGLIP
    teacher_weight: Weight = 1.0
    teacher_crops: Whole = 4
    teacher_crop_size: Count = 160
    teacher_start: Share = 0.3

    @property
    def distills(self) -> bool:
        return bool(self.teacher_weight and self.teacher_crops)


class TagConfig(Section, frozen=True):
    teacher: str = SIGLIP
    images: Annotated[int, msgspec.Meta(gt=0, le=20_000)] = 2500


class Heads(Section, frozen=True):
    box: BoxConfig | None = None
    tags: TagConfig | None = None


class LoraConfig(Section, frozen=True):
    rank: Whole = 16
    alpha: Weight = 32
    dropout: Share = 0.0
    targets: tuple[str, ...] = ()


class TaskShares(Section, frozen=True):
    tags: Weight = 0.3
    detect: Weight = 0.4
    caption: Weight = 0.3


class LossWeights(Section, frozen=True):
    tags: Weight = 1.0
    detect: Weight = 1.0
    ground: Weight = 1.0
    caption: Weight = 1.0


class TrainConfig(Section, frozen=True):
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    steps: Whole | None = None
    epochs: Weight = 1.0
    batch_size: Count = 8
    accumulation: Count = 1
    learning_rate: Rate = 1e-4
    head_learning_rate: Rate = 1e-3
    layer_decay: Rate = 1.0
    ema_decay: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0
    warmup: Share = 0.05
    weight_decay: Share = 0.01
    clip_norm: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    checkpoint_activations: bool = False
    lora: LoraConfig = LoraConfig()
    freeze_image_encoder: bool = True
    cache_features: bool = False
    cached_degradations: Count = 2
    workers: Whole | None = None

    tasks: TaskShares = TaskShares()
    sources: dict[str, Weight] = msgspec.field(default_factory=dict)
    loss_weights: LossWeights = LossWeights()
    degrade_share: Share = 0.3
    flip: bool = True
    smallest_crop: Rate = 1.0
    rare_tag_power: Share = 0.5
    language_every: Count = 1
    captions_per_image: Count = 1
    max_boxes: Count = 40
    location_spread: Share = 0.0
    label_smoothing: Share = 0.0
    model_label_weight: Share = 1.0
    silence_weight: Share = 0.3
    pseudo_box_score: Share = 0.3

    validation_images: Whole = 1000
    held_out_categories: Annotated[float, msgspec.Meta(ge=0, le=0.5)] = 0.0
    validate_every: Count = 2000
    checkpoint_every: Count = 200

    @property
    def uses_feature_cache(self) -> bool:
        """The features of an encoder that learns change at every step."""
        return self.cache_features and self.freeze_image_encoder


class Config(Section, frozen=True, kw_only=True):
    name: str = "run"
    model: ModelConfig
    heads: Heads = Heads()
    train: TrainConfig = TrainConfig()
    predict: PredictOptions = PredictOptions()

    def portable(self) -> dict[str, Any]:
        """Its values without local paths, and without the length that does not count."""

        def without_paths(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: without_paths(inner) for key, inner in value.items()}
            is_path = isinstance(value, str) and (Path(value).is_absolute() or value.startswith((".", "~")))
            return Path(value).name if is_path else value

        values = without_paths(as_json(self))
        del values["train"]["steps" if self.train.steps is None else "epochs"]
        return values


def as_json(value: Any) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value))


def config_names() -> list[str]:
    return sorted(path.stem for path in project_file("baseline/configs").glob("*.yaml"))


def _config_file(name: str, folder: Path) -> Path:
    if name in config_names():
        return project_file("baseline/configs") / f"{name}.yaml"
    if (folder / name).is_file():
        return folder / name
    choices = ", ".join(config_names())
    raise MumuError(f'"{name}" is neither a file nor one of {choices}.{did_you_mean(name, config_names())}')


def layered(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Lay `changes` over `base`. Of train.steps and train.epochs, the later one says how long to train."""
    values, train = overlay(base, changes), changes.get("train")
    if isinstance(train, dict):
        lengths = [key for key in train if key in ("steps", "epochs") and train[key] is not None]
        if len(lengths) == 2:
            logger.warning("train.%s is ignored, because train.%s comes after it.", *lengths)
        if lengths:
            others = {key: value for key, value in values["train"].items() if key not in ("steps", "epochs")}
            values["train"] = others | {lengths[-1]: train[lengths[-1]]}
    return values


def flattened(values: Any, prefix: str = "") -> dict[str, Any]:
    """Nested keys as --set writes them."""
    flat: dict[str, Any] = {}
    for key, value in as_json(values).items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _read_layers(path: Path, seen: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path.resolve() in seen:
        raise MumuError(f"{path} extends itself.")
    values = read_yaml(path)
    if not isinstance(values, dict):
        raise MumuError(f"{path} must hold keys and values, such as `extends: {DEFAULT_CONFIG}`.")
    parent = values.pop("extends", None)
    if parent is None:
        return layered({}, values)
    return layered(_read_layers(_config_file(str(parent), path.parent), (*seen, path.resolve())), values)


def load_config(
    name_or_file: str | Path = DEFAULT_CONFIG,
    *,
    model: str | None = None,
    changes: dict[str, Any] | None = None,
) -> Config:
    """Read a named config or a YAML file. `model` and the nested `changes` are laid over it."""
    path = _config_file(str(name_or_file), Path())
    values = {"name": path.stem} | _read_layers(path)
    if model is not None:
        if flattened(changes or {}).get("model.name", model) != model:
            raise MumuError("--model and --set model.name name two models. Leave one out.")
        values = overlay(values, {"model": {"name": model, "revision": None, "scratch": None}})
    return convert(layered(values, changes or {}), Config, f"The config {name_or_file}")


def changed(section: S, changes: dict[str, Any], source: str = "The changed config") -> S:
    return convert(layered(msgspec.to_builtins(section), changes), type(section), source)


def parse_changes(assignments: Iterable[str]) -> dict[str, Any]:
    """Turn texts such as `train.lora.rank=8` into nested keys and values."""
    changes: dict[str, Any] = {}
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        if not equals:
            raise MumuError(f'"{assignment}" is not KEY=VALUE, such as train.steps=100.')
        value = parse_yaml(text, f"The value of {path.strip()}")
        for key in reversed(path.strip().split(".")):
            value = {key: value}
        changes = layered(changes, value)
    return changes


_GENERATED_BOX_KEYS = (
    "detect box_tokens constrained stop_probability confidences nms_iou ground_caption map_labels"
)
# While the first key has this value, the keys of that section are ignored.
_IGNORED_KEYS: tuple[tuple[str, Any, str, str], ...] = (
    ("train.cache_features", True, "train", "smallest_crop"),
    ("train.cache_features", False, "train", "cached_degradations"),
    ("train.freeze_image_encoder", True, "train", "layer_decay"),
    ("train.degrade_share", 0, "train", "cached_degradations"),
    ("train.lora.rank", 0, "train.lora", "alpha dropout targets"),
    ("train.tasks.tags", 0, "train", "degrade_share"),
    ("train.tasks.detect", 0, "train", "smallest_crop max_boxes loss_weights.detect loss_weights.ground"),
    ("train.tasks.caption", 0, "train", "captions_per_image loss_weights.caption"),
    ("train.model_label_weight", 0, "train", "silence_weight pseudo_box_score"),
    ("train.loss_weights.tags", 0, "train", "rare_tag_power"),
    ("train.loss_weights.caption", 0, "train", "captions_per_image"),
    ("heads.box.teacher_crops", 0, "heads.box", "teacher teacher_weight teacher_crop_size teacher_start"),
    ("heads.box.teacher_weight", 0, "heads.box", "teacher teacher_crops teacher_crop_size teacher_start"),
    ("predict.beams", 1, "predict", "agreement_weight consensus"),
    ("predict.tag_cues", "none", "predict", "describe_for_cues"),
    ("predict.constrained", False, "predict", "stop_probability"),
    ("predict.boxes", "head", "predict", _GENERATED_BOX_KEYS),
    ("predict.boxes", "generated", "predict", "proposals head_nms_iou"),
)


def ignored_keys(values: dict[str, Any], before: dict[str, Any]) -> Iterator[str]:
    """A warning for each set key that another makes idle. Set means unlike `before`, and not 0."""
    unreported = {
        key for key, value in values.items() if value != before.get(key) and (value or value is False)
    }
    for cause, value, section, names in _IGNORED_KEYS:
        idle = [key for name in names.split() if (key := f"{section}.{name}") in unreported]
        if idle and values.get(cause) == value:
            unreported -= set(idle)
            yield f"{', '.join(idle)} will have no effect, because {cause} is {str(value).lower()}."


def warn_about_ignored_keys(config: Config) -> None:
    values = flattened(config)
    defaults = flattened({"train": TrainConfig(), "predict": PredictOptions(), "heads": Heads(BoxConfig())})
    if config.train.cache_features and not config.train.uses_feature_cache:
        logger.info("The feature cache is off, because the image encoder learns.")
        del values["train.cache_features"]
    for warning in ignored_keys(values, defaults):
        logger.warning("%s", warning)
