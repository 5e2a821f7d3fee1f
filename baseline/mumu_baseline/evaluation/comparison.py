"""Models side by side: scores, paired differences, configs and the images on which they differ."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from mumu_baseline.checkpoint import Checkpoint
from mumu_baseline.config import flattened
from mumu_baseline.data.index import digests_with_origins
from mumu_baseline.evaluation.differences import COST_NAMES, Difference, paired_differences, too_few_notes
from mumu_baseline.evaluation.predicting import Model, as_config_keys
from mumu_baseline.evaluation.scoring import Evaluator, ModelScores, read_predictions
from mumu_scoring.html import render_page
from mumu_scoring.metrics.totals import score_names
from mumu_scoring.reference.stored import Reference
from mumu_scoring.report.files import PAGE_FILE
from mumu_scoring.report.gallery import Example, ExampleMaker, image_measures
from mumu_scoring.scoring import EMPTY_GROUP_NOTES, NO_FINAL_NOTE, skipped_note
from mumu_scoring.split import Split
from mumu_scoring.submission.findings import Finding

EVALUATION_FORMAT = 2
COMPARISON_PAGE = "comparison.html"
_IMAGES_SHOWN = 3
_MAX_VALUE_LENGTH = 80


class NamespaceScore(msgspec.Struct, frozen=True):
    macro_f1: float
    scored_tags: int
    all_tags: int


class Evaluated(msgspec.Struct, frozen=True):
    name: str
    path: str
    page: str
    scores: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    differences: dict[str, Difference]
    """To the first model, on the same bootstrap samples."""
    errors: dict[str, float]
    notes: list[str]
    warnings: list[str]
    namespaces: dict[str, NamespaceScore] = {}
    """A by namespace. A secret split gives none."""


class Evaluation(msgspec.Struct, frozen=True, kw_only=True):
    """The content of evaluation.json. Its pages lie in the same folder."""

    format_version: int = EVALUATION_FORMAT
    data: str
    images: int
    page: str
    titles: dict[str, str]
    """Of the scores that tables show. That of A says how many tags it covers."""
    models: list[Evaluated]
    constant: dict[str, float]
    config_differences: dict[str, list[Any]]
    """For each key, each model's value."""
    notes: list[str]


def compare(scored: Mapping[str, ModelScores], evaluator: Evaluator) -> Evaluation:
    first, reference = next(iter(scored.values())), evaluator.reference
    shared = [n for n in first.details["notes"] if all(n in s.details["notes"] for s in scored.values())]
    models = [
        Evaluated(
            name=name,
            path=str(scores.model.path),
            page=f"{name}/{PAGE_FILE}" if len(scored) > 1 else PAGE_FILE,
            scores=scores.details["scores"],
            intervals={key: (low, high) for key, (low, high) in scores.details.get("intervals", {}).items()},
            differences={} if scores is first else paired_differences(scores.scores, first.scores, reference),
            errors=scores.details.get("errors", {}),
            notes=[
                *(note for note in scores.details["notes"] if note not in shared),
                *_tags_note(scores.model),
                *_costs_note(scores),
            ],
            warnings=[
                *(str(Finding(**warning)) for warning in scores.details["warnings"]),
                *_leakage_warnings(scores.model, evaluator.split),
            ],
            namespaces=dict(_namespace_scores(scores, reference)),
        )
        for name, scores in scored.items()
    ]
    titles = score_names(reference.scored_tag_count, len(reference.rules.tag_labels))
    if reference.skipped and "cider" in models[0].scores and "captioning" not in models[0].scores:
        skipped = " and ".join(titles[name] for name in reference.skipped)
        shared = [note for note in shared if note not in (skipped_note(reference.skipped), NO_FINAL_NOTE)]
        shared.append(
            f"Without {skipped}, C and the final score are missing. CIDEr-D stands for the captions."
        )
    shown = {name for model in models for name in model.scores}
    if not set(shared).isdisjoint(EMPTY_GROUP_NOTES.values()):
        shown -= EMPTY_GROUP_NOTES.keys()
    return Evaluation(
        data=str(evaluator.split.folder),
        images=len(evaluator.images),
        page=COMPARISON_PAGE if len(scored) > 1 else PAGE_FILE,
        titles={name: title for name, title in titles.items() if name in shown},
        models=models,
        constant=evaluator.constant,
        config_differences=_config_differences([_config(scores.model) for scores in scored.values()]),
        notes=[*shared, *(too_few_notes(reference) if len(scored) > 1 else ())],
    )


def _namespace_scores(scores: ModelScores, reference: Reference) -> Iterator[tuple[str, NamespaceScore]]:
    for namespace, labels in reference.rules.tags.items():
        if f1 := [tag["f1"] for tag in scores.details.get("tags", ()) if tag["namespace"] == namespace]:
            yield namespace, NamespaceScore(sum(f1) / len(f1), len(f1), len(labels))


def _tags_note(model: Model) -> Iterator[str]:
    if model.checkpoint:
        yield model.checkpoint.settings.tag_coverage


def _costs_note(scores: ModelScores) -> Iterator[str]:
    if device := scores.costs.measured_on:
        yield f"Its costs were measured on {device}."
    elif scores.costs.figures:
        yield "Its costs are those that it declares."


def split_role(checkpoint: Checkpoint, split: Split) -> Literal["training", "validation"] | None:
    """What the model has used this split for."""
    digests, folder, run = digests_with_origins(split), split.folder.resolve(), checkpoint.run
    # The path still tells when the labels have been corrected since.
    if digests.intersection(checkpoint.provenance.train_digests) or (run and folder in run.splits):
        return "training"
    if digests.intersection(checkpoint.provenance.validation_digests) or (
        run and run.info.validation == str(folder)
    ):
        return "validation"
    return None


def _leakage_warnings(model: Model, split: Split) -> Iterator[str]:
    role = model.checkpoint and split_role(model.checkpoint, split)
    if role == "training":
        yield "It was trained on this split, so its scores are too high."
    elif role == "validation":
        yield "It was validated or tuned on this split, so its scores are a little high."


def _config(model: Model) -> dict[str, Any]:
    """How it was made, by dotted keys."""
    if (checkpoint := model.checkpoint) is None:
        return {}
    values = checkpoint.config.portable() if checkpoint.config else {}
    if run := checkpoint.run:
        sources = {key: getattr(run.info, key) for key in ("validation", "init", "teacher")}
        values["data"] = {"training": run.info.splits, **sources}
    settings = checkpoint.settings
    stored = {"predict": settings.predict, "model": {"image_size": settings.architecture.image_size}}
    return flattened(values) | flattened(stored) | as_config_keys(model.changes)


def _config_differences(configs: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """A key is compared among the models that have its section, so that other kinds of model add nothing."""
    sections = [{key.partition(".")[0] for key in config} for config in configs]
    differences = {}
    for key in dict.fromkeys(key for config in configs for key in config if key != "name"):
        section = key.partition(".")[0]
        values = [c.get(key) for c, present in zip(configs, sections, strict=True) if section in present]
        if any(value != values[0] for value in values):
            differences[key] = [config.get(key) for config in configs]
    return differences


class Row(NamedTuple):
    """A line of the table of scores, as text for the terminal and the page."""

    title: str
    values: list[str]
    intervals: list[str]
    differences: list[Difference | None]
    constant: str


def score_rows(evaluation: Evaluation) -> Iterator[Row]:
    models = evaluation.models
    for name, title in evaluation.titles.items():
        digits = 3 if name in COST_NAMES else 1
        yield Row(
            title,
            [f"{m.scores[name]:.{digits}f}" if name in m.scores else "missing" for m in models],
            ["{:.1f} to {:.1f}".format(*m.intervals[name]) if name in m.intervals else "" for m in models],
            [model.differences.get(name) for model in models],
            f"{evaluation.constant[name]:.1f}" if name in evaluation.constant else "",
        )
        for namespace, part in models[0].namespaces.items() if name == "tagging" else ():
            values = [f"{model.namespaces[namespace].macro_f1:.1f}" for model in models]
            title = f"A, {namespace} ({part.scored_tags} of {part.all_tags} tags)"
            yield Row(title, values, [""] * len(models), [None] * len(models), "")


def config_rows(evaluation: Evaluation) -> list[list[str]]:
    def as_text(value: Any) -> str:
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = ", ".join(value) or None
        if not isinstance(value, str):
            value = "-" if value is None else json.dumps(value, ensure_ascii=False)
        return value if len(value) <= _MAX_VALUE_LENGTH else "…" + value[-_MAX_VALUE_LENGTH:]

    return [[key, *map(as_text, values)] for key, values in evaluation.config_differences.items()]


class Contrast(NamedTuple):
    """The images on which the models differ most in one task, each with every model's prediction."""

    task: str
    measure: str
    images: list[list[Example]]


def _contrasts(scored: list[ModelScores], evaluator: Evaluator) -> Iterator[Contrast]:
    reference, images = evaluator.reference, evaluator.images
    ids, maker = reference.image_ids, ExampleMaker(reference, images, evaluator.file_names)
    measures = [image_measures(scores.stats, reference) for scores in scored]
    for task, (measure, _) in measures[0].items():
        values = np.stack([by_task[task][1] for by_task in measures])  # (models, images)
        spread = np.nan_to_num(np.ptp(values, axis=0))
        rows = [row for row in np.argsort(-spread, kind="stable")[:_IMAGES_SHOWN].tolist() if spread[row]]
        examples: dict[int, list[Example]] = {row: [] for row in rows}
        for scores, image_values in zip(scored, values, strict=True) if rows else ():
            for prediction in read_predictions(scores.journal, {ids[row]: images[ids[row]] for row in rows}):
                row = ids.index(prediction.image_id)
                example = maker.example(row, float(image_values[row]), prediction)
                examples[row].append(
                    example if task == "Detection" else replace(example, boxes=[], true_boxes=[])
                )
        if examples:
            yield Contrast(task, measure, list(examples.values()))


def render_comparison(evaluation: Evaluation, scored: Mapping[str, ModelScores], evaluator: Evaluator) -> str:
    hidden = evaluator.reference.hidden
    return render_page(
        Path(__file__).with_suffix(".html"),
        evaluation=evaluation,
        rows=list(score_rows(evaluation)),
        config=config_rows(evaluation),
        hidden=hidden,
        contrasts=[] if hidden else list(_contrasts(list(scored.values()), evaluator)),
    )
