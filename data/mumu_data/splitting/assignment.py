"""Assigns each cluster of look-alike images to a split, stratified by label."""

import logging
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from mumu_data.challenge import AUDIT, PRIVATE_TEST, SPLIT_NAMES, TRAIN
from mumu_data.importers.source import Report
from mumu_data.splitting.draws import Draws
from mumu_data.splitting.duplicates import DuplicateClusters, Photo
from mumu_data.splitting.pool import Pool
from mumu_data.splitting.recipe import Recipe
from mumu_data.splitting.sizes import DEFAULT_SIZES, plan_sizes
from mumu_scoring.common.errors import MumuError, listed
from mumu_scoring.split import ONLY_MODEL_LABELS

_MAX_CLUSTER_SIZE = 8
"""A larger cluster is chained lookalikes, and would weigh too much in a score. It goes to training."""
_FREE, _AUDIT = -1, len(SPLIT_NAMES)

_log = logging.getLogger(__name__)


def assign_photos(
    pool: Pool, clusters: DuplicateClusters, recipe: Recipe, draws: Draws, report: Report
) -> dict[str, list[Photo]]:
    place = _reserved_places(pool, clusters, report)
    drawable = (place == _FREE) & (clusters.sizes > 0) & (clusters.sizes <= _MAX_CLUSTER_SIZE)
    has_own_labels = np.zeros(len(pool), bool)
    for images in _images_by_task(pool).values():
        has_own_labels[clusters.of_image[images]] = True
    if (unscorable := np.flatnonzero((place > 0) & (clusters.sizes > 0) & ~has_own_labels)).size:
        raise MumuError(
            f"{pool.record(int(unscorable[0])).image}, which is reserved for scoring, {ONLY_MODEL_LABELS}"
        )
    if not has_own_labels.any():
        raise MumuError(f"Each source {ONLY_MODEL_LABELS}")
    drawable &= has_own_labels
    held = {name: int(clusters.sizes[place == SPLIT_NAMES.index(name)].sum()) for name in DEFAULT_SIZES}
    plan = plan_sizes(recipe, int(clusters.sizes[drawable].sum()), held)
    groups = _task_groups(pool, clusters, drawable)
    group_sizes = np.array([clusters.sizes[members].sum() for members in groups.T])
    allowed = np.floor(group_sizes * plan.held_out_share)
    for name, count in plan.to_draw.items():
        if count:
            share = plan.held_out_share * count / sum(plan.to_draw.values())
            budgets = np.minimum(allowed, np.ceil(group_sizes * share))
            dealer = _Dealer(place, clusters.sizes, SPLIT_NAMES.index(name), count, groups, budgets)
            ranks = _ranks(pool, clusters, drawable, draws, name)
            dealer.deal(_strata_tree(pool, clusters, drawable, ranks, share), exact=name in plan.exact)
            allowed -= dealer.used
            if dealer.missing and name in plan.exact:
                _log.warning("%s is %d photos short, because lookalikes stay together.", name, dealer.missing)
    _fill_train(pool, clusters, place, recipe, draws)
    _check_training_labels(pool, place[clusters.of_image] == SPLIT_NAMES.index(TRAIN))
    private = (place == SPLIT_NAMES.index(PRIVATE_TEST)) & (clusters.sizes > 0)
    if audit := plan.audit_size(int(clusters.sizes[private].sum())):
        _keep_back_audit(pool, clusters, place, private, audit, draws)
    return {
        name: [
            photo
            for cluster in np.flatnonzero(place == position).tolist()
            for photo in clusters.photos(cluster)
        ]
        for position, name in enumerate((*SPLIT_NAMES, AUDIT) if _AUDIT in place else SPLIT_NAMES)
    }


def _keep_back_audit(
    pool: Pool, clusters: DuplicateClusters, place: np.ndarray, private: np.ndarray, size: int, draws: Draws
) -> None:
    """Move a random part of the private test's draw, so that only chance tells the two sets apart."""
    chosen = np.flatnonzero(private)
    queue = chosen[np.argsort(_ranks(pool, clusters, private, draws, AUDIT)[chosen])]
    for cluster in queue.tolist():
        if clusters.sizes[cluster] <= size:
            place[cluster], size = _AUDIT, size - clusters.sizes[cluster]
    if size:
        _log.warning("%s is %d photos short, because lookalikes stay together.", AUDIT, size)


def _images_by_task(pool: Pool) -> dict[str, np.ndarray]:
    """The labelled images of each task. Each tag namespace counts as a task."""
    strata = defaultdict(list)
    for (task, namespace, _, _), images in sorted(pool.strata.items()):
        strata[f"{namespace} tags" if namespace else task].append(np.frombuffer(images, np.intc))
    return {task: np.concatenate(images) for task, images in strata.items()}


def _task_groups(pool: Pool, clusters: DuplicateClusters, drawable: np.ndarray) -> np.ndarray:
    """(clusters, groups): whether a cluster has the labels that one source gives for one task."""
    columns = {group: column for column, group in enumerate({stratum[:3] for stratum in pool.strata})}
    groups = np.zeros((len(pool), len(columns)), bool)
    for stratum, images in pool.strata.items():
        groups[clusters.of_image[np.frombuffer(images, np.intc)], columns[stratum[:3]]] = True
    return groups & drawable[:, None]


def _check_training_labels(pool: Pool, is_in_train: np.ndarray) -> None:
    may_train = np.array([source.use in ("any", TRAIN) for source in pool.sources])[pool.source_of]
    lacking = {
        task: images for task, images in _images_by_task(pool).items() if not is_in_train[images].any()
    }
    if lost := [task for task, images in lacking.items() if may_train[images].any()]:
        raise MumuError(
            f"This split would leave no training labels for {listed(lost)}. Lower --validation, "
            "--public-test or --private-test, raise --train, or reserve a source with --train-from."
        )
    if lacking:
        _log.warning("Only sources that are reserved for scoring have labels for %s.", listed(lacking))


def _reserved_places(pool: Pool, clusters: DuplicateClusters, report: Report) -> np.ndarray:
    """The split that the recipe reserves each cluster for. Of two splits, the more secret one wins."""
    uses = np.array(
        [_FREE if source.use == "any" else SPLIT_NAMES.index(source.use) for source in pool.sources]
    )
    image_uses = uses[np.frombuffer(pool.source_of, np.intc)]
    place = np.full(len(pool), _FREE)
    np.maximum.at(place, clusters.of_image, image_uses)
    image_places = place[clusters.of_image]
    for image in np.flatnonzero((image_places > 0) & (image_places != image_uses)).tolist():
        moved_to = SPLIT_NAMES[image_places[image]]
        report("copy of a reserved image, moved to its split", pool.record(image).image, moved_to)
    return place


def _ranks(
    pool: Pool, clusters: DuplicateClusters, among: np.ndarray, draws: Draws, split: str
) -> np.ndarray:
    """A random rank for each cluster. It follows the files' content, not their names or order."""
    drawn = bytearray()
    for cluster in np.flatnonzero(among).tolist():
        content = min(pool.content(photo[0]) for photo in clusters.photos(cluster))
        drawn += draws.draw(split, "rank", content)
    ranks = np.zeros(len(pool), np.uint64)
    ranks[among] = np.frombuffer(drawn, "<u8")
    return ranks


def _fill_train(
    pool: Pool, clusters: DuplicateClusters, place: np.ndarray, recipe: Recipe, draws: Draws
) -> None:
    train = SPLIT_NAMES.index(TRAIN)
    free = (place == _FREE) & (clusters.sizes > 0)
    chosen = np.flatnonzero(free)
    if recipe.sizes.train is not None:
        chosen = chosen[np.argsort(_ranks(pool, clusters, free, draws, TRAIN)[chosen])]
        room = recipe.sizes.train - clusters.sizes[place == train].sum()
        for images in _images_by_task(pool).values():
            # A task that the limit would cut off wholly gets one photo.
            labelled = np.flatnonzero(np.isin(chosen, clusters.of_image[images]))
            if len(labelled) and clusters.sizes[chosen[: labelled[0] + 1]].sum() > room:
                chosen = np.concatenate([chosen[labelled[:1]], np.delete(chosen, labelled[0])])
        chosen = chosen[np.cumsum(clusters.sizes[chosen]) <= room]
    place[chosen] = train


@dataclass
class _Stratum:
    children: dict[str, "_Stratum"] = field(default_factory=dict)
    queue: np.ndarray = field(default_factory=lambda: np.zeros(0, np.intp))
    quota: int = 0
    dealt: int = 0


def _strata_tree(
    pool: Pool, clusters: DuplicateClusters, drawable: np.ndarray, ranks: np.ndarray, share: float
) -> _Stratum:
    root = _Stratum()
    for path, images in sorted(pool.strata.items()):
        node = root
        for step in path:
            node = node.children.setdefault(step, _Stratum())
        members = np.unique(clusters.of_image[np.frombuffer(images, np.intc)])
        members = members[drawable[members]]
        node.queue, node.quota = members[np.argsort(ranks[members])], math.ceil(len(members) * share)
    return root


@dataclass
class _Dealer:
    """Fills one split. A photo counts against the budget of each of its tasks, whichever drew it."""

    place: np.ndarray
    sizes: np.ndarray
    split: int
    missing: int
    groups: np.ndarray
    budgets: np.ndarray

    def deal(self, root: _Stratum, *, exact: bool) -> None:
        """Give up the tags' quotas if photos are short, and the budgets only for an `exact` size."""
        self.used = np.zeros_like(self.budgets)
        self._deal(root, within_quota=True)
        self._deal(root, within_quota=False)
        if exact:
            self.budgets = np.full_like(self.budgets, np.inf)
            self._deal(root, within_quota=False)

    def _deal(self, root: _Stratum, within_quota: bool) -> None:
        self._spent: set[int] = set()
        self._positions: Counter[int] = Counter()
        while self.missing and self._take(root, within_quota):
            pass

    def _take(self, node: _Stratum, within_quota: bool) -> int:
        """Assign one cluster from the stratum that has had the fewest, and return its number of photos."""
        taken = 0 if node.children else self._take_next(node, within_quota)
        for child in sorted(node.children.values(), key=lambda child: child.dealt):
            if id(child) not in self._spent and (taken := self._take(child, within_quota)):
                break
        if not taken:
            self._spent.add(id(node))
        node.dealt += taken
        return taken

    def _take_next(self, node: _Stratum, within_quota: bool) -> int:
        while self._positions[id(node)] < len(node.queue) and not (within_quota and node.dealt >= node.quota):
            cluster = node.queue[self._positions[id(node)]]
            self._positions[id(node)] += 1
            if self.place[cluster] == _FREE and (size := int(self.sizes[cluster])) <= self.missing:
                used = self.used + size * self.groups[cluster]
                if (used <= self.budgets).all():
                    self.place[cluster], self.used = self.split, used
                    self.missing -= size
                    return size
        return 0
