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
from mumu_data.splitting.image_files import link_image
from mumu_data.splitting.labels import split_record
from mumu_data.splitting.mentions import mentions_by_any_word
from mumu_data.splitting.organizer_files import CORRECTIONS, RECIPE_FILE, plain_cell
from mumu_data.splitting.origins import Origins, same_picture
from mumu_data.splitting.pool import Pool, open_sources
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


def correct_labels(
    challenge: Challenge,
    rules: Rules,
    *,
    dry_run: bool = False,
    allow_removal: bool = False,
    progress: Progress = no_progress,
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
        correction = _Correction(pool, Origins(pool, folder, progress), recipe, rules, splits)
        for split in splits:
            for record in split.records(rules):
                correction.compare(split, record)
        known = {category.name for split in splits for category in split.categories}
        merged = pool.vocabulary.merged
        if new := [name for name in merged if name not in known and not merged[name].free_text]:
            _log.warning("The categories are frozen, so boxes of these are left out: %s.", listed(new))
        if (losses := correction.losses()) and not allow_removal:
            advice = "Import the sources again with all their labels. If this is meant, add --allow-removal."
            message = "\n  ".join(("The sources have lost labels that the challenge has:", *losses))
            if not dry_run:
                raise MumuError(f"{message}\nNothing was changed. {advice}")
            _log.warning("%s\n%s", message, advice)
        if correction.changes and not dry_run:
            _write(challenge, correction)
    return correction.changes


class _Correction:
    """The differences between a challenge and what its sources now say."""

    def __init__(
        self, pool: Pool, origins: Origins, recipe: Recipe, rules: Rules, splits: list[Split]
    ) -> None:
        self._pool, self._origins, self._recipe, self._rules = pool, origins, recipe, rules
        secret = [split for split in splits if split.folder.name in SECRET_SPLITS]
        self._hidden = mentions_by_any_word(
            category for split in secret for category in split.categories if category.novel
        )
        self.changes: list[Change] = []
        self.records: dict[str, dict[str, Record]] = defaultdict(dict)
        self.links: dict[Path, str] = {}
        """Images that are links to a file which now holds another photo, each with its right file."""
        self._labelled: Counter[tuple[str, str]] = Counter()
        self._emptied: Counter[tuple[str, str]] = Counter()
        self._lost_categories: set[str] = set()

    def compare(self, split: Split, old: Record) -> None:
        if self._origins.is_degraded_copy(split, old):
            return
        name, parts = split.folder.name, self._origins.source_records(split, old)
        is_good = self._recipe.originals_are_good and self._origins.has_degraded_copy(split, old)
        kept = split.category_positions.keys(), split.category_sets.keys()
        labels = split_record(parts, self._pool.vocabulary.sets, *kept, self._rules, assume_good=is_good)
        new = msgspec.structs.replace(old, **{field: getattr(labels, field) for field in _LABEL_FIELDS})
        if name not in SECRET_SPLITS:
            public = old.captions or ()
            new.captions = [
                t for t in new.captions or () if t in public or not self._hidden.within(t)
            ] or None
            if not same_picture(Path(parts[0].image), split.image_path(old)):
                self.links[split.image_path(old)] = parts[0].image
                self.changes.append(Change(name, old.image_id, "image", "", parts[0].image))
        if differences := [Change(name, old.image_id, *difference) for difference in _differences(old, new)]:
            self.changes += differences
            self.records[name][old.image_id] = new
        for group in (name, f"the source {old.source}"):
            self._labelled.update((group, task) for task in _tasks(old))
            self._emptied.update((group, task) for task in _tasks(old) - _tasks(new))
        self._lost_categories |= {
            box.label for box in old.objects or ()
        } - self._pool.vocabulary.merged.keys()

    def losses(self) -> list[str]:
        """What is more than a correction: most of a task in a split or a source, or a whole category."""
        losses = [
            f"{count:,} of the {self._labelled[group, task]:,} photos of {group} would lose all their {task}."
            for (group, task), count in self._emptied.items()
            if count > max(1, self._labelled[group, task] / 2)
        ]
        if self._lost_categories:
            losses.append(
                f"No source has these categories any more: {listed(sorted(self._lost_categories))}."
            )
        return losses


def _tasks(record: Record) -> set[str]:
    labels = {f"{namespace} tags": tags for namespace, tags in (record.tags or {}).items()}
    return {
        task
        for task, values in {**labels, "boxes": record.objects, "captions": record.captions}.items()
        if values
    }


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


def _write(challenge: Challenge, correction: _Correction) -> None:
    """No file is replaced before all are written, and the log is replaced first."""
    folder, date = challenge.folder, datetime.now(UTC).isoformat(timespec="seconds")
    for leftover in folder.glob(f"*/.*{PARTIAL_SUFFIX}"):
        remove(leftover)
    rows = list(CORRECTIONS.rows(folder))
    # A run that was killed after its log has listed these changes already.
    latest = {change[:3]: change for change in (tuple(map(plain_cell, row[1:])) for row in rows)}
    for change in correction.changes:
        if latest.get((cells := tuple(map(plain_cell, change)))[:3]) != cells:
            rows.append([date, *change])
    with ExitStack() as files:
        for name, records in correction.records.items():
            with files.enter_context(atomic_file(folder / name / ANNOTATIONS_FILE)).open("wb") as file:
                for record in challenge.split(name).records():
                    file.write(msgspec.json.encode(records.get(record.image_id, record)) + b"\n")
        with CORRECTIONS.writer(files.enter_context(atomic_file(CORRECTIONS.path(folder)))) as write_row:
            for row in rows:
                write_row(*row)
    for link, source_file in correction.links.items():
        link.unlink(missing_ok=True)
        link_image(source_file, str(link))
