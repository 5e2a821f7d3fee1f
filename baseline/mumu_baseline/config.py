"""A run's config. docs/participate/baseline.md explains each key."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from mumu_baseline.runtime.settings import (
    Count,
    Pooling,
    PredictOptions,
    Section,
    Share,
    Weight,
    Whole,
)
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.project_files import project_file
from mumu_scoring.common.textfiles import convert, did_you_mean, parse_yaml, read_yaml
from mumu_scoring.rules import overlay

logger = logging.getLogger(__name__)

DEFAULT_CONFIG = "florence2-base"
TINY_CONFIG = "florence2-tiny"

Rate = Annotated[float, msgspec.Meta(gt=0, le=1)]
S = TypeVar("S", bound=Section)


class Scratch(Section, frozen=True):
    """A Florence-2 with random weights. `vision` and `text` hold arguments of transformers' configs."""

    vocabulary: Annotated[int, msgspec.Meta(ge=300)]
    vision: dict[str, Any]
    text: dict[str, Any]


class DecoderConfig(Section, frozen=True):
    """The caption decoder that a plain image encoder gets."""

    vocabulary: Annotated[int, msgspec.Meta(ge=300)] = 3000
    width: Annotated[int, msgspec.Meta(gt=0, multiple_of=32)] = 256
    layers: Count = 3


class ModelConfig(Section, frozen=True):
    name: str | None = None
    revision: str | None = None
    scratch: Scratch | None = None
    image_size: Count | None = None
    smooth_positions: bool = False
    location_bins: Annotated[int, msgspec.Meta(ge=8, le=1000)] = 100
    tag_width: Annotated[int, msgspec.Meta(gt=0, multiple_of=8)] = 256
    tag_pooling: Pooling = "attention"
    tag_statistics: bool = False
    decoder: DecoderConfig = DecoderConfig()

    def __post_init__(self) -> None:
        if (self.name is None) == (self.scratch is None):
            raise ValueError("give either name or scratch")
        if self.scratch is not None and self.image_size is None:
            raise ValueError("scratch needs an image_size")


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
    pseudo_box_score: Share = 0.3

    validation_images: Whole = 1000
    validate_every: Count = 2000
    checkpoint_every: Count = 200

    def __post_init__(self) -> None:
        if self.cache_features and not self.freeze_image_encoder:
            raise ValueError(
                "cache_features needs freeze_image_encoder: the features would change as it learns"
            )


class Config(Section, frozen=True, kw_only=True):
    name: str = "run"
    model: ModelConfig
    heads: dict[str, dict[str, Any] | None] = msgspec.field(default_factory=dict)
    """Each head checks its own keys. None turns it off."""
    train: TrainConfig = TrainConfig()
    predict: PredictOptions = PredictOptions()

    def head(self, name: str) -> Any:
        from mumu_baseline.tasks.base import head_task

        return convert(self.heads[name], head_task(name).Config, f"The config's heads.{name}")

    def completed(self) -> "Config":
        """With each head's defaults written out, so that a run does not change when they do."""
        heads = {
            name: msgspec.to_builtins(self.head(name))
            for name, keys in self.heads.items()
            if keys is not None
        }
        return msgspec.structs.replace(self, heads=heads)


def config_names() -> list[str]:
    return sorted(path.stem for path in project_file("baseline/configs").glob("*.yaml"))


def _config_file(name: str, beside: Path) -> Path:
    if name in config_names():
        return project_file("baseline/configs") / f"{name}.yaml"
    if (beside / name).is_file():
        return beside / name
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
            own = {key: value for key, value in values["train"].items() if key not in ("steps", "epochs")}
            values["train"] = own | {lengths[-1]: train[lengths[-1]]}
    return values


def flattened(values: Any, prefix: str = "") -> dict[str, Any]:
    """Nested keys as --set writes them."""
    found: dict[str, Any] = {}
    for key, value in msgspec.json.decode(msgspec.json.encode(values)).items():
        found |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found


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
    return convert(layered(values, changes or {}), Config, f"The config {name_or_file}").completed()


def changed(section: S, changes: dict[str, Any], source: str = "The changed config") -> S:
    return convert(layered(msgspec.to_builtins(section), changes), type(section), source)


def changed_options(options: PredictOptions, changes: dict[str, Any]) -> PredictOptions:
    return changed(options, changes, "The predict options")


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
