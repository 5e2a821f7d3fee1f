"""v1/ holds what release 0.1 stored for four generated images and a very small model. Never rewrite it."""

import json
import shutil
from pathlib import Path

import pytest

from mumu_scoring import (
    Detection,
    Prediction,
    Tags,
    load_reference,
    prepare_reference,
    score_predictions,
    score_submission,
)
from mumu_scoring.reproduction import read_verdict
from mumu_scoring.split import load_split
from mumu_tracks import load_results, score_answers


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "v1", tmp_path / "v1")


def test_the_submission_and_the_reference_give_the_stored_scores(stored, java):
    result = score_submission(stored / "submission.zip", load_reference(stored / "reference"))
    assert result.rounded == json.loads((stored / "results" / "scores.json").read_text())
    details = json.loads((stored / "results" / "details.json").read_text())
    assert result.scores == pytest.approx(details["scores"], abs=1e-4)


def test_the_split_and_the_reference_hold_the_same_labels(stored, java):
    skip = ("spice", "clipscore")
    perfect = [
        Prediction(
            record.image_id,
            Tags(**record.tags),
            [Detection(each.label, 1.0, each.bbox_xyxy) for each in record.objects],
            record.captions[0],
        )
        for record in load_split(stored / "split").records()
    ]
    old, new = (
        score_predictions(perfect, reference, skip=skip).scores
        for reference in (
            load_reference(stored / "reference"),
            prepare_reference(stored / "split", stored / "again", skip=skip),
        )
    )
    assert old == pytest.approx(new)
    assert [old[name] for name in ("tagging", "map_base", "map_novel")] == pytest.approx([100] * 3)


def test_the_verdict_opens(stored):
    verdict = read_verdict(stored / "verdict")
    assert (verdict.verdict, verdict.measured.parameters_m) == ("pass", 0.029735)


def test_qa_answers_are_graded_again_as_they_were(stored):
    [result] = load_results(stored / "qa")
    again = score_answers("mmmu-pro", stored / "qa")
    assert (again.total, again.correct, again.context) == (4, result.correct, result.context)
