"""Each track with SmolVLM-256M's real weights: in this process, and behind `transformers serve`."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from mumu_scoring.common.errors import MumuError
from mumu_tracks import SAMPLES, EndpointModel, Generation, TransformersModel, run_track
from tests.tracks.helpers import read_lines, wait_until

pytestmark = pytest.mark.slow
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = {"mmmu-pro": "economics", "cmmu": "geography", "mmlu-pro": "physics"}
# One tile for each image, not seventeen.
ONE_TILE = {"do_image_splitting": False}


def replies(model):
    found = {}
    for track, subject in QUESTIONS.items():
        result = run_track(
            track, model, data=SAMPLES, subsets=[subject], limit=1, generation=Generation(max_tokens=6)
        )
        assert (result.total, result.errors, result.context.model) == (1, 0, model.info)
        found[track] = read_lines(result.source)[0]["response"].strip()
    return found


@pytest.fixture
def server(tmp_path):
    from huggingface_hub import snapshot_download

    weights = Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    folder = tmp_path / "served"
    folder.mkdir()
    for file in weights.iterdir():
        if file.name == "preprocessor_config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | ONE_TILE))
        else:
            (folder / file.name).symlink_to(file)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_up():
        assert process.poll() is None, (tmp_path / "log").read_text()
        return "Uvicorn running" in (tmp_path / "log").read_text()

    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        folder,
        "--device",
        "cpu",
        "--dtype",
        "float32",
    ]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            wait_until(is_up, seconds=600)
            yield EndpointModel(str(folder), f"http://127.0.0.1:{port}/v1", workers=1, retries=1)
        finally:
            process.kill()


def test_a_local_model_and_a_real_server_give_the_same_replies(server):
    local = replies(TransformersModel(SMOLVLM, device="cpu", processor_args=ONE_TILE))
    assert local["mmmu-pro"].startswith("Answer: ")
    assert all(local.values())
    served = replies(server)
    # The server is offered the tool, so its MMLU-Pro prompt is another.
    assert served.pop("mmlu-pro")
    assert served == {track: local[track] for track in served}


def test_a_folder_without_a_model_is_explained(tmp_path):
    with pytest.raises(MumuError, match=r"(?s)Cannot load .* add --api-url"):
        TransformersModel(str(tmp_path))
