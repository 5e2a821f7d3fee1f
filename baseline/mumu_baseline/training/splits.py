"""A run's data: its training splits, the held-out images, and what they can teach."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mumu_baseline.config import TrainConfig
from mumu_baseline.data.dataset import LabelReader
from mumu_baseline.data.index import TASKS, SplitIndex, digests_with_origins, index_split
from mumu_baseline.data.sampler import Pool, make_pools, validation_rows
from mumu_baseline.devices import distributed_state, on_main
from mumu_baseline.runs import digest_of
from mumu_baseline.runtime.settings import Category
from mumu_baseline.runtime.vocabulary import Vocabulary
from mumu_baseline.training.hold_out import hold_out_categories
from mumu_scoring.common.errors import MumuError, listed
from mumu_scoring.common.progress import Progress
from mumu_scoring.rules import Rules
from mumu_scoring.split import ONLY_MODEL_LABELS

logger = logging.getLogger(__name__)

_MAX_TOKENIZER_IMAGES = 20_000


@dataclass(frozen=True)
class TrainingData:
    reader: LabelReader
    pools: list[Pool]
    validation: SplitIndex
    validation_rows: np.ndarray
    labels_digest: str
    images_digest: str
    held_out_categories: Sequence[str] = ()
    """They are not trained, and stand for the novel ones in validation."""

    @property
    def index(self) -> SplitIndex:
        return self.reader.index

    @property
    def has_validation_split(self) -> bool:
        return self.validation.digest != self.labels_digest

    @property
    def categories(self) -> tuple[Category, ...]:
        return tuple(Category(name=c.name, synonyms=c.synonyms) for c in self.reader.categories)

    def teaches(self, task: str) -> bool:
        """Whether any training image is drawn for `tags`, `detect` or `caption`."""
        return any(pool.task == task for pool in self.pools) and (
            task != "detect" or bool(self.reader.categories)
        )

    @property
    def learned_tags(self) -> list[str]:
        tags = zip(self.reader.rules.tag_labels, self.reader.learnable, strict=True)
        return [":".join(tag) for tag, learnable in tags if learnable and self.reader.train.loss_weights.tags]

    def tokenizer_texts(self) -> Iterator[str]:
        """The category names, and the captions of an even sample of the training images."""
        reader, weights = self.reader, self.reader.train.loss_weights
        # A teacher brings a thousand names, which only a model that writes boxes has to spell.
        names = [
            c.name for c in self.categories if weights.detect or weights.ground or c.name in reader.own_names
        ]
        yield from list(map(Vocabulary(self.categories).display_name, names)) * 20
        rows = np.unique(np.concatenate([pool.rows for pool in self.pools]))
        rows = rows[self.index.labelled("caption", by_models_too=True)[rows]]
        for row in rows[:: max(1, math.ceil(len(rows) / _MAX_TOKENIZER_IMAGES))].tolist():
            yield from reader.sample(self.index.record(row), None).captions

    def report_gaps(self) -> None:
        reader = self.reader
        for task in TASKS:
            if getattr(reader.train.tasks, task) and not self.teaches(task):
                logger.warning("No training image has labels for the task %s, so it is not trained.", task)
        if (
            self.index.split.info.labelling
            and not len(self.validation_rows)
            and reader.train.validation_images
        ):
            logger.warning(
                "Nothing is held out, since only people's labels can validate. Name a --validation split."
            )
        tags = zip(reader.rules.tag_labels, reader.without_negatives, strict=True)
        if masked := [label for (_, label), is_masked in tags if is_masked]:
            logger.warning(
                "Not learned, because no image is known to lack them: %s. Add photos of another tag of the "
                "same namespace, or import with --all-tags-checked.",
                listed(masked),
            )


def _check_validation(validation: SplitIndex, training: SplitIndex) -> None:
    photos, split = digests_with_origins(validation.split), validation.split
    if any(photos & digests_with_origins(part) for part in training.parts):
        raise MumuError("The validation split is the training split. Leave it out, and images are held out.")
    if split.info.labelling and not any(validation.labelled(task).any() for task in TASKS):
        raise MumuError(f"{split.folder} {ONLY_MODEL_LABELS}")
    if (labelling := training.split.info.labelling) and photos.intersection(labelling.teachers_saw):
        logger.warning("A teacher was trained on the validation split, which leaks into its student.")


def open_data(
    train: TrainConfig,
    folders: Sequence[Path],
    validation: Path | None,
    rules: Rules,
    progress: Progress,
) -> TrainingData:
    with distributed_state().local_main_process_first():
        index = index_split(folders, rules, progress)
        held_out = index if validation is None else index_split(validation, rules, progress)
    if validation is not None:
        _check_validation(held_out, index)
    splits, digest = [*index.parts, *(held_out.parts if validation else ())], index.digest
    images = on_main(lambda: digest_of([split.fingerprint(progress) for split in splits]))
    rows = validation_rows(held_out, train.validation_images, whole_split=validation is not None)
    index, held_out, withheld = hold_out_categories(index, held_out, rows, train.held_out_categories)
    not_trained = rows if validation is None else rows[:0]
    reader = LabelReader(index, rules, train)
    pools = make_pools(index, not_trained, train, tag_any_image=reader.assumes_good_quality)
    return TrainingData(reader, pools, held_out, rows, digest, images, withheld)
