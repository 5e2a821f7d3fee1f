import json
import logging
import os

import pytest

from mumu import demo
from mumu.bundle import check_bundle
from mumu.commands.demo import demo as demo_command
from mumu_scoring import MumuError
from mumu_scoring.rules import rules_with


@pytest.mark.parametrize(
    ("missing", "stand_in_comes", "weights", "words"),
    [
        (set(), True, (0.4, 0.3, 0.3), []),
        ({"clipscore"}, True, (0.4, 0.3, 0.3), ["siglip"]),
        ({"clipscore"}, False, (4 / 7, 3 / 7, 0), ["clipscore"]),
        ({"spice", "clipscore"}, True, (4 / 7, 0, 3 / 7), ["siglip", "spice"]),
    ],
)
def test_the_demo_says_what_it_did_instead(monkeypatch, caplog, missing, stand_in_comes, weights, words):
    def unavailable(rules, skip=()):
        comes = stand_in_comes and rules.clip.library == "transformers"
        return {} if comes else {name: f"How to get {name}." for name in missing}

    monkeypatch.setattr(demo, "unavailable_engines", unavailable)
    monkeypatch.setattr(logging.getLogger("mumu"), "propagate", True)
    changes, instead = demo.demo_rules()
    chosen = rules_with(changes).captioning.weights
    assert (chosen.cider, chosen.spice, chosen.clipscore) == pytest.approx(weights)
    assert all(word in sentence for word, sentence in zip(words, instead, strict=True))
    assert set(caplog.messages) == {f"How to get {name}." for name in missing}


def test_the_demo_replaces_only_its_own_rules(tmp_path, monkeypatch):
    def stop():
        raise KeyboardInterrupt

    monkeypatch.setattr(demo, "demo_rules", lambda: ({}, []))
    monkeypatch.setattr("mumu_data.ensure_demo", stop)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            demo_command(tmp_path)
    (tmp_path / "rules.yaml").write_text("seed: 1")
    with pytest.raises(MumuError, match="MUMU did not write as its demo"):
        demo_command(tmp_path)
    assert (tmp_path / "rules.yaml").read_text() == "seed: 1"


@pytest.mark.slow
def test_the_demo_runs_to_its_bundle_without_java_or_a_hub(tmp_path, mumu):
    environment = {"MUMU_JAVA": os.devnull, "HF_HUB_OFFLINE": "1"}
    done = mumu("demo", "--steps", 2, cwd=tmp_path, env=environment)
    assert done.stdout.rstrip().endswith(
        "Java is missing, so captions are not scored and C has the weight 0."
    )
    scores = json.loads((tmp_path / "outputs/demo/scores/scores.json").read_text())
    assert "final" in scores and "cider" not in scores
    assert check_bundle(tmp_path / "outputs/demo/bundle.zip").ok
