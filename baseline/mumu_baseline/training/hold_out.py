"""Categories that training leaves out, so that validation sees what a model can do without boxes."""

import logging
import math
from collections import Counter
from dataclasses import replace

import msgspec
import numpy as np

from mumu_baseline.data.index import SplitIndex
from mumu_baseline.runs import digest_of
from mumu_scoring.common.errors import listed

logger = logging.getLogger(__name__)

_MAX_CATEGORIES = 10
# With fewer held-out objects, a category's average precision is mostly luck.
_MIN_OBJECTS = 5
# A category with more than this share of all objects is too dear to leave untrained.
_MAX_OBJECT_SHARE = 0.05


def hold_out_categories(
    training: SplitIndex, validation: SplitIndex, rows: np.ndarray, share: float
) -> tuple[SplitIndex, SplitIndex, list[str]]:
    """Mark up to `share` of the categories as novel in both splits, unless the `rows` have novel objects.

    On base categories alone, validation would choose whatever forgets all others the most.
    """
    records = map(validation.record, rows.tolist()) if share else ()
    counts = Counter(item.label for record in records for item in record.objects or () if not item.crowd)
    trained = {category.name for category in training.split.categories if not category.novel}
    if any(category.novel and counts[category.name] for category in validation.split.categories):
        return training, validation, []
    most = _MAX_OBJECT_SHARE * counts.total()
    candidates = sorted((name for name in trained if _MIN_OBJECTS <= counts[name] <= most), key=digest_of)
    if not (chosen := candidates[: min(_MAX_CATEGORIES, math.floor(share * len(trained)))]):
        return training, validation, []
    logger.info(
        "No held-out object is novel, so these categories are not trained, and stand for the novel ones: %s. "
        "To train them, give a --validation split with novel categories, or set train.held_out_categories=0.",
        listed(sorted(chosen)),
    )
    return _marked_novel(training, chosen), _marked_novel(validation, chosen), chosen


def _marked_novel(index: SplitIndex, names: list[str]) -> SplitIndex:
    categories = tuple(
        msgspec.structs.replace(category, novel=True) if category.name in names else category
        for category in index.split.categories
    )
    return replace(index, split=replace(index.split, categories=categories))
