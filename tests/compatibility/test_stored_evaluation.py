"""The stored evaluation is still known as MUMU's own output."""

import json
import shutil
from pathlib import Path

import pytest

from mumu_baseline import evaluate

SAMPLES = Path(__file__).parent / "v1"


@pytest.mark.slow
def test_the_stored_evaluation_is_replaced_by_one_with_the_same_scores(tmp_path, monkeypatch, java):
    monkeypatch.setenv("MUMU_CACHE", str(tmp_path / "cache"))
    out = shutil.copytree(SAMPLES / "evaluation", tmp_path / "evaluation")
    stored = json.loads((out / "evaluation.json").read_text())["models"][0]
    (model,) = evaluate(SAMPLES / "box.zip", SAMPLES / "split", out, skip=["spice", "clipscore"]).models
    assert (out / model.page).is_file() and not (out / "comparison.html").exists()
    for name in ("detection", "cider", "parameters_m"):
        assert model.scores[name] == pytest.approx(stored["scores"][name], abs=0.1)
