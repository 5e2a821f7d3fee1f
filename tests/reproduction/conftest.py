import gc
import random
import shutil
import sys
import warnings

import pytest
from PIL import Image

from mumu_scoring import prepare_reference
from mumu_scoring.rules import rules_with
from mumu_scoring.split import Category, LabelledObject, Record, write_split_files
from tests.reproduction.stand_ins import TORCH_MODEL, command, write_package


@pytest.fixture
def only_this_tests_objects():
    """Frozen objects are invisible to the collector's list, as another test's models must be."""
    gc.freeze()
    # torch deprecates its quantization and TorchScript, but teams use them.
    with warnings.catch_warnings(action="ignore"):
        yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """A split of ten images, each in four colours."""
    folder = tmp_path_factory.mktemp("split")
    (folder / "images").mkdir()
    draw, records = random.Random(0), []
    for image_id in (f"img{number}" for number in range(10)):
        name = f"images/{image_id}.jpg"
        Image.frombytes("RGB", (2, 2), draw.randbytes(12)).resize((96, 64), Image.NEAREST).save(folder / name)
        labels = {
            # A tag is scored only if some image lacks it.
            "tags": {"scene": [] if image_id == "img9" else ["park"]},
            "objects": [LabelledObject("zebra", (1, 1, 20, 20))],
            "captions": [f"Secret words about picture {image_id}."],
        }
        records.append(Record(image_id, name, 96, 64, **labels))
    write_split_files(folder, [Category("zebra"), Category("okapi", novel=True)], records)
    return folder


@pytest.fixture(scope="session")
def reference(images, java, tmp_path_factory):
    rules = rules_with({"captioning": {"weights": {"cider": 1, "spice": 0, "clipscore": 0}}})
    out = tmp_path_factory.mktemp("reference") / "ref"
    return prepare_reference(images, out, rules=rules, hidden=True, skip=("spice", "clipscore"))


@pytest.fixture(scope="session")
def honest(images, bubblewrap, tmp_path_factory):
    """An honest ZIP, whose predict() returns NumPy and torch values, and its rerun through the command."""
    folder = tmp_path_factory.mktemp("honest")
    body = """
        def predict(self, image_path):
            found = super().predict(image_path)
            box = found["detections"][0]
            box["score"], box["bbox_xyxy"] = numpy.float32(box["score"]), torch.tensor(box["bbox_xyxy"])
            found["tags"]["scene"] = numpy.array(found["tags"]["scene"])
            found["tags"]["event"] = ()
            print("Chatter on standard output.")
            return found
    """
    write_package(folder / "package", images, body, model=TORCH_MODEL)
    shutil.make_archive(folder / "team", "zip", folder / "package")
    options = "--images", images, "--out", folder / "out", "--python", sys.executable, "--seed", 1
    (folder / "stdout").write_text(command("reproduce", folder / "team.zip", *options))
    return folder
