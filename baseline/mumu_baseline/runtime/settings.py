"""What a checkpoint's config.yaml holds."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

SETTINGS_FORMAT = 2
SETTINGS_FILE = "config.yaml"
GRAPHS_FILE = "graphs.json"
"""Marks a checkpoint of ONNX graphs, and describes them."""
GFLOPS_IMAGE_SIZE = 224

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
    name: str
    synonyms: tuple[str, ...] = ()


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
    """The `model` section of a config. docs/reference/config.md explains each key."""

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


class PredictOptions(Section, frozen=True):
    """The `predict` section of a config."""

    precision: Precision = "float32"
    batch_size: Count = 8
    sequences_per_batch: Count = 64
    tuned_thresholds: bool = True
    consistent_tags: bool = True
    tag_cues: Literal["none", "untrained", "all"] = "untrained"
    describe_for_cues: bool = False
    boxes: Literal["auto", "head", "generated", "fused"] = "auto"
    proposals: Count = 150
    head_nms_iou: Share = 0.5
    detect: bool = True
    box_tokens: Count = 256
    constrained: bool = True
    stop_probability: Share = 0.5
    confidences: bool = True
    nms_iou: Share = 0.7
    flip: bool = False
    ground_caption: bool = True
    categories: tuple[Category, ...] = ()
    only_listed: bool = False
    phrases_per_prompt: Count = 8
    map_labels: bool = True
    caption_tokens: Count = 48
    no_repeat_ngram: Annotated[int, msgspec.Meta(ge=2, le=16)] = 5
    beams: Count = 1
    consensus: bool = False
    agreement_weight: Weight = 0.0

    def __post_init__(self) -> None:
        if self.only_listed and not self.categories:
            raise ValueError("only_listed needs categories")


class Architecture(Section, frozen=True):
    """Facts about the network that its own config.json does not give."""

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
    bgr: bool = False
    pads: bool = False
    """It takes an image padded to a square, at the bottom or the right, and not squeezed into one."""
    chat_template: tuple[str, str, str] = ("", "", "")
    """The text before the image, between image and prompt, and after the prompt."""
    end_token: str = "</s>"
    smooth_positions: bool = False
    """At another size than its own, interpolate the position embeddings, and do not take the nearest."""
    grid_layers: tuple[str, ...] = ()
    """The layers of the image encoder whose outputs make up the feature grid."""
    grid_widths: tuple[int, ...] = ()
    tag_statistics: bool = False

    @property
    def gflops_size(self) -> int:
        """224, or the next larger size that the encoder can take."""
        return math.ceil(GFLOPS_IMAGE_SIZE / self.size_step) * self.size_step


class BoxHeadSettings(Section, frozen=True):
    width: Count
    embedding_width: Count
    dropout: Share
    text_width: Count
    classes: tuple[str, ...]
    base_classes: int
    """The first classes are those that had training boxes."""
    listed_classes: int = 0
    """The last classes are those that the user listed."""
    only_classes: tuple[int, ...] = ()
    """If there are any, only these rows of `classes` get boxes."""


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
    """By `namespace:label`. The tag head has not learned the tags that are missing here."""
    labelled_tags: tuple[str, ...] | None = None
    """Those that training had labels for, real or synthetic. None if all that have a threshold had."""
    teacher_tags: tuple[str, ...] = ()
    """Those that started from an image-text teacher."""
    teacher_texts: Whole = 0
    """The number of texts that the teacher compared: these tags' names, and some backgrounds."""
    contradictions: tuple[tuple[str, str], ...] = ()
    """Pairs of tags that cannot both be true."""
    trained_categories: tuple[Category, ...] = ()
    box_head: BoxHeadSettings | None = None
    generates_boxes: bool = True
    generates_captions: bool = True
    """False if the language model learned that task neither in pretraining nor in fine-tuning."""
    validated_box_source: BoxSource | None = None
    predict: PredictOptions = PredictOptions()

    @property
    def tag_names(self) -> list[str]:
        """`namespace:label` for each output of the tag head."""
        return [f"{namespace}:{label}" for namespace, labels in self.tags.items() for label in labels]

    @property
    def tags_with_labels(self) -> tuple[str, ...]:
        return tuple(self.thresholds) if self.labelled_tags is None else self.labelled_tags

    @property
    def tag_coverage(self) -> str:
        labelled, total = set(self.tags_with_labels), len(self.tag_names)
        taught = len(set(self.teacher_tags) - labelled)
        rest = {
            "learned from the image-text teacher alone": taught,
            "untrained": total - len(labelled) - taught,
        }
        others = "".join(f"; {count} {kind}" for kind, count in rest.items() if count)
        return f"{len(labelled)} of the {total} tags had labels in training{others}."

    @property
    def box_sources(self) -> list[BoxSource]:
        """Those that the model has, the fastest first."""
        if self.box_head is None:
            return ["generated"] if self.generates_boxes else []
        return ["head", "generated", "fused"] if self.generates_boxes else ["head"]

    @property
    def box_source(self) -> BoxSource | None:
        """The one that predictions use. None if the model never learned to detect."""
        if self.predict.boxes != "auto":
            return self.predict.boxes
        return self.validated_box_source or next(iter(self.box_sources), None)


def read_settings(path: Path) -> Settings:
    settings = msgspec.yaml.decode(path.read_bytes(), type=Settings)
    if settings.format_version != SETTINGS_FORMAT:
        raise ValueError(f"{path} has format version {settings.format_version}, not {SETTINGS_FORMAT}.")
    return settings
