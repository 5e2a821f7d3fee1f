"""Trained models that all tests share, and must not change. Each is built once, however many workers run.

A test in another folder imports the ones that it needs. MUMU_TEST_FIXTURES names a folder that keeps them
from one session to the next.
"""

import os
import pickle
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

import mumu_baseline
from mumu_data import make_demo
from tests.baseline.helpers import quick_config, train_tiny_mobile


def built_once(factory, name, build):
    """What `build(folder)` returned in the first worker that asked for `name`."""
    base = factory.getbasetemp()
    session = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    root = Path(os.environ.get("MUMU_TEST_FIXTURES", session / "shared"))
    root.mkdir(exist_ok=True)
    result = root / f"{name}.pickle"
    with FileLock(root / f"{name}.lock"), pytest.MonkeyPatch.context() as patch:
        if not result.exists():
            patch.setenv("MUMU_CACHE", str(root / "cache"))
            shutil.rmtree(root / name, ignore_errors=True)
            (root / name).mkdir()
            result.write_bytes(pickle.dumps(build(root / name)))
    return pickle.loads(result.read_bytes())


def _demo(factory):
    return built_once(factory, "demo", lambda out: make_demo(out / "data", train_images=80, eval_images=10))


def _quick_run(factory):
    data = _demo(factory).split("train").folder
    return built_once(
        factory, "run", lambda out: mumu_baseline.train(quick_config("train.steps=40"), data, out)
    )


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    return _demo(tmp_path_factory)


@pytest.fixture(scope="session")
def quick_run(tmp_path_factory):
    """A tiny Florence-2, trained just enough to write boxes and words."""
    return _quick_run(tmp_path_factory)


@pytest.fixture(scope="session")
def packed(tmp_path_factory):
    """`quick_run`, packed for the demo's validation images."""
    run, images = _quick_run(tmp_path_factory), _demo(tmp_path_factory).split("validation").folder
    return built_once(
        tmp_path_factory, "zip", lambda out: mumu_baseline.pack(run.folder, images, out / "submission.zip")
    )


@pytest.fixture(scope="session")
def mobile_run(tmp_path_factory):
    """A tiny ViT, trained just enough to end its captions."""
    data, changes = _demo(tmp_path_factory), ("train.steps=40", "predict.caption_tokens=32")
    return built_once(tmp_path_factory, "mobile", lambda out: train_tiny_mobile(data, out, "vit", *changes))
