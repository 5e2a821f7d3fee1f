"""Asking a model a track's questions."""

import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.version import __version__
from mumu_tracks.benchmarks.catalog import track_named
from mumu_tracks.benchmarks.track import Question, Shift, Track
from mumu_tracks.benchmarks.variant import Variant
from mumu_tracks.context import RESULT_FILE, Context, as_sent, short_name
from mumu_tracks.datasets.loading import Data, load_data, setting_of
from mumu_tracks.datasets.selection import select
from mumu_tracks.grading.results import Result, check_extraction
from mumu_tracks.grading.scoring import score_answers
from mumu_tracks.grading.stored import answer_values
from mumu_tracks.messages import Generation, Prompt, Reply
from mumu_tracks.models import Model
from mumu_tracks.models.concurrency import ask_all
from mumu_tracks.runs.folder import RunFolder, open_run

logger = logging.getLogger(__name__)

_Request = tuple[tuple[Question, Shift], Prompt]


def run_track(
    track: str,
    model: Model,
    *,
    data: str | Path | None = None,
    revision: str | None = None,
    variant: Variant | None = None,
    generation: Generation | None = None,
    subsets: Sequence[str] = (),
    limit: float | None = None,
    out: str | Path | None = None,
    server_moved: bool = False,
    extraction: str = "official",
    progress: Progress = no_progress,
) -> Result:
    """Ask the questions that the run folder `out` has no answer to yet, and grade all that it holds.

    `data` is a file, a folder, `SAMPLES`, `hf:NAME`, `modelscope:NAME`, or None for the benchmark's hub.
    """
    benchmark = track_named(track)
    check_extraction(extraction)
    variant = _full_variant(benchmark, variant or Variant(), model, data)
    generation = _full_generation(benchmark, variant, generation or Generation())
    loaded = load_data(benchmark, data, variant, revision)
    questions = select(loaded.questions.values(), [subsets] if isinstance(subsets, str) else subsets, limit)
    requests = [
        ((question, shift), benchmark.prompt(question, variant, shift, loaded.examples))
        for question in questions
        for shift in benchmark.shifts(question, variant)
    ]
    context = Context(
        track=benchmark.name,
        variant=variant,
        model=model.info,
        data=loaded.info,
        generation=generation,
        mumu_version=__version__,
    )
    folder = Path(out) if out else _default_folder(context, samples=questions[0].is_sample)
    with open_run(folder, as_sent(context), server_moved, [data]) as run:
        _ask_the_rest(run, model, requests, generation, progress)
        _put_in_order(run, loaded)
        result = score_answers(benchmark.name, run.answers_file, extraction=extraction)
        write_json(folder / RESULT_FILE, msgspec.to_builtins(result))
    return result


def _full_variant(track: Track, asked: Variant, model: Model, data: str | Path | None) -> Variant:
    named = Variant(setting=setting_of(data) if track.defaults.setting else None)
    variant = track.checked(asked).over(named.over(track.defaults))
    if variant.protocol == "cot":
        return msgspec.structs.replace(variant, tools=None)
    return msgspec.structs.replace(variant, tools=variant.tools and model.calls_tools)


def _full_generation(track: Track, variant: Variant, asked: Generation) -> Generation:
    if not 0 <= (asked.temperature or 0) < math.inf or (
        asked.max_tokens is not None and asked.max_tokens < 1
    ):
        raise MumuError("--max-tokens must be at least 1, and --temperature at least 0.")
    return msgspec.structs.replace(asked, max_tokens=asked.max_tokens or track.max_tokens(variant))


def _default_folder(context: Context, samples: bool) -> Path:
    variant = re.sub(r"\W+", "-", context.variant.label.lower().replace(" options", ""))
    words = (short_name(context.model.name), context.track, variant, "samples" if samples else "")
    return Path("outputs", "qa", "_".join(filter(None, words)))


def _ask_the_rest(
    run: RunFolder, model: Model, requests: list[_Request], generation: Generation, progress: Progress
) -> None:
    stored = run.answers()
    run.rewrite(stored.values())  # Drops a line that a kill cut short, before another is added to it.
    new = [request for request in requests if _key(request) not in stored]
    failed = [request for request in requests if _key(request) in stored and not stored[_key(request)].reply]
    done = len(requests) - len(new) - len(failed)
    if stored:
        logger.info("Resuming %s: %d answered, %d to ask.", run.path, done, len(requests) - done)
    if beyond := len(stored.keys() - set(map(_key, requests))):
        logger.info("The result also counts %d earlier answers outside this selection.", beyond)
    track = track_named(run.context.track)
    progress(track.title, done, len(requests))
    with run.appending() as append:

        def keep(label: tuple[Question, Shift], outcome: Reply | Exception) -> None:
            nonlocal done
            append(answer_values(*label, outcome) | track.stored_fields(run.context.variant))
            done += 1
            progress(track.title, done, len(requests))

        # Earlier failures go last, so that questions that always fail cannot hold up the others.
        ask_all(model, new + failed, generation, keep, answered_before=any(a.reply for a in stored.values()))


def _key(request: _Request) -> tuple[str, Shift]:
    (question, shift), _ = request
    return question.id, shift


def _put_in_order(run: RunFolder, data: Data) -> None:
    """Sort the stored answers into the order of the data."""
    place = {question_id: position for position, question_id in enumerate(data.questions)}
    answers = run.answers().values()
    run.rewrite(sorted(answers, key=lambda answer: (place.get(answer.id, len(place)), answer.shift or 0)))
    run.copy_for_evaluator()
