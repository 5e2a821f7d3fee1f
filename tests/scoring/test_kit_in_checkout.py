import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.conftest import REPOSITORY

pytestmark = pytest.mark.slow

KIT = REPOSITORY / "starting_kit"
BATCHES = """
    def predict_batch(self, paths):
        print("batch of", len(paths))
        return [self.predict(path) for path in paths]
"""


def test_an_unreadable_image_loses_no_prediction_and_no_file_is_dropped_in_silence(shared_data, tmp_path):
    images, model = tmp_path / "images", shutil.copytree(KIT / "template", tmp_path / "model")
    images.mkdir()
    for path in (shared_data / "ordinary_files/phone-formats/images").iterdir():
        shutil.copyfile(path, images / path.name)
    (images / "empty.jpg").touch()
    (images / "raw.cr2").touch()
    with (model / "inference.py").open("a") as code:
        code.write(BATCHES)

    def pack(*options, status):
        command = [sys.executable, KIT / "make_submission.py", model, "--images", images, *options]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    first = pack("--batch-size", "4", status=2)
    assert all(text in first for text in ("batch of 4", "raw.cr2", "1 of 6 images cannot be read: empty"))
    second = pack("--allow-unreadable", status=0)
    assert "Resuming: 5 of 6" in second and "batch of" not in second
    content = json.loads(zipfile.ZipFile(tmp_path / "submission.zip").read("predictions.json"))
    assert sorted(row["image_id"] for row in content["predictions"]) == ["a", "b", "c", "e", "empty", "f"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["images", "model", "submission.zip"]

    pack("--allow-unreadable", status=0)
    with zipfile.ZipFile(tmp_path / "mine.zip", "w") as archive:
        archive.writestr("predictions.json", json.dumps(content))
    assert "did not write" in pack("--allow-unreadable", "--out", "mine.zip", status=2)
