"""One model's predictions, costs and scores on a split. Each goes into the cache as it is made."""

import json
import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mumu_baseline.checkpoint import Checkpoint
from mumu_baseline.evaluation.constant import constant_scores
from mumu_baseline.evaluation.differences import COST_NAMES, Scores
from mumu_baseline.evaluation.predicting import Model, as_config_keys
from mumu_baseline.evaluation.tags_only import predict_tags
from mumu_baseline.evaluation.variants import VariantRunner
from mumu_baseline.loading import as_prediction
from mumu_baseline.profiling import declared_figures, measure
from mumu_baseline.runs import digest_of
from mumu_baseline.runtime.images import UnreadableImageError
from mumu_baseline.runtime.predictor import ImageInput
from mumu_ingestion.errors import RunError
from mumu_ingestion.profiling import Profile
from mumu_scoring.common.atomic import remove, scratch_folder, swap_folder, write_json
from mumu_scoring.common.cache import cache_entry, cached_file
from mumu_scoring.common.errors import SubmissionError, listed, require
from mumu_scoring.common.files import is_concealed, is_litter
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.common.project_files import cache_folder
from mumu_scoring.common.textfiles import read_json
from mumu_scoring.metrics.bootstrap import interval, resample_scores
from mumu_scoring.metrics.per_image import PerImageStats
from mumu_scoring.predictions import ModelInfo, Prediction
from mumu_scoring.reference.preparing import prepare_reference
from mumu_scoring.reference.stored import Reference
from mumu_scoring.report.files import DETAILS_FILE, write_result
from mumu_scoring.report.gallery import gallery
from mumu_scoring.rules import Rules
from mumu_scoring.scoring import DECIMALS, score_validated
from mumu_scoring.split import Split
from mumu_scoring.submission.checks import check_contents
from mumu_scoring.submission.collapse import collapse_warnings
from mumu_scoring.submission.columns import collect
from mumu_scoring.submission.findings import Findings
from mumu_scoring.submission.predicting import (
    check_unreadable,
    empty_prediction,
    finished_predictions,
    missing_images,
    recording_predictions,
)
from mumu_scoring.submission.validation import validate_submission
from mumu_scoring.text_rules import shorten_caption
from mumu_scoring.version import __version__

logger = logging.getLogger(__name__)

_STATS_FILE, _SAMPLES_FILE, _COSTS_FILE = "stats.npz", "samples.npz", "costs.json"


class Costs(msgspec.Struct, frozen=True):
    figures: ModelInfo | None = None
    measured_on: str | None = None
    problem: str | None = None


@dataclass(frozen=True)
class ModelScores:
    model: Model
    folder: Path
    """With the files that `mumu score` writes."""
    journal: Path
    details: dict[str, Any]
    costs: Costs
    stats: PerImageStats
    scores: Scores


def _cache(*parts: str) -> Path:
    return cache_folder().joinpath("evaluations", *parts)


def cached_reference(split: Split, rules: Rules, skip: Collection[str], progress: Progress) -> Reference:
    key = digest_of(str(split.folder.resolve()), sorted(skip), rules, split.secret)
    with cache_entry(_cache("references", key)) as folder:
        return prepare_reference(split.folder, folder, rules=rules, skip=skip, progress=progress)


def read_predictions(journal: Path, images: Mapping[str, Path]) -> Iterator[Prediction]:
    """An image that could not be read gets an empty one."""
    waiting = dict(images)
    for prediction in finished_predictions(journal, images):
        del waiting[prediction.image_id]
        yield prediction
    yield from map(empty_prediction, waiting)


def _model_fingerprint(model: Model) -> str:
    checkpoint = model.checkpoint
    is_run = checkpoint and checkpoint.run
    files = checkpoint.fingerprint if checkpoint and is_run else fingerprint(model.path, skip=is_litter)
    # In a checkout, a participant changes the prediction code between two evaluations.
    unused = ("configs", "data", "evaluation", "export", "training", "tuning")
    code = checkpoint and fingerprint(
        Path(__file__).parents[1], skip=lambda n: is_concealed(n) or n in unused
    )
    return digest_of(__version__, files, code)


@contextmanager
def _cached_version(model: Model) -> Iterator[Path]:
    """Hold the cache of a model's present files, and remove that of its earlier ones."""
    with cache_entry(_cache("models", digest_of(str(model.path.resolve())))) as entry:
        version = entry / _model_fingerprint(model)
        for outdated in set(entry.glob("*")) - {version}:
            remove(outdated)
        yield version


def measure_checkpoint(
    checkpoint: Checkpoint, changes: dict[str, Any], images: Sequence[Path], beside: Path
) -> Profile:
    """It is packed anew, so that only MUMU's code runs outside the sandbox."""
    packing = require("mumu_baseline.packing", "baseline")
    with scratch_folder(beside) as package:
        packing.write_package(checkpoint, None if checkpoint.is_onnx else changes, package)
        packing.free_memory()
        return measure(package, images)


@dataclass(frozen=True)
class Evaluator:
    split: Split
    reference: Reference
    file_names: Mapping[str, str] = field(default_factory=dict)
    allow_unreadable: bool = False
    with_costs: bool = False
    progress: Progress = no_progress

    @cached_property
    def images(self) -> dict[str, Path]:
        return {record.image_id: self.split.image_path(record) for record in self.split.records()}

    @cached_property
    def constant(self) -> dict[str, float]:
        """What an answer scores that ignores the image. It is made of labels, so a secret split has none."""
        if self.reference.hidden:
            return {}
        path = _cache("constants", f"{digest_of(__version__, self.reference.digest)}.json")
        return read_json(cached_file(path, self._write_constant))

    def _write_constant(self, path: Path) -> None:
        path.write_text(json.dumps(constant_scores(list(self.split.records()), self.reference)))

    @cached_property
    def _digest(self) -> str:
        data = self.reference.digest, self.split.fingerprint(self.progress), self.file_names
        # NumPy does not promise the same draws from one version to the next.
        return digest_of(data, self.allow_unreadable, self.with_costs, np.__version__)

    @cached_property
    def _has_only_tags(self) -> bool:
        return all(record.objects is None and not record.captions for record in self.split.records())

    def _journal(self, version: Path, model: Model) -> Path:
        # Predictions of tags alone would be wrong once the split has other labels.
        labels = self.reference.digest if self._has_only_tags else None
        data = digest_of(str(self.split.folder.resolve()), self.reference.rules, labels)
        return version / digest_of(model.changes) / data

    def predict_variants(self, models: Sequence[Model]) -> None:
        """Fill the cache for the models that differ only in their options, with one pass of their encoder."""
        for path, checkpoint in {model.path: model.checkpoint for model in models}.items():
            variants = {digest_of(m.changes): m for m in models if m.path == path and m.checkpoint}
            if checkpoint and len(variants) > 1:
                self._predict_together(VariantRunner(checkpoint), list(variants.values()))

    def _predict_together(self, runner: VariantRunner, variants: Sequence[Model]) -> None:
        with _cached_version(variants[0]) as version, ExitStack() as stack:
            jobs, images = [], {}
            for model in variants:
                if missing := missing_images(journal := self._journal(version, model), self.images):
                    record = stack.enter_context(recording_predictions(journal, missing))
                    jobs.append((runner.predictor(model.changes), model, missing, record))
                    images.update(missing)
            results = runner.run([job[0] for job in jobs], list(map(ImageInput, images.values())))
            for done, (name, outputs) in enumerate(zip(images, results, strict=True), start=1):
                for (predictor, model, missing, record), output in zip(jobs, outputs, strict=True):
                    # `score` reports the unreadable ones.
                    if name in missing and not isinstance(output, UnreadableImageError):
                        record(self._checked(as_prediction(name, predictor.postprocess(output)), model))
                self.progress(f"Predicting with {len(jobs)} variants of {model.path}", done, len(images))

    def score(self, model: Model) -> ModelScores:
        with _cached_version(model) as version:
            journal = self._journal(version, model)
            work = journal.parent
            costs_file = work / f"{digest_of(os.environ.get('CUDA_VISIBLE_DEVICES'), model.sandbox)}.json"
            folder = work / digest_of(self._digest, costs_file.name, str(model.path))
            if folder.is_dir():
                logger.info("%s is unchanged since it was last scored on these images.", model.path)
            else:
                unreadable = self._predict_missing(model, journal)
                check_unreadable(unreadable, len(self.images), self.allow_unreadable)
                costs = self._costs(model, costs_file, unreadable) if self.with_costs else Costs()
                with scratch_folder(folder) as scratch:
                    self._write_scores(model, journal, costs, unreadable, scratch)
                    swap_folder(scratch, folder)
            with np.load(folder / _SAMPLES_FILE, allow_pickle=False) as stored:
                samples = dict(stored)
            costs = msgspec.convert(read_json(folder / _COSTS_FILE), Costs)
            details, stats = read_json(folder / DETAILS_FILE), PerImageStats.load(folder / _STATS_FILE)
            return ModelScores(
                model, folder, journal, details, costs, stats, Scores(details["scores"], samples)
            )

    def _predict_missing(self, model: Model, journal: Path) -> list[str]:
        """Returns the ids of the unreadable images."""
        unreadable, total = [], len(self.images)
        if not (missing := missing_images(journal, self.images)):
            return []
        if model.checkpoint and self._has_only_tags:
            results = predict_tags(model.checkpoint, model.changes, self.split, missing)
        else:
            results = model.predict(missing, self.reference.rules)
        with recording_predictions(journal, missing) as record, closing(results):
            for done, (image_id, result) in enumerate(zip(missing, results, strict=True), start=1):
                if isinstance(result, UnreadableImageError):
                    logger.warning("%s", result)
                    unreadable.append(image_id)
                else:
                    record(self._checked(result, model))
                self.progress(f"Predicting with {model.path}", total - len(missing) + done, total)
        return unreadable

    def _checked(self, prediction: Prediction, model: Model) -> Prediction:
        """A long caption is cut, as packing does. Any other fault stops the work now, and not at its end."""
        rules, findings = self.reference.rules, Findings()
        limits = rules.limits.caption_tokens, rules.limits.caption_characters
        prediction.caption = shorten_caption(prediction.caption, *limits)
        check_contents(collect([prediction]), rules, findings)
        if findings.faults:
            faults = "\n".join(map(str, findings.faults.values())).replace("predictions[0]", "The prediction")
            raise SubmissionError(f"{model.path} broke the rules.\n{faults}")
        return prediction

    def _costs(self, model: Model, cached: Path, unreadable: list[str]) -> Costs:
        """Those that a submission declares, or else measured as `mumu pack` does."""
        if cached.is_file():
            return msgspec.convert(read_json(cached), Costs)
        checkpoint = model.checkpoint
        if not model.changes and not (checkpoint and checkpoint.run):
            submission = validate_submission(model.path, rules=self.reference.rules).submission
            if submission and submission.model_info:
                return Costs(submission.model_info)
        if model.is_predictions_file:
            return Costs(problem="It declares none that these rules accept.")
        images = [path for image_id, path in self.images.items() if image_id not in unreadable]
        try:
            if checkpoint:
                profile = measure_checkpoint(checkpoint, model.changes, images, cached)
            else:
                with model.unpacked() as package:
                    profile = measure(package, images, sandbox=model.sandbox)
        except RunError as error:
            return Costs(problem=str(error))
        write_json(cached, msgspec.to_builtins(costs := Costs(declared_figures(profile), profile.device)))
        return costs

    def _write_scores(
        self, model: Model, journal: Path, costs: Costs, unreadable: list[str], folder: Path
    ) -> None:
        reference, notes = self.reference, []
        submission = collect(read_predictions(journal, self.images), costs.figures)
        result = score_validated(submission, reference, progress=self.progress)
        if unreadable:
            notes.append(f"Unreadable, and so predicted as empty: {listed(unreadable)}.")
        if costs.problem:
            notes.append(f"Its costs are unknown, so there is no E and no final score. {costs.problem}")
        (samples,) = resample_scores([result], reference)
        ends = {name: interval(score, samples[name]) for name, score in result.scores.items()}
        changed_keys = ", ".join(as_config_keys(model.changes))
        write_result(
            replace(result, notes=[*result.notes, *notes]),
            reference,
            folder,
            [
                w
                for w in collapse_warnings(submission)
                if w.kind == "collapsed_tags" or not self._has_only_tags
            ],
            () if reference.hidden else gallery(result, submission, reference, self.images, self.file_names),
            model=f"{model.path}, with changes to {changed_keys}" if changed_keys else str(model.path),
            measured_on=costs.measured_on,
            submission=submission,
            constant=self.constant,
            intervals={
                name: (round(low, DECIMALS), round(high, DECIMALS))
                for name, (low, high) in ends.items()
                if name not in COST_NAMES
            },
        )
        write_json(folder / _COSTS_FILE, msgspec.to_builtins(costs))
        result.evidence.save(folder / _STATS_FILE)
        np.savez(folder / _SAMPLES_FILE, allow_pickle=False, **samples)
