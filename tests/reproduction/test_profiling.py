"""`mumu profile`, `profile_package` and the weight files' headers."""

import ast
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import save

from mumu_ingestion import RunError, profile_package
from mumu_ingestion.session import BOOT_SCRIPT
from mumu_ingestion.weight_headers import count_stored_parameters
from mumu_scoring import MumuError
from tests.reproduction.graphs import ONNX_MODEL, ONNX_WEIGHTS
from tests.reproduction.stand_ins import MACS_224, PARAMETERS, command, levels, message, rerun, write_package


def test_profile_package_needs_no_predictions_and_leaves_the_folder_as_it_was(tmp_path, images):
    package = write_package(tmp_path / "p", images, model=ONNX_MODEL)
    (package / "predictions.json").unlink()
    before = set(package.rglob("*"))
    profile = profile_package(package, sorted(images.rglob("*.jpg"))[:3])
    assert (profile.parameters_m, profile.gflops_224) == (PARAMETERS / 1e6, MACS_224 / 1e9)
    assert 0 < profile.latency_median_s <= profile.latency_p95_s
    assert set(package.rglob("*")) == before


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("pass", "no PyTorch or ONNX model"),
        ("def predict(self, path): 1 / 0", r"(?s)img0.*ZeroDivision.*inference\.py"),
    ],
)
def test_what_cannot_be_profiled_says_why(tmp_path, images, body, words):
    with pytest.raises(RunError, match=words):
        profile_package(write_package(tmp_path / "p", images, body), [images / "images/img0.jpg"])


def test_the_command_says_what_a_reproduction_would_find(tmp_path, images, bubblewrap):
    package = write_package(tmp_path / "p", images, peak_memory_gb=0.001)
    archive = shutil.make_archive(tmp_path / "team", "zip", package)
    profile = json.loads(command("profile", archive, "--json"))
    assert (profile["parameters_m"], profile["device"]) == (None, "cpu")
    assert [reason["code"] for reason in profile["reasons"]] == ["not_measured", "memory_understated"]
    assert "memory_understated (review)" in command("profile", package, "--images", images)


def test_the_command_runs_a_strangers_code_only_in_the_sandbox(tmp_path, images, bubblewrap, monkeypatch):
    mark = tmp_path / "mark"
    after = f"os.path.exists({str(tmp_path)!r}) and open({str(mark)!r}, 'w')"
    call = "profile", write_package(tmp_path / "p", images, after=after), "--sample", 1
    command(*call)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(MumuError, match=r"(?s)install bubblewrap.*--no-sandbox"):
        command(*call)
    assert not mark.exists()
    command(*call, "--no-sandbox")
    assert mark.exists()


@pytest.mark.slow
def test_without_a_sandbox_mumus_code_measures_the_baselines_weights(tmp_path, monkeypatch, caplog):
    package = tmp_path / "package"
    shutil.unpack_archive(Path(__file__).parents[1] / "compatibility/v1/export.zip", package)
    (package / "inference.py").write_text(f"open({str(tmp_path / 'mark')!r}, 'w')")
    monkeypatch.setenv("PATH", str(tmp_path))
    with caplog.at_level("INFO", "mumu"):
        assert json.loads(command("profile", package, "--sample", 1, "--json"))["parameters_m"] > 0
    assert "MUMU's code runs the weights" in caplog.text
    assert not (tmp_path / "mark").exists()


def test_a_graph_that_was_saved_with_all_optimizations_gets_no_gflops(tmp_path, images):
    body = "def __init__(self, path): self.session = onnxruntime.InferenceSession(f'{path}/weights.pt')"
    package = write_package(tmp_path / "p", images, body, model=ONNX_MODEL)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(package / "model/weights.pt")
    onnxruntime.InferenceSession(ONNX_WEIGHTS, options)
    if b"nchwc" not in (package / "model/weights.pt").read_bytes():
        pytest.skip("ONNX Runtime has no blocked layout for this CPU")
    verdict = rerun(package, images)
    assert levels(verdict) == {"operators_uncounted": "review"}
    assert "ORT_ENABLE_ALL" in message(verdict, "operators_uncounted")
    assert (verdict.measured.gflops_224, verdict.estimated.gflops_224) == (None, None)
    assert "whole predict() call" not in (tmp_path / "p-out/report.html").read_text()
    assert not re.search(r"\d GFLOPs", command("profile", package, "--sample", 1, "--no-sandbox"))


TENSORS = save({"a": np.zeros((30, 20), np.float16), "b": np.zeros(7, np.float32)}, {"note": "x"})


@pytest.mark.parametrize(
    ("files", "parameters", "at_least"),
    [
        (
            {"model/a.safetensors": TENSORS, "lib/b.safetensors": TENSORS, "model/._a.safetensors": b""},
            1214,
            1214,
        ),
        ({"model/a.safetensors": TENSORS, "model/b.pt": bytes(2**20 + 400)}, None, 707),
        ({"model/a.safetensors": TENSORS + bytes(2**20)}, None, len(TENSORS) // 4),
        ({"model/a.safetensors": TENSORS[:40]}, None, 0),
        ({"model/a.safetensors": (2).to_bytes(8, "little") + b"[]"}, None, 0),
    ],
)
def test_stored_parameters_come_from_headers_alone(tmp_path, files, parameters, at_least):
    for name, content in files.items():
        (tmp_path / "p" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "p" / name).write_bytes(content)
    shutil.make_archive(tmp_path / "p", "zip", tmp_path / "p")
    stored = count_stored_parameters(tmp_path / "p")
    assert stored == count_stored_parameters(tmp_path / "p.zip")
    assert (stored.parameters, stored.at_least) == (parameters, at_least)
    assert stored.bytes == sum(map(len, files.values()))


def test_the_childs_code_needs_only_python_3_8_and_the_teams_runtime():
    for path in BOOT_SCRIPT.parent.glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(), feature_version=(3, 8))))
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        runtime = {"onnxruntime", "numpy"} if path.name.startswith("onnx_") else {"torch"}
        assert {name.partition(".")[0] for name in names} <= {*sys.stdlib_module_names, *runtime}
