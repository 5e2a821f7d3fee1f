"""The kit as a participant gets it: alone in a folder, with only its own requirements installed."""

import json
import os
import re
import shlex
import shutil
import sys

import jsonschema
import nbformat
import pytest
from nbclient import NotebookClient

from mumu.bundle import try_bundle
from mumu_scoring import validate_submission
from tests.organizer.helpers import read_zip, run, uv

PREDICTOR = """
import numpy as np

class UnifiedPredictor:
    def __init__(self, weight_path, config_path=None):
        pass

    def predict(self, image_path):
        box = {"label": "thing", "score": np.float32(0.5), "bbox_xyxy": np.array([1, 2, 30, 40])}
        tags = {"quality": (), "scene": [], "event": []}
        return {"tags": tags, "detections": [box], "caption": "A thing."} | CHANGE
"""
TORCH_PREDICTOR = """
import torch

class UnifiedPredictor:
    def __init__(self, weight_path, config_path=None):
        self.layer = torch.nn.Conv2d(3, 10, 16, stride=16, bias=False)

    def forward_224(self):
        self.layer(torch.zeros(1, 3, 224, 224))

    def predict(self, image_path):
        self.forward_224()
        return {"tags": {"quality": [], "scene": [], "event": []}, "detections": [], "caption": "A thing."}
"""
FIGURES = ("--parameters-m", "1", "--gflops-224", "2", "--peak-memory-gb", "3")


@pytest.fixture(scope="module")
def python(unpacked, tmp_path_factory):
    folder = tmp_path_factory.mktemp("participant")
    uv("venv", "--python", sys.executable, folder)
    uv("pip", "install", "--python", folder, "-r", unpacked / "starting_kit" / "requirements.txt")
    return folder / "bin" / "python"


@pytest.fixture
def kit(unpacked, tmp_path):
    return shutil.copytree(unpacked / "starting_kit", tmp_path / "my kit")


def pack(python, kit, *options, status=0):
    arguments = "make_submission.py", "template", "--images", "sample_images", *options
    return run(python, *arguments, cwd=kit, status=status)


@pytest.mark.slow
def test_the_readmes_commands_give_an_upload_that_the_bundle_scores(python, kit, bundle, unpacked):
    shutil.copytree(unpacked / "public_data" / "validation", kit / "path" / "to")
    shutil.copytree(kit / "template", kit / "my_model")
    commands = re.findall(r"^python (.*)", (kit / "README.md").read_text(), re.MULTILINE)
    assert len(commands) == 4
    for command in commands:
        assert "Valid: " in run(python, *shlex.split(command), cwd=kit).stdout
    for upload in ("submission.zip", "sample_submission.zip"):
        assert try_bundle(bundle, kit / upload).exit_status == 0


def test_the_sample_follows_the_schema_and_the_lists_are_the_challenges(kit, small_challenge):
    sample = json.loads(read_zip(kit / "sample_submission.zip")["predictions.json"])
    jsonschema.validate(sample, json.loads((kit / "predictions.schema.json").read_text()))
    assert [len(labels) for labels in json.loads((kit / "tags.json").read_text()).values()] == [10, 35, 18]
    base = [category["name"] for category in json.loads((kit / "base_categories.json").read_text())]
    assert base == sorted(category.name for category in small_challenge.split("train").categories)


def test_the_validator_rejects_another_phases_upload(python, kit):
    done = run(python, "validate.py", "sample_submission.zip", "--phase", "public_test", cwd=kit, status=1)
    assert "Rejected" in done.stdout
    (kit / "sample_submission.zip").rename(kit / "my-private_test.zip")
    done = run(python, "validate.py", "my-private_test.zip", "--phase", "private_test", cwd=kit, status=1)
    assert "Call it my-final_test.zip" in done.stdout
    assert "Call it final.zip" in pack(python, kit, "--out", "private.zip", status=2).stderr
    assert "final_test" in run(python, "validate.py", "x.zip", "--phase", "test", cwd=kit, status=2).stderr


def test_a_missing_install_is_named(kit):
    assert "pip install -r" in run(sys.executable, "-S", "validate.py", "x.zip", cwd=kit, status=2).stderr


def test_numpy_values_long_captions_and_litter_are_handled(python, kit):
    (kit / "template/inference.py").write_text(PREDICTOR.replace("CHANGE", '{"caption": "A thing. " * 40}'))
    for litter in (".env", "venv/pyvenv.cfg", "__pycache__/x.pyc", "predictions.json", "old.zip"):
        (kit / "template" / litter).parent.mkdir(exist_ok=True)
        (kit / "template" / litter).write_text("litter")
    assert "1 more like this. Do that in predict()" in pack(python, kit, *FIGURES).stdout
    files = read_zip(kit / "submission.zip")
    assert b"litter" not in files.values()
    assert json.loads(files["predictions.json"])["predictions"][0]["detections"][0]["bbox_xyxy"] == [
        1,
        2,
        30,
        40,
    ]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ("{}", (), "Declare the figures"),
        ("{}", (*FIGURES, "--parameters-m", "501"), "500"),
        ("{}", (*FIGURES, "--gflops-224", "0"), "gflops_224"),
        ('{"tags": {"quality": ["Blur"], "scene": [], "event": []}}', FIGURES, "blur"),
        ("1 / 0", FIGURES, "predict() failed on"),
        ("(", FIGURES, "could not be loaded"),
    ],
)
def test_a_faulty_predictor_is_explained_and_writes_nothing(python, kit, change, options, message):
    (kit / "template/inference.py").write_text(PREDICTOR.replace("CHANGE", change))
    assert message in pack(python, kit, *options, status=1).stderr.split("Error: ")[-1]
    assert not list(kit.glob("*submission*.partial")) + list(kit.glob("submission*.zip"))


def test_missing_weights_and_images_are_found_before_predicting(python, kit):
    (kit / "template/model/model.safetensors").unlink()
    assert "model/ holds no weights" in pack(python, kit, status=1).stderr
    (kit / "template/model/net.onnx").write_text("graph")
    assert re.search("net.onnx.*save_as_external_data", pack(python, kit, status=1).stderr, re.DOTALL)
    shutil.copy(kit / "image_ids/validation.txt", kit / "sample_images/image_ids.txt")
    assert "lacks 2 image(s)" in pack(python, kit, status=2).stderr


@pytest.mark.slow
def test_a_pytorch_model_is_measured(kit):
    (kit / "template/inference.py").write_text(TORCH_PREDICTOR)
    pack(sys.executable, kit)
    info = validate_submission(kit / "submission.zip").submission.model_info
    assert info.parameters_m == pytest.approx(3 * 10 * 16 * 16 / 1e6)
    assert info.gflops_224 == pytest.approx(3 * 10 * 224 * 224 / 1e9)


@pytest.mark.slow
def test_the_notebook_runs(kit, monkeypatch):
    monkeypatch.setenv("PATH", os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))  # noqa: PTH120
    notebook = nbformat.read(kit / "tutorial.ipynb", as_version=4)
    NotebookClient(
        notebook, timeout=300, startup_timeout=300, resources={"metadata": {"path": str(kit)}}
    ).execute()
    assert "[50.0, 50.0, 20.0, 20.0]" in json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert validate_submission(kit / "submission.zip").ok
