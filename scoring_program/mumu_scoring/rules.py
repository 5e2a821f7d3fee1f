"""The rules of the challenge as typed values. The numbers live in rules.yaml."""

import math
import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import convert, parse_yaml, read_text, read_yaml

NAMESPACES = ("quality", "scene", "event")

Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e12)]
NotNegative = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


class _Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class _Weights(_Section, frozen=True):
    def __post_init__(self) -> None:
        total = sum(msgspec.structs.astuple(self))
        if not math.isclose(total, 1):
            raise ValueError(f"the weights add up to {total:g}, not to 1")


class Limits(_Section, frozen=True):
    parameters_m: Positive
    peak_memory_gb: Positive
    detections_per_image: Count
    caption_characters: Count
    caption_tokens: Count


class UploadLimits(_Section, frozen=True):
    predictions_gb: Positive
    unpacked_gb: Positive
    expansion_ratio: Positive
    entries: Count
    record_mb: Positive
    nesting: Annotated[int, msgspec.Meta(ge=6, le=200)]
    label_characters: Count


class TaskWeights(_Weights, frozen=True):
    tagging: Share
    detection: Share
    captioning: Share


class CaptionWeights(_Weights, frozen=True):
    cider: Share
    spice: Share
    clipscore: Share


class DetectionRules(_Section, frozen=True):
    novel_weight: Share


class ClipRules(_Section, frozen=True):
    library: Literal["open_clip", "transformers"]
    model: str
    pretrained: str | None
    prefix: str
    scale: Positive


class CaptionRules(_Section, frozen=True):
    weights: CaptionWeights
    clip: ClipRules


class Coefficients(_Section, frozen=True):
    alpha: NotNegative
    beta: NotNegative
    gamma: NotNegative


class EfficiencyRules(_Section, frozen=True):
    preset: str
    alpha: NotNegative | None
    beta: NotNegative | None
    gamma: NotNegative | None
    presets: dict[str, Coefficients]

    def __post_init__(self) -> None:
        if self.preset not in self.presets:
            raise ValueError(f"the preset {self.preset!r} is none of {', '.join(self.presets)}")

    @property
    def coefficients(self) -> Coefficients:
        """The preset's values, with the organizer's own in their place."""
        own = {"alpha": self.alpha, "beta": self.beta, "gamma": self.gamma}
        chosen = {name: value for name, value in own.items() if value is not None}
        return msgspec.structs.replace(self.presets[self.preset], **chosen)


class ReproductionRules(_Section, frozen=True):
    score_points: NotNegative
    score_share: NotNegative
    always_passes_points: NotNegative
    parameters_understated: Share
    gflops_understated: Share
    memory_excess: NotNegative
    agreeing_images: Share
    box_iou: Share


class Prizes(_Section, frozen=True, omit_defaults=True):
    currency: str
    amounts: tuple[NotNegative, ...]
    awards: tuple[str, ...]
    # The first release lacks these. They are stored only if changed, so that its rules keep their hash.
    efficiency_floor: Share = 0.75
    memory_tolerance: Share = 0.02

    def __post_init__(self) -> None:
        # msgspec omits a float only if it is the default itself, and not if it is equal to it.
        for field in msgspec.structs.fields(self):
            if getattr(self, field.name) == field.default:
                msgspec.structs.force_setattr(self, field.name, field.default)


class Rules(_Section, frozen=True):
    limits: Limits
    upload: UploadLimits
    tags: dict[str, tuple[str, ...]]
    weights: TaskWeights
    detection: DetectionRules
    captioning: CaptionRules
    efficiency: EfficiencyRules
    reproduction: ReproductionRules
    prizes: Prizes

    def __post_init__(self) -> None:
        if set(self.tags) != set(NAMESPACES):
            raise ValueError(
                f"tags must have the namespaces {', '.join(NAMESPACES)}, not {', '.join(self.tags)}"
            )
        for namespace, labels in self.tags.items():
            if len(set(labels)) < len(labels):
                raise ValueError(f"tags.{namespace} lists a label twice")

    @property
    def unweighted_metrics(self) -> list[str]:
        """The slow caption metrics that have no part in the final score."""
        weights = {"spice": self.captioning.weights.spice, "clipscore": self.captioning.weights.clipscore}
        return [metric for metric, weight in weights.items() if not weight * self.weights.captioning]

    @property
    def tag_labels(self) -> list[tuple[str, str]]:
        """Every (namespace, label), in the order that tag matrices use."""
        return [(namespace, label) for namespace in NAMESPACES for label in self.tags[namespace]]


def load_rules(path: Path | str | None = None) -> Rules:
    """The default rules, with those of an organizer's YAML or JSON file laid over them."""
    if path is None:
        return rules_with({})
    changes = read_yaml(Path(path))
    if not isinstance(changes, dict | None):
        raise MumuError(f"{path} must hold keys and values, such as `efficiency: {{preset: memory}}`.")
    rules = rules_with(changes or {}, source=path)
    if "amounts" in (changes or {}).get("prizes", {}):
        _check_amounts(rules.prizes.amounts, Path(path))
    return rules


def _check_amounts(amounts: tuple[float, ...], path: Path) -> None:
    """Refuse prizes with thousands separators: YAML reads `[1,500]` as two prizes, and 6.000 as 6."""
    written = parse_yaml(read_text(path), path, as_text=True)["prizes"].get("amounts", ())
    if list(amounts) != sorted(amounts, reverse=True) or any(
        re.search(r"\.\d{3}$", text) for text in written
    ):
        read = ", ".join(f"{amount:g}" for amount in amounts)
        raise MumuError(
            f"{path}: prizes.amounts reads as {read}. List the prizes from the first place down, "
            "with no comma or point as a thousands separator."
        )


def rules_with(changes: dict[str, Any], source: object = "The rules") -> Rules:
    """The default rules with `changes`, a nested dictionary, laid over them."""
    return convert(overlay(_defaults(), changes), Rules, source)


def overlay(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Merge nested dictionaries. Lists and scalars of `changes` replace those of `base`."""
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = overlay(base[key], value) if nested else value
    return merged


@cache
def _defaults() -> dict[str, Any]:
    return read_yaml(Path(__file__).with_name("rules.yaml"))
