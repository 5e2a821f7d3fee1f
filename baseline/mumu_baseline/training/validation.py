"""Scoring the model on held-out images with the real scorer, while it trains."""

import logging
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np
from accelerate.utils import gather_object

import mumu_scoring
from mumu_baseline.features import FeatureCache
from mumu_baseline.processes import join_processes, on_main
from mumu_baseline.runs import Validated
from mumu_baseline.runtime.images import UnreadableImageError
from mumu_baseline.runtime.pipeline import Pipeline, empty_result
from mumu_baseline.subjects import LabelledImage, as_prediction
from mumu_baseline.training.index import tag_targets
from mumu_baseline.training.thresholds import tune_thresholds
from mumu_scoring.common.errors import OrganizerError
from mumu_scoring.common.progress import Progress
from mumu_scoring.predictions import Prediction, Tags
from mumu_scoring.reference.stored import SKIPPABLE
from mumu_scoring.rules import Rules
from mumu_scoring.split import Record, Split, write_split_files

logger = logging.getLogger(__name__)

REPORTED = ("tagging", "detection", "cider")


@dataclass(frozen=True)
class _Outcome:
    prediction: Prediction
    probabilities: list[float]
    said: str


@dataclass(frozen=True)
class Validator:
    split: Split
    records: list[Record]
    rules: Rules
    learned_tags: list[str]
    cache: FeatureCache | None

    def run(self, pipeline: Pipeline, step: int, progress: Progress) -> tuple[Validated, dict[str, float]]:
        """Return the scores, and the thresholds that were tuned for them."""
        untuned = dict.fromkeys(self.learned_tags, 0.5)
        if not self.records:
            return Validated(step, 0.0, {}), untuned
        pipeline = Pipeline(pipeline.model, msgspec.structs.replace(pipeline.settings, thresholds=untuned))
        processes = join_processes()
        own = self.records[processes.process_index :: processes.num_processes]
        outcomes, size = [], pipeline.options.batch_size
        for start in range(0, len(own), size):
            outcomes += self._predict(pipeline, own[start : start + size])
            progress("Validating", len(outcomes), len(own))
        by_id = {outcome.prediction.image_id: outcome for outcome in gather_object(outcomes)}
        return on_main(
            lambda: self._score(pipeline, step, [by_id[record.image_id] for record in self.records])
        )

    def _predict(self, pipeline: Pipeline, records: list[Record]) -> list[_Outcome]:
        outcomes, subjects = [], {}
        for record in records:
            try:
                image = LabelledImage(record, self.split.image_path(record), self.cache)
                subjects[record.image_id] = image.subject(pipeline)
            except UnreadableImageError as error:
                logger.warning("%s It counts as a miss.", error)
                nothing = as_prediction(record.image_id, empty_result(pipeline.settings))
                outcomes.append(_Outcome(nothing, [0.0] * len(self.rules.tag_labels), ""))
        if subjects:
            batch = list(subjects.values())
            results, probabilities = pipeline.predict(batch), pipeline.tag_probabilities(batch).tolist()
            for (image_id, subject), result, row in zip(
                subjects.items(), results, probabilities, strict=True
            ):
                outcomes.append(_Outcome(as_prediction(image_id, result), row, pipeline.said(subject)))
        return outcomes

    def _score(
        self, pipeline: Pipeline, step: int, outcomes: list[_Outcome]
    ) -> tuple[Validated, dict[str, float]]:
        targets = np.stack([tag_targets(record, self.rules) for record in self.records])
        tuned = tune_thresholds(np.array([outcome.probabilities for outcome in outcomes]), targets).tolist()
        by_name = dict(zip(pipeline.settings.tag_names, tuned, strict=True))
        thresholds = {name: by_name[name] for name in self.learned_tags}
        tagger = Pipeline(pipeline.model, msgspec.structs.replace(pipeline.settings, thresholds=thresholds))
        predictions = [
            msgspec.structs.replace(o.prediction, tags=Tags(**tagger.tags(o.probabilities, o.said)))
            for o in outcomes
        ]
        try:
            scores = self._scores(self.records, predictions)
        except OrganizerError as error:
            logger.warning("Validating without the captions. %s", error)
            scores = self._scores(
                [msgspec.structs.replace(r, captions=None) for r in self.records], predictions
            )
        weights = self.rules.weights
        shares = weights.tagging, weights.detection, weights.captioning * self.rules.captioning.weights.cider
        total = sum(share * scores.get(key, 0.0) for key, share in zip(REPORTED, shares, strict=True))
        return Validated(step, total, scores), thresholds

    def _scores(self, records: list[Record], predictions: list[Prediction]) -> dict[str, float]:
        with TemporaryDirectory(prefix="mumu-validation-") as temporary:
            labels = Path(temporary) / "labels"
            labels.mkdir()
            write_split_files(labels, self.split.categories, records, self.split.info)
            reference = mumu_scoring.prepare_reference(
                labels, Path(temporary) / "reference", rules=self.rules, skip=SKIPPABLE
            )
            scores = mumu_scoring.score_predictions(predictions, reference, skip=SKIPPABLE).scores
        return {key: scores[key] for key in REPORTED if key in scores}
