"""Guards a cut against change: the images of its scored splits and its novel categories must stay."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from mumu_data.challenge import ORGANIZER_FOLDER, TEST_SPLITS, TRAIN, load_challenge
from mumu_data.splitting.organizer_files import RECIPE_FILE
from mumu_data.splitting.recipe import Recipe, load_recipe
from mumu_data.splitting.writer import SplitWriter
from mumu_scoring.common.errors import MumuError, listed

_log = logging.getLogger(__name__)


class _Cut(NamedTuple):
    image_ids: set[str]
    novel: set[str]


def _same_recipe(old: Recipe, new: Recipe) -> bool:
    if old.format_version == 1:  # Its defaults for the audit set and the captions were others.
        old = replace(
            old,
            sizes=replace(old.sizes, audit=new.sizes.audit),
            novel=replace(old.novel, captions=new.novel.captions),
        )
    return old.settled() == new.settled()


def check_new_cut(out: Path, recipe: Recipe, splits: Mapping[str, SplitWriter]) -> bool:
    """Whether the cut equals the one in `out`. It may differ only if the recipe or the key does."""
    try:
        earlier = load_challenge(out)
        old_recipe = load_recipe(out / ORGANIZER_FOLDER / RECIPE_FILE, {})
        opened = {name: earlier.split(name) for name in earlier.split_names if name != TRAIN}
        old = {
            name: _Cut({r.image_id for r in split.records()}, {c.name for c in split.categories if c.novel})
            for name, split in opened.items()
        }
    except MumuError:
        return False  # There is no whole cut to keep.
    differences, has_same_key = [], False
    for name, split in splits.items():
        if name not in old:
            continue
        image_ids = {image.image_id for image in split.planned}
        novel = {category.name for category in split.plan.by_split[name] if category.novel}
        has_same_key |= name in TEST_SPLITS and not image_ids.isdisjoint(old[name].image_ids)
        if changed := max(len(image_ids - old[name].image_ids), len(old[name].image_ids - image_ids)):
            differences.append(f"{name}: {changed:,} images change.")
        if novel != old[name].novel:
            was, now = (listed(sorted(names)) or "none" for names in (old[name].novel, novel))
            differences.append(f"{name}: the novel categories change from {was} to {now}.")
    if differences and has_same_key and _same_recipe(old_recipe, recipe):
        raise MumuError(
            "\n  ".join(
                (f"The sources or MUMU have changed, and would give another cut than {out}:", *differences)
            )
            + f"\nNothing was changed. `mumu data correct {out}` takes the new labels and keeps the cut. "
            "For a new challenge, name another --out."
        )
    if differences:
        _log.warning(
            "\n  ".join((f"This is a new cut. Nothing made for the earlier {out} fits it:", *differences))
        )
    return not differences
