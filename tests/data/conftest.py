import contextlib
import io
import logging

import pytest

from mumu.cli import main
from tests.data.helpers import ANIMALS, make_source, objects, written


@pytest.fixture(scope="session")
def data():
    """data("split", ..., status=0) runs `mumu data` in this process, and returns all that it printed."""

    def run(*arguments, status=0):
        printed = io.StringIO()
        try:
            with (
                contextlib.redirect_stdout(printed),
                contextlib.redirect_stderr(printed),
                pytest.raises(SystemExit) as stop,
            ):
                main(["data", *map(str, arguments)])
        finally:
            for name in [name for name in logging.root.manager.loggerDict if name.startswith("mumu")]:
                logging.getLogger(name).handlers, logging.getLogger(name).propagate = [], True
        assert stop.value.code == status, printed.getvalue()
        return printed.getvalue()

    return run


@pytest.fixture
def run_import(data, tmp_path):
    """Imports tmp_path/images to tmp_path/out. Returns that folder, or the message of a failure."""

    def run(format_name, *options, status=0):
        places = "--images", tmp_path / "images", "--out", tmp_path / "out"
        printed = data("import", format_name, *options, *places, status=status)
        return printed if status else tmp_path / "out"

    return run


@pytest.fixture(scope="session")
def coco_source(data, shared_data, tmp_path_factory):
    sample, out = shared_data / "coco_sample", tmp_path_factory.mktemp("sources") / "coco"
    labels = "--instances", sample / "instances.json", "--captions", sample / "captions.json"
    data("import", "coco", "--images", sample / "images", *labels, "--out", out)
    return out


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    boxed = {f"zoo{n}": {"objects": objects(*ANIMALS)} for n in range(100)}
    rated = {f"rated{n}": {"tags": {"quality": ["quality_good" if n % 2 else "blur"]}} for n in range(40)}
    return [
        make_source(folder / "zoo", boxed, ANIMALS),
        make_source(folder / "texts", {f"text{n}": {"captions": ["A view."]} for n in range(60)}),
        make_source(folder / "few", {f"few{n}": {"captions": ["A scene."]} for n in range(6)}),
        make_source(folder / "rated", rated),
    ]


@pytest.fixture
def cut(data, tmp_path):
    def run(*options, out="challenge", key="k" * 32, status=0):
        places = "--out", tmp_path / out, "--key", written(tmp_path / "key", key)
        printed = data("split", *options, *places, status=status)
        return printed if status else tmp_path / out

    return run
