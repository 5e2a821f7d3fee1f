"""Putting many prompts to many images, with each image encoded once and no prompt asked twice."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .backbone import Backbone, Decoder
from .boxes import Found, parse_boxes
from .captions import Text
from .decoding import search_beams, write_all
from .writers import BoxWriter, TextWriter, Writer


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
class View:
    """An encoded image, and what the model has said about it."""

    features: Tensor
    context: Tensor | None = None
    texts: dict[TextRequest, list[Text]] = field(default_factory=dict)
    boxes: dict[BoxRequest, list[Found]] = field(default_factory=dict)


def ask(backbone: Backbone, questions: Iterable[tuple[View, Request]], sequences_per_batch: int) -> None:
    """Store each answer in its view."""
    by_width: dict[int, list[tuple[View, Request]]] = {}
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


def _start(backbone: Backbone, batch: Sequence[tuple[View, Request]]) -> Decoder:
    if fresh := list(dict.fromkeys(view for view, _ in batch if view.context is None)):
        contexts = backbone.contexts(torch.stack([view.features for view in fresh]))
        for view, context in zip(fresh, contexts, strict=True):
            view.context = context
    prompts = [backbone.tokens.encode(request.prompt) for _, request in batch]
    return backbone.start([view.context for view, _ in batch], prompts)


def _writer(backbone: Backbone, request: Request) -> Writer:
    limit = min(request.limit, backbone.longest_answer)
    if isinstance(request, TextRequest):
        return TextWriter(backbone.tokens, limit)
    if request.constrained:
        return BoxWriter(backbone.tokens, limit, request.stop_probability, request.phrases)
    return Writer(backbone.tokens, limit)


def _answer_greedily(backbone: Backbone, batch: Sequence[tuple[View, Request]]) -> None:
    writers = [_writer(backbone, request) for _, request in batch]
    write_all(_start(backbone, batch), writers)
    for (view, request), writer in zip(batch, writers, strict=True):
        if isinstance(request, TextRequest):
            view.texts[request] = [Text(backbone.tokens.decode(writer.written), 0.0, writer.ended)]
        else:
            view.boxes[request] = parse_boxes(writer.written, writer.probabilities, backbone.tokens)


def _answer_with_beams(backbone: Backbone, batch: Sequence[tuple[View, Request]], width: int) -> None:
    limit = min(max(request.limit for _, request in batch), backbone.longest_answer)
    found = search_beams(_start(backbone, batch), backbone.tokens, width, limit)
    for (view, request), beams in zip(batch, found, strict=True):
        if isinstance(request, TextRequest):
            view.texts[request] = [Text(backbone.tokens.decode(b.written), b.score, b.ended) for b in beams]
