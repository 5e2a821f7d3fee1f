"""Which image each step trains on. It all follows from the seed, so a resumed run draws the same."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mumu_baseline.config import TrainConfig
from mumu_baseline.data.index import TASKS, SplitIndex
from mumu_scoring.common.errors import MumuError, listed

_MAX_HELD_OUT = 0.1


class SampleKey(NamedTuple):
    row: int
    task: str
    seed: tuple[int, int, int]


@dataclass(frozen=True)
class Pool:
    task: str
    source: str
    rows: np.ndarray
    share: float


def validation_rows(index: SplitIndex, per_task: int, *, whole_split: bool) -> np.ndarray:
    """Up to `per_task` rows that people labelled for each task. Out of a training split, a tenth at most."""
    order = np.random.default_rng(0).permutation(len(index))
    chosen = []
    for task in TASKS:
        rows = order[index.labelled(task)[order]]
        chosen.append(rows[: per_task if whole_split else min(per_task, int(len(rows) * _MAX_HELD_OUT))])
    return np.unique(np.concatenate(chosen))


def make_pools(
    index: SplitIndex, held_out: np.ndarray, train: TrainConfig, *, tag_any_image: bool
) -> list[Pool]:
    """A task gets its share of the draws. Within it, a source gets its size times its weight."""
    if unknown := set(train.sources).difference(index.sources):
        raise MumuError(
            f'train.sources names "{min(unknown)}", but the split has only: {", ".join(index.sources)}.'
        )
    usable = ~index.same_photos(held_out)
    pools = []
    for task in TASKS:
        share = getattr(train.tasks, task)
        has_labels = index.labelled(task, by_models_too=bool(train.model_label_weight))
        labelled = usable if task == "tags" and tag_any_image else usable & has_labels
        rows = {source: np.flatnonzero(labelled & index.from_source(source)) for source in index.sources}
        weights = {source: len(rows[source]) * train.sources.get(source, 1.0) for source in rows}
        total = sum(weights.values())
        pools += [Pool(task, name, rows[name], share * w / total) for name, w in weights.items() if share * w]
    if not pools:
        folders = listed(part.folder for part in index.parts)
        raise MumuError(f"There are no labels in {folders} for any task that train.tasks gives a share.")
    return pools


@dataclass(frozen=True)
class BatchSampler:
    """One process's batches. A pool gives each of its images once before it repeats any."""

    pools: list[Pool]
    train: TrainConfig
    steps: range
    process: int = 0
    processes: int = 1

    def __len__(self) -> int:
        return len(self.steps) * self.train.accumulation

    def __iter__(self) -> Iterator[list[SampleKey]]:
        drawn = np.zeros(len(self.pools), dtype=np.int64)
        for step in range(self.steps.start):
            drawn += np.bincount(self._pool_numbers(step), minlength=len(self.pools))
        orders: dict[int, np.ndarray] = {}
        seed, size = self.train.seed, self.train.batch_size
        for step in self.steps:
            draws = []
            for slot, number in enumerate(self._pool_numbers(step).tolist()):
                pool = self.pools[number]
                epoch, position = divmod(int(drawn[number]), len(pool.rows))
                if position == 0 or number not in orders:
                    orders[number] = np.random.default_rng([seed, 1, number, epoch]).permutation(pool.rows)
                draws.append(SampleKey(int(orders[number][position]), pool.task, (seed, step, slot)))
                drawn[number] += 1
            local = draws[self.process :: self.processes]
            yield from (local[start : start + size] for start in range(0, len(local), size))

    def _pool_numbers(self, step: int) -> np.ndarray:
        count = self.train.batch_size * self.train.accumulation * self.processes
        # Evenly spaced points with one random offset keep every step close to the shares.
        points = (np.arange(count) + np.random.default_rng([self.train.seed, 0, step]).random()) / count
        edges = np.cumsum([pool.share for pool in self.pools])
        numbers = np.searchsorted(edges / edges[-1], points, side="right").clip(max=len(edges) - 1)
        return np.random.default_rng([self.train.seed, 2, step]).permutation(numbers)
