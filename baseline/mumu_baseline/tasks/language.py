"""Training the language model to write captions and boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mumu_baseline.families.spec import Example, family_named
from mumu_baseline.runs import Run
from mumu_baseline.runtime.backbones.base import ImageFeatures, join_features
from mumu_baseline.runtime.generation.tokens import Tokens
from mumu_baseline.runtime.images import Box
from mumu_baseline.runtime.model import UnifiedModel
from mumu_baseline.runtime.settings import Settings
from mumu_baseline.runtime.text.captions import legal_caption
from mumu_baseline.runtime.text.vocabulary import Vocabulary
from mumu_baseline.tasks.base import LabelledBox, Loss, Sample, Task

_SYNONYM_SHARE = 0.2
_PRESENT_SHARE = 0.75


class Target(NamedTuple):
    loss: str
    prompt: list[int]
    answer: list[int]


def token_losses(logits: Tensor, targets: Tensor, tokens: Tokens, spread: float) -> Tensor:
    """Cross-entropy. With `spread`, a location's target is a bell curve, so that a near miss costs less."""
    log_probabilities = logits.float().log_softmax(dim=-1)
    losses = functional.nll_loss(log_probabilities, targets, reduction="none")
    if not spread:
        return losses
    bins = targets - tokens.locations.start
    distances = (torch.arange(tokens.bins, device=bins.device) - bins[:, None]) / (spread * tokens.bins)
    soft = -((-0.5 * distances**2).softmax(dim=1) * log_probabilities[:, tokens.locations]).sum(dim=1)
    return torch.where((bins >= 0) & (bins < tokens.bins), soft, losses)


class LanguageTask(Task):
    def __init__(self, run: Run, model: UnifiedModel, settings: Settings) -> None:
        super().__init__(run, model, settings)
        self.train, backbone = run.config.train, model.backbone
        self.tokens, self.prompts, self.longest_answer = (
            backbone.tokens,
            backbone.prompts,
            backbone.longest_answer,
        )
        names = ("detect", "ground", "caption") if self.tokens.bins else ("caption",)
        self.weights = {name: getattr(self.train.loss_weights, name) for name in names}
        self._vocabulary = Vocabulary(settings.trained_categories)
        self._synonyms = {category.name: category.synonyms for category in settings.trained_categories}

    def targets(self, sample: Sample, rng: np.random.Generator) -> list[Target] | None:
        """Every prompt that the image has labels for, since it is encoded anyway."""
        if sample.step % self.train.language_every:
            return None
        found = []
        if captions := list(sample.captions):
            for _ in range(min(self.train.captions_per_image, len(captions))):
                if caption := legal_caption(captions.pop(rng.integers(len(captions))), self.settings.limits):
                    found.append(("caption", self.prompts.caption, self.tokens.encode_answer(caption)))
        if sample.objects is not None and self.tokens.bins:
            boxes = self._largest_boxes(sample.objects)
            # Florence-2 was pretrained to list labels by the alphabet, and their boxes by size.
            named = sorted((self._vocabulary.spoken(name), group) for name, group in boxes.items())
            found.append(("detect", self.prompts.detect, self.tokens.encode_boxes(named)))
            absent = sorted(sample.exhaustive - {item.name for item in sample.objects})
            if asked := self._asked(list(boxes), absent, rng):
                prompt = self.prompts.ground.format(", ".join(asked))
                groups = [(phrase, boxes[name]) for phrase, name in asked.items() if name in boxes]
                found.append(("ground", prompt, self.tokens.encode_boxes(groups)))
        return [
            Target(loss, self.tokens.encode(prompt), [*answer, self.tokens.end][: self.longest_answer])
            for loss, prompt, answer in found
            if self.weights[loss]
        ] or None

    def _largest_boxes(self, objects: Sequence[LabelledBox]) -> dict[str, list[Box]]:
        usable = [item for item in objects if not item.crowd]
        usable.sort(key=lambda item: -(item.box[2] - item.box[0]) * (item.box[3] - item.box[1]))
        boxes: dict[str, list[Box]] = {}
        for item in usable[: self.train.max_boxes]:
            boxes.setdefault(item.name, []).append(item.box)
        return boxes

    def _asked(
        self, present: Sequence[str], absent: Sequence[str], rng: np.random.Generator
    ) -> dict[str, str]:
        """Phrases for a grounding prompt, each with its category."""
        room = self.settings.predict.phrases_per_prompt
        names = [name for name in rng.permutation(present).tolist() if rng.random() < _PRESENT_SHARE][:room]
        count = min(len(absent), room - len(names), max(0 if names else 1, int(rng.geometric(0.4)) - 1))
        names += [absent[place] for place in rng.choice(len(absent), count, replace=False)]
        return {self._phrase(name, rng): name for name in rng.permutation(names).tolist()}

    def _phrase(self, name: str, rng: np.random.Generator) -> str:
        synonyms = self._synonyms[name]
        if synonyms and rng.random() < _SYNONYM_SHARE:
            name = synonyms[rng.integers(len(synonyms))]
        return self._vocabulary.spoken(name)

    def losses(
        self, model: UnifiedModel, features: list[ImageFeatures], targets: list[list[Target]]
    ) -> dict[str, Loss]:
        backbone = model.backbone
        examples = [
            Example(image, each.prompt, each.answer) for image, own in enumerate(targets) for each in own
        ]
        wanted = backbone.upload([token for each in examples for token in each.answer])
        family = family_named(backbone.architecture.family)
        logits = family.answer_logits(backbone, join_features(features).tokens, examples)
        by_token = token_losses(logits, wanted, self.tokens, self.train.location_spread)
        parts = iter(by_token.split([len(each.answer) for each in examples]))
        by_loss: dict[str, list[Tensor]] = {}
        for each in (each for own in targets for each in own):
            by_loss.setdefault(each.loss, []).append(next(parts).mean())
        return {name: Loss(torch.stack(means).sum(), len(means)) for name, means in by_loss.items()}
