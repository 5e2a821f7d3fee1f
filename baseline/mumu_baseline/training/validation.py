"""Scoring the model on held-out images with the real scorer, and tuning its thresholds there."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec
import numpy as np
from accelerate.utils import gather_object
from numpy.typing import ArrayLike

import mumu_scoring
from mumu_baseline.data.feature_cache import FeatureCache
from mumu_baseline.data.index import tag_targets
from mumu_baseline.devices import distributed_state, on_main
from mumu_baseline.loading import as_prediction, labelled_input
from mumu_baseline.runs import Validated
from mumu_baseline.runtime.images import ImageGeometry, UnreadableImageError
from mumu_baseline.runtime.models import UnifiedModel
from mumu_baseline.runtime.postprocessing import Postprocessor, RawOutput
from mumu_baseline.runtime.predictor import Predictor
from mumu_baseline.runtime.settings import BoxSource, Settings
from mumu_baseline.tag_teacher import TagTeacher
from mumu_baseline.training.splits import TrainingData
from mumu_scoring.common.errors import OrganizerError
from mumu_scoring.common.progress import Progress
from mumu_scoring.predictions import Prediction
from mumu_scoring.reference.stored import SKIPPABLE, Reference
from mumu_scoring.rules import Rules
from mumu_scoring.split import Record, Split, write_split_files
from mumu_scoring.submission.collapse import collapse_warnings
from mumu_scoring.submission.findings import Finding

logger = logging.getLogger(__name__)

_REPORTED = ("tagging", "detection", "map_base", "map_novel", "cider")
_DRAWN_IMAGES = 4
_CANDIDATE_THRESHOLDS = np.linspace(0.02, 0.98, 49)
# With fewer positives, a tag's own best threshold is mostly luck.
_MIN_POSITIVES = 10


def tune_thresholds(probabilities: ArrayLike, targets: ArrayLike) -> np.ndarray:
    """The threshold with the best F1 for each column of [images, tags]. A target of -1 was not checked.

    Tags with few positives, or without a negative, share the threshold that is best for all tags together.
    """
    probabilities, targets = np.asarray(probabilities), np.asarray(targets)
    checked = (targets >= 0) & (targets == 0).any(axis=0)
    positive = (targets == 1) & checked
    positives = positive.sum(axis=0)
    f1 = np.zeros((len(_CANDIDATE_THRESHOLDS), targets.shape[1]))
    for row, threshold in enumerate(_CANDIDATE_THRESHOLDS):
        predicted = (probabilities >= threshold) & checked
        f1[row] = 2 * (predicted & positive).sum(axis=0) / np.maximum(1, predicted.sum(axis=0) + positives)
    return np.where(
        positives >= _MIN_POSITIVES, list(map(_best_threshold, f1.T)), _best_threshold(f1.sum(axis=1))
    )


def _best_threshold(f1: np.ndarray) -> float:
    """Among equally good thresholds, the middle one is the furthest from a mistake."""
    best = _CANDIDATE_THRESHOLDS[f1 >= f1.max() - 1e-12]
    return round(float(best[len(best) // 2]), 4)


class Validation(NamedTuple):
    validated: Validated
    settings: Settings
    """With the thresholds and the source of boxes that it chose."""
    examples: Sequence[tuple[Path, Prediction]] = ()
    """The same few images each time."""
    scored_tags: int = 0


class Validator:
    def __init__(
        self, data: TrainingData, rules: Rules, cache: FeatureCache | None, teacher: TagTeacher | None = None
    ) -> None:
        self.split, self.rules, self.cache, self.teacher = data.validation.split, rules, cache, teacher
        self.learned_tags = [*data.learned_tags, *(teacher.tags if teacher else ())]
        self.records = list(map(data.validation.record, data.validation_rows.tolist()))

    @cached_property
    def _labels(self) -> np.ndarray:
        return np.stack([tag_targets(record, self.rules) for record in self.records])

    @cached_property
    def _tuning_targets(self) -> np.ndarray:
        """The teacher fills in what nobody checked, for the thresholds alone and never for a score."""
        if self.teacher is None:
            return self._labels
        return self.teacher.fill_gaps(self._labels, list(map(self.split.image_path, self.records)))

    def run(self, model: UnifiedModel, step: int, progress: Progress) -> Validation:
        # The thresholds that the model already has come from --init.
        thresholds = dict.fromkeys(self.learned_tags, 0.5) | model.settings.thresholds
        settings = msgspec.structs.replace(model.settings, thresholds=thresholds)
        sources = settings.box_sources if settings.predict.boxes == "auto" else [settings.predict.boxes]
        records = [_trained_labels(record, settings) for record in self.records]
        if not records:
            return Validation(Validated(step, 0.0, {}), settings)
        # The last source needs the work of all the others.
        widest = msgspec.structs.replace(settings, validated_box_source=sources[-1] if sources else None)
        predictor, state = Predictor(model, widest, self.cache), distributed_state()
        local = records[state.process_index :: state.num_processes]
        outputs = []
        inputs = [labelled_input(self.split, record, predictor) for record in local]
        for record, output in zip(local, predictor.run(inputs), strict=True):
            if isinstance(output, UnreadableImageError):
                logger.warning("%s It counts as a miss.", output)
                output = RawOutput(ImageGeometry(1, 1), dict.fromkeys(settings.tag_names, 0.0))
            outputs.append((record.image_id, output))
            progress("Validating", len(outputs), len(local))
        by_id = dict(gather_object(outputs))
        ordered = [by_id[record.image_id] for record in records]
        return on_main(lambda: self._tune(model.settings, list(sources) or [None], step, records, ordered))

    def _tune(
        self,
        settings: Settings,
        sources: list[BoxSource | None],
        step: int,
        records: list[Record],
        outputs: list[RawOutput],
    ) -> Validation:
        tags, inherited = settings.tag_names, settings.thresholds
        targets = self._tuning_targets
        probabilities = [[output.tag_probabilities[tag] for tag in tags] for output in outputs]
        tuned = zip(
            tags,
            tune_thresholds(probabilities, targets).tolist(),
            (self._labels == 1).any(axis=0),
            strict=True,
        )
        thresholds = {
            tag: threshold if is_held_out else inherited.get(tag, threshold)
            for tag, threshold, is_held_out in tuned
            if tag in self.learned_tags or tag in inherited
        }
        candidates = [
            msgspec.structs.replace(settings, thresholds=thresholds, validated_box_source=s) for s in sources
        ]
        ids = [record.image_id for record in records]
        predictions = [list(map(as_prediction, ids, map(Postprocessor(c), outputs))) for c in candidates]
        scores, scored_tags = self._scores(records, predictions)
        # The first source, which is the fastest, wins a tie.
        best = max(range(len(sources)), key=lambda index: scores[index].get("detection", 0))
        for warning in _collapses(records, predictions[best]):
            logger.warning("On the held-out images, %s", warning)
        weights = self.rules.weights
        shares = {"tagging": weights.tagging, "detection": weights.detection}
        shares["cider"] = weights.captioning * self.rules.captioning.weights.cider
        total = sum(share * scores[best].get(key, 0.0) for key, share in shares.items())
        by_source = {
            str(s): row["detection"] for s, row in zip(sources, scores, strict=True) if "detection" in row
        }
        validated = Validated(step, total, scores[best], by_source if len(by_source) > 1 else {})
        return Validation(
            validated, candidates[best], self._examples(records, predictions[best]), scored_tags
        )

    def _examples(
        self, records: list[Record], predictions: list[Prediction]
    ) -> list[tuple[Path, Prediction]]:
        """Half for their boxes, half for their captions."""
        pairs = sorted(
            zip(records, predictions, strict=True),
            key=lambda pair: (not pair[0].objects, not pair[0].captions),
        )
        boxed, rest = pairs[: _DRAWN_IMAGES // 2], pairs[_DRAWN_IMAGES // 2 :]
        rest.sort(key=lambda pair: not pair[0].captions)
        return [
            (
                self.split.image_path(record),
                answer if record.captions else msgspec.structs.replace(answer, caption=""),
            )
            for record, answer in [*boxed, *rest][:_DRAWN_IMAGES]
        ]

    def _scores(
        self, records: list[Record], candidates: list[list[Prediction]]
    ) -> tuple[list[dict[str, float]], int]:
        """Each candidate's scores, and the number of tags that A covers."""
        with TemporaryDirectory(prefix="mumu-validation-") as temporary:
            try:
                reference = self._reference(records, Path(temporary, "all"))
            except OrganizerError as error:
                logger.warning("Validating without the captions. %s", error)
                uncaptioned = [msgspec.structs.replace(record, captions=None) for record in records]
                reference = self._reference(uncaptioned, Path(temporary, "uncaptioned"))
            results = [
                mumu_scoring.score_predictions(answers, reference, skip=SKIPPABLE) for answers in candidates
            ]
        truth = reference.truth
        novel = {reference.categories[n].novel for n in truth.object_categories[~truth.object_is_crowd]}
        empty = {key for key, group in (("map_base", False), ("map_novel", True)) if group not in novel}
        keys = [key for key in _REPORTED if key not in empty]
        scores = [{key: result.scores[key] for key in keys if key in result.scores} for result in results]
        return scores, reference.scored_tag_count

    def _reference(self, records: list[Record], folder: Path) -> Reference:
        (folder / "labels").mkdir(parents=True)
        write_split_files(folder / "labels", self.split.categories, records)
        return mumu_scoring.prepare_reference(
            folder / "labels", folder / "reference", rules=self.rules, skip=SKIPPABLE
        )


def _trained_labels(record: Record, settings: Settings) -> Record:
    """Validation leaves out a task that the model does not learn."""
    if not settings.box_sources:
        record = msgspec.structs.replace(record, objects=None, covers=None, absent=None, partial=None)
    return record if settings.generates_captions else msgspec.structs.replace(record, captions=None)


def _collapses(records: list[Record], predictions: list[Prediction]) -> Iterator[Finding]:
    """Boxes and captions are only predicted for the images that have such labels."""
    pairs = list(zip(records, predictions, strict=True))
    judged = {
        ("collapsed_captions",): [answer for record, answer in pairs if record.captions],
        ("collapsed_boxes", "collapsed_labels"): [answer for record, answer in pairs if record.objects],
        ("collapsed_tags",): predictions,
    }
    for kinds, answers in judged.items():
        yield from (warning for warning in collapse_warnings(answers) if warning.kind in kinds)


def log_validation(validation: Validation, split: Split, is_best: bool) -> None:
    step, scores, sources = (
        validation.validated.step,
        validation.validated.scores,
        validation.validated.box_sources,
    )
    if not scores:
        logger.info("Step %d is not validated: no held-out image has labels to score.", step)
        return
    figures, choices = (
        ", ".join(f"{name} {value:.1f}" for name, value in row.items()) for row in (scores, sources)
    )
    figures = figures.replace("tagging", f"tagging (of {validation.scored_tags} tags)")
    kind = "generated images" if split.info.generated else "images"
    kind += ", against model labels" * bool(split.info.scored_teachers)
    logger.info("Step %d, on held-out %s: %s%s.", step, kind, figures, " (best)" if is_best else "")
    if choices:
        logger.info("Detection by source of boxes: %s. Chosen: %s.", choices, validation.settings.box_source)
    if "detection" in scores and "map_novel" not in scores:
        logger.info("The held-out images have no novel category, so novel mAP is not reported.")
    tasks = {"tagging": "tags", "detection": "boxes", "cider": "captions"}
    if unscored := [name for key, name in tasks.items() if key not in scores]:
        logger.info(
            "Not scored, since they are not trained or no held-out image has them: %s.", ", ".join(unscored)
        )
