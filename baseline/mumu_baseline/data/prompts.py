"""The prompts and answers that teach the language model to write captions and boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mumu_baseline.config import TrainConfig
from mumu_baseline.data.transforms import LabelledBox, Sample
from mumu_baseline.runtime.images import Box
from mumu_baseline.runtime.models import UnifiedModel
from mumu_baseline.runtime.postprocessing import legal_caption
from mumu_baseline.runtime.vocabulary import Vocabulary

_SYNONYM_PROBABILITY = 0.2
_PRESENT_PROBABILITY = 0.75


class TextTarget(NamedTuple):
    loss: str
    prompt: list[int]
    answer: list[int]
    weight: float = 1.0


class PromptBuilder:
    def __init__(self, model: UnifiedModel, train: TrainConfig) -> None:
        self.train, self.settings, self.tokens, self.prompts = (
            train,
            model.settings,
            model.tokens,
            model.prompts,
        )
        self._max_tokens = model.max_new_tokens
        self._vocabulary = Vocabulary(self.settings.trained_categories)
        self._synonyms = {category.name: category.synonyms for category in self.settings.trained_categories}

    def __call__(self, sample: Sample, rng: np.random.Generator) -> list[TextTarget]:
        """Every prompt that the image has labels for, since it is encoded anyway."""
        tokens, weights, examples = self.tokens, self.train.loss_weights, []
        for index in rng.permutation(len(sample.captions))[: self.train.captions_per_image]:
            if caption := legal_caption(sample.captions[index], self.settings.limits):
                examples.append(("caption", self.prompts.caption, tokens.encode_answer(caption)))
        trust = {"caption": sample.caption_weight}
        if sample.objects is not None and tokens.bins and (weights.detect or weights.ground):
            # A written box has no score, so a doubtful one is left out.
            sure = [item for item in sample.objects if item.certainty == 1]
            boxes = self._largest_boxes(sure)
            if sample.searched:
                mean = (
                    sum(item.weight for item in sure) / len(sure) if sure else self.train.model_label_weight
                )
                trust["detect"] = trust["ground"] = mean * (1 if sure else self.train.silence_weight)
            # Florence-2 was pretrained to list labels by the alphabet, and their boxes by size.
            by_label = sorted((self._vocabulary.display_name(name), group) for name, group in boxes.items())
            examples.append(("detect", self.prompts.detect, tokens.encode_boxes(by_label)))
            absent = sorted(sample.exhaustive - {item.name for item in sample.objects})
            if phrases := self._grounding_phrases(list(boxes), absent, rng):
                groups = [(phrase, boxes[name]) for phrase, name in phrases.items() if name in boxes]
                examples.append(
                    ("ground", self.prompts.ground.format(", ".join(phrases)), tokens.encode_boxes(groups))
                )
        return [
            TextTarget(
                loss, tokens.encode(prompt), [*answer, tokens.end][: self._max_tokens], trust.get(loss, 1.0)
            )
            for loss, prompt, answer in examples
            if getattr(weights, loss)
        ]

    def _largest_boxes(self, objects: Sequence[LabelledBox]) -> dict[str, list[Box]]:
        usable = [item for item in objects if not item.crowd]
        usable.sort(key=lambda item: -(item.box[2] - item.box[0]) * (item.box[3] - item.box[1]))
        boxes: dict[str, list[Box]] = {}
        for item in usable[: self.train.max_boxes]:
            boxes.setdefault(item.name, []).append(item.box)
        return boxes

    def _grounding_phrases(
        self, present: Sequence[str], absent: Sequence[str], rng: np.random.Generator
    ) -> dict[str, str]:
        """Each phrase with its category. Some name a category that is known to be absent."""
        room = self.settings.predict.phrases_per_prompt
        names = [name for name in rng.permutation(present).tolist() if rng.random() < _PRESENT_PROBABILITY][
            :room
        ]
        count = min(len(absent), room - len(names), max(0 if names else 1, int(rng.geometric(0.4)) - 1))
        names += [absent[index] for index in rng.choice(len(absent), count, replace=False)]
        return {self._phrase(name, rng): name for name in rng.permutation(names).tolist()}

    def _phrase(self, name: str, rng: np.random.Generator) -> str:
        synonyms = self._synonyms[name]
        if synonyms and rng.random() < _SYNONYM_PROBABILITY:
            name = synonyms[rng.integers(len(synonyms))]
        return self._vocabulary.display_name(name)
