from types import SimpleNamespace

import numpy as np
import pytest

from mumu_scoring import score_submission
from mumu_scoring.metrics.bootstrap import draw_images, resample_scores
from mumu_scoring.metrics.detection import average_precisions
from mumu_scoring.metrics.matching import Matches
from mumu_scoring.metrics.resampled_detection import resampled_precisions
from tests.scoring.samples import document, make_reference, prediction, record, write_json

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
    expected = average_precisions(matches, truth, 6, weights)
    assert np.nanmax(expected) > 0.3 and np.isnan(expected[2]).any()
    np.testing.assert_allclose(resampled_precisions(matches, truth, 6, weights), expected, atol=1e-13)


def test_a_photo_and_its_copy_are_drawn_together(tmp_path):
    ids = [f"{number:02}{kind}" for number in range(50) for kind in "ab"]
    reference = make_reference(tmp_path, [], [record(i, tags={"scene": ["park"]}) for i in ids])
    rows = [prediction(i, scene=["park"] * (int(i[:2]) % 2)) for i in ids]
    result = score_submission(write_json(tmp_path / "p.json", document(rows)), reference)
    groups = {i: i[:2] for i in ids}
    weights = draw_images(reference, result.evidence.scored, resamples=20, seed=0, groups=groups)
    assert (weights[::2] == weights[1::2]).all() and (weights.sum(axis=0) == 100).all()
    [alone], [together] = (resample_scores([result], reference, groups=given) for given in (None, groups))
    assert "final" not in together
    assert together["tagging"].std() / alone["tagging"].std() == pytest.approx(2**0.5, rel=0.1)
