"""The three tasks from one pass of the image encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .asking import BoxRequest, Request, TextRequest, View, ask
from .boxes import Found, average_views, suppress_overlaps
from .captions import choose_caption, fallback_caption
from .english import mentions, noun_phrases
from .images import Frame, mirrored
from .model import UnifiedModel
from .settings import Settings
from .text_rules import normalize_label, single_line
from .vocabulary import Vocabulary

_DESCRIPTION_TOKENS = 128
# A tag that the caption names needs only this share of its threshold.
_CUED_THRESHOLD_SHARE = 0.5


@dataclass(eq=False)
class Subject:
    """An image to predict for. Validation turns off the tasks that it has no labels for."""

    frame: Frame
    view: View
    mirror: View | None = None
    wants_boxes: bool = True
    wants_caption: bool = True


def empty_result(settings: Settings) -> dict[str, Any]:
    """A legal result that claims nothing."""
    tags: dict[str, list[str]] = {namespace: [] for namespace in settings.tags}
    return {"tags": tags, "detections": [], "caption": fallback_caption(settings.limits)}


class Pipeline:
    def __init__(self, model: UnifiedModel, settings: Settings) -> None:
        self.model = model
        self.settings = settings
        self.options = options = settings.predict
        self.vocabulary = Vocabulary((*settings.trained_categories, *options.categories))
        self._listed = list(dict.fromkeys(self.vocabulary.spoken(term.name) for term in options.categories))
        prompts = model.backbone.prompts
        self._caption = TextRequest(prompts.caption, options.caption_tokens, options.beams)
        self._description = TextRequest(prompts.describe, _DESCRIPTION_TOKENS)

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        backbone = self.model.backbone
        # On a CPU, large images go faster one by one: their activations then stay near the cache.
        size = 1 if backbone.device.type == "cpu" and pixels.shape[-1] > 224 else len(pixels)
        return torch.cat([backbone.encode_images(part) for part in pixels.split(size)])

    def subjects(self, pixels: Tensor, frames: Sequence[Frame]) -> list[Subject]:
        subjects = [Subject(frame, View(row)) for frame, row in zip(frames, self.encode(pixels), strict=True)]
        if self.options.flip:
            for subject, row in zip(subjects, self.encode(pixels.flip(-1)), strict=True):
                subject.mirror = View(row)
        return subjects

    @torch.no_grad()
    def tag_probabilities(self, subjects: Sequence[Subject]) -> Tensor:
        features = torch.stack([subject.view.features for subject in subjects])
        return self.model.tag_head(features).float().sigmoid().cpu()

    @torch.no_grad()
    def predict(self, subjects: Sequence[Subject]) -> list[dict[str, Any]]:
        # Grounding the caption has to wait for the caption, so there are two rounds of prompts.
        self._ask(subjects, with_caption_phrases=False)
        self._ask(subjects, with_caption_phrases=True)
        probabilities = self.tag_probabilities(subjects).tolist()
        return [self._result(subject, row) for subject, row in zip(subjects, probabilities, strict=True)]

    def _ask(self, subjects: Sequence[Subject], *, with_caption_phrases: bool) -> None:
        questions: list[tuple[View, Request]] = []
        for subject in subjects:
            questions += [(subject.view, request) for request in self._text_requests(subject)]
            for request in self._box_requests(subject, with_caption_phrases):
                questions += [(view, request) for view in self._views(subject)]
        ask(self.model.backbone, questions, self.options.sequences_per_batch)

    def _views(self, subject: Subject) -> list[View]:
        return [subject.view, subject.mirror] if self.options.flip and subject.mirror else [subject.view]

    def _text_requests(self, subject: Subject) -> list[TextRequest]:
        options = self.options
        captioned = subject.wants_caption or (subject.wants_boxes and options.ground_caption)
        described = options.describe_for_cues and options.tag_cues != "none"
        return [self._caption] * captioned + [self._description] * described

    def _box_requests(self, subject: Subject, with_caption_phrases: bool) -> list[BoxRequest]:
        if not subject.wants_boxes:
            return []
        options, prompts = self.options, self.model.backbone.prompts
        decoding = options.box_tokens, options.constrained, options.stop_probability
        requests = [BoxRequest(prompts.detect, *decoding)] if options.detect else []
        lists = [self._listed]
        if with_caption_phrases and options.ground_caption:
            lists.append(noun_phrases(subject.view.texts[self._caption][0].text))
        for phrases in lists:
            for start in range(0, len(phrases), options.phrases_per_prompt):
                group = tuple(phrases[start : start + options.phrases_per_prompt])
                requests.append(BoxRequest(prompts.ground.format(", ".join(group)), *decoding, group))
        return requests

    def _result(self, subject: Subject, tag_probabilities: Sequence[float]) -> dict[str, Any]:
        limits = self.settings.limits
        found = self._found(subject)
        texts = subject.view.texts.get(self._caption, [])
        caption = choose_caption(texts, found, self.options.agreement_weight, limits)
        tags = self.tags(tag_probabilities, self.said(subject))
        return {"tags": tags, "detections": self.detections(found, subject.frame), "caption": caption}

    def detections(self, found: Sequence[Found], frame: Frame) -> list[dict[str, Any]]:
        return [
            {
                "label": label,
                "score": round(score, 6),
                "bbox_xyxy": [round(x, 2) for x in frame.to_pixels(box)],
            }
            for label, score, box in found[: self.settings.limits.detections]
        ]

    def said(self, subject: Subject) -> str:
        """The texts in which tags look for their names."""
        return " . ".join(subject.view.texts[request][0].text for request in self._text_requests(subject))

    def _found(self, subject: Subject) -> list[Found]:
        requests = self._box_requests(subject, with_caption_phrases=True)
        own, *others = (
            self.merged([item for request in requests for item in view.boxes[request]])
            for view in self._views(subject)
        )
        for other in others:
            own = average_views(own, [item._replace(box=mirrored(item.box)) for item in other])
        return own

    def merged(self, written: Sequence[Found]) -> list[Found]:
        """Give the boxes of one view legal labels, and drop those that overlap a better one."""
        found = []
        for text, score, box in written:
            plain = [(normalize_label(single_line(text)), 1.0)]
            for label, factor in self.vocabulary.labels(text) if self.options.map_labels else plain:
                if label := label[: self.settings.limits.label_characters].strip().lower():
                    found.append(Found(label, score * factor if self.options.confidences else 1.0, box))
        return suppress_overlaps(found, self.options.nms_iou)

    def takes_cue(self, tag_name: str) -> bool:
        cues = self.options.tag_cues
        return cues == "all" or (cues == "untrained" and tag_name not in self.settings.thresholds)

    def tags(self, probabilities: Sequence[float], said: str) -> dict[str, list[str]]:
        tags: dict[str, list[str]] = {namespace: [] for namespace in self.settings.tags}
        for name, probability in zip(self.settings.tag_names, probabilities, strict=True):
            namespace, label = name.split(":", 1)
            threshold = self.settings.thresholds.get(name)
            cued = self.takes_cue(name) and mentions(said, label.replace("_", " "))
            if threshold is not None:
                threshold = threshold if self.options.tuned_thresholds else 0.5
                applies = probability >= threshold * (_CUED_THRESHOLD_SHARE if cued else 1)
            else:
                applies = cued
            if applies:
                tags[namespace].append(label)
        return tags
