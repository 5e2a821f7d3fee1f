"""Brings corrected source labels into a challenge whose images, splits and categories stay as they are."""

import logging
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import msgspec

from mumu_data.challenge import ORGANIZER_FOLDER, SECRET_SPLITS, Challenge
from mumu_data.splitting.labels import split_record
from mumu_data.splitting.mentions import Mentions
from mumu_data.splitting.organizer_files import CORRECTIONS, ORIGINS, RECIPE_FILE
from mumu_data.splitting.pool import UNLABELLED, Pool, open_sources
from mumu_data.splitting.recipe import Recipe, load_recipe
from mumu_scoring.common.atomic import PARTIAL_SUFFIX, atomic_file, remove
from mumu_scoring.common.errors import MumuError, listed
from mumu_scoring.common.lock import LOCK_SUFFIX, locked
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.rules import Rules
from mumu_scoring.split import ANNOTATIONS_FILE, Record, Split

_log = logging.getLogger(__name__)
_LABEL_FIELDS = ("tags", "unchecked_tags", "objects", "covers", "absent", "partial", "captions")


class Change(NamedTuple):
    split: str
    image_id: str
    field: str
    removed: str
    added: str


class _Origin(NamedTuple):
    source: str
    source_id: str
    file: str


def correct_labels(
    challenge: Challenge, rules: Rules, *, dry_run: bool = False, progress: Progress = no_progress
) -> list[Change]:
    """Read the sources again, and rewrite the labels that differ. The changes go into corrections.csv."""
    folder = challenge.folder.resolve()
    if not (folder / ORGANIZER_FOLDER / RECIPE_FILE).is_file():
        raise MumuError(
            f"{challenge.folder} has no {ORGANIZER_FOLDER}/{RECIPE_FILE}, so its sources are not known. "
            "Name the folder that `mumu data split` wrote."
        )
    recipe = load_recipe(folder / ORGANIZER_FOLDER / RECIPE_FILE, {})
    splits = [challenge.split(name) for name in challenge.split_names]
    with (
        locked(folder.with_name(f".{folder.name}{LOCK_SUFFIX}"), challenge.folder),
        tempfile.TemporaryFile(dir=folder) as scratch,
    ):
        pool = Pool(open_sources(recipe.source_recipes), scratch, rules)
        sources = _Sources(pool, folder, recipe, rules, progress)
        changes: list[Change] = []
        corrected: dict[str, dict[str, Record]] = defaultdict(dict)
        for split, old, new in sources.compared(splits):
            if found := [Change(split, old.image_id, *each) for each in _differences(old, new)]:
                changes += found
                corrected[split][old.image_id] = new
        if changes and not dry_run:
            _write(challenge, corrected, changes)
    return changes


def _plain(cell: str) -> str:
    """Drop apostrophes, so that a text equals its cell in a CSV file, where formulas get one."""
    return cell.replace("'", "").encode(errors="backslashreplace").decode()


class _Sources:
    """What the sources now say of each image of the challenge."""

    def __init__(self, pool: Pool, folder: Path, recipe: Recipe, rules: Rules, progress: Progress) -> None:
        self._pool, self._recipe, self._rules = pool, recipe, rules
        self._left_out: dict[str, str] = {}
        pool.fill(lambda problem, file, _: self._left_out.update({_plain(str(file)): problem}), progress)
        self._images: dict[tuple[str, str], list[int]] = defaultdict(list)
        for image in range(len(pool)):
            record = pool.record(image)
            self._images[_plain(record.source or ""), _plain(record.image_id)].append(image)
        self._origins: dict[tuple[str, str], list[_Origin]] = defaultdict(list)
        self._copies: set[tuple[str, str]] = set()
        self._originals: set[_Origin] = set()
        for split, image_id, *cells, fault in ORIGINS.rows(folder):
            origin = _Origin(*map(_plain, cells))
            self._origins[split, image_id].append(origin)
            if fault:
                self._copies.add((split, image_id))
                self._originals.add(origin)

    def compared(self, splits: list[Split]) -> Iterator[tuple[str, Record, Record]]:
        """Each image's split, its present record and the one that the sources give."""
        known = {category.name for split in splits for category in split.categories}
        secret = [split for split in splits if split.folder.name in SECRET_SPLITS]
        hidden = Mentions(category for split in secret for category in split.categories if category.novel)
        merged = self._pool.vocabulary.merged
        if new := [name for name in merged if name not in known and not merged[name].free_text]:
            _log.warning("The categories are frozen, so boxes of these are left out: %s.", listed(new))
        for split in splits:
            name = split.folder.name
            for old in split.records(self._rules):
                if (name, old.image_id) in self._copies:
                    continue
                record = self._record(split, old)
                if name not in SECRET_SPLITS:
                    kept = (text for text in record.captions or () if self._may_stay(text, old, hidden))
                    record.captions = list(kept) or None
                yield name, old, record

    def _may_stay(self, caption: str, old: Record, hidden: Mentions) -> bool:
        if caption in (old.captions or ()) or not hidden.within(caption):
            return True
        if self._recipe.novel.captions == "report":
            _log.warning('A public caption of %s now mentions a hidden category: "%s"', old.image_id, caption)
        return self._recipe.novel.captions == "report"

    def _record(self, split: Split, old: Record) -> Record:
        origins = self._origins.get((split.folder.name, old.image_id))
        if not origins:
            raise MumuError(f'{ORIGINS.name} does not tell where "{old.image_id}" of {split.folder} is from.')
        parts = [self._part(origin, old) for origin in origins]
        if (parts[0].width, parts[0].height) != (old.width, old.height):
            raise MumuError(f"{origins[0].file} has another size now. Only labels can be corrected.")
        is_good = self._recipe.originals_are_good and origins[0] in self._originals
        kept = split.category_positions.keys(), split.category_sets.keys()
        record = split_record(parts, self._pool.vocabulary.sets, *kept, self._rules, assume_good=is_good)
        return msgspec.structs.replace(old, **{field: getattr(record, field) for field in _LABEL_FIELDS})

    def _part(self, origin: _Origin, old: Record) -> Record:
        found = [self._pool.record(image) for image in self._images.get(origin[:2], ())]
        # Two imports of one data set have one name, and may use the same ids.
        if len(found) > 1 or origin.file in self._left_out:
            found = [record for record in found if _plain(record.image) == origin.file]
        if found:
            return found[0]
        if (problem := self._left_out.get(origin.file, "it is not there")) == UNLABELLED:
            return Record(old.image_id, old.image, old.width, old.height)
        raise MumuError(
            f'The challenge has the image "{origin.source_id}" of {origin.source}, but in the source: '
            f"{problem}. Its images are frozen, so put {origin.file} back. To stop scoring an image, "
            "remove only its labels."
        )


def _items(record: Record, field: str) -> Counter[str]:
    value = getattr(record, field)
    if isinstance(value, dict):
        spaces = {space: tags for space, tags in value.items() if tags is not None}
        return Counter(f"{space}:{tag}" for space, tags in spaces.items() for tag in tags or ["(none)"])
    if field == "objects" and value:
        return Counter(f"{box.label} {list(box.bbox_xyxy)}{' crowd' * box.crowd}" for box in value)
    return Counter([] if value is None else [value] if isinstance(value, str) else value or ["(none)"])


def _differences(old: Record, new: Record) -> Iterator[tuple[str, str, str]]:
    for field in _LABEL_FIELDS if old != new else ():
        before, after = _items(old, field), _items(new, field)
        if before != after:
            yield field, "; ".join((before - after).elements()), "; ".join((after - before).elements())


def _write(challenge: Challenge, corrected: dict[str, dict[str, Record]], changes: list[Change]) -> None:
    """No file is replaced before all are written, and the log is replaced first."""
    folder, date = challenge.folder, datetime.now(UTC).isoformat(timespec="seconds")
    for leftover in folder.glob(f"*/.*{PARTIAL_SUFFIX}"):
        remove(leftover)
    with ExitStack() as files:
        for name, records in corrected.items():
            with files.enter_context(atomic_file(folder / name / ANNOTATIONS_FILE)).open("wb") as file:
                for record in challenge.split(name).records():
                    file.write(msgspec.json.encode(records.get(record.image_id, record)) + b"\n")
        rows = [*CORRECTIONS.rows(folder), *((date, *change) for change in changes)]
        with CORRECTIONS.writer(files.enter_context(atomic_file(CORRECTIONS.path(folder)))) as write_row:
            for row in rows:
                write_row(*row)
