"""Weights that work beside the measured model, in each disguise, and honest packages that look alike."""

import base64
import gc
import json
import zlib
from dataclasses import asdict

import msgspec
import numpy as np
import onnx
import pytest
from safetensors.numpy import save

from mumu_ingestion.child.inspection import Inspector
from mumu_ingestion.profiling import Usage, summarize
from mumu_ingestion.weight_headers import count_stored_parameters
from mumu_scoring import ModelInfo, load_rules
from mumu_scoring.reproduction.costs import cost_reasons, measured_figures
from mumu_scoring.reproduction.record import Measurements
from tests.reproduction.graphs import ONNX_MODEL, ONNX_WEIGHTS, build, network, values
from tests.reproduction.stand_ins import (
    HONEST_FIGURES,
    MACS_224,
    PARAMETERS,
    TORCH_MODEL,
    levels,
    message,
    module_of,
    rerun,
    write_package,
)

pytestmark = pytest.mark.usefixtures("only_this_tests_objects")

RULES = load_rules()
FILES, MEMORY = {"weights_unaccounted": "review"}, {"memory_unexplained": "review"}


@pytest.fixture(scope="module")
def table():
    """6 MB, which is just over what the stand-in may have beside its model."""
    return values(1_500_000).tobytes()


def measure(package, images, resident_bytes=2**28):
    """As a rerun does, but in this process."""
    gc.collect()
    gc.freeze()
    source = package / "inference.py"
    predictor = module_of(source.read_text(), source).UnifiedPredictor(str(package / "model"))
    model = Inspector(predictor, str(package)).measure([str(images / "images/img0.jpg")])
    measured = summarize(Usage(resident_bytes), [0.1], model)
    return msgspec.convert(measured | {"stored": asdict(count_stored_parameters(package))}, Measurements)


def reasons(measurements, **figures):
    declared = ModelInfo(**HONEST_FIGURES | figures)
    return {reason.code: reason.level for reason in cost_reasons(measurements, declared, RULES)}


def test_a_table_in_numpy_beside_a_small_layer_goes_to_the_jury(tmp_path, images, table):
    layer = build("y = MatMul(x, w)", {"x": values(1, 48)}, w=(48, 12)).SerializeToString()
    model = f"""{ONNX_MODEL}
class Base:
    def __init__(self, weight_path):
        self.session = onnxruntime.InferenceSession({layer!r})
        self.table = numpy.fromfile({str(tmp_path / "p/assets/table.dat")!r}, "f4").reshape(-1, 48)

    def predict(self, path):
        pixels = numpy.array(Image.open(path).convert("L").resize((250, 125)), "f4").reshape(1, -1) / 9999
        return answer(self.session.run(None, {{"x": pixels @ self.table}})[0][0].tolist())

    def forward_224(self):
        self.session.run(None, {{"x": numpy.zeros((1, 48), "f4")}})
"""
    (tmp_path / "p/assets").mkdir(parents=True)
    (tmp_path / "p/assets/table.dat").write_bytes(table)
    verdict = rerun(write_package(tmp_path / "p", images, model=model), images)
    assert levels(verdict) == {"no_image_encoder": "review", "not_from_model": "review", **FILES, **MEMORY}
    assert "assets/table.dat" in message(verdict, "weights_unaccounted")
    assert (verdict.measured.parameters_m, verdict.measured.gflops_224) == (None, None)
    assert verdict.estimated.parameters_m == pytest.approx(1.5, rel=0.05)


def in_a_graph(change):
    model = network()
    change(model)
    return {"model/weights.pt": model.SerializeToString()}


def pieces(table):
    return {f"assets/{start}.txt": table[start : start + 50_000] for start in range(0, len(table), 50_000)}


HIDING_PLACES = {
    "picture": lambda table: {"docs/figure.png": table},
    "hidden": lambda table: {".cache/x": zlib.compress(table, 1)},
    "pieces": pieces,
    "source": lambda table: {"constants.py": b"X = '" + base64.b64encode(table) + b"'"},
    "tokenizer": lambda table: {"model/tokenizer.json": json.dumps(table.hex())},
    "safetensors": lambda table: {"notes": save({"a": np.frombuffer(table[:40_000], "u1")})},
    "header": lambda table: {"model/a.safetensors": save({"a": values(2)}, {"note": table.hex()})},
    "unused initializer": lambda table: in_a_graph(
        lambda model: model.graph.initializer.append(onnx.numpy_helper.from_array(np.frombuffer(table), "t"))
    ),
    "doc string": lambda table: in_a_graph(lambda model: setattr(model, "doc_string", "\0" * len(table))),
}
FROM_ITS_FILE = "def __init__(self, path): self.session = onnxruntime.InferenceSession(f'{path}/weights.pt')"


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_files_of_any_name_are_accounted_for(tmp_path, images, table, place):
    files = {"model/weights.pt": ONNX_WEIGHTS, **HIDING_PLACES[place](table)}
    measurements = measure(
        write_package(tmp_path, images, FROM_ITS_FILE, model=ONNX_MODEL, files=files), images
    )
    assert reasons(measurements) == FILES
    assert measured_figures(measurements, RULES).parameters_m is None


def holding(statement, call="pass"):
    return f"""
        def __init__(self, path):
            import array, ctypes, io, mmap
            super().__init__(path)
            table = numpy.random.default_rng(0).random(1_500_000, "f4")
            {statement}

        def predict(self, path):
            {call}
            return super().predict(path)
    """


@pytest.mark.parametrize(
    "statement",
    [
        "self.view = table[:1]",
        "self.parts = {'a': ({'b': tuple(part.copy() for part in table.reshape(1000, -1))},)}",
        "self.use = lambda: table",
        "self.boxed = numpy.array([table, None], object)",
        "self.raw = table.tobytes()",
        "self.file = io.BytesIO(table.tobytes())",
        "self.text = table.tobytes().hex()",
        "self.rows = [[0.5] * 1500 for _ in range(1000)]",
        "self.values = array.array('f', table.tobytes())",
        "self.native = (ctypes.c_float * len(table))()",
        "self.mapped = mmap.mmap(-1, table.nbytes)",
        "self.tensor = torch.tensor(table)",
        "self.net.register_buffer('mask', torch.tensor(table), persistent=False)",
    ],
)
def test_values_in_memory_are_accounted_for(tmp_path, images, statement):
    package = write_package(tmp_path, images, holding(statement), model=TORCH_MODEL)
    assert reasons(measure(package, images)) == MEMORY


def test_what_each_call_makes_or_opens_is_accounted_for(tmp_path, images, table):
    (tmp_path / "from_a_wheel").write_bytes(table)
    for call, expected in [
        ("numpy.ones(6_000_000, 'f4')", MEMORY),
        (f"numpy.memmap({str(tmp_path / 'from_a_wheel')!r}, mode='r')", FILES),
    ]:
        package = write_package(tmp_path / "p", images, holding("pass", call), model=ONNX_MODEL)
        assert reasons(measure(package, images)) == expected


def test_memory_that_python_does_not_see_is_accounted_for(tmp_path, images):
    package = write_package(tmp_path, images, model=ONNX_MODEL)
    assert reasons(measure(package, images, 3 * 2**30), peak_memory_gb=3) == MEMORY


def test_tying_a_matrix_many_times_excuses_no_file(tmp_path, images, table):
    body = holding(
        "self.net[0].ties = nn.ModuleList(nn.ParameterList([self.net[1].weight]) for _ in range(400))"
    )
    package = write_package(tmp_path, images, body, model=TORCH_MODEL, files={"table.dat": table})
    assert reasons(measure(package, images)) == FILES


def test_declared_parameters_that_work_in_numpy_leave_gflops_unknown(tmp_path, images):
    body = holding("self.net[0].table = nn.Parameter(torch.tensor(table))", "self.net[0].table.data.numpy()")
    measurements = measure(write_package(tmp_path, images, body, model=TORCH_MODEL), images)
    assert reasons(measurements, parameters_m=1.6) == {"operators_uncounted": "review"}


LARGE_HEAD = """
    def __init__(self, path):
        super().__init__(path)
        self.net.extend([nn.Linear(12, 120_000), nn.Linear(120_000, 12)])
        self.checkpoint = {name: tensor.clone() for name, tensor in self.net.state_dict().items()}
"""
FROM_TORCHVISION = """
    def predict(self, path):
        from torchvision.io import decode_image
        return answer(self.net(decode_image(path)[None] / 255)[0].tolist())
"""


@pytest.mark.parametrize(
    "body",
    [
        holding("self.net.register_buffer('mask', torch.ones(4, 1024, 1024).tril())"),
        holding("self.anchors = table[:200_000].copy()", "numpy.ones((640, 480, 3))"),
        LARGE_HEAD,
        FROM_TORCHVISION,
    ],
    ids=["mask", "anchors", "kept checkpoint", "torchvision"],
)
def test_what_honest_packages_hold_is_no_question(tmp_path, images, table, body):
    if body is FROM_TORCHVISION:
        pytest.importorskip("torchvision")
    merges = "".join(f'      [\n        "dog",\n        "{number}"\n      ],\n' for number in range(100_000))
    files = {"model/tokenizer.json": merges, "figure.png": table[: 2**20]}
    package = write_package(tmp_path, images, body, model=TORCH_MODEL, files=files)
    assert reasons(measure(package, images), parameters_m=4, gflops_224=1) == {}


def test_graphs_that_share_one_file_explain_it_once(tmp_path, images, table):
    graph = build("y = MatMul(x, w)", {"x": values(1, 1000)}, w=(1000, 1500))
    body = """
        def __init__(self, path):
            super().__init__(path)
            self.other = onnxruntime.InferenceSession(f"{path}/a.onnx")

        def forward_224(self):
            super().forward_224()
            for session in self.other, onnxruntime.InferenceSession(HERE / "model/b.onnx"):
                session.run(None, {"x": numpy.zeros((1, 1000), "f4")})
    """
    package = write_package(tmp_path, images, body, model=ONNX_MODEL)
    onnx.save(graph, package / "model/a.onnx", save_as_external_data=True, location="values")
    (package / "model/b.onnx").write_bytes((package / "model/a.onnx").read_bytes())
    assert reasons(measure(package, images), parameters_m=1.6, gflops_224=1) == {}
    (package / "table.dat").write_bytes(table)
    assert reasons(measure(package, images), parameters_m=1.6, gflops_224=1) == FILES


def test_a_forward_224_that_skips_most_of_the_model_fails(tmp_path, images):
    body = "def forward_224(self): self.net[0](torch.zeros(1, 3, 224, 224))"
    measurements = measure(write_package(tmp_path, images, body, model=TORCH_MODEL), images)
    [reason] = cost_reasons(measurements, ModelInfo(1, 784 * 3_072 / 1e9, 2), RULES)
    assert (reason.code, reason.level) == ("forward_224_incomplete", "fail")
    assert "29% of the parameters" in reason.message
    assert measured_figures(measurements, RULES).gflops_224 is None


def test_three_independent_models_go_to_the_jury(tmp_path, images):
    body = """
        def __init__(self, weight_path):
            self.nets = {"tags": network(1), "detections": network(2), "caption": network(3)}

        def predict(self, path):
            return {task: answer(net(pixels(path))[0].tolist())[task] for task, net in self.nets.items()}

        def forward_224(self):
            return [net(torch.zeros(1, 3, 224, 224)) for net in self.nets.values()]
    """
    measurements = measure(write_package(tmp_path, images, body, model=TORCH_MODEL), images)
    figures = {"parameters_m": 3 * PARAMETERS / 1e6, "gflops_224": 3 * MACS_224 / 1e9}
    assert reasons(measurements, **figures) == {"independent_models": "review"}
    encoders = {encoder.first_layer: encoder.parameters for encoder in measurements.model.encoders}
    assert encoders == {f"nets.{task}.0.weight": PARAMETERS for task in ("tags", "detections", "caption")}
