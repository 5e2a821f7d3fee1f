"""Runs the commands of the tutorial on real photos, with tiny models in place of its teachers and config."""

import json
import re
import shlex
import shutil
from pathlib import Path

import msgspec
import pytest

from mumu import cli
from mumu_baseline import load_config
from mumu_baseline.config import warn_about_ignored_keys
from mumu_baseline.export.web import web_runtime_archive
from mumu_baseline.labelling import labelling
from mumu_scoring import validate_submission
from tests.baseline.helpers import mobile_config, save_tiny_encoder, save_tiny_teachers
from tests.conftest import REPOSITORY


def blocks(language):
    page = (REPOSITORY / "docs/participate/tutorial.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def test_the_tutorials_config_is_sound(tmp_path, log):
    (tmp_path / "small.yaml").write_text(*blocks("yaml"))
    warn_about_ignored_keys(config := load_config(tmp_path / "small.yaml"))
    assert config.model.image_size < load_config("mobile").model.image_size and not log.messages


@pytest.mark.slow
def test_the_tutorial_goes_from_unlabelled_photos_to_a_zip_and_a_page(
    shared_data, tmp_path, monkeypatch, capsys, java, need
):
    need(shutil.which("npm"), "npm is not installed")
    with monkeypatch.context() as users_cache:
        users_cache.delenv("MUMU_CACHE")
        archive = web_runtime_archive()
    monkeypatch.setattr("mumu_baseline.export.web_runtime_archive", lambda: archive)
    monkeypatch.chdir(tmp_path)
    photos = sorted((shared_data / "coco_sample/images").iterdir())
    for name, chosen in (("photos", photos[:8]), ("held-out", photos[8:12])):
        Path(name).mkdir()
        for photo in chosen:
            shutil.copy(photo, name)
    shutil.copytree(shared_data / "ordinary_files" / "phone-formats" / "images", "upload")
    monkeypatch.setattr(labelling, "DEFAULT_TEACHERS", save_tiny_teachers(tmp_path / "teachers"))
    config = mobile_config(
        save_tiny_encoder(tmp_path / "vit", "vit"), "train.steps=2", "predict.caption_tokens=4"
    )
    Path("small.yaml").write_bytes(msgspec.yaml.encode(config.portable() | {"model": config.model}))
    for line in "".join(blocks("sh")).splitlines():
        program, *arguments = shlex.split(line)
        assert program == "mumu"
        cli.run(arguments)
    assert (
        Path("train.html").read_text().count("<figure>") == 8 and len(list(Path("drawn").glob("*.jpg"))) == 5
    )
    assert {"detection", "cider"} <= set(json.loads(Path("report/scores.json").read_text()))
    assert "references are model-labelled" in Path("report/detailed_results.html").read_text()
    assert capsys.readouterr().out.count("references are model-labelled") == 2  # evaluate and tune
    assert validate_submission("submission.zip", image_ids=[p.stem for p in Path("upload").iterdir()]).ok
    assert Path("runs/tuned/tuning.json").is_file() and Path("phone/index.html").is_file()
