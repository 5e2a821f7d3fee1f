"""Exports of small models of each family, against the runs that they come from."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from mumu.reproduce import Options, reproduce_submission
from mumu_baseline import export_onnx, export_package, pack, train
from mumu_baseline.runtime.predictor import Predictor
from mumu_ingestion import profile_package
from mumu_scoring import validate_submission
from mumu_scoring.common.errors import MumuError
from tests.baseline.helpers import quick_config, save_tiny_chat, train_tiny_mobile

pytestmark = pytest.mark.slow

ONLY_FOUR_LIBRARIES = """
import json, sys
before = set(sys.modules)
from inference import UnifiedPredictor
predictor = UnifiedPredictor("model")
results = [predictor.predict(path) for path in sys.argv[1:]]
files = [getattr(sys.modules[name], "__file__", None) or "" for name in set(sys.modules) - before]
used = {file.partition("site-packages/")[2].partition("/")[0] for file in files if "site-packages" in file}
print(json.dumps([sorted(used), results]))
"""


@pytest.fixture(scope="module")
def photos(demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    split = demo.split("validation")
    return [folder / shutil.copy(split.image_path(each), folder) for each in list(split.records())[:3]]


@pytest.fixture(scope="module")
def exported(mobile_run, tmp_path_factory):
    return export_onnx(mobile_run.folder, tmp_path_factory.mktemp("export") / "onnx")


@pytest.fixture(scope="module")
def in_torch(mobile_run, tmp_path_factory):
    return export_package(mobile_run.folder, tmp_path_factory.mktemp("export") / "torch")


def test_the_export_agrees_with_its_run_and_says_so(exported):
    assert exported.agreement.whole >= 9
    assert f"on {exported.agreement.whole} of 10 images" in exported.report()
    assert list(exported.usability) == ["image_128.onnx", "image_224.onnx", "writer.onnx"]
    for verdicts in exported.usability.values():
        assert "NNAPI" in verdicts and set(verdicts.values()) <= {"YES", "MAYBE", "NO"}
    for path in exported.path.rglob("*.*"):
        assert str(exported.path.parents[1]).encode() not in path.read_bytes(), path


def test_inference_py_imports_four_libraries_and_takes_odd_images(exported, photos, tmp_path):
    Image.new("L", (3000, 1), 90).save(tmp_path / "line.png")
    paths = [*photos, tmp_path / "line.png"]
    # Installed here, and taken only where they are installed.
    optional = "import sys; sys.modules.update(pillow_heif=None, typing_extensions=None)"
    command = [sys.executable, "-B", "-c", optional + ONLY_FOUR_LIBRARIES, *paths]
    done = subprocess.run(command, cwd=exported.path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    used, results = json.loads(done.stdout)
    assert used == ["PIL", "numpy", "onnxruntime", "tokenizers"]
    assert results == Predictor(exported.path / "model").predict_batch(paths)
    required = re.findall(r"(.+)==", (exported.path / "requirements.txt").read_text())
    assert required == ["numpy", "onnxruntime", "pillow", "tokenizers"]


def test_int8_stays_close_and_both_forms_measure_as_the_run(mobile_run, exported, in_torch, photos, tmp_path):
    small = export_onnx(mobile_run.folder, tmp_path / "int8", int8=True)
    assert small.model_bytes < exported.model_bytes / 2
    assert small.agreement.similarity > 0.7
    logits = [np.asarray(Predictor(each / "model").forward_224()) for each in (in_torch, small.path)]
    assert np.linalg.norm(logits[0] - logits[1]) < 0.05 * np.linalg.norm(logits[0])
    expected = profile_package(in_torch, photos[:1])
    for each in (exported, small):
        found = profile_package(each.path, photos[:1])
        assert found.parameters_m == pytest.approx(expected.parameters_m, rel=0.02)
        assert found.gflops_224 == pytest.approx(expected.gflops_224, rel=0.02)


def test_a_packed_export_is_valid_and_passes_a_reproduction_without_torch(
    exported, photos, tmp_path, bubblewrap
):
    packed = pack(exported.path, photos[0].parent, tmp_path / "submission.zip")
    assert validate_submission(packed.path, image_ids=[path.stem for path in photos]).ok
    verdict = reproduce_submission(packed.path, photos[0].parent, tmp_path / "verdict", Options(probes=2))
    assert (verdict.verdict, verdict.reasons) == ("pass", [])
    with pytest.raises(MumuError, match="options are fixed"):
        pack(exported.path, photos[0].parent, tmp_path / "other.zip", changes={"flip": True})


def test_florence_writes_the_same_boxes_and_beams_from_its_cache(quick_run, photos, tmp_path):
    changes = {"boxes": "fused", "beams": 2, "flip": True, "categories": [{"name": "Yellow_Circle"}]}
    found = export_onnx(quick_run.folder, tmp_path / "onnx", images=photos[0].parent, changes=changes)
    assert found.agreement.whole == len(photos)
    changes = {"boxes": "generated"}
    small = export_onnx(
        quick_run.folder, tmp_path / "int8", int8=True, images=photos[0].parent, changes=changes
    )
    assert small.model_bytes < 0.35 * found.model_bytes
    assert small.agreement.similarity > 0.7
    assert Predictor(small.path / "model").predict(photos[0])["detections"]


@pytest.mark.parametrize("kind", ["idefics3", "llava", "resnet"])
def test_other_models_export_too(kind, demo, photos, tmp_path):
    if kind == "resnet":
        run = train_tiny_mobile(demo, tmp_path, kind, "train.steps=2")
    else:
        config = quick_config(
            "train.steps=1", "heads.box=null", model=str(save_tiny_chat(tmp_path / "a", kind))
        )
        run = train(config, demo.split("train").folder, tmp_path / "run")
    found = export_onnx(run.folder, tmp_path / "onnx", images=photos[0].parent).agreement
    # Nearly random weights leave boxes with equal scores.
    assert (found.tags, found.captions) == (3, 3) and found.similarity > 0.95
    # LLaVA's encoder is made for 64 pixels, and GFLOPs are counted on 224 or more.
    assert Predictor(export_package(run.folder, tmp_path / "torch") / "model").forward_224().isfinite().all()


def test_mistakes_are_named_and_nothing_is_written(mobile_run, quick_run, tmp_path):
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad" / "a.jpg").write_text("no image")
    for run, options, message in (
        (mobile_run, {"changes": {"precision": "bfloat16"}}, "Leave out predict.precision"),
        (mobile_run, {"images": tmp_path / "bad"}, r"Cannot read the image .*a\.jpg"),
        (mobile_run, {"web": True, "changes": {"beams": 2}}, "Add --set predict.beams=1"),
        (quick_run, {"web": True}, "Export it without --web"),
    ):
        with pytest.raises(MumuError, match=message):
            export_onnx(run.folder, tmp_path / "out", **options)
        assert [path.name for path in tmp_path.iterdir()] == ["bad"]
