"""Making a run's folder, or finding that it holds this very run already."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import transformers

from mumu_baseline.assembly import read_best
from mumu_baseline.config import Config
from mumu_baseline.families.checkpoints import Checkpoint, locate
from mumu_baseline.families.florence2.scratch import build_from_scratch
from mumu_baseline.families.spec import family_of
from mumu_baseline.processes import join_processes
from mumu_baseline.runs import BASE_FOLDER, BEST_FILE, CHECKPOINT_FILE, RUN_FILE, Plan, Run, RunInfo, load_run
from mumu_baseline.runtime.settings import Category
from mumu_baseline.runtime.text.vocabulary import Vocabulary
from mumu_baseline.tasks.base import head_task
from mumu_baseline.training.index import SplitIndex, index_split, split_digest
from mumu_baseline.training.inheriting import check_fits, copy_base
from mumu_baseline.training.mixing import Pool, make_pools, validation_rows
from mumu_baseline.training.pseudo_labels import PseudoLabeller
from mumu_baseline.training.samples import assumes_good_quality
from mumu_scoring.common.atomic import scratch_folder, swap_folder
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.files import file_digest
from mumu_scoring.common.progress import Progress
from mumu_scoring.rules import Rules

logger = logging.getLogger(__name__)

_MOST_CAPTIONED_ROWS = 20_000


@dataclass(frozen=True)
class Data:
    index: SplitIndex
    pools: list[Pool]
    validation: SplitIndex
    validation_rows: np.ndarray
    teacher: Run | None = None

    @property
    def categories(self) -> tuple[Category, ...]:
        categories = self.index.split.categories
        return tuple(Category(name=c.name, synonyms=c.synonyms) for c in categories if not c.novel)

    def some_captions(self) -> Iterator[list[str]]:
        """Those of each training image, or of an even sample of a large split."""
        rows = np.unique(np.concatenate([pool.rows for pool in self.pools]))
        rows = rows[self.index.labelled("caption")[rows]]
        for row in rows[:: max(1, math.ceil(len(rows) / _MOST_CAPTIONED_ROWS))].tolist():
            yield self.index.record(row).captions or []


def open_data(
    config: Config,
    folders: Path | Sequence[Path],
    validation: Path | None,
    rules: Rules,
    progress: Progress,
    teacher: Run | None = None,
) -> Data:
    with join_processes().local_main_process_first():
        index = index_split(folders, rules, progress)
        held_out = index if validation is None else index_split(validation, rules, progress)
    if validation is not None and held_out.digest in map(split_digest, index.parts):
        raise MumuError("The validation split is the training split. Leave it out, and images are held out.")
    rows = validation_rows(held_out, config.train.validation_images, whole_split=validation is not None)
    spared = rows if validation is None else rows[:0]
    if teacher is not None:
        if validation is not None and validation.resolve() in teacher.splits:
            logger.warning(
                "%s was trained on the validation split, which flatters its student.", teacher.folder
            )
        index = PseudoLabeller(teacher, index, spared, config.train, progress).labelled_index(rules)
    tag_any_image = assumes_good_quality(index, rules, config.train)
    pools = make_pools(index, spared, config.train, tag_any_image=tag_any_image)
    return Data(index, pools, held_out, rows, teacher)


def make_plan(config: Config, data: Data | None, rules: Rules, processes: int) -> Plan:
    train = config.train
    images_per_step = train.batch_size * train.accumulation * processes
    steps = train.steps
    if steps is None:
        steps = math.ceil(train.epochs * len(data.index) / images_per_step) if data else 0
    return Plan(
        config=config,
        rules=msgspec.json.decode(msgspec.json.encode(rules)),
        data_digest=data.index.digest if data else None,
        validation_digest=data.validation.digest if data else None,
        steps=steps,
        images_per_step=images_per_step,
    )


def _differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in dict.fromkeys([*old, *new]):
            yield from _differences(old.get(key), new.get(key), f"{path}.{key}" if path else key)
    elif old != new:
        yield path.removeprefix("config.").removesuffix("_digest")


# These change how a run uses the machine, and not what it learns. A run that ran out of memory needs them.
_FREE_TO_CHANGE = frozenset(
    {"name", "train.steps", "train.epochs"}  # The plan's own `steps` says how long it is.
    | {"predict.consistent_tags"}
    | {
        f"train.{key}"
        for key in ("batch_size", "accumulation", "workers", "checkpoint_activations", "checkpoint_every")
    }
)


def _way_out(run: Run, different: list[str]) -> str:
    advice = "Name another --out"
    advice += (
        "." if run.info.finished else f", or finish that run with: mumu train --resume --out {run.folder}"
    )
    if "steps" in different:
        advice += (
            "\nA run's length is fixed, since its learning rate follows it. To train on from its weights: "
            f"mumu train --init {run.folder} --set train.steps=N --out NEW"
        )
    return advice


def open_run(folder: Path, plan: Plan, data: Data | None, init: Path | None = None) -> Run:
    run = load_run(folder) if (folder / RUN_FILE).is_file() else None
    if init is not None:
        # A run that has started goes on without the one that it started from.
        is_gone = run is not None and run.info.init == str(init.resolve()) and not init.exists()
        digest = run.info.plan.init_digest if run and is_gone else file_digest(load_run(init).best_file)
        plan = msgspec.structs.replace(plan, init_digest=digest)
    if run is None:
        return _create_run(folder, plan, data, init)
    old, new = (msgspec.json.decode(msgspec.json.encode(value)) for value in (run.info.plan, plan))
    if different := [key for key in _differences(old, new) if key not in _FREE_TO_CHANGE]:
        problem = f"{folder} holds another run, which differs in: {', '.join(different[:6])}."
        raise MumuError(f"{problem} {_way_out(run, different)}")
    if not any((folder / name).exists() for name in (CHECKPOINT_FILE, BEST_FILE)):
        return _create_run(folder, plan, data, init)  # It may have been killed while it was being made.
    if not run.info.finished:
        (run := Run(folder, msgspec.structs.replace(run.info, plan=plan))).save()
    return run


def _checkpoint(config: Config, earlier: Run | None) -> Checkpoint | None:
    if config.model.scratch is not None:
        return None
    return earlier.checkpoint if earlier else locate(config.model)


def _create_run(folder: Path, plan: Plan, data: Data | None, init: Path | None) -> Run:
    config, prepared = plan.config, folder / BASE_FOLDER
    if earlier := load_run(init) if init else None:
        check_fits(config, earlier, plan.steps)
    checkpoint = _checkpoint(config, earlier)
    splits = [str(part.folder.resolve()) for part in data.index.parts] if data else []
    family = family_of(checkpoint) if checkpoint else None
    own_validation = data is not None and data.validation.split.folder != data.index.split.folder
    info = RunInfo(
        plan=plan,
        base_model=checkpoint.name if checkpoint else None,
        base_revision=checkpoint.revision if checkpoint else None,
        data=splits[0] if splits else None,
        more_data=tuple(splits[1:]),
        init=str(earlier.folder.resolve()) if earlier else None,
        teacher=str(data.teacher.folder.resolve()) if data and data.teacher else None,
        inherited_thresholds=read_best(earlier)[1].thresholds if earlier else {},
        validation=str(data.validation.split.folder.resolve()) if data and own_validation else None,
        generated=data is not None and data.index.split.info.generated,
        categories=data.categories if data else (),
        heads={name: _head_settings(config, name, data, earlier) for name in config.heads}
        if data and plan.steps
        else {},
    )
    # First, since it marks the folder as a run's.
    (run := Run(folder, info)).save()
    if earlier:
        copy_base(run, earlier)
        return run
    with scratch_folder(prepared) as scratch:
        transformers.logging.disable_progress_bar()
        if config.model.scratch is not None:
            for part in build_from_scratch(
                config.model, config.model.scratch, _texts(data), config.train.seed
            ):
                part.save_pretrained(scratch)
        elif family is not None:
            family.prepare(config.model, _texts(data), scratch)
        if any(scratch.iterdir()):
            swap_folder(scratch, prepared)
    return run


def _head_settings(config: Config, name: str, data: Data, earlier: Run | None) -> dict[str, Any]:
    found = head_task(name).head_settings(config.head(name), data.categories, data.some_captions())
    if earlier and name in earlier.info.heads:
        found = head_task(name).inherited_settings(found, data.categories, earlier.info.heads[name])
    return msgspec.json.decode(msgspec.json.encode(found))


def _texts(data: Data | None) -> Iterator[str]:
    """What a tokenizer from scratch learns from."""
    if data is not None:
        spoken = Vocabulary(data.categories).spoken
        yield from [spoken(category.name) for category in data.categories] * 20
        yield from (caption for captions in data.some_captions() for caption in captions)
