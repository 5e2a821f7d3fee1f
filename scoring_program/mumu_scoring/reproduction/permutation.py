"""Whether a model does worse on the audit set than on the test set, by more than sampling noise.

Both sets are parts of one draw. So for a model that has seen neither, the real division of their images is
one among all that could have been drawn, and dividing them anew shows which drops chance gives.
"""

from dataclasses import dataclass, fields
from statistics import NormalDist

import numpy as np

from mumu_scoring.captions import cider, ptb, store
from mumu_scoring.captions.watch import Watch
from mumu_scoring.metrics.matching import match_detections
from mumu_scoring.metrics.per_image import PerImageStats
from mumu_scoring.metrics.tagging import f1_by_label
from mumu_scoring.metrics.totals import add_up
from mumu_scoring.reference.stored import CAPTIONS_FOLDER, Reference
from mumu_scoring.reference.truth import GroundTruth
from mumu_scoring.scoring import Result
from mumu_scoring.submission.columns import Submission, collect

FALSE_ALARMS = 0.01
"""The share of honest models that are questioned, over all tasks together."""
_DIVISIONS = 250


@dataclass(frozen=True)
class ScoredSet:
    submission: Submission
    reference: Reference
    result: Result

    @property
    def rows(self) -> np.ndarray:
        row_of = {image_id: row for row, image_id in enumerate(self.reference.image_ids)}
        return np.array([row_of[image_id] for image_id in self.submission.image_ids], np.int64)


class PooledSets:
    """The test set and the audit set as one split, of which any part can be scored."""

    def __init__(self, test: ScoredSet, audit: ScoredSet) -> None:
        self._reference, offset = test.reference, len(test.reference.image_ids)
        self._truth = _joined_truth(test.reference.truth, audit.reference.truth)
        both = collect(each for part in (test, audit) for each in part.submission.predictions())
        rows = np.concatenate([test.rows, audit.rows + offset])
        first, second = test.result.evidence, audit.result.evidence
        shared = first.captions.keys() & second.captions.keys()
        captions = {name: np.concatenate([first.captions[name], second.captions[name]]) for name in shared}
        if captions:
            captions["cider"] = self._pooled_cider(both, rows, (test.reference, audit.reference))
        self._stats = PerImageStats(
            np.concatenate([first.scored, second.scored]),
            np.concatenate([first.tags, second.tags]),
            match_detections(both, rows, test.reference.categories, self._truth),
            captions,
        )
        self.is_audit = self._stats.scored & (np.arange(len(self._stats.scored)) >= offset)

    def _pooled_cider(self, both: Submission, rows: np.ndarray, parts: tuple[Reference, ...]) -> np.ndarray:
        """CIDEr depends on the size of the corpus that weighs its n-grams, so both sets get the same."""
        references = [group for part in parts for group in store.read_tokens(part.folder / CAPTIONS_FOLDER)]
        caption_of, captioned = (
            dict(zip(rows.tolist(), both.captions, strict=True)),
            self._truth.captioned_rows,
        )
        numbers = np.flatnonzero(np.isin(captioned, rows))
        tokens = ptb.tokenize([caption_of[row] for row in captioned[numbers].tolist()], Watch())
        values = np.full(len(self._truth.sizes), np.nan)
        values[captioned[numbers]] = cider.cider_scores(tokens, numbers.tolist(), references)
        return values

    def _scores(self, members: np.ndarray) -> dict[str, np.ndarray]:
        from mumu_scoring.metrics.resampled_detection import resampled_precisions  # Numba loads slowly.

        weights, categories = np.ascontiguousarray(members, np.uint8), self._reference.categories
        return add_up(
            f1_by_label(self._stats.tags, self._truth.tags, weights),
            resampled_precisions(self._stats.matches, self._truth, len(categories), weights),
            np.array([category.novel for category in categories], bool),
            self._stats.caption_means(weights),
            None,
            self._reference.rules,
        )

    def drops(self, is_audit: np.ndarray) -> dict[str, np.ndarray]:
        """Test scores minus audit scores, for each division in `is_audit`: (images, divisions)."""
        test, audit = self._scores(self._stats.scored[:, None] & ~is_audit), self._scores(is_audit)
        return {name: test[name] - audit[name] for name in test}

    def chance_drops(self, seed: int = 0) -> dict[str, np.ndarray]:
        generator, rows = np.random.default_rng(seed), np.flatnonzero(self._stats.scored)
        is_audit = np.zeros((len(self.is_audit), _DIVISIONS), bool)
        for division in range(_DIVISIONS):
            is_audit[generator.choice(rows, self.is_audit.sum(), replace=False), division] = True
        return self.drops(is_audit)

    def thresholds(self, names: list[str]) -> dict[str, float]:
        """The drop in each of these scores above which an honest model is questioned."""
        deviations = NormalDist().inv_cdf(1 - FALSE_ALARMS / len(names))
        known = {name: drops[~np.isnan(drops)] for name, drops in self.chance_drops().items()}
        return {name: float(known[name].mean() + deviations * known[name].std()) for name in names}


def _joined_truth(first: GroundTruth, second: GroundTruth) -> GroundTruth:
    def joined(name: str) -> np.ndarray:
        later = getattr(second, name)
        return np.concatenate(
            [getattr(first, name), later + len(first.sizes) if name.endswith("_rows") else later]
        )

    return GroundTruth(**{field.name: joined(field.name) for field in fields(GroundTruth)})


def allowed_drops(test: ScoredSet, audit: ScoredSet, names: list[str]) -> dict[str, float]:
    """For each score, the largest drop from `test` to `audit` that chance and the sets' sizes explain."""
    pooled = PooledSets(test, audit)
    observed, floor = (
        pooled.drops(pooled.is_audit[:, None]),
        test.reference.rules.reproduction.always_passes_points,
    )
    allowed = {}
    for name, threshold in pooled.thresholds(names).items():
        # The scores that are shown differ from the pooled ones in CIDEr's corpus.
        shift = test.result.scores[name] - audit.result.scores[name] - float(observed[name][0])
        allowed[name] = max(threshold + shift, floor)
    return allowed
