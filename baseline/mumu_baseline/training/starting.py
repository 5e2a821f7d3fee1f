"""Making a run's folder, or finding that it holds this very run already."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import transformers

from mumu_baseline.config import Config
from mumu_baseline.pretrained import locate
from mumu_baseline.runs import BASE_FOLDER, RUN_FILE, Plan, Run, RunInfo, load_run
from mumu_baseline.runtime.settings import Term
from mumu_baseline.runtime.vocabulary import Vocabulary
from mumu_baseline.scratch import build_from_scratch
from mumu_baseline.training.index import SplitIndex, index_split
from mumu_baseline.training.mixing import Pool, make_pools, validation_rows
from mumu_baseline.training.samples import assumes_good_quality
from mumu_scoring.common.atomic import atomic_folder
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import Progress
from mumu_scoring.rules import Rules

_ROWS_FOR_TOKENIZER = 20_000


@dataclass(frozen=True)
class Data:
    index: SplitIndex
    pools: list[Pool]
    validation: SplitIndex
    validation_rows: np.ndarray

    @property
    def terms(self) -> tuple[Term, ...]:
        categories = self.index.split.categories
        return tuple(Term(name=c.name, synonyms=c.synonyms) for c in categories if not c.novel)


def open_data(
    config: Config, folder: Path, validation: Path | None, rules: Rules, progress: Progress
) -> Data:
    index = index_split(folder, rules, progress)
    held_out = index if validation is None else index_split(validation, rules, progress)
    if validation is not None and held_out.digest == index.digest:
        raise MumuError("The validation split is the training split. Leave it out, and images are held out.")
    rows = validation_rows(held_out, config.train.validation_images, whole_split=validation is not None)
    tag_any_image = assumes_good_quality(index, rules, config.train)
    pools = make_pools(
        index, rows if validation is None else rows[:0], config.train, tag_any_image=tag_any_image
    )
    return Data(index, pools, held_out, rows)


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
    {"name"}
    | {
        f"train.{key}"
        for key in ("batch_size", "accumulation", "workers", "checkpoint_activations", "checkpoint_every")
    }
)


def open_run(folder: Path, plan: Plan, data: Data | None) -> Run:
    if not (folder / RUN_FILE).is_file():
        return _create_run(folder, plan, data)
    run = load_run(folder)
    old, new = (msgspec.json.decode(msgspec.json.encode(value)) for value in (run.info.plan, plan))
    if different := [key for key in _differences(old, new) if key not in _FREE_TO_CHANGE]:
        raise MumuError(
            f"{folder} holds another run, which differs in: {', '.join(different[:6])}. Name another --out"
            + ("." if run.info.finished else f", or finish that run with: mumu train --resume --out {folder}")
        )
    return Run(folder, msgspec.structs.replace(run.info, plan=plan))


def _create_run(folder: Path, plan: Plan, data: Data | None) -> Run:
    model = plan.config.model
    name, revision = locate(model) if model.scratch is None else (None, None)
    own_validation = data is not None and data.validation is not data.index
    info = RunInfo(
        plan=plan,
        base_model=name,
        base_revision=revision,
        data=str(data.index.split.folder.resolve()) if data else None,
        validation=str(data.validation.split.folder.resolve()) if data and own_validation else None,
        generated=data is not None and data.index.split.info.generated,
        categories=data.terms if data else (),
    )
    with atomic_folder(folder) as scratch:
        if model.scratch is not None:
            transformers.logging.disable_progress_bar()
            for part in build_from_scratch(model, model.scratch, _texts(data), plan.config.train.seed):
                part.save_pretrained(scratch / BASE_FOLDER)
        Run(scratch, info).save()
    return Run(folder, info)


def _texts(data: Data | None) -> Iterator[str]:
    """What a tokenizer from scratch learns from."""
    if data is None:
        return
    spoken = Vocabulary(data.terms).spoken
    yield from [spoken(term.name) for term in data.terms] * 20
    rows = np.unique(np.concatenate([pool.rows for pool in data.pools]))
    for row in rows[:: math.ceil(len(rows) / _ROWS_FOR_TOKENIZER)].tolist():
        yield from data.index.record(row).captions or ()
