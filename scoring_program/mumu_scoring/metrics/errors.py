"""TIDE (Bolya et al. 2020): the AP50 that fixing each type of error would add."""

from dataclasses import dataclass

import numpy as np

from mumu_scoring.metrics.detection import precision_curve
from mumu_scoring.metrics.overlaps import Overlaps, bit_of
from mumu_scoring.metrics.totals import POINTS

KINDS = ("classification", "localisation", "both", "duplicate", "background", "missed")
CLASSIFICATION, LOCALISATION, BOTH, DUPLICATE, BACKGROUND, MISSED = range(len(KINDS))

# TIDE's constants. Its recall points differ from COCO's in the last binary digit.
_FOREGROUND, _BACKGROUND = 0.5, 0.1
_RECALLS = np.arange(101) / 100
_AT_50 = bit_of("all", 0)
_NO_ERROR = -1


@dataclass(frozen=True)
class Errors:
    gains: dict[str, float]
    counts: dict[str, int]
    """The false detections of each kind, and the missed objects."""
    confused: np.ndarray
    """For each object that was only found under a wrong label, the most confident detection that did so."""


def find_errors(overlaps: Overlaps, category_count: int) -> Errors:
    is_hit, is_false = overlaps.hit_bits & _AT_50 > 0, overlaps.false_bits & _AT_50 > 0
    own, other = overlaps.ious
    tests = {
        _NO_ERROR: is_hit,
        LOCALISATION: (own >= _BACKGROUND) & (own <= _FOREGROUND),
        CLASSIFICATION: other >= _FOREGROUND,
        DUPLICATE: own >= _FOREGROUND,
        BACKGROUND: np.maximum(own, other) <= _BACKGROUND,
    }
    kinds = np.select(list(tests.values()), list(map(np.int8, tests)), np.int8(BOTH))

    # Of the detections that a fix would match to one object, only the most confident is kept.
    is_lost = overlaps.wanted_bits & ~overlaps.found_bits & _AT_50 > 0
    near = np.flatnonzero((kinds == LOCALISATION) | (kinds == CLASSIFICATION))
    targets = overlaps.nearest[(kinds[near] == CLASSIFICATION).astype(int), near]
    rescued, firsts = np.unique(targets[is_lost[targets]], return_index=True)
    rescuers, rescued_categories = near[is_lost[targets]][firsts], overlaps.object_categories[rescued]
    is_lost[rescued] = False
    missed = np.bincount(overlaps.object_categories[is_lost], minlength=category_count)

    objects = overlaps.object_counts(_AT_50, category_count)
    before: list[float] = []
    after: list[list[float]] = [[] for _ in KINDS]
    for category, ranks in enumerate(overlaps.by_category(category_count)):
        if not objects[category]:
            continue
        hits, false = ranks[is_hit[ranks]], ranks[is_false[ranks]]
        fixed, false_kinds = rescuers[rescued_categories == category], kinds[false]
        before.append(precision_curve(hits, false, objects[category], _RECALLS).mean())
        for kind, precisions in enumerate(after):
            left = objects[category] - missed[category] * (kind == MISSED)
            more_hits = np.sort(np.concatenate([hits, fixed[kinds[fixed] == kind]]))
            if left or len(false):
                precisions.append(
                    precision_curve(more_hits, false[false_kinds != kind], left, _RECALLS).mean()
                )
    # Without any detection, fixing the misses leaves no category, and nothing that is wrong.
    gains = [max(0.0, float(np.mean(each or 1) - np.mean(before))) * POINTS for each in after]
    counted = is_false & np.append(objects > 0, False)[overlaps.categories]
    counts = [*np.bincount(kinds[counted], minlength=MISSED).tolist(), int(missed.sum())]
    return Errors(
        dict(zip(KINDS, gains, strict=True)),
        dict(zip(KINDS, counts, strict=True)),
        rescuers[kinds[rescuers] == CLASSIFICATION],
    )
