"""What a package's model/config.yaml holds."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

SETTINGS_FORMAT = 1
SETTINGS_FILE = "config.yaml"
COUNTED_SIZE = 224
"""The side of the image that GFLOPs are counted on."""

Count = Annotated[int, msgspec.Meta(gt=0)]
Whole = Annotated[int, msgspec.Meta(ge=0)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Weight = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
Precision = Literal["float32", "bfloat16", "float16", "int8"]
Pooling = Literal["attention", "mean"]
BoxSource = Literal["head", "generated", "fused"]


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Category(Section, frozen=True):
    """A category that free text is mapped to."""

    name: str
    synonyms: tuple[str, ...] = ()


class PredictOptions(Section, frozen=True):
    """The `predict` section of a config. docs/participate/baseline.md explains each key."""

    precision: Precision = "float32"
    batch_size: Count = 8
    sequences_per_batch: Count = 64

    tuned_thresholds: bool = True
    consistent_tags: bool = True
    tag_cues: Literal["none", "untrained", "all"] = "untrained"
    describe_for_cues: bool = False

    boxes: Literal["auto", "head", "generated", "fused"] = "auto"
    proposals: Count = 150

    detect: bool = True
    box_tokens: Count = 256
    constrained: bool = True
    stop_probability: Share = 0.5
    confidences: bool = True
    nms_iou: Share = 0.7
    flip: bool = False
    ground_caption: bool = True
    categories: tuple[Category, ...] = ()
    phrases_per_prompt: Count = 8
    map_labels: bool = True

    caption_tokens: Count = 48
    beams: Count = 1
    agreement_weight: Weight = 0.0


class Architecture(Section, frozen=True):
    """Facts about the backbone that its own config.json does not give."""

    family: str
    image_size: Count
    size_step: Count
    """The image encoder accepts sizes that are multiples of this."""
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    resample: int
    feature_width: Count
    tag_width: Count
    tag_pooling: Pooling
    chat_template: tuple[str, str, str] = ("", "", "")
    """The text before the image, between image and prompt, and after the prompt."""
    end_token: str = "</s>"
    smooth_positions: bool = False
    """At another size than its own, interpolate the position embeddings, and do not take the nearest."""
    grid_layers: tuple[str, ...] = ()
    """The layers of the image encoder that make up the grid of features."""
    grid_widths: tuple[int, ...] = ()
    tag_statistics: bool = False

    @property
    def statistics_width(self) -> int:
        """How many statistics of the grid the tag head reads."""
        return 2 * sum(self.grid_widths)


class OutputLimits(Section, frozen=True):
    detections: Count
    label_characters: Count
    caption_tokens: Count
    caption_characters: Count


class Settings(Section, frozen=True, kw_only=True):
    format_version: int = SETTINGS_FORMAT
    base_model: str
    architecture: Architecture
    limits: OutputLimits
    tags: dict[str, tuple[str, ...]]
    thresholds: dict[str, float] = {}
    """By `namespace:label`. The head has not learned the labels that are missing here."""
    contradictions: tuple[tuple[str, str], ...] = ()
    """Pairs of tags that cannot both be true."""
    trained_categories: tuple[Category, ...] = ()
    heads: dict[str, dict[str, Any]] = {}
    """The settings of each head other than the tag head."""
    box_source: BoxSource = "generated"
    """What validation chose."""
    predict: PredictOptions = PredictOptions()

    @property
    def tag_names(self) -> list[str]:
        """`namespace:label` for each output of the tag head."""
        return [f"{namespace}:{label}" for namespace, labels in self.tags.items() for label in labels]


def read_settings(path: Path) -> Settings:
    settings = msgspec.yaml.decode(path.read_bytes(), type=Settings)
    if settings.format_version > SETTINGS_FORMAT:
        raise ValueError(
            f"{path} has format version {settings.format_version}, which is newer than this code."
        )
    return settings
