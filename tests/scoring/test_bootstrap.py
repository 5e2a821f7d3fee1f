from types import SimpleNamespace

import numpy as np
import pytest

from mumu_scoring.metrics.detection import average_precisions
from mumu_scoring.metrics.matching import Matches
from mumu_scoring.metrics.resampled_detection import resampled_precisions

pytestmark = pytest.mark.slow


def test_the_compiled_precisions_are_the_scorers():
    generator = np.random.default_rng(0)
    # With 100 or 20 objects, recall lands exactly on recall points, some of which are rounded up.
    object_categories = np.repeat([0, 1, 2, 3, 5], [100, 20, 1, 3, 7])
    object_rows = generator.integers(40, size=len(object_categories))
    truth = SimpleNamespace(
        object_rows=object_rows, object_categories=object_categories, object_is_crowd=object_categories == 3
    )
    findable = object_categories < 3
    categories = np.concatenate([object_categories[findable], generator.choice([0, 1, 2, 5], 400)])
    rows = np.concatenate([object_rows[findable], generator.integers(40, size=400)]).astype(np.int32)
    bits = generator.integers(1024, size=(2, len(rows)), dtype=np.uint16)
    hits = np.where(np.arange(len(rows)) < findable.sum(), bits[0] | 1, 0).astype(np.uint16)
    order = np.lexsort((generator.random(len(rows)), categories))
    matches = Matches(categories[order], rows[order], hits[order], (bits[1] & ~hits)[order])
    weights = generator.poisson(1, (40, 37)).astype(np.uint8)
    weights[:, 0] = 1

    def on_repeated_images(counts):
        drawn = Matches(*(column.repeat(counts[matches.rows]) for column in vars(matches).values()))
        objects = {name: column.repeat(counts[object_rows]) for name, column in vars(truth).items()}
        return average_precisions(drawn, SimpleNamespace(**objects), 6, counts > 0)

    expected = np.stack([on_repeated_images(counts) for counts in weights.T], axis=-1)
    assert np.nanmax(expected) > 0.3 and np.isnan(expected[2]).any()
    np.testing.assert_allclose(resampled_precisions(matches, truth, 6, weights), expected, atol=1e-13)
