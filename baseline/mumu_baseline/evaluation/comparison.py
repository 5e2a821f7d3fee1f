"""Models side by side: scores, paired differences, configs and the images on which they differ."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mumu_baseline.evaluation.models import Model, RunModel
from mumu_baseline.evaluation.scored import COSTS, COSTS_NOTE, Bench, Scored
from mumu_scoring.html import render_page
from mumu_scoring.metrics.bootstrap import gap_interval
from mumu_scoring.metrics.totals import SCORE_NAMES
from mumu_scoring.report.files import PAGE_FILE
from mumu_scoring.report.gallery import Example, ExampleMaker, image_measures
from mumu_scoring.scoring import DECIMALS, EMPTY_GROUP_NOTES, NO_FINAL_NOTE, skipped_note
from mumu_scoring.submission.findings import Finding

EVALUATION_FORMAT = 1
COMPARISON_PAGE = "comparison.html"
_IMAGES_SHOWN = 3
_LONGEST_VALUE = 80


class Difference(msgspec.Struct, frozen=True):
    value: float
    low: float
    high: float
    within_noise: bool


class Evaluated(msgspec.Struct, frozen=True):
    name: str
    path: str
    page: str
    scores: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    differences: dict[str, Difference]
    """To the first model, on the same draws of images."""
    errors: dict[str, float]
    notes: list[str]
    warnings: list[str]


class Evaluation(msgspec.Struct, frozen=True, kw_only=True):
    """The content of evaluation.json. Its pages lie in the same folder."""

    format_version: int = EVALUATION_FORMAT
    data: str
    images: int
    page: str
    models: list[Evaluated]
    constant: dict[str, float]
    config_differences: dict[str, list[Any]]
    """For each key, each model's value."""
    notes: list[str]


def compare(scored: Mapping[str, Scored], bench: Bench) -> Evaluation:
    first, alone = next(iter(scored.values())), len(scored) == 1
    shared = [
        note for note in first.details["notes"] if all(note in s.details["notes"] for s in scored.values())
    ]
    shared = [note for note in shared if not note.startswith(COSTS_NOTE)]
    told = list(_missing(first, bench))
    replaced = (skipped_note(bench.reference.skipped), NO_FINAL_NOTE) if told else ()
    models = [
        Evaluated(
            name=name,
            path=str(each.model.path),
            page=PAGE_FILE if alone else f"{name}/{PAGE_FILE}",
            scores=each.details["scores"],
            intervals={key: (low, high) for key, (low, high) in each.details.get("intervals", {}).items()},
            differences={} if each is first else dict(_differences(each, first)),
            errors=each.details.get("errors", {}),
            notes=[note for note in each.details["notes"] if note not in shared],
            warnings=[str(Finding(**warning)) for warning in each.details["warnings"]]
            + list(_flattery(each.model, bench.split.folder.resolve())),
        )
        for name, each in scored.items()
    ]
    return Evaluation(
        data=str(bench.split.folder),
        images=len(bench.images),
        page=PAGE_FILE if alone else COMPARISON_PAGE,
        models=models,
        constant=bench.constant,
        config_differences=_config_differences([each.model.config for each in scored.values()]),
        notes=[*(note for note in shared if note not in replaced), *told],
    )


def _flattery(model: Model, split: Path) -> Iterator[str]:
    if isinstance(model, RunModel):
        if split in model.run.splits:
            yield "It was trained on this split, so its scores are too high."
        elif str(split) == model.run.info.validation:
            yield "It chose its thresholds and its best step on this split, which flatters it."


def _missing(scored: Scored, bench: Bench) -> Iterator[str]:
    skipped, scores = bench.reference.skipped, scored.details["scores"]
    if "cider" in scores and "captioning" not in scores:
        names = " and ".join(SCORE_NAMES[name] for name in skipped)
        yield f"Without {names}, C and the final score are missing. CIDEr-D stands for the captions."


def _differences(scored: Scored, first: Scored) -> Iterator[tuple[str, Difference]]:
    ours, theirs = scored.details["scores"], first.details["scores"]
    for name in (name for name in ours if name in theirs and name not in COSTS):
        gap = ours[name] - theirs[name]
        low, high = gap_interval(gap, scored.samples[name] - first.samples[name])
        yield name, Difference(gap, low, high, round(low, DECIMALS) <= 0 <= round(high, DECIMALS))


def _config_differences(configs: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """A key is compared among the models that have its section, so that other kinds of config add nothing."""
    sections = [{key.partition(".")[0] for key in config} for config in configs]
    for own in sections:
        own.update(["heads"] * ("train" in own))
    found = {}
    for key in dict.fromkeys(key for config in configs for key in config if key != "name"):
        values = [
            c.get(key) for c, own in zip(configs, sections, strict=True) if key.partition(".")[0] in own
        ]
        if any(value != values[0] for value in values):
            found[key] = [config.get(key) for config in configs]
    return found


@dataclass(frozen=True)
class Row:
    """A line of the table of scores, as text for the terminal and the page."""

    title: str
    values: list[str]
    intervals: list[str]
    differences: list[Difference | None]
    constant: str


def score_rows(evaluation: Evaluation) -> list[Row]:
    models, rows = evaluation.models, []
    has_one_group = not set(evaluation.notes).isdisjoint(EMPTY_GROUP_NOTES.values())
    for name, title in SCORE_NAMES.items():
        if not any(name in model.scores for model in models) or (has_one_group and name.startswith("map_")):
            continue
        digits = 3 if name in COSTS else 1
        rows.append(
            Row(
                title,
                [f"{m.scores[name]:.{digits}f}" if name in m.scores else "missing" for m in models],
                [
                    "{:.1f} to {:.1f}".format(*m.intervals[name]) if name in m.intervals else ""
                    for m in models
                ],
                [model.differences.get(name) for model in models],
                f"{evaluation.constant[name]:.1f}" if name in evaluation.constant else "",
            )
        )
    return rows


def config_rows(evaluation: Evaluation) -> list[list[str]]:
    def text(value: Any) -> str:
        if isinstance(value, list) and all(isinstance(each, str) for each in value):
            value = ", ".join(value) or None
        whole = (
            "-"
            if value is None
            else value
            if isinstance(value, str)
            else json.dumps(value, ensure_ascii=False)
        )
        return whole if len(whole) <= _LONGEST_VALUE else "…" + whole[-_LONGEST_VALUE:]

    return [[key, *map(text, values)] for key, values in evaluation.config_differences.items()]


@dataclass(frozen=True)
class Contrast:
    """The images on which the models differ most in one task, each with every model's prediction."""

    task: str
    measure: str
    images: list[list[Example]]


def _contrasts(scored: Mapping[str, Scored], bench: Bench) -> Iterator[Contrast]:
    ids, maker = bench.reference.image_ids, ExampleMaker(bench.reference, bench.images)
    measures = [image_measures(each.stats, bench.reference) for each in scored.values()]
    values = {task: np.stack([own[task][1] for own in measures]) for task in measures[0]}
    chosen = {}
    for task, table in values.items():
        spread = np.nan_to_num(np.ptp(table, axis=0))
        chosen[task] = [
            row for row in np.argsort(-spread, kind="stable")[:_IMAGES_SHOWN].tolist() if spread[row]
        ]
    names = {ids[row] for rows in chosen.values() for row in rows}
    said = [{found.image_id: found for found in each.predictions(names)} for each in scored.values()]
    for task, rows in chosen.items():
        images = [
            [
                maker.example(row, float(own[row]), by_id[ids[row]])
                for own, by_id in zip(values[task], said, strict=True)
            ]
            for row in rows
        ]
        if task != "Detection":
            images = [[replace(each, boxes=[], true_boxes=[]) for each in row] for row in images]
        if images:
            yield Contrast(task, measures[0][task][0], images)


def render_comparison(evaluation: Evaluation, scored: Mapping[str, Scored], bench: Bench) -> str:
    return render_page(
        Path(__file__).with_suffix(".html"),
        evaluation=evaluation,
        rows=score_rows(evaluation),
        config=config_rows(evaluation),
        contrasts=list(_contrasts(scored, bench)),
    )
