"""From a split and its teachers to a new split."""

import logging
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from mumu_baseline.checkpoint import Checkpoint
from mumu_baseline.config import TrainConfig
from mumu_baseline.data.index import digests_with_origins
from mumu_baseline.data.joining import join_splits
from mumu_baseline.data.model_labels import resolve_names
from mumu_baseline.devices import distributed_state, on_main
from mumu_baseline.labelling.asking import Answers, ask, keyed_records
from mumu_baseline.labelling.for_scoring import make_scored, scored_categories
from mumu_baseline.labelling.gaps import Gaps
from mumu_baseline.labelling.models import (
    DEFAULT_TEACHERS,
    checkpoint_tasks,
    checkpoint_teacher,
    open_teachers,
)
from mumu_baseline.labelling.teacher import MIN_SCORE, Task, Teacher, Wanted
from mumu_baseline.runs import digest_of
from mumu_scoring.common.atomic import write_json
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.common.outputs import FolderKind, Inputs, Output, claim_output, ignore_in_git
from mumu_scoring.common.progress import Progress, no_progress
from mumu_scoring.common.project_files import cache_folder
from mumu_scoring.common.textfiles import read_json
from mumu_scoring.rules import Rules, load_rules
from mumu_scoring.split import (
    ANNOTATIONS_FILE,
    CATEGORIES_FILE,
    INFO_FILE,
    Category,
    Labelling,
    Record,
    Split,
    joined_labelling,
    link_images,
    load_split,
    write_split_files,
    write_split_info,
)

logger = logging.getLogger(__name__)

_LABELLED = FolderKind("labelled split")
_WRITTEN_FILE = ".written.json"
# `mumu data split` reads these of an import.
_IMPORT_FILES = ("import.json", "fingerprints-*.bin")


@dataclass(frozen=True)
class Labelled:
    folder: Path
    counts: Counter[str]
    """Of `images`, and of what was added: `boxes`, `tags` and `captions`."""
    unanswered: int
    """The photos that some teacher failed on."""


def label(
    split: Path | str,
    out: Path | str,
    *,
    boxes: Path | str | Teacher | None = None,
    tags: Path | str | Teacher | None = None,
    captions: Path | str | Teacher | None = None,
    categories: Sequence[Category] = (),
    only: bool = False,
    min_score: float = MIN_SCORE,
    for_scoring: bool = False,
    rules: Rules | None = None,
    sandbox: bool = True,
    progress: Progress = no_progress,
) -> Labelled:
    """Write `split` to `out` with the labels that it lacks. A stopped call resumes.

    A teacher is a model's name on the hub or its folder, a run or a submission. If none is named, all three
    defaults label. They look for the split's categories, for `categories` and for their own names, or with
    `only` for `categories` alone.
    """
    source = load_split(split)
    given: dict[Task, object] = {"boxes": boxes, "tags": tags, "caption": captions}
    given = {task: name for task, name in given.items() if name} or dict(DEFAULT_TEACHERS)
    if (categories or only) and "boxes" not in given:
        raise MumuError("--categories and --only are for the teacher of boxes. Add --boxes.")
    listed = list(resolve_names(source.categories, categories).values())
    looked_for = {category.name: category for category in (*(() if only else source.categories), *listed)}
    wanted = Wanted(rules or load_rules(), list(looked_for.values()), only, min_score)
    names = {task: str(name) for task, name in given.items() if not isinstance(name, Teacher)}
    with ExitStack() as stack:
        output = _claim(Path(out), [split, *names.values()], stack)
        with distributed_state().local_main_process_first():
            teachers = open_teachers(names, wanted, sandbox=sandbox)
        teachers |= {task: teacher for task, teacher in given.items() if isinstance(teacher, Teacher)}
        return _label(Gaps(source, teachers, wanted), output, for_scoring, progress)


def label_for_training(
    folders: Sequence[Path], run: Checkpoint, train: TrainConfig, rules: Rules, progress: Progress
) -> list[Path]:
    """`mumu train --teacher`: a labelled copy of each split, in the cache."""
    splits, labelled = list(map(load_split, folders)), []
    shares = {"boxes": train.tasks.detect, "tags": train.tasks.tags, "caption": train.tasks.caption}
    tasks = [task for task in checkpoint_tasks(run) if shares[task]]
    categories = [category for category in join_splits(splits).categories if not category.novel]
    wanted = Wanted(rules, categories, False, round(train.pseudo_box_score / 3, 6))
    teachers = dict.fromkeys(tasks, teacher := checkpoint_teacher(run, tasks, wanted))
    for split in splits:
        key = digest_of(str(split.folder.resolve()), teacher.digest, tasks, wanted.min_score)
        out = cache_folder() / "labelled" / key / split.folder.resolve().name
        with ExitStack() as stack:
            labelled.append(_label(Gaps(split, teachers, wanted), _claim(out, [], stack), False, progress))
    if not any(result.counts.total() - result.counts["images"] for result in labelled):
        raise MumuError(
            f"{run.path} gives no label that the training images lack. Leave out --teacher, or lower "
            "train.pseudo_box_score."
        )
    for result in labelled if distributed_state().is_main_process else ():
        logger.info("%s To look at them: mumu data show %s", describe(result), result.folder)
    return [result.folder for result in labelled]


def describe(labelled: Labelled) -> str:
    counts = labelled.counts
    added = ", ".join(f"{counts[kind]:,} {kind}" for kind in ("boxes", "tags", "captions"))
    return f"Added to {counts['images']:,} images, as model labels: {added}."


def _claim(out: Path, inputs: Inputs, stack: ExitStack) -> Output:
    def claim() -> Path:
        output = stack.enter_context(claim_output(out, _LABELLED, inputs))
        if (out / _WRITTEN_FILE).is_file() and read_json(out / _WRITTEN_FILE) != _label_fingerprints(out):
            raise MumuError(f"The labels in {out} were edited. Nothing was changed. Name another --out.")
        return output.path

    return Output(on_main(claim), _LABELLED)


def _label_fingerprints(folder: Path) -> list[str]:
    return [fingerprint(folder / name) for name in (ANNOTATIONS_FILE, CATEGORIES_FILE, INFO_FILE)]


def _label(gaps: Gaps, output: Output, for_scoring: bool, progress: Progress) -> Labelled:
    is_main, answers = distributed_state().is_main_process, dict[Task, Any]()
    progress = progress if is_main else no_progress
    with ExitStack() as stack:
        for teacher in {id(teacher): teacher for teacher in gaps.teachers.values()}.values():
            tasks = [task for task, other in gaps.teachers.items() if other is teacher]
            stored = stack.enter_context(closing(Answers(teacher))) if is_main else None
            answers |= dict.fromkeys(tasks, stored)
            ask(teacher, stored, gaps.split, gaps.wanted.rules, partial(_lacks, gaps, tasks), progress)
        return on_main(lambda: _write(gaps, answers, output, for_scoring, progress))


def _lacks(gaps: Gaps, tasks: Sequence[Task], record: Record) -> list[Task]:
    return [task for task in gaps.lacks(record) if task in tasks]


def _write(
    gaps: Gaps, answers: Mapping[Task, Answers], output: Output, for_scoring: bool, progress: Progress
) -> Labelled:
    source, rules, counts = gaps.split, gaps.wanted.rules, Counter[str]()
    teachers: dict[str, Teacher] = {}

    def filled() -> Iterator[Record]:
        for record, key in keyed_records(source, rules):
            found = {task: answers[task].get(key, task) for task in gaps.lacks(record)}
            counts.update(images=1, unanswered=None in found.values())
            for task, answer in found.items():
                if answer and getattr(answer, task):
                    gaps.fill(record, answer)
                    teachers[gaps.teachers[task].name] = gaps.teachers[task]
                    counts.update(_count(record, task))
            progress("Writing the split", counts["images"], 0)
            yield record

    with output.replacing() as folder:
        own_images = (source.folder / "images").resolve()
        prefix = link_images(folder, own_images) if own_images.is_dir() else "images/"

        def placed(record: Record) -> Record:
            if record.image.startswith("images/"):
                record.image = prefix + record.image.removeprefix("images/")
            else:
                record.image = str(source.image_path(record).absolute())
            return record

        # The categories are known only after the last photo, so the records are written first.
        write_split_files(folder, source.categories, map(placed, filled()))
        if not counts["images"]:
            raise MumuError(f"{source.folder / ANNOTATIONS_FILE} holds no images.")
        if counts["unanswered"] and not teachers:
            raise MumuError("No photo could be labelled. The warnings above say why.")
        added = Labelling(
            tuple(teachers),
            tuple(gaps.found[name] for name in sorted(gaps.found)),
            for_scoring,
            tuple(sorted(digests_with_origins(source))),
            tuple(digest for teacher in teachers.values() for digest in teacher.trained_on),
        )
        info = msgspec.structs.replace(
            source.info, labelling=added, secret=source.secret or source.info.secret
        )
        info = msgspec.structs.replace(info, labelling=joined_labelling([source.info, info]))
        _finish(Split(folder, source.categories, info), for_scoring, rules)
        for file in (path for pattern in _IMPORT_FILES for path in source.folder.glob(pattern)):
            shutil.copyfile(file, folder / file.name)
        if source.secret:
            ignore_in_git(folder)
        write_json(folder / _WRITTEN_FILE, _label_fingerprints(folder))
    unanswered = counts.pop("unanswered")
    return Labelled(output.path, counts, unanswered)


def _finish(split: Split, for_scoring: bool, rules: Rules) -> None:
    if not for_scoring:
        write_split_info(split.folder, split.info)
        return
    with TemporaryDirectory(dir=split.folder) as scratch:
        (split.folder / ANNOTATIONS_FILE).rename(Path(scratch, ANNOTATIONS_FILE))
        unscored = replace(split, folder=Path(scratch)).records(check_ids=False)
        records = (make_scored(record, split, rules) for record in unscored)
        write_split_files(split.folder, scored_categories(split), records, split.info)


def _count(record: Record, task: Task) -> dict[str, int]:
    assert record.model_labels is not None
    if task == "tags" and (tags := record.model_labels.tags):
        return {"tags": len(tags.given)}
    return {"boxes": len(record.model_boxes or ())} if task == "boxes" else {"captions": 1}
