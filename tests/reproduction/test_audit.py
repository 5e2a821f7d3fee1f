"""Judging stored answers again, and the audit on images that a submission has no predictions for."""

import random
import shutil

import pytest
from msgspec.structs import replace
from PIL import Image

from mumu_scoring import MumuError, prepare_reference, read_submission, score_predictions
from mumu_scoring.reproduction.permutation import PooledSets, ScoredSet
from mumu_scoring.rules import rules_with
from mumu_scoring.split import Category, LabelledObject, Record, load_split, write_split_files
from tests.reproduction.stand_ins import (
    PLAIN_MODEL,
    forge,
    levels,
    message,
    predictions_of,
    rerun,
    write_package,
)

pytestmark = pytest.mark.slow

NOT_TORCH = {"not_measured": "review"}
RULES = rules_with({"captioning": {"weights": {"cider": 1, "spice": 0, "clipscore": 0}}})
THINGS, SCENES = ["dog", "cat", "car", "boat"], ["beach", "forest", "office", "street"]


def prepared(split, rules=RULES):
    out = split.with_name(f"{split.name}-reference")
    return prepare_reference(split, out, rules=rules, hidden=True, skip=("spice", "clipscore"))


def labelled_split(folder, count):
    """The stand-in model is right about half of these images."""
    (folder / "images").mkdir(parents=True)
    draw, records = random.Random(folder.name), []
    for number in range(count):
        image = Image.frombytes("RGB", (2, 2), draw.randbytes(12)).resize((96, 64), Image.NEAREST)
        image.save(folder / f"images/{folder.name}{number}.jpg")
    for answer in predictions_of(PLAIN_MODEL, folder):
        [box], [scene] = answer["detections"], answer["tags"]["scene"]
        thing, scene = (box["label"], scene) if draw.random() < 0.5 else map(draw.choice, (THINGS, SCENES))
        labels = {
            "tags": {"scene": [scene]},
            "objects": [LabelledObject(thing, tuple(box["bbox_xyxy"]))],
            "captions": [f"A {thing} in the {scene}."],
        }
        records.append(Record(answer["image_id"], f"images/{answer['image_id']}.jpg", 96, 64, **labels))
    write_split_files(folder, [Category(name) for name in THINGS], records)
    return folder


@pytest.fixture(scope="module")
def sets(tmp_path_factory, java):
    folder = tmp_path_factory.mktemp("audit")
    test, audit = labelled_split(folder / "test", 120), labelled_split(folder / "audit", 60)
    return test, audit, {"reference": prepared(audit), "test_reference": prepared(test)}


def test_an_honest_model_is_scored_on_fresh_images_and_not_questioned(tmp_path, sets):
    test, audit, references = sets
    package = write_package(tmp_path / "p", test)
    alone = rerun(package, audit, reference=references["reference"])
    assert levels(alone) == {"not_compared": "review", **NOT_TORCH}
    assert "not compared" in alone.mismatch(references["test_reference"])

    verdict = rerun(package, audit, **references)
    assert (levels(verdict), verdict.coverage, verdict.audit.images) == (NOT_TORCH, None, 60)
    assert verdict.mismatch(references["test_reference"]) is None
    for split, side, reference in ((test, "test", "test_reference"), (audit, "audit", "reference")):
        submission = read_submission(write_package(tmp_path / side, split))
        expected = score_predictions(submission.predictions(), references[reference]).rounded
        assert {name: getattr(score, side) for name, score in verdict.audit.scores.items()} == {
            name: expected[name] for name in ("tagging", "detection", "captioning")
        }


def test_a_model_fitted_to_the_test_labels_is_a_question_for_the_jury(tmp_path, sets):
    test, audit, references = sets
    truth = {record.image_id: record for record in load_split(test).records()}

    def fit(prediction):
        prediction["tags"]["scene"] = truth[prediction["image_id"]].tags["scene"]

    verdict = rerun(write_package(tmp_path / "p", test, edit=fit), audit, **references)
    assert levels(verdict) == {"audit_drop": "review", **NOT_TORCH}
    assert [name for name, score in verdict.audit.scores.items() if score.has_dropped] == ["tagging"]
    assert "100.00 on the test set" in message(verdict, "audit_drop")
    assert "data:image" not in (tmp_path / "p-out/report.html").read_text()


def test_pooling_keeps_each_sets_scores_and_chance_seldom_passes_the_threshold(tmp_path, sets):
    parts = []
    for split, name in zip(sets[:2], ("test_reference", "reference"), strict=True):
        submission = read_submission(write_package(tmp_path / name, split))
        result = score_predictions(submission.predictions(), sets[2][name])
        parts.append(ScoredSet(submission, sets[2][name], result))
    pooled = PooledSets(*parts)
    drops = pooled.drops(pooled.is_audit[:, None])
    for name in ("tagging", "detection"):
        assert drops[name][0] == pytest.approx(parts[0].result.scores[name] - parts[1].result.scores[name])
    thresholds, others = pooled.thresholds(["tagging", "detection", "cider"]), pooled.chance_drops(seed=1)
    for name, threshold in thresholds.items():
        assert (others[name] > threshold).mean() < 0.02 < (others[name] > threshold / 2).mean()


def test_an_audit_refuses_sets_that_cannot_be_compared(tmp_path, sets, reference):
    test, audit, references = sets
    package = write_package(tmp_path / "p", test)
    other_rules = prepared(
        shutil.copytree(audit, tmp_path / "other"),
        replace(RULES, prizes=replace(RULES.prizes, currency="EUR")),
    )
    for images, changes, words in [
        (test, {"reference": references["test_reference"]}, "these very images"),
        (audit, {"test_reference": reference}, "was not made for"),
        (audit, {"reference": other_rules}, "categories or rules"),
        (audit, {"reference": None}, "give an audit set its --reference"),
    ]:
        with pytest.raises(MumuError, match=words):
            rerun(package, images, **references | changes)


def test_stored_answers_are_judged_under_new_labels_without_running(tmp_path, images, reference):
    starts = tmp_path / "starts"
    package = write_package(
        tmp_path / "p", images, after=f"open({str(starts)!r}, 'a').write('x')", edit=forge
    )
    with pytest.raises(MumuError, match="holds no run"):
        rerun(package, images, rejudge=True)
    first = rerun(package, images, reference=reference)
    assert (first.scores["tagging"].submitted, starts.read_text()) == (
        94.7368,
        "xx",
    )  # Nine right, and one too many.

    split = shutil.copytree(images, tmp_path / "split")
    records = [
        replace(record, tags={"scene": ["lake"] if record.tags["scene"] else []})
        for record in load_split(images).records()
    ]
    write_split_files(split, load_split(images).categories, records)
    corrected = prepared(split)
    assert "other labels" in first.mismatch(corrected)
    for options in ({}, {"rejudge": True, "python": None, "sandbox": True}):
        again = rerun(package, split, reference=corrected, **options)
        assert (again.scores["tagging"].submitted, again.mismatch(corrected)) == (0, None)
        assert (again.measurements, starts.read_text()) == (first.measurements, "xx")
    rerun(package, images, probes=5)
    assert starts.read_text() != "xx"
    (package / "README.md").write_text("Another upload.")
    with pytest.raises(MumuError, match="differs from this call in: submission"):
        rerun(package, images, rejudge=True)
