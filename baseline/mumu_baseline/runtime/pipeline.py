"""From an encoded image to its tags, boxes and caption: thresholds, fusion, NMS, labels and limits."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .boxes import ScoredBox, average_views, suppress_overlaps
from .findings import Findings
from .generation.requests import BoxRequest, EncodedImage, Request, TextRequest, generate
from .images import ImageGeometry, mirrored
from .settings import Settings
from .text.captions import choose_caption, fallback_caption
from .text.english import mentions, noun_phrases
from .text.text_rules import normalize_label, single_line
from .text.vocabulary import Vocabulary

_DESCRIPTION_TOKENS = 128
# A tag that the caption names needs only this share of its threshold.
_CUED_THRESHOLD_SHARE = 0.5
_NEVER = 2.0


class ImageJob(NamedTuple):
    geometry: ImageGeometry
    views: list[EncodedImage]
    """The image, and then its mirror image if some pipeline flips."""
    wants_boxes: bool = True
    wants_caption: bool = True


class Outcome(NamedTuple):
    result: dict[str, Any]
    tag_probabilities: dict[str, float]
    said: str
    """The texts in which tags look for their names."""


def empty_result(settings: Settings) -> dict[str, Any]:
    """A legal result that claims nothing."""
    tags: dict[str, list[str]] = {namespace: [] for namespace in settings.tags}
    return {"tags": tags, "detections": [], "caption": fallback_caption(settings.limits)}


class Pipeline:
    def __init__(self, model: Any, settings: Settings) -> None:
        """`model` is a `UnifiedModel`, or the `OnnxModel` of an export."""
        self.model = model
        self.settings = settings
        self.options = options = settings.predict
        self.vocabulary = Vocabulary((*settings.trained_categories, *options.categories))
        self.box_source = settings.box_source if options.boxes == "auto" else options.boxes
        self._generates_boxes = self.box_source != "head" and model.backbone.tokens.bins > 0
        self._listed = list(dict.fromkeys(self.vocabulary.spoken(each.name) for each in options.categories))
        self._head_options = options.__replace__(boxes="auto")
        prompts = model.backbone.prompts
        self._caption = TextRequest(prompts.caption, options.caption_tokens, options.beams)
        self._description = TextRequest(prompts.describe, _DESCRIPTION_TOKENS)

    def predict(self, jobs: Sequence[ImageJob]) -> list[Outcome]:
        self._run_heads(jobs)
        # Grounding the caption has to wait for the caption, so there are two rounds of prompts.
        self._generate(jobs, with_caption_phrases=False)
        self._generate(jobs, with_caption_phrases=True)
        return [self._outcome(job) for job in jobs]

    def _run_heads(self, jobs: Sequence[ImageJob]) -> None:
        for name, head in self.model.heads.items():
            views = [
                view
                for job in jobs
                for view in self._views(job)
                if (name, self._head_options) not in view.findings
                and (job.wants_boxes or not head.needs_grid)
            ]
            found = head.find([view.features for view in views], self.settings)
            for view, findings in zip(views, found, strict=True):
                view.findings[name, self._head_options] = findings

    def _findings(self, view: EncodedImage) -> list[Findings]:
        return [found for (_, options), found in view.findings.items() if options == self._head_options]

    def _generate(self, jobs: Sequence[ImageJob], *, with_caption_phrases: bool) -> None:
        questions: list[tuple[EncodedImage, Request]] = []
        for job in jobs:
            questions += [(job.views[0], request) for request in self._text_requests(job)]
            for request in self._box_requests(job, with_caption_phrases):
                questions += [(view, request) for view in self._views(job)]
        generate(self.model.backbone, questions, self.options.sequences_per_batch)

    def _views(self, job: ImageJob) -> list[EncodedImage]:
        return job.views if self.options.flip else job.views[:1]

    def _text_requests(self, job: ImageJob) -> list[TextRequest]:
        options = self.options
        grounded = job.wants_boxes and self._generates_boxes and options.ground_caption
        described = options.describe_for_cues and options.tag_cues != "none"
        return [self._caption] * (job.wants_caption or grounded) + [self._description] * described

    def _box_requests(self, job: ImageJob, with_caption_phrases: bool) -> list[BoxRequest]:
        if not (job.wants_boxes and self._generates_boxes):
            return []
        options, prompts = self.options, self.model.backbone.prompts
        decoding = options.box_tokens, options.constrained, options.stop_probability
        requests = [BoxRequest(prompts.detect, *decoding)] if options.detect else []
        lists = [self._listed]
        if with_caption_phrases and options.ground_caption:
            lists.append(noun_phrases(job.views[0].texts[self._caption][0].text))
        for phrases in lists:
            for start in range(0, len(phrases), options.phrases_per_prompt):
                group = tuple(phrases[start : start + options.phrases_per_prompt])
                requests.append(BoxRequest(prompts.ground.format(", ".join(group)), *decoding, group))
        return requests

    def _outcome(self, job: ImageJob) -> Outcome:
        view = job.views[0]
        found, *others = (self._boxes(job, each) for each in self._views(job))
        for other in others:
            found = average_views(found, [item._replace(box=mirrored(item.box)) for item in other])
        texts = view.texts.get(self._caption, [])
        caption = choose_caption(texts, found, self.options.agreement_weight, self.settings.limits)
        said = " . ".join(view.texts[request][0].text for request in self._text_requests(job))
        probabilities = {tag: value for each in self._findings(view) for tag, value in each.tags.items()}
        tags, detections = self.tags(probabilities, said), self.detections(found, job.geometry)
        return Outcome({"tags": tags, "detections": detections, "caption": caption}, probabilities, said)

    def _boxes(self, job: ImageJob, view: EncodedImage) -> list[ScoredBox]:
        requests = self._box_requests(job, with_caption_phrases=True)
        generated = self.merged([item for request in requests for item in view.boxes[request]])
        if self.box_source == "generated":
            return generated
        own = [item for each in self._findings(view) for item in each.boxes]
        own = sorted(own, key=lambda item: -item.score)
        return own if self.box_source == "head" else average_views(generated, own)

    def detections(self, found: Sequence[ScoredBox], geometry: ImageGeometry) -> list[dict[str, Any]]:
        return [
            {
                "label": label,
                "score": round(score, 6),
                "bbox_xyxy": [round(x, 2) for x in geometry.to_pixels(box)],
            }
            for label, score, box in found[: self.settings.limits.detections]
        ]

    def merged(self, written: Sequence[ScoredBox]) -> list[ScoredBox]:
        """Give generated boxes legal labels, and drop those that overlap a better one."""
        found = []
        for text, score, box in written:
            plain = [(normalize_label(single_line(text)), 1.0)]
            for label, factor in self.vocabulary.labels(text) if self.options.map_labels else plain:
                if label := label[: self.settings.limits.label_characters].strip().lower():
                    found.append(ScoredBox(label, score * factor if self.options.confidences else 1.0, box))
        return suppress_overlaps(found, self.options.nms_iou)

    def takes_cue(self, tag_name: str) -> bool:
        cues = self.options.tag_cues
        return cues == "all" or (cues == "untrained" and tag_name not in self.settings.thresholds)

    def threshold(self, tag_name: str, *, is_named: bool) -> float:
        """The probability that a tag needs. `is_named` says whether the model's text names it."""
        cued = is_named and self.takes_cue(tag_name)
        if (threshold := self.settings.thresholds.get(tag_name)) is None:
            return 0.0 if cued else _NEVER
        return (threshold if self.options.tuned_thresholds else 0.5) * (_CUED_THRESHOLD_SHARE if cued else 1)

    def rivals(self, tag_name: str) -> list[str]:
        """The tags that cannot be given beside this one."""
        pairs = self.settings.contradictions if self.options.consistent_tags else ()
        return [other for pair in pairs if tag_name in pair for other in pair if other != tag_name]

    def tags(self, probabilities: Mapping[str, float], said: str) -> dict[str, list[str]]:
        """Of tags that contradict each other, the one whose odds pass its threshold's furthest stays."""
        leads = {}
        for name in self.settings.tag_names:
            is_named = self.takes_cue(name) and mentions(said, name.split(":", 1)[1].replace("_", " "))
            probability, threshold = probabilities.get(name, 0.0), self.threshold(name, is_named=is_named)
            if probability >= threshold:
                leads[name] = _odds(probability) / _odds(threshold)
        kept: set[str] = set()
        for name in sorted(leads, key=lambda name: -leads[name]):
            if kept.isdisjoint(self.rivals(name)):
                kept.add(name)
        return {
            namespace: [label for label in labels if f"{namespace}:{label}" in kept]
            for namespace, labels in self.settings.tags.items()
        }


def _odds(probability: float) -> float:
    return (probability + 1e-9) / (1 - probability + 1e-9)
