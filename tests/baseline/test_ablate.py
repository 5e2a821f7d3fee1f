"""`mumu ablate`, from COCO files to the table."""

import json

import pytest

from mumu import cli
from mumu.ablation.mechanisms import choose_mechanisms, mechanisms
from mumu_baseline.config import config_names, load_config
from mumu_scoring.common.errors import MumuError
from mumu_scoring.split import Category
from tests.baseline.helpers import QUICK


@pytest.mark.slow
def test_ablate_goes_from_coco_files_to_the_table(
    shared_data, tmp_path, monkeypatch, capsys, java, unmeasured
):
    monkeypatch.chdir(tmp_path)
    coco = shared_data / "coco_sample"
    for name in ("instances", "captions"):
        content = json.loads((coco / f"{name}.json").read_text())
        content["images"] = sorted(content["images"], key=lambda image: image["id"])[:20]
        kept = {image["id"] for image in content["images"]}
        content["annotations"] = [label for label in content["annotations"] if label["image_id"] in kept]
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    arguments = [
        *(
            "ablate",
            "--images",
            str(coco / "images"),
            "--instances=instances.json",
            "--captions=captions.json",
        ),
        *(
            "--config=florence2-tiny",
            "--skip=spice,clipscore",
            "--mechanisms=thresholds,degradations,teacher",
        ),
        *(f"--set={change}" for change in (*QUICK, "train.freeze_image_encoder=true")),
        "--set=predict.consistent_tags=false",  # Otherwise one quality tag wins at any threshold.
    ]
    cli.run(arguments)
    table, out = capsys.readouterr().out, tmp_path / "outputs/ablation"
    assert " of the 63 tags." in table
    assert "| Degradations on the fly | on |" in table and (out / "submission.zip").is_file()
    results, scores = (
        json.loads((out / name).read_text()) for name in ("results.json", "scores/scores.json")
    )
    assert results["after"]["tagging"]["value"] == pytest.approx(scores["tagging"], abs=1e-4)
    assert results["before"]["tagging"]["value"] == 0 < results["novel_categories"]
    assert "Best and worst" in (out / "scores/detailed_results.html").read_text()
    # A gain is only given for the scores that the switch changed. This config's teacher gets no crops.
    gains = {effect["name"]: set(effect["gains"]) for effect in results["effects"]}
    assert gains["thresholds"] == {"tagging"} and not gains["teacher"]
    for slow in ("mumu_baseline.training.loop.Trainer", "mumu_baseline.evaluation.predicting.Model.predict"):
        monkeypatch.setattr(slow, None)
    cli.run(arguments)
    assert capsys.readouterr().out == table
    (tmp_path / "captions.json").write_text(json.dumps(content | {"annotations": []}))
    with pytest.raises(MumuError, match="other data"):
        cli.run(arguments)


@pytest.mark.parametrize("name", config_names())
def test_each_mechanism_changes_each_config(name):
    config = load_config(name)
    for mechanism in mechanisms(config):
        with_it, without = mechanism.configs(config, [Category("zebra")])
        assert with_it != without and mechanism.is_on(with_it) and not mechanism.is_on(without), mechanism


def test_mechanisms_are_chosen_by_name():
    config = load_config("mobile")
    chosen = {mechanism.name for mechanism in choose_mechanisms(config, "all")}
    assert "flip" in chosen and "nms" not in chosen and not choose_mechanisms(config, "none")
    with pytest.raises(MumuError, match='"flipp" is no mechanism'):
        choose_mechanisms(config, "int8, flipp")
