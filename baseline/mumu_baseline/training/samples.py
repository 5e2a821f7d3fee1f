"""From a drawn image to pixels, tag targets, and prompts with their answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from mumu_baseline.config import TrainConfig
from mumu_baseline.features import FeatureCache, read_features
from mumu_baseline.runs import digest_of
from mumu_baseline.runtime.backbone import Prompts
from mumu_baseline.runtime.captions import legal_caption
from mumu_baseline.runtime.english import words
from mumu_baseline.runtime.images import Box, Frame, UnreadableImageError, mirrored, open_upright, to_pixels
from mumu_baseline.runtime.settings import Settings
from mumu_baseline.runtime.tokens import Tokens
from mumu_baseline.runtime.vocabulary import Vocabulary
from mumu_baseline.training.index import SplitIndex, tag_targets
from mumu_baseline.training.mixing import Draw
from mumu_scoring.common.degradations import DEGRADATION_TAGS, degrade
from mumu_scoring.rules import Rules
from mumu_scoring.split import Record

GOOD_QUALITY = "quality_good"
_SYNONYM_SHARE = 0.2
_PRESENT_SHARE = 0.75


class Lesson(NamedTuple):
    task: str
    prompt: list[int]
    answer: list[int]


@dataclass
class Sample:
    tags: np.ndarray
    pixels: torch.Tensor | None = None
    features: torch.Tensor | None = None
    frame: Frame = Frame(1, 1)  # noqa: RUF009 (frozen)
    cache_entry: Path | None = None
    lessons: list[Lesson] = field(default_factory=list)
    problem: str | None = None


def degradable_tags(rules: Rules, train: TrainConfig) -> list[str]:
    return [tag for tag in DEGRADATION_TAGS if tag in rules.tags["quality"] and train.degrade_share]


def assumes_good_quality(index: SplitIndex, rules: Rules, train: TrainConfig) -> bool:
    """A split without any quality label can still teach the faults, if its images are taken to have none."""
    is_quality = [namespace == "quality" for namespace, _ in rules.tag_labels]
    return bool(degradable_tags(rules, train)) and not index.tag_counts[1, is_quality].any()


class Samples:
    """A data set whose keys are draws."""

    def __init__(
        self,
        index: SplitIndex,
        rules: Rules,
        train: TrainConfig,
        settings: Settings,
        language: tuple[Tokens, Prompts, int],
        cache: FeatureCache | None,
    ) -> None:
        """`language` has the tokens, the prompts and the longest answer of the backbone."""
        self.index, self.rules, self.train, self.settings, self.cache = index, rules, train, settings, cache
        self.tokens, self.prompts, self.longest_answer = language
        self._faults = degradable_tags(rules, train)
        self._assumes_good = assumes_good_quality(index, rules, train)
        self._quality = np.array([namespace == "quality" for namespace, _ in rules.tag_labels])
        self._tag_labels = np.array([label for _, label in rules.tag_labels])
        self._vocabulary = Vocabulary(settings.trained_categories)
        # Novel categories are missing here, so they are neither taught nor called absent.
        self._terms = {term.name: term for term in settings.trained_categories}

    def __getitem__(self, draw: Draw) -> Sample:
        record = self.index.record(draw.row)
        rng = np.random.default_rng([3, *draw.seed])
        fault = self._fault(record, rng) if draw.task == "tags" else None
        # A mirrored copy would double the cache, and it would turn a caption's left into right.
        sided = any({"left", "right"}.intersection(words(caption)) for caption in record.captions or ())
        flip = rng.random() < 0.5 and self.train.flip and self.cache is None and not sided
        sample = Sample(self._tags(record, fault[0] if fault else None))
        try:
            self._load_image(sample, self.index.split.image_path(record), fault, flip)
        except UnreadableImageError as error:
            size = self.settings.architecture.image_size
            blank = torch.zeros(3, size, size, dtype=torch.uint8)
            return Sample(np.full_like(sample.tags, -1), blank, problem=str(error))
        if draw.task != "tags":
            frame = Frame(record.width, record.height, sample.frame.orientation)
            sample.lessons = self.lessons(record, frame, flip, rng)
        return sample

    def _fault(self, record: Record, rng: np.random.Generator) -> tuple[str, int] | None:
        """A degradation and its seed, for an image that is not known to have a fault already."""
        known = set((record.tags or {}).get("quality") or ()) - {GOOD_QUALITY}
        if known or not self._faults or rng.random() >= self.train.degrade_share:
            return None
        if self.cache is not None:
            copy = int(rng.integers(self.train.cached_degradations))
            rng = np.random.default_rng(int(digest_of(record.image_id, copy), 16))
        return self._faults[rng.integers(len(self._faults))], int(rng.integers(2**32))

    def _tags(self, record: Record, fault: str | None) -> np.ndarray:
        targets = tag_targets(record, self.rules)
        if fault or self._assumes_good:
            targets[self._quality] = self._tag_labels[self._quality] == (fault or GOOD_QUALITY)
        return targets

    def _load_image(self, sample: Sample, path: Path, fault: tuple[str, int] | None, flip: bool) -> None:
        sample.cache_entry = self.cache.entry(path, fault) if self.cache else None
        if cached := read_features(sample.cache_entry):
            sample.features, sample.frame = cached
            return
        image, sample.frame = open_upright(path)
        if fault:
            image = degrade(image, fault[0], np.random.default_rng(fault[1]))
        pixels = to_pixels(image, self.settings.architecture)
        sample.pixels = pixels.flip(-1) if flip else pixels

    def lessons(self, record: Record, frame: Frame, flip: bool, rng: np.random.Generator) -> list[Lesson]:
        """Every language task that the image has labels for, since it is encoded anyway."""
        tasks, found = self.train.tasks, []
        if record.captions and tasks.caption:
            chosen = record.captions[rng.integers(len(record.captions))]
            if caption := legal_caption(chosen, self.settings.limits):
                found.append(("caption", self.prompts.caption, self.tokens.encode_answer(caption)))
        if record.objects is not None and tasks.detect:
            boxes = self._boxes(record, frame, flip)
            # Florence-2 was pretrained to list labels by the alphabet, and their boxes by size.
            named = sorted((self._vocabulary.spoken(name), group) for name, group in boxes.items())
            found.append(("detect", self.prompts.detect, self.tokens.encode_boxes(named)))
            if asked := self._asked(record, list(boxes), rng):
                prompt = self.prompts.ground.format(", ".join(asked))
                groups = [(phrase, boxes[name]) for phrase, name in asked.items() if name in boxes]
                found.append(("ground", prompt, self.tokens.encode_boxes(groups)))
        return [
            Lesson(task, self.tokens.encode(prompt), [*answer, self.tokens.end][: self.longest_answer])
            for task, prompt, answer in found
            if getattr(self.train.loss_weights, task)
        ]

    def _boxes(self, record: Record, frame: Frame, flip: bool) -> dict[str, list[Box]]:
        """The largest boxes by category, in unit coordinates."""
        usable = [item for item in record.objects or () if not item.crowd and item.label in self._terms]
        units = [(item.label, frame.to_unit(item.bbox_xyxy)) for item in usable]
        units.sort(key=lambda item: -(item[1][2] - item[1][0]) * (item[1][3] - item[1][1]))
        boxes: dict[str, list[Box]] = {}
        for name, box in units[: self.train.max_boxes]:
            boxes.setdefault(name, []).append(mirrored(box) if flip else box)
        return boxes

    def _asked(self, record: Record, present: Sequence[str], rng: np.random.Generator) -> dict[str, str]:
        """Phrases for a grounding prompt, each with its category. Some are known to be absent."""
        room = self.settings.predict.phrases_per_prompt
        names = [name for name in rng.permutation(present).tolist() if rng.random() < _PRESENT_SHARE][:room]
        pictured = {item.label for item in record.objects or ()}.union(record.partial or ())
        absent = sorted(self.index.split.checked_categories(record).intersection(self._terms) - pictured)
        count = min(len(absent), room - len(names), max(0 if names else 1, int(rng.geometric(0.4)) - 1))
        names += [absent[place] for place in rng.choice(len(absent), count, replace=False)]
        return {self._phrase(name, rng): name for name in rng.permutation(names).tolist()}

    def _phrase(self, name: str, rng: np.random.Generator) -> str:
        synonyms = self._terms[name].synonyms
        if synonyms and rng.random() < _SYNONYM_SHARE:
            name = synonyms[rng.integers(len(synonyms))]
        return self._vocabulary.spoken(name)
