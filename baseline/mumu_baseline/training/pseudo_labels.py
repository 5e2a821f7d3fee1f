"""--teacher: another run's boxes and captions, for the training images that have none."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mumu_baseline.checkpoint import Checkpoint
from mumu_baseline.config import TrainConfig
from mumu_baseline.data.index import SplitIndex, relabelled
from mumu_baseline.devices import distributed_state, free_memory, local_process_count
from mumu_baseline.loading import load_checkpoint
from mumu_baseline.runs import digest_of
from mumu_baseline.runtime.images import UnreadableImageError
from mumu_baseline.runtime.postprocessing import fallback_caption
from mumu_baseline.runtime.predictor import ImageInput
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress
from mumu_scoring.common.project_files import cache_folder
from mumu_scoring.predictions import Detection, Prediction
from mumu_scoring.report.gallery import best_per_location
from mumu_scoring.rules import Rules
from mumu_scoring.split import Category, LabelledObject, Record
from mumu_scoring.submission.predicting import finished_predictions, missing_images, recording_predictions
from mumu_scoring.text_rules import label_lookup, normalize_label

logger = logging.getLogger(__name__)

# Down to this share of the score threshold, a box is ignored: neither an object nor background.
_IGNORED_SHARE = 0.5
# Boxes are kept from this score up, so that another train.pseudo_box_score needs no new labelling.
_KEPT_SCORE = 0.05


def _base_names(categories: Sequence[Category]) -> dict[str, str]:
    """The base category that each label stands for."""
    lookup = label_lookup((item.name, item.synonyms) for item in categories)
    return {label: categories[n].name for label, n in lookup.items() if not categories[n].novel}


@dataclass(frozen=True)
class PseudoLabeller:
    teacher: Checkpoint
    index: SplitIndex
    images_digest: str
    held_out: np.ndarray
    """These rows keep their own labels, or validation would measure agreement with the teacher."""
    train: TrainConfig
    progress: Progress

    def _lacking(self, task: str) -> np.ndarray:
        """A photo that has such labels in another of the splits does not lack them."""
        spared = np.union1d(self.held_out, np.flatnonzero(self.index.labelled(task)))
        return ~self.index.same_photos(spared) & bool(getattr(self.train.tasks, task))

    @cached_property
    def _inputs(self) -> dict[str, ImageInput]:
        """By the number of the row."""
        boxes, caption, inputs = self._lacking("detect"), self._lacking("caption"), {}
        for row in np.flatnonzero(boxes | caption).tolist():
            record = self.index.record(row)
            wants = bool(boxes[row]), bool(caption[row])
            inputs[str(row)] = ImageInput(
                self.index.split.image_path(record), *wants, (record.width, record.height)
            )
        return inputs

    @property
    def _ignored_score(self) -> float:
        return _IGNORED_SHARE * self.train.pseudo_box_score

    @property
    def _kept_score(self) -> float:
        return min(_KEPT_SCORE, self._ignored_score)

    @cached_property
    def _journal(self) -> Path:
        wanted = [(name, item.wants_boxes, item.wants_caption) for name, item in self._inputs.items()]
        key = digest_of(self.teacher.fingerprint, self.index.digest, wanted, self._kept_score)
        return cache_folder() / "pseudo-labels" / key

    def _predict_missing(self) -> None:
        """The processes of one machine share the work, since they share a cache."""
        first, step = distributed_state().local_process_index, local_process_count()
        paths = {name: Path(str(self._inputs[name].source)) for name in list(self._inputs)[first::step]}
        if not (missing := missing_images(self._journal, paths)):
            return
        settings = self.teacher.settings
        listed = settings.predict.categories
        known = {normalize_label(category.name) for category in (*settings.trained_categories, *listed)}
        new = [c for c in self.index.split.categories if not c.novel and normalize_label(c.name) not in known]
        asked = [
            *msgspec.to_builtins(listed),
            *({"name": category.name, "synonyms": category.synonyms} for category in new),
        ]
        model = load_checkpoint(
            self.teacher, {"categories": asked} if new else {}, distributed_state().device
        )
        predictions = model.predictions({name: self._inputs[name] for name in missing})
        with recording_predictions(self._journal, paths) as record:
            for done, prediction in enumerate(predictions, start=1):
                if isinstance(prediction, UnreadableImageError):
                    logger.warning("%s The teacher skips it.", prediction)
                    continue
                prediction.detections = self._worth_keeping(prediction.detections)
                if prediction.caption == fallback_caption(settings.limits):
                    prediction.caption = ""
                record(prediction)
                self.progress("Labelling with the teacher", done, len(missing))

    def _worth_keeping(self, boxes: list[Detection]) -> list[Detection]:
        """A head gives 300 boxes, most under names that the splits lack. The journal would be huge."""
        if self.index.split.categories:
            boxes = [box for box in boxes if normalize_label(box.label) in self._base_categories]
        return list(best_per_location(box for box in boxes if box.score >= self._kept_score))

    @cached_property
    def _base_categories(self) -> dict[str, str]:
        return _base_names(self.index.split.categories)

    def _predictions(self) -> Iterator[Prediction]:
        return finished_predictions(
            self._journal, {name: Path(str(item.source)) for name, item in self._inputs.items()}
        )

    def _categories(self) -> Sequence[Category]:
        """Those of the splits. Splits without any take those that the teacher was confident of."""
        if self.index.split.categories:
            return self.index.split.categories
        boxes = (box for item in self._predictions() for box in item.detections)
        confident = {normalize_label(box.label) for box in boxes if box.score >= self.train.pseudo_box_score}
        return [Category(name) for name in sorted(confident)]

    def labelled_index(self, rules: Rules) -> SplitIndex:
        if not self._inputs:
            raise MumuError("No training image lacks boxes or captions for --teacher to give. Leave it out.")
        self._predict_missing()
        free_memory()
        distributed_state().wait_for_everyone()
        split = replace(self.index.split, categories=tuple(self._categories()))
        names = _base_names(split.categories)
        changes: dict[int, dict[str, Any]] = {}
        counts = Counter[str]()
        for prediction in self._predictions():
            wanted, labels = (
                self._inputs[prediction.image_id],
                changes.setdefault(int(prediction.image_id), {}),
            )
            objects = [
                LabelledObject(
                    names[normalize_label(box.label)], box.bbox_xyxy, box.score < self.train.pseudo_box_score
                )
                for box in prediction.detections
                if box.score >= self._ignored_score and normalize_label(box.label) in names
            ]
            confident = sum(not item.crowd for item in objects)
            if wanted.wants_boxes and confident:
                labels["objects"] = objects
                counts["boxes"] += confident
            if wanted.wants_caption and prediction.caption:
                labels["captions"] = [prediction.caption]
            counts.update(list(labels))
        if distributed_state().is_main_process:
            self._report(counts)

        def relabel(row: int, record: Record) -> Record:
            return msgspec.structs.replace(record, **changes.get(row, {}))

        digest = digest_of(self._journal.name, self.images_digest, self.train.pseudo_box_score)
        with distributed_state().local_main_process_first():
            return relabelled(self.index, split, relabel, digest, rules, self.progress)

    def _report(self, counts: Counter[str]) -> None:
        inputs = self._inputs.values()
        unboxed, uncaptioned = sum(e.wants_boxes for e in inputs), sum(e.wants_caption for e in inputs)
        logger.info(
            "%s gave %d boxes to %d of %d images without any, and a caption to %d of %d.",
            *(self.teacher.path, counts["boxes"], counts["objects"], unboxed),
            *(counts["captions"], uncaptioned),
        )
        if unboxed and not counts["boxes"]:
            logger.warning(
                "The teacher gave these categories no box that scores %g. Lower train.pseudo_box_score.",
                self.train.pseudo_box_score,
            )
