"""A finding is any error but a rejection, or an accepted file that Python's json reads otherwise."""

import io
import json
import zipfile

import atheris

with atheris.instrument_imports(include=["mumu_scoring"]):
    from mumu_scoring import SubmissionError, load_rules, validate_submission
    from mumu_scoring.submission.autofix import fix_submission

from tests.fuzz.harness import fuzz
from tests.scoring.samples import package_files, write_zip

RULES = load_rules()
IMAGE_IDS = ["007", "a1f0", "b2"]


def read(folder, content):
    path = folder / "upload"
    path.write_bytes(content)
    validation = validate_submission(path, image_ids=IMAGE_IDS, rules=RULES)
    validation.report().encode()
    if validation.ok and not content.startswith(b"PK"):
        expected = json.loads(content)["predictions"]
        assert validation.submission.captions == [row["caption"] for row in expected]
        scores = [float(detection["score"]) for row in expected for detection in row["detections"]]
        assert validation.submission.scores.tolist() == scores
    try:
        changes = fix_submission(path, folder / "fixed.json", RULES, IMAGE_IDS)
    except SubmissionError:
        return
    assert not (validation.ok and changes), changes


if __name__ == "__main__":
    files = package_files()
    zips = [write_zip(io.BytesIO(), files, method) for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)]
    bare = files["predictions.json"]
    fuzz(read, [bare, bare.decode().encode("utf-16"), *(buffer.getvalue() for buffer in zips)])
