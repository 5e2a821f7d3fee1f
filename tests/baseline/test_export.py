"""Exports of small models of each family, against the checkpoints that they come from."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from mumu.reproduce import Options, reproduce_submission
from mumu_baseline import export_onnx, load, pack
from mumu_baseline.checkpoint import open_checkpoint
from mumu_baseline.export.tracing import Graph, trace
from mumu_baseline.loading import load_torch_model
from mumu_baseline.runs import Provenance
from mumu_baseline.runtime.postprocessing import FALLBACK_CAPTION
from mumu_baseline.runtime.predictor import Predictor
from mumu_ingestion import profile_package
from mumu_scoring import validate_submission
from mumu_scoring.common.errors import MumuError
from tests.baseline.fixtures import built_once
from tests.baseline.helpers import save_tiny_chat, tiny_chat, train_tiny_mobile

pytestmark = pytest.mark.slow

SAMPLES = Path(__file__).parents[1] / "compatibility" / "v1"
PREDICT_AND_LIST_IMPORTS = """
import json, sys
before = set(sys.modules)
from inference import UnifiedPredictor
predictor = UnifiedPredictor("model")
results = [predictor.predict(path) for path in sys.argv[1:]]
print(json.dumps([sorted({name.partition(".")[0] for name in set(sys.modules) - before}), results]))
"""


@pytest.fixture(scope="module")
def photos(demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    split = demo.split("validation")
    return [folder / shutil.copy(split.image_path(record), folder) for record in list(split.records())[:3]]


def shared_export(factory, run, *, int8):
    name = "export-int8" if int8 else "export"
    return built_once(factory, name, lambda out: export_onnx(run.folder, out / "onnx", int8=int8))


@pytest.fixture(scope="module")
def exported(mobile_run, tmp_path_factory):
    return shared_export(tmp_path_factory, mobile_run, int8=False)


def test_the_export_agrees_with_its_run_and_says_so(exported):
    assert exported.agreement.whole >= 9
    assert f"on {exported.agreement.whole} of 10 images" in exported.report()
    assert list(exported.usability) == ["image_128.onnx", "image_224.onnx", "writer.onnx"]
    for verdicts in exported.usability.values():
        assert "NNAPI" in verdicts and set(verdicts.values()) <= {"YES", "MAYBE", "NO"}
    for path in exported.path.rglob("*.*"):
        assert str(exported.path.parents[1]).encode() not in path.read_bytes(), path


def test_inference_py_needs_neither_torch_nor_mumu_and_takes_odd_images(exported, photos, tmp_path):
    Image.new("L", (3000, 1), 90).save(tmp_path / "line.png")
    paths = [*photos, tmp_path / "line.png"]
    command = [sys.executable, "-B", "-c", PREDICT_AND_LIST_IMPORTS, *paths]
    done = subprocess.run(command, cwd=exported.path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    imported, results = json.loads(done.stdout)
    assert [name for name in imported if re.match("onnx|torch|transformers|mumu", name)] == ["onnxruntime"]
    assert results == load(exported.path).predictor.predict_batch(paths)
    required = " ".join(re.findall(r"(.+)==", (exported.path / "requirements.txt").read_text()))
    assert required == "lemminflect msgspec numpy onnxruntime pillow pillow-heif pyyaml regex tokenizers"


def test_int8_stays_close_and_both_forms_measure_as_the_run(mobile_run, exported, photos, tmp_path_factory):
    small = shared_export(tmp_path_factory, mobile_run, int8=True)
    encoder_bytes = (mobile_run.folder / "model/vision/model.safetensors").stat().st_size
    assert exported.model_bytes - small.model_bytes > encoder_bytes / 2
    assert small.agreement.similarity > 0.7
    model = load_torch_model(open_checkpoint(mobile_run.folder)).requires_grad_(False)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        logits = Predictor(model).forward_224().numpy()
    assert np.linalg.norm(logits - load(small.path).predictor.forward_224()) < 0.05 * np.linalg.norm(logits)
    parameters = sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))
    for package in (exported, small):
        profile = profile_package(package.path, photos[:1])
        assert profile.parameters_m == pytest.approx(parameters / 1e6, rel=0.02)
        assert profile.gflops_224 == pytest.approx(counter.get_total_flops() / 2e9, rel=0.02)


def test_a_packed_export_is_valid_and_passes_a_reproduction_without_torch(
    exported, photos, tmp_path, bubblewrap
):
    packed = pack(exported.path, photos[0].parent, tmp_path / "submission.zip")
    assert validate_submission(packed.path, image_ids=[path.stem for path in photos]).ok
    verdict = reproduce_submission(packed.path, photos[0].parent, tmp_path / "verdict", Options(probes=2))
    assert (verdict.verdict, verdict.reasons) == ("pass", [])
    with pytest.raises(MumuError, match="options are fixed"):
        pack(exported.path, photos[0].parent, tmp_path / "other.zip", changes={"flip": True})


def test_florence_writes_the_same_boxes_and_beams_from_its_cache(quick_run, packed, photos, tmp_path):
    changes = {"boxes": "fused", "beams": 2, "flip": True, "categories": [{"name": "Yellow_Circle"}]}
    full = export_onnx(quick_run.folder, tmp_path / "onnx", images=photos[0].parent, changes=changes)
    assert full.agreement.whole == len(photos)
    # From a submission, and over an export of the last release.
    zipfile.ZipFile(SAMPLES / "export.zip").extractall(tmp_path / "int8")
    changes = {"boxes": "generated"}
    small = export_onnx(packed.path, tmp_path / "int8", int8=True, images=photos[0].parent, changes=changes)
    assert not (small.path / "export.json").exists()
    assert small.model_bytes < 0.35 * full.model_bytes
    assert small.agreement.similarity > 0.7
    assert load(small.path).predict(photos[0]).detections


@pytest.mark.parametrize("kind", ["idefics3", "llava"])
def test_a_chat_models_checkpoint_exports(kind, photos, tmp_path):
    model = tiny_chat(save_tiny_chat(tmp_path / "base", kind), "heads.box=null")
    # LLaVA's encoder is made for 64 pixels, and GFLOPs are counted on 224 or more.
    assert Predictor(model.eval()).forward_224().isfinite().all()
    model.save(tmp_path / "model")
    Provenance(rules={}).save(tmp_path / "model")
    exported = export_onnx(tmp_path / "model", tmp_path / "onnx", images=photos[0].parent)
    assert exported.agreement.whole == len(photos)
    assert load(exported.path).predict(photos[0]).detections == []


def test_a_convolutional_encoder_without_captions_exports(demo, photos, tmp_path):
    run = train_tiny_mobile(demo, tmp_path, "resnet", "train.steps=2", "train.tasks.caption=0")
    exported = export_onnx(run.folder, tmp_path / "onnx", images=photos[0].parent)
    # Nearly random weights leave boxes with equal scores.
    assert (exported.agreement.tags, exported.agreement.captions) == (3, 3)
    assert exported.agreement.similarity > 0.95
    assert load(exported.path).predict(photos[0]).caption == FALLBACK_CAPTION


@pytest.mark.parametrize(("kind", "size"), [("registers", 24), ("registers", 88), ("siglip", 32)])
def test_antialiased_position_embeddings_export_with_the_same_features(kind, size):
    torch.manual_seed(0)
    if kind == "registers":
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
        config = transformers.Dinov2WithRegistersConfig(image_size=56, **sizes)
        model = transformers.Dinov2WithRegistersModel(config)
        encode, positions = lambda pixels: model(pixels)[0], model.embeddings.position_embeddings
    else:
        sizes = {"embed_dim": 16, "depth": 1, "num_heads": 2, "dynamic_img_size": True}
        model = timm.create_model("vit_base_patch16_siglip_224", **sizes)
        encode, positions = model.forward_features, model.pos_embed
    model.requires_grad_(False).eval()
    positions.normal_()
    pixels = torch.randn(1, 3, size, size)
    graph = trace(model, Graph(lambda pixels: {"tokens": encode(pixels)}, {"pixels": pixels}), {})
    (tokens,) = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"pixels": pixels.numpy()})
    np.testing.assert_allclose(tokens, encode(pixels), atol=1e-4)


@pytest.mark.parametrize("operation", [torch.linalg.matrix_exp, lambda values: values.view(7)])
def test_a_failure_to_export_is_one_short_line(operation, capfd):
    graph = Graph(lambda values: {"result": operation(values)}, {"values": torch.eye(2)})
    with pytest.raises(MumuError, match=r"^torch \S+ cannot export this model: .{10,400}$"):
        trace(torch.nn.Identity(), graph, {})
    assert capfd.readouterr() == ("", "")


def test_mistakes_are_named_and_nothing_is_written(mobile_run, quick_run, exported, packed, tmp_path):
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad" / "a.jpg").write_text("no image")
    for model, options, message in (
        (mobile_run.folder, {"changes": {"precision": "bfloat16"}}, "Leave out predict.precision"),
        (mobile_run.folder, {"images": tmp_path / "bad"}, r"Cannot read the image .*a\.jpg"),
        (mobile_run.folder, {"web": True, "changes": {"flip": True}}, "Add --set predict.flip=false"),
        (quick_run.folder, {"web": True}, "Export it without --web"),
        (packed.path, {}, "Name some with --images"),
        (exported.path, {}, "is an ONNX export already"),
    ):
        with pytest.raises(MumuError, match=message):
            export_onnx(model, tmp_path / "out", **options)
        assert [path.name for path in tmp_path.iterdir()] == ["bad"]
