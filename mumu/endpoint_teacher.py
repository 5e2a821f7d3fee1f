"""Captions for `mumu label` from an OpenAI-compatible endpoint, through the QA tracks' client."""

import io
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from mumu_baseline.building import rule_settings
from mumu_baseline.labelling.teacher import Question, Teacher
from mumu_baseline.runs import digest_of
from mumu_baseline.runtime.images import UnreadableImageError, load_image
from mumu_baseline.runtime.postprocessing import legal_caption
from mumu_scoring.common.errors import MumuError
from mumu_scoring.rules import Rules
from mumu_scoring.split import ModelCaption, ModelLabels
from mumu_tracks.benchmarks.thinking import without_thinking
from mumu_tracks.files.pictures import Picture, UnreadablePicture
from mumu_tracks.messages import Generation, Prompt, Reply, RequestFailed
from mumu_tracks.models import Model
from mumu_tracks.models.concurrency import ask_all

_PROMPT = "Describe the image in one short English sentence. Reply with that sentence alone."
_SENT_SIZE = 768
_REQUESTS_PER_WORKER = 16
_REFUSAL = re.compile(r"(I['’]m|I am) (sorry|unable|not able)|I (can['’]t|cannot)|Sorry\b", re.IGNORECASE)


def _small_jpeg(path: str) -> bytes:
    """Upright, and without the metadata that tells where a photo was taken."""
    try:
        image, _ = load_image(path, _SENT_SIZE)
    except UnreadableImageError as error:
        raise UnreadablePicture(str(error)) from error
    image.thumbnail((_SENT_SIZE, _SENT_SIZE))
    image.info.clear()
    image.save(encoded := io.BytesIO(), "JPEG", quality=90)
    return encoded.getvalue()


class EndpointTeacher(Teacher):
    def __init__(self, model: Model, max_tokens: int, rules: Rules) -> None:
        self._model, self._generation = model, Generation(max_tokens=max_tokens)
        self._limits, self._has_answered = rule_settings(rules)["limits"], False
        self.name, self.round_size = model.info.name, _REQUESTS_PER_WORKER * model.workers
        self.digest = digest_of(model.info, _PROMPT, self._limits)

    def answers(self, questions: Sequence[Question]) -> Iterator[tuple[Question, ModelLabels | Exception]]:
        outcomes: dict[Question, Reply | Exception] = {}
        pictures = (Picture(partial(_small_jpeg, q.path), Path(), q.path) for q in questions)
        prompts = [(q, Prompt((picture, _PROMPT))) for q, picture in zip(questions, pictures, strict=True)]
        stop: BaseException | None = None
        try:
            ask_all(
                self._model,
                prompts,
                self._generation,
                outcomes.__setitem__,
                answered_before=self._has_answered,
            )
        except (MumuError, KeyboardInterrupt) as error:
            stop = error  # The replies so far are paid for, so they are handed on first.
        self._has_answered |= any(isinstance(outcome, Reply) for outcome in outcomes.values())
        yield from ((question, self._labels(question, outcome)) for question, outcome in outcomes.items())
        if stop:
            raise stop

    def _labels(self, question: Question, outcome: Reply | Exception) -> ModelLabels | Exception:
        if isinstance(outcome, UnreadablePicture):
            return outcome
        if isinstance(outcome, Exception):
            return RequestFailed(f"The request for {question.path} failed: {outcome}.")
        reply = without_thinking(outcome)
        text = legal_caption(
            reply.text.replace("**", "").strip(' \n"“”'), self._limits, ended=not reply.truncated
        )
        if text is None or _REFUSAL.match(text):
            advice = "Raise --max-tokens." if reply.truncated else f'It is "{reply.text[:80]}".'
            return RequestFailed(f"The reply for {question.path} is no English caption. {advice}")
        return ModelLabels(caption=ModelCaption(self.name, text))
