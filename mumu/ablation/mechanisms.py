"""The mechanisms that `mumu ablate` measures, each as the config with it and the config without."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mumu_baseline.config import Config, changed, parse_changes
from mumu_baseline.runtime.settings import Category
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import did_you_mean
from mumu_scoring.rules import overlay

# With a frozen image encoder the heads do not depend on the language model, which then need not be trained.
NO_LANGUAGE = parse_changes(
    [
        *(f"train.loss_weights.{task}=0" for task in ("detect", "ground", "caption")),
        *(f"predict.{option}=false" for option in ("detect", "ground_caption")),
        "predict.caption_tokens=1",
        "predict.beams=1",
        "predict.tag_cues=none",
        "predict.boxes=auto",
    ]
)
_TAGS_ALONE = overlay(NO_LANGUAGE, parse_changes(["predict={flip: false, categories: []}", "heads.box=null"]))


@dataclass(frozen=True)
class Mechanism:
    name: str
    title: str
    key: str
    on: str
    """The value to try, if the config has the mechanism off."""
    off: str
    given: tuple[str, ...] = ()
    only_tags: bool = False
    only_box_head: bool = False
    generated_boxes: bool = False
    """It only acts on boxes that the language model writes."""

    def is_on(self, config: Config) -> bool:
        return _with(config, parse_changes([f"{self.key}={self.off}"])) != config

    def configs(self, config: Config, novel: Sequence[Category]) -> tuple[Config, Config]:
        """The config with the mechanism, and without."""
        common = parse_changes(self.given)
        if self.only_tags and config.train.freeze_image_encoder:
            common = overlay(common, _TAGS_ALONE)
        on = {} if self.is_on(config) and self.name != "fusion" else parse_changes([f"{self.key}={self.on}"])
        off = parse_changes([f"{self.key}={self.off}"])
        if self.name == "category-list":
            on = {
                "predict": {"categories": [{"name": term.name, "synonyms": term.synonyms} for term in novel]}
            }
        if self.only_box_head and config.train.freeze_image_encoder and not _generates_boxes(config):
            on, off = (changes and overlay(changes, NO_LANGUAGE) for changes in (on, off))
        return _with(config, overlay(common, on)), _with(config, overlay(common, off))


def _with(config: Config, changes: dict[str, Any]) -> Config:
    return changed(config, changes).completed()


def _generates_boxes(config: Config) -> bool:
    weights = config.train.loss_weights
    return not config.heads or bool(weights.detect or weights.ground)


def mechanisms(config: Config) -> list[Mechanism]:
    exact = "float32" if config.predict.precision == "int8" else config.predict.precision
    uncued = "none" if config.predict.tag_cues == "none" else "untrained"
    beams = (f"predict.beams={max(3, config.predict.beams)}",)
    head = [
        Mechanism("head", "The box head", "heads.box", "{}", "null"),
        Mechanism(
            "captions",
            "Learning names from captions",
            "heads.box.caption_weight",
            "1",
            "0",
            only_box_head=True,
        ),
        Mechanism(
            "teacher",
            "Learning names from a teacher",
            "heads.box.teacher_weight",
            "1",
            "0",
            only_box_head=True,
        ),
        Mechanism(
            "vocabulary",
            "The general list of names",
            "heads.box.general_names",
            "true",
            "false",
            only_box_head=True,
        ),
        Mechanism(
            "fusion",
            "Adding generated boxes to the head's",
            "predict.boxes",
            "fused",
            "head",
            generated_boxes=True,
        ),
    ]
    return [
        *head * ("box" in config.heads),
        Mechanism(
            "attention",
            "Attention pooling, against the mean",
            "model.tag_pooling",
            "attention",
            "mean",
            only_tags=True,
        ),
        Mechanism(
            "statistics",
            "Statistics of early layers, for tags",
            "model.tag_statistics",
            "true",
            "false",
            only_tags=True,
        ),
        Mechanism("rare-tags", "Weights for rare tags", "train.rare_tag_power", "0.5", "0", only_tags=True),
        Mechanism(
            "degradations", "Degradations on the fly", "train.degrade_share", "0.3", "0", only_tags=True
        ),
        Mechanism("thresholds", "Tuned thresholds, against 0.5", "predict.tuned_thresholds", "true", "false"),
        Mechanism("cues", "Caption cues for trained tags", "predict.tag_cues", "all", uncued),
        Mechanism(
            "confidences", "Box confidences", "predict.confidences", "true", "false", generated_boxes=True
        ),
        Mechanism(
            "constraints",
            "Constrained decoding",
            "predict.constrained",
            "true",
            "false",
            generated_boxes=True,
        ),
        Mechanism(
            "late-stop", "Stopping late", "predict.stop_probability", "0.9", "0.5", generated_boxes=True
        ),
        Mechanism("nms", "Class-wise NMS", "predict.nms_iou", "0.7", "1", generated_boxes=True),
        Mechanism("flip", "Flip averaging", "predict.flip", "true", "false"),
        Mechanism("detection", "Plain detection", "predict.detect", "true", "false", generated_boxes=True),
        Mechanism(
            "noun-phrases",
            "Grounding the caption's noun phrases",
            "predict.ground_caption",
            "true",
            "false",
            generated_boxes=True,
        ),
        Mechanism("category-list", "A list of the novel names", "predict.categories", "[]", "[]"),
        Mechanism(
            "label-map",
            "Mapping free text to categories",
            "predict.map_labels",
            "true",
            "false",
            generated_boxes=True,
        ),
        Mechanism(
            "grounding-prompts",
            "Training with grounding prompts",
            "train.loss_weights.ground",
            "1",
            "0",
            generated_boxes=True,
        ),
        Mechanism("beams", "Caption beams", "predict.beams", "3", "1"),
        Mechanism(
            "agreement", "Choosing the beam by the detections", "predict.agreement_weight", "0.5", "0", beams
        ),
        Mechanism("int8", f"int8, against {exact}", "predict.precision", "int8", exact),
    ]


def choose_mechanisms(config: Config, names: str) -> list[Mechanism]:
    """`names` is `all`, `none`, or names with commas between them."""
    known = {mechanism.name: mechanism for mechanism in mechanisms(config)}
    if names in ("all", "none"):
        generates = _generates_boxes(config)
        return [each for each in known.values() if names == "all" and (generates or not each.generated_boxes)]
    wanted = [name.strip() for name in names.split(",") if name.strip()]
    if unknown := next((name for name in wanted if name not in known), None):
        choices = ", ".join(known)
        raise MumuError(f'"{unknown}" is no mechanism.{did_you_mean(unknown, known)} There are: {choices}.')
    return [mechanism for name, mechanism in known.items() if name in wanted]
