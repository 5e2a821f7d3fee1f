"""Runs the commands of the tutorial on real photos, with a tiny model in place of its config."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from mumu import cli
from mumu_baseline import load_config
from mumu_baseline.config import warn_about_ignored_keys
from mumu_scoring import validate_submission
from tests.conftest import REPOSITORY

TINY = """
extends: florence2-tiny
train: {steps: 4, batch_size: 16, language_every: 16}
predict: {boxes: head, proposals: 20, caption_tokens: 6}
"""


def blocks(language):
    page = (REPOSITORY / "docs/participate/tutorial.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def test_the_tutorials_config_is_sound(tmp_path, log):
    (tmp_path / "small.yaml").write_text(*blocks("yaml"))
    warn_about_ignored_keys(config := load_config(tmp_path / "small.yaml"))
    assert config.model.image_size * 2 == load_config("mobile").model.image_size and not log.messages


@pytest.mark.slow
def test_the_tutorial_ends_with_two_compared_runs_and_a_zip(shared_data, tmp_path, monkeypatch, capsys, java):
    monkeypatch.chdir(tmp_path)
    coco = shared_data / "coco_sample"
    Path("photos").symlink_to(coco / "images")
    for name in ("instances.json", "captions.json"):
        Path(name).symlink_to(coco / name)
    for scene in ("forest", "street"):
        Path("scenes", scene).mkdir(parents=True)
        for photo in sorted((shared_data / "scene_folders" / scene).iterdir())[:20]:
            shutil.copy(photo, Path("scenes", scene))
    shutil.copytree(shared_data / "ordinary_files" / "phone-formats" / "images", "upload")
    Path("small.yaml").write_text(TINY)
    for line in "".join(blocks("sh")).splitlines():
        program, *arguments = shlex.split(re.sub(r"(epochs[ =])\d+", r"\g<1>0.2", line))
        assert program == "mumu"
        cli.run(arguments)
    assert "second - first" in capsys.readouterr().out
    both = json.loads(Path("reports/both/evaluation.json").read_text())
    assert {"train.steps", "train.epochs", "data.init"} == set(both["config_differences"])
    first, second = both["models"]
    assert first["scores"] == json.loads(Path("reports/both/first/details.json").read_text())["scores"]
    assert "localisation" in json.loads(Path("reports/first/details.json").read_text())["errors"]
    assert {"tagging", "detection", "cider"} <= set(second["differences"]) and second["scores"]["gflops_224"]
    assert Path("reports/both/comparison.html").is_file() and len(list(Path("drawn").glob("*.jpg"))) == 5
    assert validate_submission("submission.zip", image_ids=[p.stem for p in Path("upload").iterdir()]).ok
