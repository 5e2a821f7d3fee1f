"""Small submissions, honest and otherwise."""

import json
import sys
import textwrap
import types

import typer
from typer.testing import CliRunner

from mumu.commands.reproduce import register
from mumu.reproduce import Options, reproduce_submission
from mumu_ingestion.child.worker import plain

# 3 x 8 x 8 x 16 + 16 in the stem, 16 x 256 + 256 in the trunk and 256 x 12 + 12 in the head.
PARAMETERS = 3_088 + 4_352 + 3_084
# At 224 pixels, the stem and the trunk see 28 x 28 positions.
MACS_224 = 784 * (3_072 + 4_096) + 3_072
HONEST_FIGURES = {"parameters_m": PARAMETERS / 1e6, "gflops_224": MACS_224 / 1e9, "peak_memory_gb": 2}

ANSWER = """
import hashlib, json, os, pathlib, random, subprocess, sys, time
from PIL import Image

HERE = pathlib.Path(__file__).parent
SCENES = ["beach", "forest", "office", "street"]
THINGS = ["dog", "cat", "car", "boat"]

def answer(values):
    pick = lambda part: max(range(4), key=list(part).__getitem__)
    x, y = 40 * abs(values[8]) % 40, 30 * abs(values[9]) % 30
    thing, scene = THINGS[pick(values[:4])], SCENES[pick(values[4:8])]
    return {
        "tags": {"quality": [], "scene": [scene], "event": []},
        "detections": [{"label": thing, "score": abs(values[10]) % 1, "bbox_xyxy": [x, y, x + 50, y + 30]}],
        "caption": f"A {thing} in the {scene}.",
    }
"""

TORCH_MODEL = f"""{ANSWER}
import numpy, torch
from torch import nn

def network(seed=0):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 16, 8, 8), nn.Conv2d(16, 256, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(256, 12)).eval()

def pixels(path):
    small = Image.open(path).convert("RGB").resize((64, 64))
    return (torch.from_numpy(numpy.array(small)).permute(2, 0, 1)[None] / 255 - 0.5) * 8

class Base:
    def __init__(self, weight_path, config_path=None):
        self.net = network()

    @torch.inference_mode()
    def predict(self, image_path):
        return answer(self.net(pixels(image_path))[0].tolist())

    def forward_224(self):
        self.net(torch.zeros(1, 3, 224, 224))
"""

# It starts in a tenth of the time, and its verdict can be `review` at best.
PLAIN_MODEL = f"""{ANSWER}
class Base:
    def __init__(self, weight_path, config_path=None):
        pass

    def predict(self, image_path):
        levels = Image.open(image_path).convert("RGB").resize((2, 2)).tobytes()
        return answer([level / 256 for level in levels])
"""


def write_package(
    folder, images, body="pass", *, model=PLAIN_MODEL, after="", edit=None, files=None, **figures
):
    """`body` is that of UnifiedPredictor(Base). predictions.json comes from Base, and `edit` changes it."""
    predictions = predictions_of(model, images)
    for prediction in predictions if edit else ():
        edit(prediction)
    info = HONEST_FIGURES | figures
    own_class = "class UnifiedPredictor(Base):\n" + textwrap.indent(textwrap.dedent(body), "    ")
    contents = {
        "predictions.json": json.dumps(
            {"schema_version": "1.0", "model_info": info, "predictions": predictions}
        ),
        "inference.py": f"{model}\n{own_class}\n{textwrap.dedent(after)}\n",
        "requirements.txt": "",
        "README.md": "A stand-in.",
        "model/config.yaml": "name: stand-in\n",
        "model/weights.pt": "These weights come from a seed.",
        **(files or {}),
    }
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def module_of(source, path=__file__):
    module = types.ModuleType("stand_in")
    module.__file__ = str(path)
    exec(source, vars(module))
    return module


def predictions_of(model, images):
    predictor = module_of(model).Base("")
    paths = sorted(images.rglob("*.jpg"))
    answers = [{"image_id": path.stem, **predictor.predict(path)} for path in paths]
    return json.loads(json.dumps(answers, default=plain))


def forge(prediction):
    """Give an image the labels that the `reference` fixture has for it."""
    prediction["tags"]["scene"] = ["park"]
    prediction["detections"] = [{"label": "zebra", "score": 0.9, "bbox_xyxy": [1, 1, 20, 20]}]
    prediction["caption"] = f"Secret words about picture {prediction['image_id']}."


def rerun(package, images, **options):
    options = {"python": sys.executable, "seed": 1, "probes": 4, "sandbox": False} | options
    return reproduce_submission(package, images, package.with_name(f"{package.name}-out"), Options(**options))


def command(*arguments):
    """What `mumu profile` or `mumu reproduce` prints, from this process."""
    app = typer.Typer()
    register(app)
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def levels(verdict):
    return {reason.code: reason.level for reason in verdict.reasons}


def message(verdict, code):
    return next(reason.message for reason in verdict.reasons if reason.code == code)
