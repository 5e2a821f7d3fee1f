"""Choosing NMS, beams, tag thresholds and the input size on a validation split, for the final score."""

import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from mumu_baseline.checkpoint import Checkpoint, open_checkpoint, package_code
from mumu_baseline.config import changed
from mumu_baseline.data.index import labels_digest
from mumu_baseline.evaluation.comparison import split_role
from mumu_baseline.evaluation.differences import Difference, too_few_notes
from mumu_baseline.evaluation.scoring import cached_reference
from mumu_baseline.loading import changed_settings, load_torch_model
from mumu_baseline.runs import MODEL_FOLDER, RUN_FORMAT, Run, digest_of
from mumu_baseline.runtime.settings import SETTINGS_FILE
from mumu_baseline.tuning.scoring import Candidate, CandidateScorer
from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.common.outputs import FolderKind, claim_output
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.reference.stored import checked_skip
from mumu_scoring.rules import Rules
from mumu_scoring.split import load_split

TUNED_RUN = FolderKind("tuned run")
TUNING_FORMAT = 1
TUNING_FILE = "tuning.json"

_HEAD_IOUS = (0.4, 0.5, 0.6, 0.7)
_GENERATED_IOUS = (0.5, 0.7, 0.9)
_BEAMS = (1, 3, 6)
_SIZE_FACTORS = (0.75, 1.25)


class Trial(msgspec.Struct, frozen=True):
    key: str
    value: str
    gain: Difference | None
    """In the final score, over the value before. That value's own row has None."""
    chosen: bool
    seconds: float | None
    """For one photo. Only input sizes have it."""


class Tuning(msgspec.Struct, frozen=True, kw_only=True):
    """The content of tuning.json."""

    format_version: int = TUNING_FORMAT
    images: int
    trials: list[Trial]
    before: dict[str, float]
    after: dict[str, float]
    efficiency: float
    notes: list[str]


def tune(
    model: Path | str,
    data: Path | str,
    out: Path | str,
    *,
    sizes: Sequence[int] | None = None,
    skip: Collection[str] = (),
    changes: dict[str, Any] | None = None,
    rules: Rules | None = None,
    progress: Progress = no_progress,
) -> Tuning:
    """Write a copy of a run, an export or a package, with the settings that clearly gain on the split `data`.

    `changes` to the `predict` options are where the search starts. A stopped call resumes.
    """
    checkpoint, split, skipped = open_checkpoint(model), load_split(data), checked_skip(skip)
    role, changes = split_role(checkpoint, split), changes or {}
    with claim_output(out, TUNED_RUN, [checkpoint.path, data]) as output:
        if split.secret or role == "training":
            what = "a secret test split" if split.secret else f"a split that {model} was trained on"
            raise MumuError(f"{data} is {what}. Tune on a validation split: `mumu data split` makes one.")
        reference = cached_reference(split, rules or checkpoint.rules, skipped, progress)
        truth = reference.truth
        if not (reference.scored_tag_count or len(truth.object_rows) or len(truth.captioned_rows)):
            raise MumuError(f"{data} has no labels that can be scored, so there is nothing to tune on.")
        code = list(map(fingerprint, package_code().values()))
        work = output.work_folder / digest_of(checkpoint.fingerprint, split.fingerprint(progress), code)
        scorer = CandidateScorer(checkpoint, changes, split, reference, work, progress)
        trials, baseline, best = _search(scorer, _other_sizes(scorer, sizes), role == "validation")
        notes = [*reference.notes, *too_few_notes(reference)]
        if reference.gaps:
            notes.append("A part of the final score is skipped or has no labels, and counts as 0 here.")
        if role == "validation":
            notes.append(
                "The model was validated on this split before, which favours its current thresholds."
            )
        tuning = Tuning(
            images=len(reference.image_ids),
            trials=trials,
            before=scorer.score(baseline).values,
            after=scorer.score(best).values,
            efficiency=scorer.passes[best.image_size].efficiency,
            notes=notes,
        )
        (fitted,) = scorer.fitted_settings(best, [np.arange(tuning.images)])
        with output.replacing() as folder:
            _write_run(checkpoint, scorer.changes_of(best), fitted.thresholds, labels_digest(split), folder)
            write_json(folder / TUNING_FILE, msgspec.to_builtins(tuning))
    return tuning


def _other_sizes(scorer: CandidateScorer, sizes: Sequence[int] | None) -> list[int]:
    current, step = scorer.start.image_size, scorer.model.settings.architecture.size_step
    if sizes is None and not scorer.runner.checkpoint.is_onnx:
        sizes = [max(1, round(current * factor / step)) * step for factor in _SIZE_FACTORS]
        sizes = [min(size, scorer.model.max_image_size or size) for size in sizes]
    others = sorted(set(sizes or ()) - {current})
    for size in others:  # A size that the model cannot take is refused before any work.
        scorer.predictor(scorer.start._replace(image_size=size))
    return others


def _search(
    scorer: CandidateScorer, sizes: Sequence[int], is_validated: bool
) -> tuple[list[Trial], Candidate, Candidate]:
    """Coordinate search. Returns the trials, the candidate to compare the best with, and the best."""
    trials, start, settings = [], scorer.start, scorer.model.settings

    def choose(key: str, label: str, baseline: Candidate, others: Mapping[str, Candidate]) -> Candidate:
        gains = {candidate: scorer.gain(candidate, baseline) for candidate in others.values()}
        clear = [candidate for candidate, gain in gains.items() if gain.value > 0 and not gain.within_noise]
        winner = max(clear, key=lambda candidate: gains[candidate].value, default=baseline)
        for value, candidate in {label: baseline, **others}.items():
            seconds = scorer.passes[candidate.image_size].seconds if key == "model.image_size" else None
            trials.append(Trial(key, value, gains.get(candidate), candidate == winner, seconds))
        return winner

    has_head = settings.box_source in ("head", "fused") and not scorer.runner.checkpoint.is_onnx
    grid: dict[str, Sequence[Any]] = {
        "head_nms_iou": _HEAD_IOUS if has_head else (),
        "nms_iou": _GENERATED_IOUS if settings.box_source in ("generated", "fused") else (),
        "beams": _BEAMS if settings.generates_captions else (),
    }
    grid = {name: [x for x in values if x != getattr(start, name)] for name, values in grid.items()}
    scorer.predict(best := start, grid["head_nms_iou"], grid["beams"])
    for name, values in grid.items():
        if others := {str(value): best._replace(**{name: value}) for value in values}:
            best = choose(f"predict.{name}", str(getattr(best, name)), best, others)
    if settings.thresholds and scorer.reference.scored_tag_count:
        best = choose("tag thresholds", "current", best, {"refitted": best._replace(refits_thresholds=True)})
    if not sizes:
        return trials, start, best

    # Thresholds that were fitted to this split would favour the current size, so all sizes get new ones.
    baseline = best._replace(refits_thresholds=best.refits_thresholds or is_validated)
    others = {}
    for size in sizes:
        scorer.predict(resized := baseline._replace(image_size=size))
        others[str(size)] = resized
        if not resized.refits_thresholds and any(trial.key == "tag thresholds" for trial in trials):
            others[f"{size}, refitted thresholds"] = resized._replace(refits_thresholds=True)
    winner = choose("model.image_size", str(best.image_size), baseline, others)
    if winner == baseline:
        return trials, start, best
    return trials, start._replace(refits_thresholds=is_validated), winner


def _write_run(
    checkpoint: Checkpoint, changes: dict[str, Any], thresholds: dict[str, float], digest: str, folder: Path
) -> None:
    target = folder / MODEL_FOLDER
    if checkpoint.is_onnx:
        shutil.copytree(checkpoint.folder, target)
        settings = changed_settings(checkpoint, changes)
    else:  # A list of categories changes the box head too.
        (model := load_torch_model(checkpoint, changes)).save(target)
        settings = model.settings
    settings = replace(settings, thresholds=thresholds)
    (target / SETTINGS_FILE).write_bytes(msgspec.yaml.encode(settings))
    provenance, config = checkpoint.provenance, checkpoint.config
    if config:
        # --init takes the options from the config, which keeps the size that the weights learned at.
        size = config.model.image_size or checkpoint.settings.architecture.image_size
        config = replace(changed(config, {"model": {"image_size": size}}), predict=settings.predict)
        provenance = replace(provenance, config=config.portable())
    digests = tuple(dict.fromkeys((*provenance.validation_digests, digest)))
    replace(provenance, validation_digests=digests).save(target)
    if run := checkpoint.run:
        plan = replace(run.info.plan, config=config)
        Run(folder, run.info).updated(format_version=RUN_FORMAT, plan=plan, finished=True)
