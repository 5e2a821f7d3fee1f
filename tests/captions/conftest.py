from types import SimpleNamespace

import pytest

from mumu_scoring.captions import unavailable_engines
from tests.captions.support import RULES, read


@pytest.fixture(scope="session")
def spice_engine(java, need):
    missing = unavailable_engines(RULES, skip=("clipscore",))
    need(not missing, str(missing))


@pytest.fixture(scope="session")
def coco_1000(shared_data):
    items = read(shared_data / "coco_caption_eval/coco_val2014_1000/candidates_and_references.json")
    return SimpleNamespace(
        candidates=[item["test"] for item in items], references=[item["refs"] for item in items]
    )


@pytest.fixture(scope="session")
def example(shared_data):
    """The two images of CLIPScore's own example."""
    folder = shared_data / "coco_caption_eval/clipscore_example"
    names = "image1", "image2"
    files = {"references": "refs.json", "good": "good_captions.json", "bad": "bad_captions.json"}
    parts = {part: [read(folder / file)[name] for name in names] for part, file in files.items()}
    return SimpleNamespace(paths=[folder / "images" / f"{name}.jpg" for name in names], **parts)


@pytest.fixture
def fake_java(tmp_path, monkeypatch):
    """fake_java(script) puts a shell script in Java's place."""

    def install(script):
        program = tmp_path / "fake-java"
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        monkeypatch.setenv("MUMU_JAVA", str(program))

    return install
