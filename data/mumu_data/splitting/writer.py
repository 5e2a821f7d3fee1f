"""Writes one split of a challenge."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from mumu_data.challenge import SECRET_SPLITS, TRAIN
from mumu_data.counts import LabelCounts
from mumu_data.importers.source import Report
from mumu_data.parallel import map_in_order
from mumu_data.splitting.copies import plan_copies, quality_verdicts
from mumu_data.splitting.draws import Draws
from mumu_data.splitting.duplicates import Photo
from mumu_data.splitting.image_files import degraded_file, link_image, write_anonymous
from mumu_data.splitting.labels import public_model_labels, split_record
from mumu_data.splitting.novel import CategoryPlan
from mumu_data.splitting.pool import Pool, is_annotated
from mumu_data.splitting.recipe import Recipe
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.images import IMAGE_SUFFIXES
from mumu_scoring.common.progress import Progress
from mumu_scoring.rules import Rules
from mumu_scoring.split import Category, Labelling, Record, SplitInfo, joined_labelling, write_split_files


class PlannedImage(NamedTuple):
    image_id: str
    photo: Photo
    fault: str
    """The tag of a degraded copy, or ""."""


@dataclass
class SplitWriter:
    folder: Path
    photos: Sequence[Photo]
    pool: Pool
    plan: CategoryPlan
    recipe: Recipe
    rules: Rules
    draws: Draws
    report: Report
    list_origin: Callable[..., None]
    list_mention: Callable[..., None]
    progress: Progress
    counts: LabelCounts = field(default_factory=LabelCounts)
    mentions: Counter[str] = field(default_factory=Counter)
    """The captions that mention each hidden category."""
    mentioning_captions: int = 0
    copies: int = 0
    sources: set[int] = field(default_factory=set)

    @cached_property
    def name(self) -> str:
        return self.folder.name

    @cached_property
    def planned(self) -> list[PlannedImage]:
        """The split's photos and degraded copies, sorted by id so that the order hides their source."""
        copies = plan_copies(self.pool, self.photos, self.recipe.degraded, self.name, self.draws, self.rules)
        self.copies = len(copies)
        return sorted(self._planned(*image) for image in (*((photo, "") for photo in self.photos), *copies))

    def write(self) -> None:
        (self.folder / "images").mkdir(parents=True)
        self.sources = {self.pool.source_of[image] for photo in self.photos for image in photo}
        infos = [self.pool.sources[position].split.info for position in sorted(self.sources)]
        licences = {name: terms for info in infos for name, terms in info.licences.items()}
        info = SplitInfo(
            generated=any(info.generated for info in infos),
            description=self.recipe.description,
            licences=licences,
            secret=self.name in SECRET_SPLITS or None,
            labelling=self._labelling(infos),
        )
        write_split_files(self.folder, self.plan.by_split[self.name], self._with_files(), info)

    def _labelling(self, infos: Sequence[SplitInfo]) -> Labelling | None:
        """Only train keeps model labels, apart from those that their source has made scored ones."""
        labelling = joined_labelling(info for info in infos if self.name == TRAIN or info.scored_teachers)
        if labelling is None:
            return None
        public = (
            c.name
            for c in labelling.categories
            if self.name == TRAIN and not self.plan.any_novel.within(c.name)
        )
        return Labelling(labelling.teachers, tuple(map(Category, public)), labelling.for_scoring)

    def _with_files(self) -> Iterator[Record]:
        images = f"{self.folder}/images/"
        placed = map_in_order(
            lambda job: self._place(*job, images),
            self._records(),
            is_slow=lambda job: job[1] or self.name in SECRET_SPLITS,
        )
        for (record, _), suffix in placed:
            record.image = f"images/{record.image_id}{suffix}"
            self.counts.add(record)
            self.progress(f"Writing {self.name}", self.counts.images, len(self.planned))
            yield record

    def _records(self) -> Iterator[tuple[Record, str]]:
        categories = self.plan.by_split[self.name]
        kept, kept_sets = {c.name for c in categories}, {name for c in categories for name in c.sets}
        originals = {
            image.photo[0] for image in self.planned if image.fault and self.recipe.originals_are_good
        }
        for image_id, photo, fault in self.planned:
            parts = [self.pool.record(image) for image in photo]
            origins = [(part.source, part.image_id, part.image) for part in parts]
            if fault:
                record = Record(image_id, parts[0].image, parts[0].width, parts[0].height, source="degraded")
                record.set_tags(quality_verdicts(fault, self.rules), self.rules)
            else:
                sets, is_good = self.pool.vocabulary.sets, photo[0] in originals
                record = split_record(parts, sets, kept, kept_sets, self.rules, assume_good=is_good)
                is_train = self.name == TRAIN
                record.model_labels = public_model_labels(parts, record, self.plan) if is_train else None
                record.image_id = image_id
            if record.captions and self.name not in SECRET_SPLITS:
                record.captions = [text for text in record.captions if self._may_stay(record, text)] or None
            if self.name == TRAIN and not (is_annotated(record) or record.model_labels):
                self.report("only novel labels, left out of train", record.image, "")
                continue
            for image, origin in zip(photo, origins, strict=True):
                self.list_origin(self.name, image_id, *origin, fault, self.pool.content(image).hex())
            yield record, fault

    def _planned(self, photo: Photo, fault: str) -> PlannedImage:
        return PlannedImage(
            self.draws.draw(self.name, f"id/{fault}", self.pool.content(photo[0])).hex(), photo, fault
        )

    def _may_stay(self, record: Record, caption: str) -> bool:
        if mentioned := self.plan.hidden.within(caption):
            self.mentions.update(mentioned)
            self.mentioning_captions += 1
            self.list_mention(self.name, record.image_id, ", ".join(sorted(mentioned)), caption)
        return not mentioned or self.recipe.novel.captions == "report"

    def _place(self, record: Record, fault: str, images: str) -> str:
        """Make the image's file, and return its suffix."""
        stem = images + record.image_id
        try:
            if fault:
                seed = self.draws.draw(self.name, "strength", record.image_id.encode())
                return write_anonymous(degraded_file(record.image, fault, seed), stem)
            if self.name in SECRET_SPLITS:
                return write_anonymous(Path(record.image).read_bytes(), stem)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise MumuError(f"Cannot copy {record.image} into {self.name}: {error}") from error
        suffix = os.path.splitext(record.image)[1].lower()  # noqa: PTH122 - pathlib is slow for a million files
        suffix = suffix if suffix in IMAGE_SUFFIXES else ".jpg"
        link_image(record.image, stem + suffix)
        return suffix
