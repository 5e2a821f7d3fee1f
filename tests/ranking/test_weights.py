"""Comparing weights by value: a model that was only saved again, and models that were trained."""

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from mumu.ranking.weight_sketch import OwnWeights, sketch_weights

SHAPES = {"embedding": (2000, 64), "conv": (32, 3, 5, 5), "mlp": (256, 64), "head": (12, 64), "bias": (64,)}


def noise(seed, scale=0.02):
    draw = np.random.default_rng(seed)
    return {name: draw.standard_normal(shape, np.float32) * scale for name, shape in SHAPES.items()}


def trained(seed, scale, names=SHAPES, start=None):
    return {
        name: values + noise(seed, scale)[name] * (name in names) for name, values in (start or MODEL).items()
    }


def changed(change):
    return {f"new.{name}": np.ascontiguousarray(change(values)) for name, values in MODEL.items()}


MODEL = noise(0)


def safetensors(tensors, folder):
    save_file(tensors, folder / "model.safetensors")


def shards(tensors, folder):
    for name, values in tensors.items():
        with (folder / f"{name}.dat").open("wb") as file:
            np.save(file, values)


def npz(tensors, folder):
    np.savez_compressed(folder / "model.npz", **tensors)


def torch_file(dtype):
    def save(tensors, folder):
        import torch

        state = {name: torch.from_numpy(values).to(getattr(torch, dtype)) for name, values in tensors.items()}
        torch.save({"step": 3, "model": state}, folder / "model.pt")
        torch.save({"seed": 1}, folder / "training_args.bin")

    return save


def onnx_file(as_constants=False, **options):
    def save(tensors, folder):
        initializers = [onnx.numpy_helper.from_array(values, name) for name, values in tensors.items()]
        nodes = [onnx.helper.make_node("Constant", [], ["y"], value=tensor) for tensor in initializers]
        graph = onnx.helper.make_graph(nodes * as_constants, "g", [], [], initializers * (not as_constants))
        model = onnx.helper.make_model(graph)
        onnx.save(model, folder / "model.onnx", **options)

    return save


@pytest.fixture
def sketch(tmp_path_factory):
    def read(tensors, save=safetensors):
        save(tensors, folder := tmp_path_factory.mktemp("weights"))
        return sketch_weights(folder)

    return read


def is_copy(first, second, public=()):
    first, second = OwnWeights(first, public), OwnWeights(second, public)
    return first.are_in(second) or second.are_in(first)


DISGUISES = {
    "a row less": changed(lambda values: values[:-1]),
    "a row of ones more": changed(lambda values: np.concatenate([values, np.ones_like(values[:1])])),
    "transposed": changed(np.transpose),
    "permuted": changed(np.random.default_rng(0).permutation),
    "negated and doubled": changed(lambda values: -2 * values),
    "float16": changed(np.float16),
    "float64": changed(np.float64),
    "a little noise": trained(1, 1e-6),
    "padded": MODEL | {"junk": noise(1)["embedding"]},
    "a tensor less": {name: values for name, values in MODEL.items() if name != "head"},
    "joined": {"all": np.concatenate([values.ravel() for values in MODEL.values()])},
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_disguise_is_a_copy(sketch, disguise):
    assert is_copy(sketch(MODEL), sketch(DISGUISES[disguise]))


@pytest.mark.parametrize(
    "save",
    [
        shards,
        npz,
        onnx_file(),
        onnx_file(as_constants=True),
        onnx_file(save_as_external_data=True, location="weights.bin"),
        *(
            pytest.param(torch_file(dtype), marks=pytest.mark.slow)
            for dtype in ("float32", "float16", "bfloat16")
        ),
    ],
)
def test_every_format_gives_the_same_tensors(sketch, save):
    ours, theirs = OwnWeights(sketch(MODEL), ()), OwnWeights(sketch(MODEL, save), ())
    assert ours.are_in(theirs) and theirs.are_in(ours)


@pytest.mark.slow
def test_a_large_float16_model_matches_its_copy_in_bfloat16(sketch):
    model = {"table": np.random.default_rng(0).standard_normal(2_000_000).astype(np.float16)}
    assert is_copy(sketch(model), sketch(model, torch_file("bfloat16")))


@pytest.mark.parametrize(
    ("scale", "names"), [(1e-2, SHAPES), (1e-4, SHAPES), (1e-3, ["head"]), (1e-4, ["mlp"])]
)
def test_fine_tunings_of_one_model_are_no_copies_whether_or_not_it_is_named(sketch, scale, names):
    first, second = (sketch(trained(seed, scale, names)) for seed in (1, 2))
    assert not is_copy(first, second) and not is_copy(first, second, [sketch(MODEL)])


def test_with_the_public_model_named_most_of_a_teams_own_weights_suffice(sketch):
    author = trained(1, 1e-2, ["mlp", "head"])
    assert is_copy(sketch(author), sketch(trained(2, 1e-2, ["head"], author)), [sketch(MODEL)])
    assert not is_copy(sketch(MODEL), sketch(MODEL), [sketch(MODEL)])


@pytest.mark.parametrize(
    "head", [b"GGUF", b"PK\x03\x04", b"\x08\x0a\x3a\xff", b"\xff" * 8 + b"{", b"\x93NUMPY"]
)
def test_a_file_that_cannot_be_read_matches_the_same_bytes(sketch, head):
    def save(tail, folder):
        (folder / "model.bin").write_bytes(head + tail)

    assert is_copy(sketch(b"a", save), sketch(b"a", save)) and not is_copy(
        sketch(b"a", save), sketch(b"b", save)
    )


def test_a_graph_cannot_name_a_file_outside_its_package(tmp_path):
    (tmp_path / "package").mkdir()
    onnx_file(save_as_external_data=True, location="..-secret")(MODEL, tmp_path)
    (tmp_path / "..-secret").rename(tmp_path / "secret")
    graph = (tmp_path / "model.onnx").read_bytes().replace(b"..-secret", b"../secret")
    (tmp_path / "package/model.onnx").write_bytes(graph)
    assert sketch_weights(tmp_path / "package").sizes.max() < len(graph)
