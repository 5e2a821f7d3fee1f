"""The benchmark from end to end, with a tiny model on a few of its photos."""

import itertools
import json
import shutil

import pytest

from benchmarks import open_vocabulary
from tests.baseline.helpers import QUICK

pytestmark = pytest.mark.slow


def few_photos(shared_data, folder):
    source = shared_data / "coco_open_vocabulary"
    (folder / "images").mkdir(parents=True)
    shutil.copy(source / "novel_categories.txt", folder)
    for name, count in (("train", 20), ("validation", 6), ("test", 8)):
        images = json.loads((source / f"instances_{name}.json").read_text())["images"][:count]
        ids = {image["id"] for image in images}
        for image in images:
            shutil.copy(source / "images" / image["file_name"], folder / "images")
        for file in (f"instances_{name}.json", f"captions_{name}.json"):
            labels = json.loads((source / file).read_text())
            kept = [label for label in labels["annotations"] if label["image_id"] in ids]
            (folder / file).write_text(json.dumps(labels | {"images": images, "annotations": kept}))
    for name, tag in itertools.product(("validation", "test"), ("scene/forest", "scene/kitchen")):
        (target := folder / "tags" / name / tag).mkdir(parents=True)
        for photo in sorted((shared_data / "tag_photos" / name / tag).iterdir())[:4]:
            shutil.copy(photo, target)
    return folder


def test_the_benchmark_scores_a_run_and_resumes(shared_data, tmp_path, monkeypatch, capsys, java, unmeasured):
    data, out = few_photos(shared_data, tmp_path / "data"), tmp_path / "out"
    arguments = [
        *("--out", out, "--data", data, "--tags", data / "tags", "--config", "florence2-tiny"),
        *("--skip", "spice,clipscore", *(f"--set={change}" for change in QUICK)),
    ]
    monkeypatch.setattr("sys.argv", ["benchmark", *map(str, arguments)])
    open_vocabulary.main()
    printed = capsys.readouterr().out
    assert all(f"\n{command}: " in printed for command in ("train", "pack", "evaluate"))
    (model,) = json.loads((out / "report" / "evaluation.json").read_text())["models"]
    assert set(model["intervals"]) >= {"map_base", "map_novel", "cider"}
    tagging = json.loads((out / "report-tags-test" / "evaluation.json").read_text())["models"]
    assert [model["name"] for model in tagging] == ["run", "with-scenes"]
    open_vocabulary.main()
    again = capsys.readouterr()
    assert "already holds this run" in again.err and "is unchanged" in again.err and "pack: " not in again.out
