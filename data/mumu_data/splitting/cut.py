"""Cuts a challenge from imported splits."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from mumu_data.challenge import (
    CHALLENGE_FILE,
    COMPETITION_FILE,
    ORGANIZER_FOLDER,
    SECRET_SPLITS,
    SPLIT_NAMES,
    TEST_SPLITS,
    TRAIN,
    write_challenge_info,
)
from mumu_data.counts import LabelCounts
from mumu_data.splitting import organizer_files as files
from mumu_data.splitting.assignment import assign_photos
from mumu_data.splitting.card import data_card, organizer_report
from mumu_data.splitting.draws import Draws, load_key
from mumu_data.splitting.duplicates import Photo, find_clusters
from mumu_data.splitting.frozen import check_new_cut
from mumu_data.splitting.novel import NovelPicker
from mumu_data.splitting.pool import Pool, open_sources
from mumu_data.splitting.recipe import Recipe
from mumu_data.splitting.writer import SplitWriter
from mumu_scoring.common.atomic import write_json, write_text
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.git import exclude_from_git
from mumu_scoring.common.outputs import Inputs, ignore_in_git, write_output
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.rules import Rules
from mumu_scoring.split import INFO_FILE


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
    inputs: Inputs = (),
    progress: Progress = no_progress,
) -> CutSummary:
    sources = open_sources(recipe.source_recipes)
    for source in sources:
        if source.split.secret and source.use not in TEST_SPLITS:
            raise MumuError(
                f"{source.split.folder} is a secret split, and its labels would reach train and validation. "
                f'Name it with --private-test-from. To publish it, write "secret": false in its {INFO_FILE}.'
            )
    summary = CutSummary()
    inputs = [*inputs, *(source.split.folder for source in sources)]
    with write_output(out, files.CUT_CHALLENGE, inputs) as folder, ExitStack() as stack:
        if (out / CHALLENGE_FILE).is_file() and not overwrite:
            raise MumuError(
                f"{out} already holds a challenge. Name another --out, or replace it with --overwrite. "
                f"To take over corrected labels, run `mumu data correct {out}`."
            )
        ignore_in_git(folder)
        (folder / ORGANIZER_FOLDER).mkdir(mode=0o700)
        list_problem, list_origin, list_mention, list_category, list_correction = (
            stack.enter_context(table.writer(table.path(folder))) for table in files.TABLES
        )

        def report(kind: str, item: object, details: str) -> None:
            summary.problems[kind] += 1
            list_problem(kind, str(item), details)

        pool = Pool(sources, stack.enter_context(tempfile.TemporaryFile(dir=folder)), rules)
        picker = NovelPicker(pool, recipe, rules)
        draws = Draws(recipe.seed, load_key(key_file, out))
        pool.fill(report, progress)
        if not len(pool):
            causes = "".join(f" {count:,} x {kind}." for kind, count in summary.problems.items())
            raise MumuError(f"The sources have no image that can be used.{causes} Have the images moved?")
        clusters = find_clusters(pool, report)
        photos = assign_photos(pool, clusters, recipe, draws, report)
        boxes = {
            name: _box_counts(pool, photos[name]) for name in SPLIT_NAMES if name != TRAIN and photos[name]
        }
        plan = picker.plan(boxes, SPLIT_NAMES, draws)
        splits = {
            name: SplitWriter(
                folder / name,
                photos[name],
                pool,
                plan,
                recipe,
                rules,
                draws,
                report,
                list_origin,
                list_mention,
                progress,
            )
            for name in photos
        }
        if check_new_cut(out, recipe, splits):
            for row in files.CORRECTIONS.rows(out):
                list_correction(*row)
            if (out / COMPETITION_FILE).is_file():
                shutil.copyfile(out / COMPETITION_FILE, folder / COMPETITION_FILE)
        for name, split in splits.items():
            split.write()
            summary.counts[name] = split.counts
            summary.novel[name] = sum(category.novel for category in plan.by_split[name])
            summary.caption_mentions += split.mentioning_captions
        summary.merged_images = sum(
            len(photo) - 1 for cluster in clusters.several.values() for photo in cluster
        )
        summary.lookalikes = int(clusters.sizes[clusters.sizes > 1].sum())
        for name, merged in sorted(pool.vocabulary.merged.items()):
            for position, category, _ in merged.members:
                list_category(name, pool.sources[position].name, category.name, category.synset or "")
        _write_documents(folder, splits, summary)
        for name in (ORGANIZER_FOLDER, *splits.keys() & SECRET_SPLITS):
            ignore_in_git(folder / name)
    for reserved in sources:
        if reserved.use in SECRET_SPLITS:
            exclude_from_git(reserved.split.folder)
    return summary


def _box_counts(pool: Pool, photos: Sequence[Photo]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for photo in photos:
        maxima: Counter[str] = Counter()
        for image in photo:
            maxima |= Counter(box.label for box in pool.record(image).objects or () if not box.crowd)
        counts.update(maxima)
    return counts


def _write_documents(folder: Path, splits: dict[str, SplitWriter], summary: CutSummary) -> None:
    pool, recipe, secret = splits[TRAIN].pool, splits[TRAIN].recipe, folder / ORGANIZER_FOLDER
    write_text(folder / files.CARD_FILE, data_card(splits))
    write_text(secret / files.REPORT_FILE, organizer_report(splits, summary.problems))
    write_json(secret / files.RECIPE_FILE, msgspec.to_builtins(recipe.settled()))
    write_challenge_info(
        folder,
        generated=any(source.split.info.generated for source in pool.sources),
        description=recipe.description,
        images={name: counts.images for name, counts in summary.counts.items()},
    )
