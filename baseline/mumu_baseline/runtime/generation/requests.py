"""Answering many prompts about many images in batches. No prompt is answered twice."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ..boxes import ScoredBox, parse_boxes
from ..settings import PredictOptions
from ..text.captions import Text
from .arrays import Array, namespace
from .constraints import BoxConstraint, Constraint, PhraseConstraint, TextConstraint
from .decoding import Decoder, decode_greedily, search_beams

if TYPE_CHECKING:
    from ..backbones.base import Backbone, ImageFeatures
    from ..findings import Findings


class TextRequest(NamedTuple):
    prompt: str
    limit: int
    beams: int = 1


class BoxRequest(NamedTuple):
    prompt: str
    limit: int
    constrained: bool
    stop_probability: float
    phrases: tuple[str, ...] | None = None


Request = TextRequest | BoxRequest


@dataclass(eq=False)
class EncodedImage:
    """An image's features, and what the model has made of them so far."""

    features: ImageFeatures
    prefill: Array | None = None
    findings: dict[tuple[str, PredictOptions], Findings] = field(default_factory=dict)
    texts: dict[TextRequest, list[Text]] = field(default_factory=dict)
    boxes: dict[BoxRequest, list[ScoredBox]] = field(default_factory=dict)


def generate(
    backbone: Backbone, questions: Iterable[tuple[EncodedImage, Request]], sequences_per_batch: int
) -> None:
    """Store each answer in its view."""
    by_width: dict[int, list[tuple[EncodedImage, Request]]] = {}
    for view, request in dict.fromkeys(questions):
        if request not in view.texts and request not in view.boxes:
            width = request.beams if isinstance(request, TextRequest) else 1
            by_width.setdefault(width, []).append((view, request))
    for width, waiting in by_width.items():
        size = max(1, sequences_per_batch // width)
        for start in range(0, len(waiting), size):
            batch = waiting[start : start + size]
            if width == 1:
                _answer_greedily(backbone, batch)
            else:
                _answer_with_beams(backbone, batch, width)


def _start(backbone: Backbone, batch: Sequence[tuple[EncodedImage, Request]]) -> Decoder:
    if fresh := list(dict.fromkeys(view for view, _ in batch if view.prefill is None)):
        tokens = [view.features.tokens for view in fresh]
        prefills = backbone.prefill(namespace(tokens[0]).concatenate(tokens))
        for view, prefill in zip(fresh, prefills, strict=True):
            view.prefill = prefill
    prompts = [backbone.tokens.encode(request.prompt) for _, request in batch]
    return backbone.start([view.prefill for view, _ in batch if view.prefill is not None], prompts)


def _kind(request: Request) -> Request:
    """The same for requests that can share a constraint."""
    if isinstance(request, BoxRequest) and request.phrases is not None:
        return request._replace(prompt="", phrases=())
    return request._replace(prompt="")


def _constraint(backbone: Backbone, requests: Sequence[Any]) -> Constraint:
    tokens, first = backbone.tokens, requests[0]
    limit = min(first.limit, backbone.longest_answer)
    if isinstance(first, TextRequest):
        return TextConstraint(tokens, limit, len(requests))
    if not first.constrained:
        return Constraint(tokens, limit, len(requests))
    if first.phrases is None:
        return BoxConstraint(tokens, limit, first.stop_probability, len(requests))
    return PhraseConstraint(tokens, limit, first.stop_probability, [each.phrases for each in requests])


def _answer_greedily(backbone: Backbone, batch: Sequence[tuple[EncodedImage, Request]]) -> None:
    groups: dict[Request, list[tuple[EncodedImage, Request]]] = {}
    for view, request in batch:
        groups.setdefault(_kind(request), []).append((view, request))
    batch = [question for group in groups.values() for question in group]
    constraints = [_constraint(backbone, [request for _, request in group]) for group in groups.values()]
    for (view, request), answer in zip(
        batch, decode_greedily(_start(backbone, batch), constraints), strict=True
    ):
        if isinstance(request, TextRequest):
            view.texts[request] = [Text(backbone.tokens.decode(answer.written), 0.0, answer.ended)]
        else:
            view.boxes[request] = parse_boxes(answer.written, answer.probabilities, backbone.tokens)


def _answer_with_beams(backbone: Backbone, batch: Sequence[tuple[EncodedImage, Request]], width: int) -> None:
    limit = min(max(request.limit for _, request in batch), backbone.longest_answer)
    found = search_beams(_start(backbone, batch), backbone.tokens, width, limit)
    for (view, request), beams in zip(batch, found, strict=True):
        if isinstance(request, TextRequest):
            view.texts[request] = [Text(backbone.tokens.decode(b.written), b.score, b.ended) for b in beams]
