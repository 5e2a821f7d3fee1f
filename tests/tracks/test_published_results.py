"""The benchmarks' own result files give the published counts."""

import gzip
import json
from collections import Counter
from pathlib import Path

import pytest

from mumu_tracks import score_all, score_answers


@pytest.mark.parametrize(
    ("name", "setting", "mode", "correct", "unparsed"),
    [
        ("standard10_cot", "standard (10 options)", "cot", 952, 0),
        ("standard10_direct", "standard (10 options)", "direct", 694, 7),
        ("vision_cot", "vision", "cot", 866, 3),
        ("vision_direct", "vision", "direct", 725, 48),
    ],
)
def test_mmmu_pro(shared_data, name, setting, mode, correct, unparsed):
    path = shared_data / "qa" / "mmmu_pro" / f"gpt-4o_{name}.jsonl.gz"
    result = score_answers("mmmu-pro", path)
    assert (result.total, result.correct, result.unparsed, result.partial) == (1730, correct, unparsed, False)
    assert result.context.variant.given() == {"setting": setting, "mode": mode}
    assert len(result.breakdowns["subject"]) == 30
    with gzip.open(path) as lines:
        published = {row["id"]: row["pred_indexs"] for row in map(json.loads, lines)}
    assert all(mark.prediction in (None, published[mark.id]) for mark in result.marks)


@pytest.mark.slow
def test_a_folder_of_settings_is_never_averaged(shared_data):
    results = score_all("mmmu-pro", shared_data / "qa" / "mmmu_pro")
    assert [result.correct for result in results] == [952, 694, 866, 725]


def test_both_extractions_are_shown(shared_data, qa):
    path = shared_data / "qa" / "mmmu_pro" / "gpt-4o_standard10_direct.jsonl.gz"
    printed = qa("score", "mmmu-pro", path, "--out", "saved.json").out
    assert "Official extraction: 40.12% (694 correct). Strict extraction: 42.89% (742 correct)." in printed
    differing = json.loads(Path("saved.json").read_text())["read_differently"]
    assert differing >= 742 - 694 and f"read {differing} of 1,730 replies differently" in printed
    assert f"40.12% 42.89% {differing} " in " ".join(
        qa("report", "saved.json", "--out", "page.html").out.split()
    )
    assert ">42.9<" in Path("page.html").read_text(encoding="utf-8")


def test_guessing_is_seeded_and_touches_only_unparsed_replies(shared_data):
    path = shared_data / "qa" / "mmmu_pro" / "gpt-4o_vision_direct.jsonl.gz"
    plain, guessed, again = (score_answers("mmmu-pro", path, guess_seed=seed) for seed in (None, 0, 0))
    assert guessed.marks == again.marks
    changed = [before for before, after in zip(plain.marks, guessed.marks, strict=True) if before != after]
    assert changed
    assert {mark.prediction for mark in changed} == {None}
    assert guessed.unparsed == 48


def test_mmlu_pro_through_the_command(shared_data, qa):
    (path,) = (shared_data / "qa" / "mmlu_pro").iterdir()
    result = json.loads(qa("score", "mmlu-pro", path, "--json").out)
    assert (result["total"], result["correct"], result["unparsed"]) == (1400, 751, 41)
    assert result["accuracy"] == 751 / 1400
    assert result["partial"]
    assert result["context"]["model"]["name"] == "Meta-Llama-3-70B"
    assert Counter(tally["total"] for tally in result["breakdowns"]["subject"].values()) == {100: 14}


def test_cmmu_replies_parse_without_right_answers(shared_data):
    result = score_answers("cmmu", shared_data / "qa" / "cmmu")
    assert (result.total, result.correct, result.accuracy) == (6345, None, None)
    assert {name: (tally.total, tally.unparsed) for name, tally in result.breakdowns["type"].items()} == {
        "multiple-choice": (5411, 40),
        "multiple-response": (127, 1),
        "fill-in-the-blank": (807, 96),
    }
