"""The mechanisms that `mumu ablate` measures, each as the config with it and the config without."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from mumu_baseline.config import Config, changed, parse_changes
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.textfiles import did_you_mean
from mumu_scoring.split import Category

# With a frozen image encoder the heads do not depend on the language model, which then need not be trained.
_NO_LANGUAGE = (
    "train.loss_weights={detect: 0, ground: 0, caption: 0}",
    "predict={caption_tokens: 1, beams: 1, tag_cues: none, boxes: auto}",
)
_TAGS_ALONE = (
    *_NO_LANGUAGE,
    "heads.box=null",
    "predict={detect: false, ground_caption: false, categories: []}",
)
_DETECTION_SCORES = ("detection", "map_base", "map_novel")
_CAPTION_SCORES = ("captioning", "cider", "spice", "clipscore")


class Mechanism(NamedTuple):
    name: str
    title: str
    part: Literal["tags", "head", "generated", "boxes", "all"]
    """What it acts on: `head` and `generated` are the two sources of boxes."""
    key: str
    on: str = "true"
    """The value to try, if the config has the mechanism off."""
    off: str = "false"
    given: tuple[str, ...] = ()

    @property
    def scores(self) -> tuple[str, ...]:
        if self.part == "all":
            return "tagging", *_DETECTION_SCORES, *_CAPTION_SCORES
        return ("tagging",) if self.part == "tags" else _DETECTION_SCORES

    def is_on(self, config: Config) -> bool:
        if self.key == "predict.boxes":  # Its other values are not all "on".
            return config.predict.boxes == self.on
        return _with(config, f"{self.key}={self.off}") != config

    def configs(self, config: Config, novel: Sequence[Category]) -> tuple[Config, Config]:
        """The config with the mechanism, and without."""
        config = _with(config, *self.given)
        is_frozen_training = config.train.freeze_image_encoder and not self.key.startswith("predict.")
        if is_frozen_training and self.part == "tags":
            config = _with(config, *_TAGS_ALONE)
        without = _with(config, f"{self.key}={self.off}")
        if self.key == "predict.categories":
            categories = [{"name": category.name, "synonyms": category.synonyms} for category in novel]
            return changed(config, {"predict": {"categories": categories}}), without
        if is_frozen_training and self.part == "head" and self.is_on(config) and not _generates_boxes(config):
            without = _with(without, *_NO_LANGUAGE)
        return config if self.is_on(config) else _with(config, f"{self.key}={self.on}"), without


def _with(config: Config, *assignments: str) -> Config:
    return changed(config, parse_changes(assignments))


def _generates_boxes(config: Config) -> bool:
    weights = config.train.loss_weights
    return not config.heads.box or bool(weights.detect or weights.ground)


def mechanisms(config: Config) -> list[Mechanism]:
    exact = "float32" if config.predict.precision == "int8" else config.predict.precision
    uncued = "none" if config.predict.tag_cues == "none" else "untrained"
    beams = (f"predict.beams={max(3, config.predict.beams)}",)
    of_box_head = [
        Mechanism("head", "The box head", "boxes", "heads.box", "{}", "null", ("predict.boxes=auto",)),
        Mechanism(
            "teacher", "Distilling classes from a teacher", "head", "heads.box.teacher_weight", "1", "0"
        ),
        Mechanism("vocabulary", "The general list of classes", "head", "heads.box.general_names"),
        Mechanism("fusion", "Adding generated boxes", "generated", "predict.boxes", "fused", "head"),
    ]
    return [
        *(of_box_head if config.heads.box else ()),
        Mechanism("attention", "Attention pooling", "tags", "model.tag_pooling", "attention", "mean"),
        Mechanism("statistics", "Statistics of early layers, for tags", "tags", "model.tag_statistics"),
        Mechanism("rare-tags", "Weights for rare tags", "tags", "train.rare_tag_power", "0.5", "0"),
        Mechanism("degradations", "Degradations on the fly", "tags", "train.degrade_share", "0.3", "0"),
        Mechanism("thresholds", "Tuned thresholds, against 0.5", "tags", "predict.tuned_thresholds"),
        Mechanism("cues", "Caption cues for trained tags", "tags", "predict.tag_cues", "all", uncued),
        Mechanism("confidences", "Box confidences", "generated", "predict.confidences"),
        Mechanism("constraints", "Constrained decoding", "generated", "predict.constrained"),
        Mechanism("late-stop", "Stopping late", "generated", "predict.stop_probability", "0.9", "0.5"),
        Mechanism("nms", "Class-wise NMS", "generated", "predict.nms_iou", "0.7", "1"),
        Mechanism("flip", "Flip averaging", "boxes", "predict.flip"),
        Mechanism("detection", "Plain detection", "generated", "predict.detect"),
        Mechanism("noun-phrases", "Grounding the caption's phrases", "generated", "predict.ground_caption"),
        Mechanism("category-list", "A list of the novel classes", "boxes", "predict.categories", "[]", "[]"),
        Mechanism("label-map", "Mapping free text to categories", "generated", "predict.map_labels"),
        Mechanism("grounding-prompts", "Grounding loss", "generated", "train.loss_weights.ground", "1", "0"),
        Mechanism("beams", "Caption beams", "all", "predict.beams", "3", "1"),
        Mechanism(
            "agreement", "Ranking beams by the boxes", "all", "predict.agreement_weight", "0.5", "0", beams
        ),
        Mechanism("int8", f"int8, against {exact}", "all", "predict.precision", "int8", exact),
    ]


def choose_mechanisms(config: Config, names: str) -> list[Mechanism]:
    """`names` is `all`, `none`, or names with commas between them."""
    known = {mechanism.name: mechanism for mechanism in mechanisms(config)}
    if names == "all":
        return [m for m in known.values() if m.part != "generated" or _generates_boxes(config)]
    wanted = [name.strip() for name in names.split(",") if name.strip() and names != "none"]
    if unknown := next((name for name in wanted if name not in known), None):
        choices = ", ".join(known)
        raise MumuError(f'"{unknown}" is no mechanism.{did_you_mean(unknown, known)} There are: {choices}.')
    return [mechanism for name, mechanism in known.items() if name in wanted]
