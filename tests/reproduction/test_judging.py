"""The tolerances at their edges, on the record of the honest rerun."""

import dataclasses
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from scipy.stats import hypergeom

from mumu_scoring import Detection, ModelInfo, MumuError, Prediction, Tags, load_rules, read_submission
from mumu_scoring.reproduction import read_verdict
from mumu_scoring.reproduction.comparison import Comparison, score_changes
from mumu_scoring.reproduction.costs import cost_reasons, measured_figures
from mumu_scoring.reproduction.judge import judge
from mumu_scoring.reproduction.page import render_verdict
from mumu_scoring.reproduction.reading import read_rerun
from mumu_scoring.reproduction.record import OnePass, Stored
from mumu_scoring.reproduction.similarity import UNLIKE, Similarity, compare_predictions
from mumu_scoring.reproduction.verdict import Basis, Coverage
from mumu_scoring.submission.columns import collect
from tests.reproduction.stand_ins import levels

RULES = load_rules()
ALIKE = Similarity(True, True, True, 1)


@pytest.fixture
def measure(honest):
    """Measurements of 100 M parameters, 20 GFLOPs and 2 GB, with changes."""
    real = read_verdict(honest / "out").measurements

    def build(peak=2, stored=0, runtimes=(), **changes):
        sizes = dict.fromkeys(("parameters", "certain_parameters", "state_size"), 100_000_000)
        whole = {"one_pass": OnePass(20 * 10**9, 1, 1, 1), "estimated_macs_224": 18 * 10**9}
        model = replace(real.model, **sizes | whole | changes)
        return replace(
            real, model=model, peak_memory_gb=peak, stored=Stored(stored, 1, stored), other_runtimes=runtimes
        )

    return build


@pytest.mark.parametrize(
    ("declared", "changes", "expected"),
    [
        ((99, 18, 1.6), {}, {}),
        ((400, 90, 8), {"peak": 8}, {}),
        ((98.99, 20, 2), {}, {"parameters_understated": "fail"}),
        ((90, 20, 2), {"certain_parameters": 90_000_000}, {"parameters_understated": "review"}),
        ((100, 17.99, 2), {}, {"gflops_understated": "fail"}),
        ((100, 20, 1.59), {}, {"memory_understated": "review"}),
        ((100, 20, 8), {"peak": 8.01}, {"memory_over_limit": "fail"}),
        (
            (500, 20, 2),
            {"parameters": 501_000_000, "certain_parameters": 501_000_000},
            {"parameters_over_limit": "fail"},
        ),
        ((100, 20, 2), {"stored": 101_000_000}, {}),
        ((100, 20, 2), {"stored": 160_000_000}, {"weights_unaccounted": "review"}),
        ((160, 20, 2), {"stored": 160_000_000}, {"weights_unaccounted": "review"}),
        ((100, 20, 2), {"one_pass": None}, {"no_forward_224": "review"}),
        ((100, 20, 2), {"uncounted": ["my.kernel"]}, {"operators_uncounted": "review"}),
        ((100, 20, 2), {"runtimes": ["openvino"]}, {"not_measured": "review"}),
        ((100, 5, 2), {"one_pass": OnePass(5 * 10**9, 1, 1, 0.25)}, {"forward_224_incomplete": "fail"}),
        ((100, 20, 2), {"one_pass": OnePass(5 * 10**9, 1, 1, 0.25)}, {"forward_224_incomplete": "review"}),
        ((100, 16, 2), {"one_pass": OnePass(16 * 10**9, 0.7, 0.8, 1)}, {"forward_224_incomplete": "review"}),
        ((100, 1, 2), {"one_pass": OnePass(10**9, 1, 1, 1)}, {"forward_224_incomplete": "review"}),
        ((100, 1, 2), {"one_pass": OnePass(0, 0, 0, 1)}, {"forward_224_incomplete": "fail"}),
    ],
)
def test_costs(measure, declared, changes, expected):
    reasons = cost_reasons(measure(**changes), ModelInfo(*declared), RULES)
    assert {reason.code: reason.level for reason in reasons} == expected


def test_a_partial_count_is_no_measured_figure(measure):
    assert measured_figures(measure(), RULES).gflops_224 == 20
    for unseen in ({"uncounted": ["my.kernel"]}, {"runtimes": ["openvino"]}, {"stored": 160_000_000}):
        found = measured_figures(measure(**unseen), RULES)
        assert (found.parameters_m, found.gflops_224) == (None, None)


def test_a_gpu_whose_memory_was_not_seen_is_a_question(measure):
    reasons = cost_reasons(replace(measure(peak=None), device="cuda"), ModelInfo(100, 20, 2), RULES)
    assert [reason.code for reason in reasons] == ["not_measured"]


@pytest.mark.parametrize(
    ("submitted", "rerun", "allowed"),
    [
        (40, 39.5, True),
        (40, 39.49, False),
        (40, 40.51, False),
        (4, 3.8, True),
        (4, 3.79, False),
        (0.1, 0.05, True),
        (0.1, 0.04, False),
    ],
)
def test_score_tolerances(submitted, rerun, allowed):
    changes = score_changes({"tagging": submitted}, {"tagging": rerun}, RULES.reproduction)
    assert changes["tagging"].is_allowed == allowed


def compare(similarities, before=None, after=None, is_sample=False):
    scores = score_changes(before or {}, after or before, RULES.reproduction)
    reasons = Comparison(similarities, scores, RULES.reproduction, is_sample, None).reasons()
    return {reason.code: reason.level for reason in reasons}


def test_agreement_decides_only_where_scores_cannot():
    assert compare([ALIKE] * 9 + [UNLIKE]) == {}
    assert compare([ALIKE] * 89 + [UNLIKE] * 11) == {"predictions_differ": "fail"}
    assert compare([ALIKE] * 89 + [UNLIKE] * 11, is_sample=True) == {"predictions_differ": "review"}
    assert compare([ALIKE] * 80 + [UNLIKE] * 20, is_sample=True) == {"predictions_differ": "fail"}
    assert compare([ALIKE._replace(confidence_shift=0.5)]) == {"confidences_differ": "review"}
    scores = {"tagging": 30, "detection": 30, "captioning": 30}
    assert compare([UNLIKE], scores) == {}
    assert compare([UNLIKE], {"detection": 30}) == {"predictions_differ": "fail"}
    nearly = [ALIKE] * 19 + [UNLIKE], scores, scores | {"tagging": 28}
    assert compare(*nearly) == {"scores_differ": "fail"}
    assert compare(*nearly, is_sample=True) == {"scores_differ": "review"}


def with_boxes(*boxes):
    return Prediction("a", Tags([], [], []), [Detection(label, 0.5, box) for label, box in boxes], "A dog.")


DOG, FLAT = ("dog", (0, 0, 100, 100)), ("dog", (5, 5, 5, 9))


@pytest.mark.parametrize(
    ("one", "other", "agree"),
    [
        ([DOG], [("dog", (0, 0, 100, 90))], True),
        ([DOG], [("dog", (0, 0, 100, 89))], False),
        ([DOG], [("cat", DOG[1])], False),
        ([DOG], [DOG, DOG], False),
        ([DOG], [], False),
        ([DOG, FLAT], [FLAT, DOG], True),
        ([("dog", (0.4, 0, 2.4, 9))], [("dog", (0, 0, 2, 9))], True),
    ],
)
def test_boxes_match_one_to_one(one, other, agree):
    assert compare_predictions(with_boxes(*one), with_boxes(*other), 0.9).boxes == agree
    assert compare_predictions(with_boxes(*other), with_boxes(*one), 0.9).boxes == agree


@pytest.fixture
def edited(honest):
    """The honest submission with the reference's tag on two images, and markup in a caption."""
    submission = read_submission(honest / "team.zip")
    predictions = list(submission.predictions())
    for prediction in predictions[:2]:
        prediction.tags = Tags([], ["park"], [])
    predictions[1].caption = "<script>alert(1)</script>"
    predictions[1].detections = [Detection("<b>bold", 0.9, (5, 5, 40, 40))]
    return collect(predictions, submission.model_info)


def test_a_reference_shows_what_editing_gained(honest, edited, reference):
    verdict = judge(read_rerun(honest / "out/rerun", RULES), edited, RULES, reference).verdict
    assert levels(verdict) == {"scores_differ": "fail"}
    # Two of nine positives: F1 is 2 * 2 / (2 + 9).
    assert (verdict.scores["tagging"].submitted, verdict.scores["tagging"].rerun) == (36.3636, 0)


def test_the_page_shows_the_images_that_differ_most(honest, edited, images, tmp_path, open_page):
    judgement = judge(read_rerun(honest / "out/rerun", RULES), edited, RULES)
    paths = {path.stem: path for path in images.rglob("*.jpg")}
    (tmp_path / "page.html").write_text(render_verdict(judgement, "<i>team.zip", paths), encoding="utf-8")
    page = open_page(tmp_path / "page.html", width=380)
    assert page.locator("figcaption code").all_inner_texts() == ["img1", "img0"]
    assert page.locator("figure image").count() == 2
    assert "<script>alert(1)</script>" in page.inner_text("figcaption")
    assert "predictions_differ" in page.inner_text("#reasons")
    assert page.inner_text("h1") == "Reproduction of <i>team.zip"


def test_a_verdict_of_a_later_release_is_refused(honest, tmp_path):
    content = json.loads((honest / "out/verdict.json").read_text())
    (tmp_path / "verdict.json").write_text(json.dumps(content | {"format_version": 99}))
    with pytest.raises(MumuError, match="Upgrade"):
        read_verdict(tmp_path)


@pytest.mark.parametrize(
    ("total", "size", "seen"), [(69, 2, 0), (69, 69, 3), (69, 0, 0), (30_000, 500, 4), (9, 5, 5)]
)
def test_the_bound_on_unseen_differences_is_the_hypergeometric_one(total, size, seen):
    counts = np.arange(seen, total - size + seen + 1)[:1000]
    possible = counts[hypergeom.cdf(seen, total, counts, size) >= 0.05] if size else counts
    assert Coverage(total, size, seen).unseen_differences() == possible.max() - seen


def test_a_verdict_knows_the_rules_and_labels_that_it_holds_for(honest, reference):
    verdict = read_verdict(honest / "out")
    assert verdict.coverage == Coverage(10, 10, 0)
    assert timedelta(0) <= datetime.now(UTC) - verdict.date < timedelta(hours=1)
    assert "other rules" in verdict.mismatch(reference)
    assert verdict.stamped(None, Basis.of(reference.rules, None)).mismatch(reference) is None
    judged = verdict.stamped(None, Basis.of(reference.rules, reference))
    assert judged.mismatch(reference) is None
    assert "other labels" in judged.mismatch(dataclasses.replace(reference, digest="corrected"))


def test_a_verdict_of_the_first_release_gets_its_coverage_and_no_basis(reference):
    verdict = read_verdict(Path(__file__).parents[1] / "compatibility" / "v1" / "verdict")
    assert verdict.coverage == Coverage(4, 4, 0)
    assert "does not record" in verdict.mismatch(reference)
