"""Fuzzes the submission reader. It is no part of the test suite.

    pip install atheris
    python -m tests.fuzz.submission_reader -max_total_time=300

A finding is any error but a rejection, or a file that is accepted and that Python's json reads otherwise.
"""

import json
import sys
import tempfile
import zipfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["mumu_scoring"]):
    from mumu_scoring import SubmissionError, load_rules, validate_submission
    from mumu_scoring.submission.autofix import mend_submission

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
        changes = mend_submission(path, folder / "mended.json", RULES, IMAGE_IDS)
    except SubmissionError:
        return
    assert not (validation.ok and changes), changes


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder, files = Path(scratch), package_files()
        corpus = folder / "corpus"
        corpus.mkdir()
        (corpus / "bare").write_bytes(files["predictions.json"])
        (corpus / "wide").write_bytes(files["predictions.json"].decode().encode("utf-16"))
        write_zip(corpus / "stored", files, zipfile.ZIP_STORED)
        write_zip(corpus / "deflated", files)
        atheris.Setup([*sys.argv, str(corpus)], lambda content: read(folder, content))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
