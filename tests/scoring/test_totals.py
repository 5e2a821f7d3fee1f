import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from benchmarks.workload import Workload
from mumu_scoring import (
    ModelInfo,
    load_rules,
    prepare_reference,
    read_submission,
    score_predictions,
    score_submission,
)
from mumu_scoring.metrics.bootstrap import interval, resample_scores
from mumu_scoring.metrics.efficiency import efficiency
from mumu_scoring.metrics.tagging import f1_by_label
from mumu_scoring.metrics.totals import add_up
from mumu_scoring.rules import rules_with
from tests.scoring.samples import (
    CIDER_ONLY,
    SKIP,
    document,
    good_document,
    make_reference,
    prediction,
    record,
    write_json,
)


def test_macro_f1_equals_scikit_learn(tmp_path):
    generator, scenes = np.random.default_rng(0), np.array(load_rules().tags["scene"])
    true, given = generator.random((2, 200, len(scenes))) < 0.1
    true[:, 3] = False
    records = [record(f"{n:03}", tags={"scene": scenes[row].tolist()}) for n, row in enumerate(true)]
    rows = [prediction(f"{n:03}", scene=scenes[row].tolist(), event=["party"]) for n, row in enumerate(given)]
    reference, path = make_reference(tmp_path, [], records), write_json(tmp_path / "p.json", document(rows))
    expected = 100 * f1_score(true, given, labels=np.flatnonzero(true.any(axis=0)), average="macro")
    for engine in ("fast", "reference"):
        scores = score_submission(path, reference, engine=engine).scores
        assert scores["tagging"] == pytest.approx(expected, abs=1e-10)
        assert scores.keys().isdisjoint({"final", "detection", "map_base", "captioning", "cider"})


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"tags": {"event": []}}, 200 / 3),
        ({"tags": {"event": None}}, 100),
        ({"tags": {"scene": []}}, 100),
        ({"tags": {"event": []}, "unchecked_tags": {"event": ["parade"]}}, 100),
    ],
)
def test_only_checked_tags_count(tmp_path, labels, expected):
    records = [
        record("a", tags={"event": ["parade"]}),
        record("b", **labels),
        record("c", tags={"event": []}),
    ]
    reference = make_reference(tmp_path, [], records)
    predictions = [*(prediction(name, event=["parade"]) for name in "ab"), prediction("c")]
    path = write_json(tmp_path / "p.json", document(predictions))
    assert score_submission(path, reference).scores["tagging"] == pytest.approx(expected)


@given(st.lists(st.tuples(st.booleans(), st.sampled_from([-1, 0, 1]), st.integers(0, 3)), min_size=1))
def test_a_weight_counts_as_that_many_copies(rows):
    predicted, truth, weights = (np.array(column)[:, None] for column in zip(*rows, strict=True))
    copies = np.repeat(np.arange(len(rows)), weights[:, 0])
    expected = f1_by_label(predicted[copies], truth[copies], np.ones((len(copies), 1)))
    np.testing.assert_allclose(f1_by_label(predicted, truth, weights), expected)


@pytest.mark.parametrize(
    ("changes", "denominator"),
    [
        ({}, 1.5),
        ({"preset": "memory"}, 1.5),
        ({"alpha": 0.03125}, 1.75),
        ({"preset": "memory", "beta": 0}, 1.25),
    ],
)
def test_each_limit_adds_a_quarter(changes, denominator):
    coefficients = rules_with({"efficiency": changes}).efficiency.coefficients
    assert efficiency(ModelInfo(500, 50, 8), coefficients) == pytest.approx(1 / denominator)


def test_the_published_formula():
    captions = {"cider": np.array([1.2]), "spice": np.array([0.2]), "clipscore": np.array([0.8])}
    precisions = np.array([0.3, 0.1])[:, None, None]

    def totals(caption_means):
        return add_up(
            np.array([[0.5]]),
            precisions,
            np.array([False, True]),
            caption_means,
            ModelInfo(200, 30, 2),
            load_rules(),
        )

    assert totals(captions)["captioning"] == pytest.approx([78])
    assert totals(captions)["final"] == pytest.approx([(0.3 * 50 + 0.4 * 20 + 0.3 * 78) / 1.25])
    assert np.isnan(totals({"cider": captions["cider"]})["final"]).all()


def test_cider_of_the_coco_demo_through_the_command(tmp_path, shared_data, java, command):
    rows = json.loads(
        (shared_data / "coco_caption_eval/coco_val2014_1000/candidates_and_references.json").read_text()
    )
    reference = make_reference(
        tmp_path, [], [record(str(row["image_id"]), captions=row["refs"]) for row in rows]
    )
    path = write_json(
        tmp_path / "p.json", document([prediction(str(r["image_id"]), caption=r["test"]) for r in rows])
    )
    command("score", path, "--reference", reference.folder, "--out", tmp_path, "--skip", "spice,clipscore")
    scores = json.loads((tmp_path / "details.json").read_text())["scores"]
    assert scores["cider"] == pytest.approx(59.98952027, abs=1e-8)
    assert scores.keys().isdisjoint({"spice", "clipscore", "captioning", "final"})


def test_scoring_some_of_the_images(tmp_path, reference):
    submission = read_submission(write_json(tmp_path / "p.json", good_document()))
    result = score_predictions([submission.prediction(0)], reference)
    scores = result.scores
    assert (scores["tagging"], scores["detection"]) == pytest.approx((100, 100))
    assert "1 of 63 tags" in result.names["tagging"]
    assert "final" not in scores


def test_a_resample_equals_scoring_a_split_with_those_copies(tmp_path, java):
    workload = Workload(images=30, boxes=20, categories=6)
    split = workload.write_split(tmp_path / "split")
    reference = prepare_reference(split, tmp_path / "ref", rules=rules_with(CIDER_ONLY), skip=SKIP)
    path = workload.write_submission(tmp_path / "p.json")
    result = score_submission(path, reference)
    samples, again = resample_scores([result, result], reference, resamples=300, seed=5)
    np.testing.assert_array_equal(samples["final"], again["final"])
    low, high = interval(result.scores["final"], samples["final"])
    assert low < result.scores["final"] < high

    drawn = np.random.default_rng(5).choice(np.arange(30), 30).tolist()
    records = [json.loads(line) for line in (split / "annotations.jsonl").read_text().splitlines()]
    records, predictions = (
        [{**rows[row], "image_id": f"{row:03}-{copy}"} for copy, row in enumerate(drawn)]
        for rows in (records, json.loads(path.read_text())["predictions"])
    )
    copied = make_reference(tmp_path / "copies", json.loads((split / "categories.json").read_text()), records)
    expected = score_submission(write_json(tmp_path / "copies.json", document(predictions)), copied).scores
    for name in ("tagging", "detection", "map_base", "map_novel"):
        assert samples[name][0] == pytest.approx(expected[name], abs=1e-9)
    assert samples["cider"][0] == pytest.approx(100 * result.evidence.captions["cider"][drawn].mean())
