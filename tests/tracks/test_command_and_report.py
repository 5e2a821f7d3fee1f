import json
from pathlib import Path

import pytest

from mumu_scoring.version import __version__
from mumu_tracks import SAMPLES, Variant, load_results, run_track
from mumu_tracks.grading.report import paired_difference
from tests.tracks.helpers import ScriptedModel, completion, mmlu_rows, write_lines


def test_a_result_carries_its_context(qa, serve):
    server = serve(lambda text, tries: completion("Answer: D"))
    flags = (
        "--setting",
        "vision",
        "--mode",
        "cot",
        "--subsets",
        "math, Physics",
        "--limit",
        "1",
        "--out",
        "run",
    )
    result = json.loads(
        qa("run", "mmmu_pro", "--model", "m", "--api-url", server.url, "--samples", *flags, "--json").out
    )
    assert (result["total"], result["correct"], result["partial"], result["samples"]) == (2, 1, True, True)
    assert len(result["context"]["data"].pop("sha256")) == 64
    assert result["context"] == {
        "track": "mmmu-pro",
        "variant": {"setting": "vision", "mode": "cot"},
        "model": {"name": "m", "backend": "endpoint", "details": {"url": server.url}},
        "data": {"source": "MUMU's samples", "revision": None, "questions": 3},
        "generation": {"max_tokens": 2048, "temperature": 0.0, "seed": None},
        "mumu_version": __version__,
    }
    assert (
        json.loads(qa("score", "mmmu-pro", "run", "--json").out)["context"]["model"]["backend"] == "endpoint"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run mmlu --samples", "Choose from: mmmu-pro, cmmu, mmlu-pro"),
        ("run cmmu --samples", "Name one model"),
        ("run cmmu --samples --model m --api-key k", "there is no --api-url"),
        ("run cmmu --samples --run nowhere", "no model at nowhere"),
        ("run cmmu --samples --model m --api-url URL --subsets maths", 'Did you mean "math"'),
        ("run cmmu --samples --model m --api-url URL --limit 1.5", "--limit must"),
        ("run cmmu --samples --model m --api-url URL --extra-body [1]", "must be a JSON object"),
        ("run mmmu-pro --samples --model m --api-url URL --mode fast", "Choose from: direct, cot"),
        ("score cmmu nowhere.jsonl", "does not exist"),
        ("score cmmu a.jsonl --judge-model m", "needs both"),
        ("score mmlu-pro a.json --out a.json", "which is an input"),
        ("report a.json --out a.json", "must name a .html file"),
    ],
)
def test_wrong_calls_send_nothing(qa, serve, arguments, message):
    server = serve(None)
    write_lines(Path("a.json"), mmlu_rows(1))
    assert message in qa(*arguments.replace("URL", server.url).split(), status=2).err
    assert not server.requests


@pytest.mark.slow
def test_report(qa, open_page):
    data = write_lines(Path("test.jsonl"), mmlu_rows(40))
    hostile = "<script>alert(1)</script>" + "long" * 30
    before = run_track("mmlu-pro", ScriptedModel("A", hostile), data=data, out="runs/1")
    knowing = ScriptedModel(lambda prompt: "ABCD"[int(prompt.text[11:].partition(".")[0]) % 4], "after")
    after = run_track("mmlu-pro", knowing, data=data, limit=20, out="runs/2")
    for mode in ("cot", "direct"):
        run_track(
            "mmmu-pro", ScriptedModel("A"), data=SAMPLES, variant=Variant(mode=mode), out=f"runs/{mode}"
        )
    qa("score", "mmlu-pro", "runs/1", "--guess-seed", "1", "--out", "guessed.json")
    gap = paired_difference(after, before)
    assert (gap.mean, gap.questions) == (0.75, 20)
    assert load_results("runs/2/result.json") == [after]

    qa("report", "runs", "guessed.json", "--out", "page.html")
    open_page(Path("page.html"), width=360)
    page = open_page(Path("page.html"))
    assert page.locator("h2").all_inner_texts() == [
        "MMLU-Pro (tool)",
        "MMMU-Pro (standard (10 options), cot), samples",
        "MMMU-Pro (standard (10 options), direct), samples",
        "MMLU-Pro (tool), with guessing",
    ]
    first, second = page.locator("table.runs").first.locator("tr").all_inner_texts()[1:]
    assert hostile in first
    assert "25.0" in first
    assert "partial" in second
    assert "+75.0" in second
