"""The benchmark from end to end, with a tiny model on a few of its photos."""

import json
import shutil

import pytest

from benchmarks import open_vocabulary
from mumu_scoring.split import load_split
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
            own = [each for each in labels["annotations"] if each["image_id"] in ids]
            (folder / file).write_text(json.dumps(labels | {"images": images, "annotations": own}))
    (folder / "scenes/forest").mkdir(parents=True)
    for photo in sorted((shared_data / "scene_folders/forest").iterdir())[:10]:
        shutil.copy(photo, folder / "scenes/forest")
    return folder


def test_the_benchmark_scores_a_run_and_its_variants(shared_data, tmp_path, monkeypatch, capsys):
    data, out = few_photos(shared_data, tmp_path / "data"), tmp_path / "out"
    changes = *QUICK, "train={freeze_image_encoder: true, loss_weights: {detect: 0, ground: 0}}"
    arguments = [
        *("--out", out, "--data", data, "--scenes", data / "scenes", "--config", "florence2-tiny"),
        *("--skip", "spice,clipscore", "--mechanisms", "captions", "--drop-novel-captions"),
        *(f"--set={change}" for change in changes),
    ]
    monkeypatch.setattr("sys.argv", ["benchmark", *map(str, arguments)])
    open_vocabulary.main()

    printed = capsys.readouterr().out
    assert all(text in printed for text in ("Average recall", "Tokens written", "Without captions that"))
    results = json.loads((out / "results.json").read_text())
    assert set(results["after"]) >= {"tagging", "map_base", "map_novel", "cider"}
    assert set(results["effects"][0]["gains"]) == {"detection", "map_base", "map_novel"}
    with_all, unmentioned = (
        [text for record in load_split(out / "data" / name).records() for text in record.captions or ()]
        for name in ("train", "train-unmentioned")
    )
    assert set() < set(unmentioned) < set(with_all)
