import json
import shutil
from pathlib import Path

import pytest

import mumu_baseline
from tests.baseline.fixtures import quick_run  # noqa: F401

pytestmark = pytest.mark.slow


def test_a_run_of_the_baseline_is_asked_before_and_after_fine_tuning(qa, quick_run, monkeypatch):  # noqa: F811
    shutil.copytree(quick_run.folder, "mine")
    loaded, load = [], mumu_baseline.load_answerer
    monkeypatch.setattr(
        mumu_baseline,
        "load_answerer",
        lambda run, adapted: loaded.append(adapted) or load(run, adapted=adapted),
    )
    names = []
    for flags in (["--before"], [], []):
        printed = qa("run", "mmmu-pro", "--samples", "--run", "mine", "--max-tokens", 3, "--json", *flags)
        result = json.loads(printed.out)
        assert (result["total"], result["errors"], result["context"]["model"]["backend"]) == (
            4,
            0,
            "baseline",
        )
        names.append(result["context"]["model"]["name"])
    assert (names, loaded) == (["mine-before", "mine-after", "mine-after"], [False, True])

    with Path("mine/model/model.safetensors").open("ab") as weights:
        weights.write(b"trained again")
    assert (
        "weights was" in qa("run", "mmmu-pro", "--samples", "--run", "mine", "--max-tokens", 3, status=2).err
    )
