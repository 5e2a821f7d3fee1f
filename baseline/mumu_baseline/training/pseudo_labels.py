"""--teacher: another run's boxes and captions, for the training images that have none."""

import gc
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from mumu_baseline.config import TrainConfig
from mumu_baseline.evaluation.labelled import as_prediction
from mumu_baseline.evaluation.running import run_pipeline
from mumu_baseline.feature_cache import FeatureCache
from mumu_baseline.processes import join_processes, local_process_count
from mumu_baseline.runs import Run, digest_of
from mumu_baseline.runtime.images import UnreadableImageError
from mumu_baseline.runtime.loop import ImageInput, predict_images
from mumu_baseline.runtime.text.captions import fallback_caption
from mumu_baseline.training.index import SplitIndex, relabelled
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.files import file_digest
from mumu_scoring.common.progress import Progress
from mumu_scoring.common.project_files import cache_folder
from mumu_scoring.predictions import Detection, Prediction
from mumu_scoring.report.gallery import surest_at_each_place
from mumu_scoring.rules import Rules
from mumu_scoring.split import Category, LabelledObject, Record
from mumu_scoring.submission.predicting import finished_predictions, missing_images, recording_predictions
from mumu_scoring.text_rules import label_lookup, normalize_label

logger = logging.getLogger(__name__)

# Down to this share of the least score, a box is too unsure to teach, and too likely to be called background.
_UNSURE_SHARE = 0.5
# Boxes are kept from this score up, so that another train.pseudo_box_score needs no new labelling.
_KEPT_SCORE = 0.05


def _base_names(categories: Sequence[Category]) -> dict[str, str]:
    """The base category that each label stands for."""
    lookup = label_lookup((each.name, each.synonyms) for each in categories)
    return {label: categories[n].name for label, n in lookup.items() if not categories[n].novel}


@dataclass(frozen=True)
class PseudoLabeller:
    teacher: Run
    index: SplitIndex
    held_out: np.ndarray
    """These rows keep their own labels, or validation would measure agreement with the teacher."""
    train: TrainConfig
    progress: Progress

    def _lacking(self, task: str) -> np.ndarray:
        """A photo that has such labels in another of the splits does not lack them."""
        spared = np.union1d(self.held_out, np.flatnonzero(self.index.labelled(task)))
        return ~self.index.showing(spared) & bool(getattr(self.train.tasks, task))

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
    def _unsure_score(self) -> float:
        return _UNSURE_SHARE * self.train.pseudo_box_score

    @property
    def _kept_score(self) -> float:
        return min(_KEPT_SCORE, self._unsure_score)

    @cached_property
    def _journal(self) -> Path:
        wanted = [(name, each.wants_boxes, each.wants_caption) for name, each in self._inputs.items()]
        teacher = file_digest(self.teacher.best_file), self.teacher.config.predict
        return (
            cache_folder() / "pseudo-labels" / digest_of(teacher, self.index.digest, wanted, self._kept_score)
        )

    def _predict_missing(self) -> None:
        """The processes of one machine share the work, since they share a cache."""
        first, step = join_processes().local_process_index, local_process_count()
        paths = {name: self._inputs[name].path for name in list(self._inputs)[first::step]}
        if not (missing := missing_images(self._journal, paths)):
            return
        listed = self.teacher.config.predict.categories
        known = {normalize_label(each.name) for each in (*self.teacher.info.categories, *listed)}
        new = [c for c in self.index.split.categories if not c.novel and normalize_label(c.name) not in known]
        asked = msgspec.to_builtins(listed) + tuple({"name": c.name, "synonyms": c.synonyms} for c in new)
        pipeline = run_pipeline(self.teacher, {"categories": asked})
        # What the teacher cached while it learned is used. A large split must not add to that.
        architecture, precision = pipeline.settings.architecture, pipeline.options.precision
        cache = FeatureCache.of(self.teacher, architecture, precision, read_only=True)
        found = predict_images([pipeline], [self._inputs[name] for name in missing], cache)
        with recording_predictions(self._journal, paths) as record:
            for done, (name, outcomes) in enumerate(zip(missing, found, strict=True), start=1):
                if isinstance(outcomes, UnreadableImageError):
                    logger.warning("%s The teacher passes it over.", outcomes)
                    continue
                said = as_prediction(name, outcomes[0].result)
                said.detections = self._worth_keeping(said.detections)
                if said.caption == fallback_caption(pipeline.settings.limits):
                    said.caption = ""
                record(said)
                self.progress("Labelling with the teacher", done, len(missing))

    def _worth_keeping(self, found: list[Detection]) -> list[Detection]:
        """A head gives 300 boxes, most under names that the splits lack. The journal would be huge."""
        if self.index.split.categories:
            found = [box for box in found if normalize_label(box.label) in self._own_names]
        return list(surest_at_each_place(box for box in found if box.score >= self._kept_score))

    @cached_property
    def _own_names(self) -> dict[str, str]:
        return _base_names(self.index.split.categories)

    def _predictions(self) -> Iterator[Prediction]:
        return finished_predictions(self._journal, {name: each.path for name, each in self._inputs.items()})

    def _categories(self) -> Sequence[Category]:
        """Those of the splits. Splits without any take those that the teacher was sure of."""
        if self.index.split.categories:
            return self.index.split.categories
        found = (box for each in self._predictions() for box in each.detections)
        sure = {normalize_label(box.label) for box in found if box.score >= self.train.pseudo_box_score}
        return [Category(name) for name in sorted(sure)]

    def labelled_index(self, rules: Rules) -> SplitIndex:
        if not self._inputs:
            raise MumuError("No training image lacks boxes or captions for --teacher to give. Leave it out.")
        self._predict_missing()
        gc.collect()
        torch.cuda.empty_cache()
        join_processes().wait_for_everyone()
        split = replace(self.index.split, categories=tuple(self._categories()))
        names = _base_names(split.categories)
        changes: dict[int, dict[str, Any]] = {}
        counts = Counter[str]()
        for said in self._predictions():
            wanted, own = self._inputs[said.image_id], changes.setdefault(int(said.image_id), {})
            objects = [
                LabelledObject(
                    names[normalize_label(box.label)], box.bbox_xyxy, box.score < self.train.pseudo_box_score
                )
                for box in said.detections
                if box.score >= self._unsure_score and normalize_label(box.label) in names
            ]
            sure = sum(not each.crowd for each in objects)
            if wanted.wants_boxes and sure:
                own["objects"] = objects
                counts["boxes"] += sure
            if wanted.wants_caption and said.caption:
                own["captions"] = [said.caption]
            counts.update(list(own))
        if join_processes().is_main_process:
            self._report(counts)

        def relabel(row: int, record: Record) -> Record:
            return msgspec.structs.replace(record, **changes.get(row, {}))

        digest = digest_of(self._journal.name, self.train.pseudo_box_score)
        with join_processes().local_main_process_first():
            return relabelled(self.index, split, relabel, digest, rules, self.progress)

    def _report(self, counts: Counter[str]) -> None:
        inputs = self._inputs.values()
        unboxed, uncaptioned = sum(e.wants_boxes for e in inputs), sum(e.wants_caption for e in inputs)
        logger.info(
            "%s gave %d boxes to %d of %d images without any, and a caption to %d of %d.",
            *(self.teacher.folder, counts["boxes"], counts["objects"], unboxed),
            *(counts["captions"], uncaptioned),
        )
        if unboxed and not counts["boxes"]:
            logger.warning(
                "The teacher gave these categories no box that scores %g. Lower train.pseudo_box_score.",
                self.train.pseudo_box_score,
            )
