"""The final score of each candidate on a split, from one encoder pass for each input size."""

import logging
import statistics
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from mumu_baseline.checkpoint import Checkpoint
from mumu_baseline.evaluation.differences import Difference, Scores, paired_differences
from mumu_baseline.evaluation.scoring import measure_checkpoint
from mumu_baseline.evaluation.variants import VariantRunner
from mumu_baseline.loading import as_prediction, labelled_input
from mumu_baseline.profiling import count_costs, declared_figures
from mumu_baseline.runs import digest_of
from mumu_baseline.runtime.images import ImageGeometry, UnreadableImageError
from mumu_baseline.runtime.postprocessing import Postprocessor, RawOutput
from mumu_baseline.runtime.predictor import ImageInput, Predictor
from mumu_baseline.runtime.settings import Settings
from mumu_baseline.training.tag_prior import tag_teacher
from mumu_baseline.training.validation import tune_thresholds
from mumu_scoring.common.journal import append_to_journal, read_journal
from mumu_scoring.common.progress import Progress
from mumu_scoring.metrics.bootstrap import draw_images, scores_on_draws
from mumu_scoring.metrics.efficiency import efficiency
from mumu_scoring.metrics.matching import match_detections
from mumu_scoring.metrics.per_image import PerImageStats
from mumu_scoring.metrics.tagging import predicted_tags
from mumu_scoring.reference.stored import Reference
from mumu_scoring.scoring import score_predictions
from mumu_scoring.split import Split
from mumu_scoring.submission.columns import collect
from mumu_scoring.submission.predicting import check_unreadable

logger = logging.getLogger(__name__)

_FOLDS = 5
_RESAMPLES = 1000
_TIMED_IMAGES = 3


class Candidate(NamedTuple):
    image_size: int
    head_nms_iou: float
    nms_iou: float
    beams: int
    refits_thresholds: bool = False


class _Line(msgspec.Struct):
    image_id: str
    outputs: list[RawOutput]
    """One for each variant, or none for an unreadable image."""


class _Pass(NamedTuple):
    journal: Path
    variants: list[Candidate]
    seconds: float
    efficiency: float


class CandidateScorer:
    def __init__(
        self,
        checkpoint: Checkpoint,
        changes: dict[str, Any],
        split: Split,
        reference: Reference,
        work: Path,
        progress: Progress,
    ) -> None:
        self.runner, self.changes, self.split = VariantRunner(checkpoint), changes, split
        self.reference, self.work, self.progress = reference, work, progress
        self.model = self.runner.predictor(changes).model
        options = self.model.settings.predict
        self.start = Candidate(
            self.model.settings.architecture.image_size, options.head_nms_iou, options.nms_iou, options.beams
        )
        self.passes: dict[int, _Pass] = {}
        self._rows = {image_id: row for row, image_id in enumerate(reference.image_ids)}
        self._scored = np.ones(len(self._rows), bool)
        draws = draw_images(reference, self._scored, resamples=_RESAMPLES, seed=0)
        self._weights = np.column_stack([self._scored.astype(np.uint8), draws])  # First, the split itself.
        self._scores: dict[Candidate, Scores] = {}
        self._caption_scores: dict[str, dict[str, np.ndarray]] = {}

    def changes_of(self, candidate: Candidate) -> dict[str, Any]:
        changes = {k: v for k, v in candidate._asdict().items() if v != getattr(self.start, k)}
        if changes.pop("refits_thresholds", False):
            changes["tuned_thresholds"] = True
        return self.changes | changes

    def predictor(self, candidate: Candidate) -> Predictor:
        return self.runner.predictor(self.changes_of(candidate))

    def predict(self, base: Candidate, head_ious: Sequence[float] = (), beams: Sequence[int] = ()) -> None:
        """Run the model at the size of `base`, so that any mix of it and these values can be scored."""
        # The box head and the language model do not read each other, so one variant tries a value of each.
        pairs = zip_longest(head_ious, beams)
        variants = [base] + [
            base._replace(head_nms_iou=iou or base.head_nms_iou, beams=width or base.beams)
            for iou, width in pairs
        ]
        predictors = list(map(self.predictor, variants))
        journal = self.work / f"{digest_of([predictor.settings for predictor in predictors])}.jsonl"
        is_readable = {line.image_id: bool(line.outputs) for line in read_journal(journal, _Line)}
        missing = [record for record in self.split.records() if record.image_id not in is_readable]
        inputs = [labelled_input(self.split, record, predictors[0]) for record in missing]
        with append_to_journal(journal) as append:
            for record, results in zip(missing, self.runner.run(predictors, inputs), strict=True):
                outputs = [result for result in results if not isinstance(result, UnreadableImageError)]
                append(_Line(record.image_id, outputs))
                is_readable[record.image_id] = bool(outputs)
                self.progress(f"Predicting at {base.image_size} pixels", len(is_readable), len(self._rows))
        check_unreadable([name for name, ok in is_readable.items() if not ok], len(self._rows), allowed=True)
        images = [self.split.image_path(r) for r in self.split.records() if is_readable[r.image_id]]
        self.passes[base.image_size] = _Pass(
            journal, variants, self._seconds(predictors[0], images), self._efficiency(base, images)
        )

    def _seconds(self, predictor: Predictor, images: Sequence[Path]) -> float:
        """For all three tasks on one photo. The median leaves out a first call's warm-up."""
        seconds = []
        for image in images[:_TIMED_IMAGES]:
            start = time.perf_counter()
            list(self.runner.run([predictor], [ImageInput(image)]))
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds)

    def _efficiency(self, candidate: Candidate, images: Sequence[Path]) -> float:
        """Of the three costs, only memory depends on the size."""
        coefficients, checkpoint = self.reference.rules.efficiency.coefficients, self.runner.checkpoint
        if self.passes and not coefficients.alpha:
            return self.passes[self.start.image_size].efficiency
        if coefficients.alpha or checkpoint.is_onnx:
            profile = measure_checkpoint(
                checkpoint, self.changes_of(candidate), images, self.work / "package"
            )
            return efficiency(declared_figures(profile), coefficients)
        return efficiency(count_costs(self.model.model), coefficients)

    def _outputs(self, candidate: Candidate) -> Iterator[tuple[int, RawOutput]]:
        journal, variants, *_ = self.passes[candidate.image_size]
        head = [variant.head_nms_iou for variant in variants].index(candidate.head_nms_iou)
        text = [variant.beams for variant in variants].index(candidate.beams)
        for line in read_journal(journal, _Line):
            outputs = line.outputs or [RawOutput(ImageGeometry(1, 1))] * len(variants)
            for view, with_head in zip(outputs[text].views, outputs[head].views, strict=True):
                view.head = with_head.head
            yield self._rows[line.image_id], outputs[text]

    def fitted_settings(self, candidate: Candidate, subsets: Sequence[np.ndarray]) -> list[Settings]:
        """Its settings, with thresholds from each subset of rows. A tag without labels keeps its own."""
        settings = self.predictor(candidate).settings
        if not candidate.refits_thresholds:
            return [settings] * len(subsets)
        tags = [":".join(tag) for tag in self.reference.rules.tag_labels]
        labels = np.where([tag in settings.thresholds for tag in tags], self.reference.truth.tags, -1)
        targets = np.where((labels == 1).any(axis=0) & self._sure_negatives, 0, labels)
        probabilities = np.zeros(targets.shape)
        for row, output in self._outputs(candidate):
            probabilities[row] = [output.tag_probabilities.get(tag, 0.0) for tag in tags]
        fitted = []
        for rows in subsets:
            values = tune_thresholds(probabilities[rows], targets[rows]).tolist()
            has_labels = (labels[rows] == 1).any(axis=0) & (labels[rows] == 0).any(axis=0)
            thresholds = {tags[column]: values[column] for column in np.flatnonzero(has_labels)}
            fitted.append(msgspec.structs.replace(settings, thresholds=settings.thresholds | thresholds))
        return fitted

    @cached_property
    def _sure_negatives(self) -> np.ndarray:
        """[images, tags]: unchecked, and absent by the word of the teacher that the tags started from."""
        labels, config = self.reference.truth.tags, self.runner.checkpoint.config
        teacher = config and tag_teacher(config, [":".join(tag) for tag in self.reference.rules.tag_labels])
        if not (teacher and (labels[:, teacher.columns] == 1).any()):
            return np.zeros(labels.shape, bool)
        paths = {record.image_id: self.split.image_path(record) for record in self.split.records()}
        return (labels < 0) & (teacher.fill_gaps(labels, [paths[name] for name in self._rows]) == 0)

    def score(self, candidate: Candidate) -> Scores:
        """Refitted thresholds are cross-validated: each image gets those of the other folds."""
        if candidate in self._scores:
            return self._scores[candidate]
        reference, count = self.reference, len(self._rows)
        folds = np.random.default_rng(0).permutation(count) % _FOLDS
        by_fold = self.fitted_settings(candidate, [folds != fold for fold in range(_FOLDS)])
        postprocessors = list(map(Postprocessor, by_fold))
        predictions = [
            as_prediction(reference.image_ids[row], postprocessors[folds[row]](output))
            for row, output in self._outputs(candidate)
        ]
        submission = collect(predictions)
        if (captions := digest_of(submission.image_ids, submission.captions)) not in self._caption_scores:
            logger.info("Scoring captions: %d pixels, beams=%d.", candidate.image_size, candidate.beams)
            self._caption_scores[captions] = score_predictions(predictions, reference).evidence.captions
        rows = np.array([self._rows[image_id] for image_id in submission.image_ids])
        stats = PerImageStats(
            self._scored,
            predicted_tags(submission.tags, rows, count, reference.rules),
            match_detections(submission, rows, reference.categories, reference.truth),
            self._caption_scores[captions],
        )
        draws = scores_on_draws(stats, reference, None, self._weights)
        draws["final"] = self._task_sum(draws) * self.passes[candidate.image_size].efficiency
        draws = {name: values for name, values in draws.items() if not np.isnan(values[0])}
        self._scores[candidate] = Scores(
            {name: float(values[0]) for name, values in draws.items()},
            {name: values[1:] for name, values in draws.items()},
        )
        return self._scores[candidate]

    def _task_sum(self, draws: dict[str, np.ndarray]) -> np.ndarray:
        """As in the final score, but a part that is skipped or has no labels adds nothing."""
        rules = self.reference.rules
        shares = {"tagging": rules.weights.tagging, "detection": rules.weights.detection}
        for metric, share in msgspec.structs.asdict(rules.captioning.weights).items():
            shares[metric] = rules.weights.captioning * share
        return np.nansum([share * draws[name] for name, share in shares.items() if name in draws], axis=0)

    def gain(self, candidate: Candidate, baseline: Candidate) -> Difference:
        return paired_differences(self.score(candidate), self.score(baseline), self.reference)["final"]
