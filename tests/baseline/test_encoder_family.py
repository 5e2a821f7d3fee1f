"""Plain image encoders, with the heads and a caption decoder from scratch."""

import json
import sys

import pytest

from mumu_baseline import export_package, load_config, pack, train
from mumu_baseline.config import parse_changes
from mumu_baseline.runtime.predictor import Predictor
from mumu_scoring.common.images import find_images
from tests.baseline.helpers import QUICK, best_weights, save_tiny_encoder

pytestmark = pytest.mark.slow


def mobile_config(model, *changes):
    small = "model.image_size=64", "model.decoder={width: 32, layers: 1}", "train.precision=float32"
    head = "heads.box={width: 16, text_encoder: spelling, general_names: false, teacher_crops: 0}"
    return load_config("mobile", model=str(model), changes=parse_changes([*QUICK, *small, head, *changes]))


@pytest.mark.parametrize("kind", ["vit", "resnet", "timm/resnet18.a1_in1k"])
def test_an_encoder_learns_all_three_tasks_and_its_package_predicts(kind, demo, tmp_path):
    model = kind if "/" in kind else save_tiny_encoder(tmp_path / "encoder", kind)
    run = train(mobile_config(model, "train.steps=20"), demo.split("train").folder, tmp_path / "run")
    losses = json.loads((run.folder / "history.json").read_text())["losses"]
    for name in ("tags", "caption", "proposals"):
        values = [step[name] for step in losses if name in step]
        assert sum(values[-4:]) < sum(values[:4]), name
    assert not any(".vision." in name for name in best_weights(run.folder))

    package = export_package(run.folder, tmp_path / "package")
    assert ("timm==" in (package / "requirements.txt").read_text()) == ("timm" in kind)
    result = Predictor(package / "model").predict(
        next(iter(find_images(demo.split("train").folder).values()))
    )
    assert result["detections"] and result["caption"]


def test_reproduce_finds_one_encoder_and_counts_the_table_of_names(demo, mumu, bubblewrap, tmp_path):
    config = mobile_config(save_tiny_encoder(tmp_path / "encoder", "vit"), "heads.box.general_names=true")
    run = train(config, demo.split("train").folder, tmp_path / "run")
    images = demo.split("validation").folder
    packed = pack(run.folder, images, tmp_path / "mobile.zip")
    mumu("reproduce", packed.path, "--images", images, "--out", tmp_path / "out", "--python", sys.executable)
    verdict = json.loads((tmp_path / "out/verdict.json").read_text())
    assert (verdict["verdict"], verdict["reasons"]) == ("pass", [])

    model = Predictor(export_package(run.folder, tmp_path / "package") / "model").model
    table = model.heads["box"].name_embeddings.numel()
    assert table > 1200 * 128
    assert (
        verdict["measured"]["parameters_m"] * 1e6 >= sum(p.numel() for p in model.parameters()) + table - 1e3
    )
