import json
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open

from mumu_baseline import load, pack
from mumu_baseline.checkpoint import open_checkpoint
from mumu_scoring import read_submission
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.images import find_images
from mumu_scoring.rules import load_rules
from mumu_scoring.submission.checks import prediction_faults

pytestmark = pytest.mark.slow

WITHOUT_MUMU = """
import json, sys
for name in ("mumu", "mumu_baseline", "mumu_scoring", "mumu_ingestion", "mumu_data", "peft"):
    sys.modules[name] = None
from inference import UnifiedPredictor
predictor = UnifiedPredictor("model/model.safetensors")
print(json.dumps([predictor.predict(path) for path in sys.argv[1:]]))
"""


@pytest.fixture(scope="module")
def package(packed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    with zipfile.ZipFile(packed.path) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def images(demo):
    return find_images(demo.split("validation").folder)


def assert_same(first, second):
    assert (first["tags"], first["caption"]) == (second["tags"], second["caption"])
    for box, other in zip(first["detections"], second["detections"], strict=True):
        assert (box["label"], box["bbox_xyxy"]) == (
            other["label"],
            pytest.approx(other["bbox_xyxy"], abs=0.02),
        )
        assert box["score"] == pytest.approx(other["score"], abs=1e-4)


def test_the_zip_declares_what_was_measured_and_holds_no_path(quick_run, packed, package, images):
    submission = read_submission(packed.path, image_ids=list(images))
    with safe_open(package / "model/model.safetensors", "np") as weights:
        assert {weights.get_slice(key).get_dtype() for key in weights.keys()} == {"F16"}  # noqa: SIM118
    held = sum(value.numel() for value in load(package).model.parameters())
    assert submission.model_info.parameters_m == pytest.approx(held / 1e6, rel=0.01)
    readme = (package / "README.md").read_text()
    assert f"{packed.profile.gflops_224:.3f}" in readme and "generated" in readme
    assert "trained for 40 steps of 4 images, without LoRA." in readme
    assert all(
        "==" in line and "+" not in line for line in (package / "requirements.txt").read_text().split()
    )
    assert not list(packed.path.parent.glob(".*"))
    for path in (*package.rglob("*.*"), *(quick_run.folder / "model").rglob("*.*")):
        assert str(packed.path.parents[1]).encode() not in path.read_bytes(), path


def test_inference_py_repeats_the_predictions_one_by_one_offline_and_without_mumu(package, images, tmp_path):
    renamed = [shutil.copy(path, tmp_path / f"{number}.jpg") for number, path in enumerate(images.values())]
    environment = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty"), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", WITHOUT_MUMU, *map(str, renamed)]
    done = subprocess.run(command, cwd=package, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    submitted = json.loads((package / "predictions.json").read_text())["predictions"]
    assert any(prediction["detections"] for prediction in submitted)
    for rerun, prediction in zip(json.loads(done.stdout), submitted, strict=True):
        assert_same(rerun, prediction)


def test_the_image_encoder_runs_once_and_forward_224_runs_all_that_predict_does(package, images):
    predictor, calls = load(package).predictor, []
    for name, module in predictor.model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: calls.append(name))
    predictor.predict(next(iter(images.values())))
    assert calls.count("network.model.vision_tower") == 1
    in_predict = set(calls)
    calls.clear()
    predictor.forward_224()
    assert set(calls) == in_predict


@pytest.mark.parametrize(
    "changes",
    [
        {
            "flip": True,
            "boxes": "fused",
            "beams": 3,
            "agreement_weight": 1,
            "categories": [{"name": "Yellow_Circle"}],
        },
        {
            "precision": "int8",
            "boxes": "generated",
            "constrained": False,
            "map_labels": False,
            "tag_cues": "all",
        },
        {
            "precision": "bfloat16",
            "boxes": "fused",
            "describe_for_cues": True,
            "detect": False,
            "confidences": False,
        },
    ],
)
def test_odd_images_get_legal_predictions_under_any_options(quick_run, tmp_path, changes):
    predictor = load(quick_run.folder, changes=changes).predictor
    sizes = {"dot.png": (1, 1), "line.png": (3000, 1)} | (
        {"huge.jpg": (8660, 5774)} if "flip" in changes else {}
    )
    for name, size in sizes.items():
        Image.new("L", size, 90).save(tmp_path / name)
    results = predictor.predict_batch([tmp_path / name for name in sizes])
    for size, result in zip(sizes.values(), results, strict=True):
        assert prediction_faults({"image_id": "a", **result}, load_rules()) == []
        assert all(np.less_equal(box["bbox_xyxy"], size * 2).all() for box in result["detections"])


@pytest.mark.usefixtures("unmeasured")
def test_prediction_resumes_after_a_kill_and_redoes_changed_images(quick_run, packed, images, tmp_path):
    folder, out, steps = (
        shutil.copytree(next(iter(images.values())).parent, tmp_path / "images"),
        tmp_path / "a.zip",
        [],
    )

    def stop(stage, done, total):
        if done == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pack(quick_run.folder, folder, out, progress=stop)
    (journal,) = tmp_path.glob(".*/*/predictions/*")
    lines = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(lines[:6]) + lines[6][:40])
    Image.new("RGB", (9, 9)).save(min(folder.iterdir()))
    pack(quick_run.folder, folder, out, progress=lambda stage, done, total: steps.append(done))
    assert steps == [6, 7, 8, 9, 10]
    whole, resumed = (list(read_submission(path).predictions()) for path in (packed.path, out))
    assert [p.caption for p in resumed[1:]] == [p.caption for p in whole[1:]] and resumed[0] != whole[0]


@pytest.mark.usefixtures("unmeasured")
def test_a_zip_and_a_moved_checkpoint_are_packed_like_their_run(quick_run, packed, demo, tmp_path, log):
    expected = list(read_submission(packed.path).predictions())
    for source in (packed.path, shutil.copytree(quick_run.folder / "model", tmp_path / "moved")):
        again = pack(source, demo.split("validation").folder, tmp_path / f"{source.stem}.zip")
        assert list(read_submission(again.path).predictions()) == expected
    learned = len(open_checkpoint(quick_run.folder).settings.thresholds)
    assert f"{learned} of the 63 tags had labels" in log.text


@pytest.mark.usefixtures("unmeasured")
def test_an_unreadable_image_is_named_and_gets_a_fallback_only_on_request(quick_run, images, tmp_path):
    folder, out = tmp_path / "images", tmp_path / "submission"
    folder.mkdir()
    shutil.copy(next(iter(images.values())), folder / "good.jpg")
    (folder / "bad.jpg").write_text("no image")
    with pytest.raises(MumuError, match=r"(?s)1 of 2 images.*bad.*--allow-unreadable"):
        pack(quick_run.folder, folder, out, as_zip=False)
    assert not out.exists()
    pack(quick_run.folder, folder, out, as_zip=False, allow_unreadable=True)
    bad, good = read_submission(out).predictions()
    assert (bad.image_id, bad.detections, good.image_id) == ("bad", [], "good")


@pytest.mark.usefixtures("unmeasured")
def test_photos_in_the_formats_of_phones(quick_run, shared_data, tmp_path):
    pack(
        quick_run.folder, shared_data / "ordinary_files/phone-formats/images", tmp_path / "out", as_zip=False
    )
    assert sorted(read_submission(tmp_path / "out").image_ids) == ["a", "b", "c", "e", "f"]


def test_two_files_with_one_stem_and_foreign_outputs_are_refused(quick_run, demo, tmp_path):
    for name in ("a.jpg", "a.png"):
        Image.new("RGB", (9, 9)).save(tmp_path / name)
    with pytest.raises(MumuError, match='both have the id "a"'):
        pack(quick_run.folder, tmp_path, tmp_path / "out.zip")
    for out, as_zip, message in (
        (tmp_path / "a.jpg", True, "did not write"),
        (tmp_path, True, "is a folder"),
        (tmp_path, False, "did not write"),
        (tmp_path / "private_test.zip", True, "private"),
    ):
        with pytest.raises(MumuError, match=message):
            pack(quick_run.folder, demo.split("validation").folder, out, as_zip=as_zip)
