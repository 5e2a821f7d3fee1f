"""Answering many prompts about many images in batches. No prompt is answered twice."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..backbones.base import Backbone, Decoder, ImageFeatures
from ..boxes import ScoredBox, parse_boxes
from ..heads.base import Findings
from ..settings import PredictOptions
from ..text.captions import Text
from .constraints import BoxConstraint, Constraint, TextConstraint
from .decoding import decode_greedily, search_beams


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
    prefill: Tensor | None = None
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
        prefills = backbone.prefill(torch.cat([view.features.tokens for view in fresh]))
        for view, prefill in zip(fresh, prefills, strict=True):
            view.prefill = prefill
    prompts = [backbone.tokens.encode(request.prompt) for _, request in batch]
    return backbone.start([view.prefill for view, _ in batch if view.prefill is not None], prompts)


def _constraint(backbone: Backbone, request: Request) -> Constraint:
    limit = min(request.limit, backbone.longest_answer)
    if isinstance(request, TextRequest):
        return TextConstraint(backbone.tokens, limit)
    if request.constrained:
        return BoxConstraint(backbone.tokens, limit, request.stop_probability, request.phrases)
    return Constraint(backbone.tokens, limit)


def _answer_greedily(backbone: Backbone, batch: Sequence[tuple[EncodedImage, Request]]) -> None:
    constraints = [_constraint(backbone, request) for _, request in batch]
    decode_greedily(_start(backbone, batch), constraints)
    for (view, request), constraint in zip(batch, constraints, strict=True):
        if isinstance(request, TextRequest):
            view.texts[request] = [Text(backbone.tokens.decode(constraint.written), 0.0, constraint.ended)]
        else:
            view.boxes[request] = parse_boxes(constraint.written, constraint.probabilities, backbone.tokens)


def _answer_with_beams(backbone: Backbone, batch: Sequence[tuple[EncodedImage, Request]], width: int) -> None:
    limit = min(max(request.limit for _, request in batch), backbone.longest_answer)
    found = search_beams(_start(backbone, batch), backbone.tokens, width, limit)
    for (view, request), beams in zip(batch, found, strict=True):
        if isinstance(request, TextRequest):
            view.texts[request] = [Text(backbone.tokens.decode(b.written), b.score, b.ended) for b in beams]
