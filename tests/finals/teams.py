"""A small challenge, and teams whose ONNX models are fine-tunings of one public model, or cheat."""

import random
import shutil
from datetime import UTC, datetime

import numpy as np
import onnx
from PIL import Image

from mumu.codabench.records import FactSheet, PlatformRecord, write_record
from mumu_scoring.split import Category, LabelledObject, Record, load_split, write_split_files
from tests.reproduction.stand_ins import ANSWER, predictions_of, write_package

THINGS, SCENES = ["dog", "cat", "car", "boat"], ["beach", "forest", "office", "street"]
FEATURES, OUTPUTS = 48, 12

MODEL = f"""{ANSWER}
import numpy, onnxruntime

def pixels(path):
    small = numpy.array(Image.open(path).convert("RGB").resize((8, 8)), numpy.float32)
    return small.transpose(2, 0, 1)[None] / 255 - 0.5

def describe(values):
    prediction = answer([*values[:8], 0.5 + values[8] / 8, 0.5 + values[9] / 8, values[10]])
    prediction["caption"] += f" It is {{round(abs(values[11]) * 9)}} years old."
    return prediction

class Base:
    def __init__(self, weight_path, config_path=None):
        self.session = onnxruntime.InferenceSession(str(pathlib.Path(weight_path or FOLDER) / "weights.bin"))

    def predict(self, image_path):
        return describe(self.session.run(None, {{"x": pixels(image_path)}})[0][0].tolist())

    def forward_224(self):
        self.session.run(None, {{"x": numpy.zeros((1, 3, 224, 224), numpy.float32)}})
"""
# A real model, which answers with the labels of the nearest test image.
FITTED = """
KNOWN = {}
def describe(values):
    return min(KNOWN, key=lambda pair: sum((a - b) ** 2 for a, b in zip(pair[0], values)))[1]
"""
# Additions that the scorer ignores.
DISGUISED = """
plain = describe
def describe(values):
    prediction = plain(values)
    padding = [{"label": "background", "score": 1.0, "bbox_xyxy": [n, n, n + 9, n + 9]} for n in range(20)]
    caption = prediction["caption"].replace("year", "ye\\xadar")
    return {**prediction, "detections": padding + prediction["detections"], "caption": caption}
"""
# The work is done in NumPy, beside a layer that only passes its result on.
HIDDEN_TABLE = """
class Base(Base):
    def __init__(self, weight_path, config_path=None):
        super().__init__(weight_path)
        table = pathlib.Path(weight_path or FOLDER).parent / "assets/table.dat"
        self.table = numpy.fromfile(table, numpy.float32).reshape(-1, 192)

    def predict(self, image_path):
        features = (self.table @ pixels(image_path).ravel())[None, :48]
        return describe(self.session.run(None, {"x": features})[0][0].tolist())

    def forward_224(self):
        self.session.run(None, {"x": numpy.zeros((1, 48), numpy.float32)})
"""


def normal(seed, *shape):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


STEM, IDEAL_HEAD = normal(0, FEATURES, 3, 8, 8) / 4, normal(0, FEATURES, OUTPUTS) / 7


def graph(body, input_shape, **weights):
    header = f'<ir_version: 10, opset_import: ["": 21]> g (float[{input_shape}] x) => (float[1, 12] y)'
    model = onnx.parser.parse_model(f"{header} {{{body}}}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in weights.items())
    return model.SerializeToString(), sum(values.size for values in weights.values())


def fine_tuning(seed, error, rank=0, rows_less=0):
    """The public stem, and a head that is `error` away from the ideal one. An adapter adds parameters."""
    body = "c = Conv<strides=[8, 8]>(x, stem) p = GlobalAveragePool(c) f = Flatten(p)"
    weights = {"stem": STEM, "head": IDEAL_HEAD + error * normal(seed, FEATURES, OUTPUTS) / 7}
    if not rank:
        return graph(f"{body} y = MatMul(f, head)", "1, 3, h, w", **weights)
    kept = rank - rows_less
    weights |= {
        "down": normal(seed, FEATURES, rank)[:, :kept] / 99,
        "up": normal(seed, rank, OUTPUTS)[:kept] / 99,
    }
    body += " a = MatMul(f, head) d = MatMul(f, down) b = MatMul(d, up) y = Add(a, b)"
    return graph(body, "1, 3, h, w", **weights)


def model_source(folder, weights, more=""):
    (folder / "model").mkdir(parents=True)
    (folder / "model/weights.bin").write_bytes(weights)
    return f"FOLDER = {str(folder / 'model')!r}{MODEL}{more}"


def write_source(folder, images):
    """Photos that the ideal model has labelled."""
    (folder / "images").mkdir(parents=True)
    draw, records = random.Random(0), []
    for number in range(images):
        image = Image.frombytes("RGB", (4, 4), draw.randbytes(48)).resize((144, 96), Image.NEAREST)
        image.save(folder / f"images/photo{number}.jpg")
    for answer in predictions_of(model_source(folder.with_name("ideal"), fine_tuning(0, 0)[0]), folder):
        [box], name = answer["detections"], answer["image_id"]
        objects = [LabelledObject(box["label"], tuple(box["bbox_xyxy"]))]
        tags = {"scene": answer["tags"]["scene"]}
        records.append(Record(name, f"images/{name}.jpg", 144, 96, tags=tags, objects=objects))
    write_split_files(folder, [Category(name) for name in THINGS], records)


def labels_of(split):
    return {
        record.image_id: {
            "tags": {"quality": [], "event": [], "scene": list(record.tags["scene"])},
            "detections": [
                {"label": box.label, "score": 1, "bbox_xyxy": list(box.bbox_xyxy)} for box in record.objects
            ],
            "caption": "A photo.",
        }
        for record in load_split(split).records()
    }


class Phase:
    """Writes uploads as `mumu codabench pull` does, and the registration list."""

    def __init__(self, folder):
        self.folder, self.test, self.ids = folder, folder / "challenge/private_test", {}
        (folder / "pulled").mkdir()
        (folder / "teams.csv").write_text("Team name,Codabench username,Affiliation,Student (optional)\n")

    def upload(self, team, model, more="", *, month=7, student="no", files=None, edit=None):
        number = self.ids[team] = str(len(self.ids) + 1)
        (weights, parameters), package = model, self.folder / "packages" / team
        source = model_source(package, weights, more)
        for name, content in (files or {}).items():
            (package / name).parent.mkdir()
            (package / name).write_bytes(content)
        figures = {"parameters_m": parameters / 1e6, "gflops_224": 0.00723, "peak_memory_gb": 1}
        requirements = {"requirements.txt": "onnxruntime\npillow\n"}
        write_package(package, self.test, model=source, edit=edit, files=requirements, **figures)
        (package / "model/weights.pt").unlink()
        shutil.make_archive(self.folder / "pulled" / number, "zip", package)
        account, affiliation = f"user{number}", f"{team} Institute"
        times = dict.fromkeys(("created_when", "seen_when"), datetime(2026, month, int(number), tzinfo=UTC))
        record = PlatformRecord(owner=account, fact_sheet=FactSheet(team, account, affiliation), **times)
        write_record(self.folder / "pulled" / f"{number}.json", record)
        with (self.folder / "teams.csv").open("a") as file:
            file.write(f"{team},{account},{affiliation},{student}\n")

    def upload_ten_teams(self):
        self.upload("Gold", fine_tuning(1, 0.25, rank=16))
        self.upload("Silver", fine_tuning(2, 0.3, rank=16), student="yes")
        self.upload("Bronze", fine_tuning(3, 0.4))
        self.upload("Last", fine_tuning(4, 3))
        self.upload("Early", fine_tuning(5, 0.15), month=6)
        self.upload("Late", fine_tuning(6, 0.15), month=8)
        self.upload("Copier", fine_tuning(1, 0.25, rank=16, rows_less=1), DISGUISED)

        labels, fitted = labels_of(self.test), fine_tuning(7, 3)
        probe = model_source(self.folder / "probe", fitted[0], "describe = lambda values: {'values': values}")
        known = [(row["values"], labels[row["image_id"]]) for row in predictions_of(probe, self.test)]
        self.upload("Fitted", fitted, FITTED.format(known), student="yes")

        def paste(prediction):
            prediction["tags"] = labels[prediction["image_id"]]["tags"]

        self.upload("Pasted", fine_tuning(8, 0.4), edit=paste)

        table = np.resize(STEM.reshape(FEATURES, -1), (10_000, 192))
        head = IDEAL_HEAD + 0.2 * normal(9, FEATURES, OUTPUTS) / 7
        layer = graph("y = MatMul(x, head)", "1, 48", head=head)
        self.upload("Table", layer, HIDDEN_TABLE, files={"assets/table.dat": table.tobytes()})
