"""Cuts a challenge from imported splits."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from mumu_data.challenge import CHALLENGE_FILE, ORGANIZER_FOLDER, SPLIT_NAMES, TRAIN, write_challenge_info
from mumu_data.counts import LabelCounts
from mumu_data.splitting.assignment import assign_photos
from mumu_data.splitting.card import data_card, organizer_report
from mumu_data.splitting.draws import Draws, load_key
from mumu_data.splitting.duplicates import Photo, find_families
from mumu_data.splitting.novel import NovelPicker
from mumu_data.splitting.pool import Pool, PoolSource, open_sources
from mumu_data.splitting.recipe import Recipe
from mumu_data.splitting.writer import SplitWriter
from mumu_data.tables import table_writer
from mumu_scoring.common.atomic import atomic_folder, write_json, write_text
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.rules import Rules

CARD_FILE = "DATA_CARD.md"
REPORT_FILE = "REPORT.md"
_TABLES = {
    "problems.csv": ("problem", "image", "details"),
    "origins.csv": ("split", "image_id", "source", "source_id", "file", "degradation"),
    "caption-mentions.csv": ("split", "image_id", "hidden categories", "caption"),
}


@dataclass
class CutSummary:
    counts: dict[str, LabelCounts] = field(default_factory=dict)
    novel: Counter[str] = field(default_factory=Counter)
    """The number of novel categories in each split."""
    merged_images: int = 0
    lookalikes: int = 0
    """Photos that stay together with a similar one."""
    caption_mentions: int = 0
    problems: Counter[str] = field(default_factory=Counter)


def cut_challenge(
    recipe: Recipe,
    out: Path,
    key_file: Path,
    rules: Rules,
    *,
    overwrite: bool = False,
    progress: Progress = no_progress,
) -> CutSummary:
    sources = open_sources(recipe.source_recipes)
    _check_out(out, sources, overwrite)
    summary = CutSummary()
    with atomic_folder(out, replaces_marker=CHALLENGE_FILE) as folder, ExitStack() as files:
        secret = folder / ORGANIZER_FOLDER
        secret.mkdir(mode=0o700)
        list_problem, list_origin, list_mention = (
            files.enter_context(table_writer(secret / name, header)) for name, header in _TABLES.items()
        )

        def report(kind: str, item: object, details: str) -> None:
            summary.problems[kind] += 1
            list_problem(kind, str(item), details)

        pool = Pool(sources, files.enter_context(tempfile.TemporaryFile(dir=folder)), rules)
        picker = NovelPicker(pool, recipe, rules)
        draws = Draws(recipe.seed, load_key(key_file, out))
        pool.fill(report, progress)
        if not len(pool):
            causes = "".join(f" {count:,} x {kind}." for kind, count in summary.problems.items())
            raise MumuError(f"The sources have no image that can be used.{causes} Have the images moved?")
        families = find_families(pool, report)
        photos = assign_photos(pool, families, recipe, draws, report)
        boxes = {
            name: _box_counts(pool, photos[name]) for name in SPLIT_NAMES if name != TRAIN and photos[name]
        }
        plan = picker.plan(boxes, SPLIT_NAMES, draws)
        splits = {
            name: SplitWriter(
                folder / name, pool, plan, recipe, rules, draws, report, list_origin, list_mention, progress
            )
            for name in SPLIT_NAMES
        }
        for name, split in splits.items():
            split.write(photos[name])
            summary.counts[name] = split.counts
            summary.caption_mentions += split.mentions.total()
        summary.novel.update(plan.novel.values())
        summary.merged_images = sum(
            len(photo) - 1 for family in families.several.values() for photo in family
        )
        summary.lookalikes = int(families.sizes[families.sizes > 1].sum())
        _write_documents(folder, splits, summary)
    return summary


def _check_out(out: Path, sources: Sequence[PoolSource], overwrite: bool) -> None:
    if (out / CHALLENGE_FILE).is_file() and not overwrite:
        raise MumuError(
            f"{out} already holds a challenge. Name another --out, or replace it with --overwrite."
        )
    for source in sources:
        if source.split.folder.resolve().is_relative_to(out.resolve()):
            raise MumuError(f"The source {source.split.folder} lies inside {out}. Name another --out.")


def _box_counts(pool: Pool, photos: Sequence[Photo]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for photo in photos:
        most: Counter[str] = Counter()
        for image in photo:
            most |= Counter(found.label for found in pool.record(image).objects or () if not found.crowd)
        counts.update(most)
    return counts


def _write_documents(folder: Path, splits: dict[str, SplitWriter], summary: CutSummary) -> None:
    pool, recipe, secret = splits[TRAIN].pool, splits[TRAIN].recipe, folder / ORGANIZER_FOLDER
    write_text(folder / CARD_FILE, data_card(splits))
    write_text(secret / REPORT_FILE, organizer_report(splits, summary.problems))
    absolute = [msgspec.structs.replace(s, path=str(Path(s.path).absolute())) for s in recipe.source_recipes]
    write_json(
        secret / "recipe.json", msgspec.to_builtins(msgspec.structs.replace(recipe, sources=tuple(absolute)))
    )
    with table_writer(
        secret / "categories.csv", ("category", "source", "name there", "synset there")
    ) as write_row:
        for name, merged in sorted(pool.vocabulary.merged.items()):
            for source, category, _ in merged.members:
                write_row(name, pool.sources[source].name, category.name, category.synset or "")
    write_challenge_info(
        folder,
        generated=any(source.split.info.generated for source in pool.sources),
        description=recipe.description,
        images={name: counts.images for name, counts in summary.counts.items()},
    )
