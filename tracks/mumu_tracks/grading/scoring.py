"""Grading stored answers: our own runs, and the benchmarks' published result files."""

import dataclasses
from pathlib import Path
from typing import Any

import msgspec

from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress, no_progress
from mumu_tracks.benchmarks.catalog import track_named
from mumu_tracks.benchmarks.cmmu import Cmmu
from mumu_tracks.benchmarks.variant import Variant
from mumu_tracks.datasets.loading import load_data, setting_of
from mumu_tracks.grading.answer_sets import AnswerSet, find_answer_sets
from mumu_tracks.grading.grader import grade
from mumu_tracks.grading.judge import Judge
from mumu_tracks.grading.results import Result
from mumu_tracks.models import Model


def score_all(
    track: str,
    path: str | Path,
    *,
    data: str | Path | None = None,
    revision: str | None = None,
    variant: Variant | None = None,
    guess_seed: int | None = None,
    judge: Model | None = None,
    extraction: str = "official",
    progress: Progress = no_progress,
) -> list[Result]:
    """Grade each run in a file, a folder or an archive, which are only read.

    The right answers come from `data` if it is given, and else from the records themselves.
    `variant` states what the files do not. With `guess_seed`, an unparsed reply gets a random guess.
    `extraction` is "official" for the benchmark's own rules for reading a reply, or "strict".
    """
    benchmark = track_named(track)
    if judge and benchmark.name != Cmmu.name:
        raise MumuError(f"A judge grades only CMMU's blanks. No model grades {benchmark.title}.")
    if revision and data is None:
        raise MumuError("--revision needs --data, which names the data set on the hub.")
    stated = benchmark.checked(variant or Variant())
    grader = Judge(judge, progress) if judge else None
    results = []
    for found in find_answer_sets(Path(path), benchmark):
        found, key = _with_stated(found, stated), None
        if data is not None:
            setting = found.context.variant.setting or setting_of(data)
            if benchmark.defaults.setting and not setting and not Path(data).is_file():
                raise MumuError(f"The name of {found.source} does not tell its setting. Add --setting.")
            wanted = Variant(
                setting=setting if benchmark.defaults.setting else None, split=found.context.variant.split
            )
            loaded = load_data(benchmark, data, wanted, revision)
            found, key = _replace_context(_with_stated(found, wanted), data=loaded.info), loaded.questions
        results.append(grade(found, key, guess_seed=guess_seed, judge=grader, extraction=extraction))
    return results


def score_answers(track: str, path: str | Path, **options: Any) -> Result:
    """`score_all` for a path that holds one run."""
    results = score_all(track, path, **options)
    if len(results) > 1:
        sources = "".join(f"\n  {result.source}" for result in results)
        raise MumuError(f"{path} holds {len(results)} runs, which are never merged. Name one:{sources}")
    return results[0]


def _with_stated(found: AnswerSet, stated: Variant) -> AnswerSet:
    recorded = found.context.variant.given()
    for field, value in stated.given().items():
        if recorded.get(field, value) != value:
            raise MumuError(f'{found.source} has the {field} "{recorded[field]}", not "{value}".')
    return _replace_context(found, variant=stated.over(found.context.variant))


def _replace_context(found: AnswerSet, **changes: object) -> AnswerSet:
    return dataclasses.replace(found, context=msgspec.structs.replace(found.context, **changes))
