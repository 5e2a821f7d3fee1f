"""Scoring the model on held-out images with the real scorer, while it trains."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec
import numpy as np
from accelerate.utils import gather_object

import mumu_scoring
from mumu_baseline.assembly import Tuning
from mumu_baseline.evaluation.labelled import as_prediction, labelled_input
from mumu_baseline.feature_cache import FeatureCache
from mumu_baseline.processes import join_processes, on_main
from mumu_baseline.runs import Validated
from mumu_baseline.runtime.images import UnreadableImageError
from mumu_baseline.runtime.loop import predict_images
from mumu_baseline.runtime.model import UnifiedModel
from mumu_baseline.runtime.pipeline import Outcome, Pipeline, empty_result
from mumu_baseline.runtime.settings import BoxSource, Settings
from mumu_baseline.tasks.thresholds import tune_thresholds
from mumu_baseline.training.index import tag_targets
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


class Validation(NamedTuple):
    validated: Validated
    tuning: Tuning
    examples: list[tuple[Path, Prediction]]
    """The same few images each time."""


def unscored(scores: Mapping[str, float]) -> list[str]:
    """In words, what a validation could not score."""
    parts = {"tagging": "tags", "detection": "boxes", "cider": "captions"}
    if "detection" in scores:
        parts |= {"map_base": "base categories", "map_novel": "novel categories"}
    return [words for key, words in parts.items() if key not in scores]


@dataclass(frozen=True)
class Validator:
    split: Split
    records: list[Record]
    rules: Rules
    learned_tags: list[str]
    inherited_thresholds: Mapping[str, float]
    """They stay for the tags that no held-out image has."""
    box_sources: Sequence[BoxSource]
    """Those to choose from. The first wins a tie."""
    cache: FeatureCache | None

    def run(self, model: UnifiedModel, settings: Settings, step: int, progress: Progress) -> Validation:
        thresholds = {name: self.inherited_thresholds.get(name, 0.5) for name in self.learned_tags}
        untuned = [Tuning(thresholds, source) for source in self.box_sources]
        if not self.records:
            return Validation(Validated(step, 0.0, {}), untuned[0], [])
        pipelines = [Pipeline(model, each.applied_to(settings)) for each in untuned]
        processes = join_processes()
        own = self.records[processes.process_index :: processes.num_processes]
        inputs = [labelled_input(self.split, record, pipelines) for record in own]
        found: list[tuple[str, list[Outcome]]] = []
        for record, outcomes in zip(own, predict_images(pipelines, inputs, self.cache), strict=True):
            if isinstance(outcomes, UnreadableImageError):
                logger.warning("%s It counts as a miss.", outcomes)
                nothing = Outcome(empty_result(settings), dict.fromkeys(settings.tag_names, 0.0), "")
                outcomes = [nothing] * len(pipelines)
            found.append((record.image_id, outcomes))
            progress("Validating", len(found), len(own))
        by_id = dict(gather_object(found))
        return on_main(
            lambda: self._tune(model, settings, step, [by_id[each.image_id] for each in self.records])
        )

    def _tune(
        self, model: UnifiedModel, settings: Settings, step: int, outcomes: list[list[Outcome]]
    ) -> Validation:
        targets = np.stack([tag_targets(record, self.rules) for record in self.records])
        probabilities = np.array(
            [[own[0].tag_probabilities[name] for name in settings.tag_names] for own in outcomes]
        )
        tuned = dict(zip(settings.tag_names, tune_thresholds(probabilities, targets).tolist(), strict=True))
        unseen = (name for name, own in zip(settings.tag_names, targets.T, strict=True) if 1 not in own)
        tuned |= {name: self.inherited_thresholds.get(name, tuned[name]) for name in unseen}
        thresholds = {name: tuned[name] for name in self.learned_tags}
        tagger = Pipeline(model, Tuning(thresholds).applied_to(settings))
        predictions: dict[BoxSource, list[Prediction]] = {source: [] for source in self.box_sources}
        for record, own in zip(self.records, outcomes, strict=True):
            tags = tagger.tags(own[0].tag_probabilities, own[0].said)
            for source, outcome in zip(self.box_sources, own, strict=True):
                predictions[source].append(as_prediction(record.image_id, outcome.result | {"tags": tags}))
        scores = dict(zip(predictions, self._scores(list(predictions.values())), strict=True))
        by_source = {source: each["detection"] for source, each in scores.items() if "detection" in each}
        source = max(by_source, key=by_source.__getitem__, default=self.box_sources[0])
        for warning in self._collapses(predictions[source]):
            logger.warning("On the held-out images, %s", warning)
        weights = self.rules.weights
        shares = {"tagging": weights.tagging, "detection": weights.detection}
        shares["cider"] = weights.captioning * self.rules.captioning.weights.cider
        total = sum(share * scores[source].get(key, 0.0) for key, share in shares.items())
        choices = {str(name): value for name, value in by_source.items() if len(by_source) > 1}
        validated = Validated(step, total, scores[source], choices)
        return Validation(validated, Tuning(thresholds, source), self._examples(predictions[source]))

    def _collapses(self, predictions: list[Prediction]) -> Iterator[Finding]:
        """Boxes and captions are only predicted for the images that have such labels."""
        pairs = list(zip(self.records, predictions, strict=True))
        judged = {
            ("collapsed_captions",): [each for record, each in pairs if record.captions],
            ("collapsed_boxes", "collapsed_labels"): [each for record, each in pairs if record.objects],
            ("collapsed_tags",): predictions,
        }
        for kinds, own in judged.items():
            yield from (warning for warning in collapse_warnings(own) if warning.kind in kinds)

    def _examples(self, predictions: list[Prediction]) -> list[tuple[Path, Prediction]]:
        """Half for their boxes, half for their captions."""
        pairs = list(zip(self.records, predictions, strict=True))
        pairs.sort(key=lambda pair: (not pair[0].objects, not pair[0].captions))
        boxed, rest = pairs[: _DRAWN_IMAGES // 2], pairs[_DRAWN_IMAGES // 2 :]
        rest.sort(key=lambda pair: not pair[0].captions)
        return [
            (
                self.split.image_path(record),
                each if record.captions else msgspec.structs.replace(each, caption=""),
            )
            for record, each in [*boxed, *rest][:_DRAWN_IMAGES]
        ]

    def _scores(self, candidates: list[list[Prediction]]) -> list[dict[str, float]]:
        with TemporaryDirectory(prefix="mumu-validation-") as temporary:
            try:
                reference = self._reference(self.records, Path(temporary, "all"))
            except OrganizerError as error:
                logger.warning("Validating without the captions. %s", error)
                uncaptioned = [msgspec.structs.replace(record, captions=None) for record in self.records]
                reference = self._reference(uncaptioned, Path(temporary, "uncaptioned"))
            results = [
                mumu_scoring.score_predictions(each, reference, skip=SKIPPABLE).scores for each in candidates
            ]
        truth = reference.truth
        novel = {reference.categories[n].novel for n in truth.object_categories[~truth.object_is_crowd]}
        empty = {key for key, group in (("map_base", False), ("map_novel", True)) if group not in novel}
        keys = [key for key in _REPORTED if key not in empty]
        return [{key: scores[key] for key in keys if key in scores} for scores in results]

    def _reference(self, records: list[Record], folder: Path) -> Reference:
        (folder / "labels").mkdir(parents=True)
        write_split_files(folder / "labels", self.split.categories, records, self.split.info)
        return mumu_scoring.prepare_reference(
            folder / "labels", folder / "reference", rules=self.rules, skip=SKIPPABLE
        )
