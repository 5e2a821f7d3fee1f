import json
import pickle
import shutil
import sys

import pytest

from mumu.bundle import try_bundle
from mumu.ranking.order import ORDER
from mumu_ingestion.sandbox import bubblewrap_problem
from mumu_scoring import load_reference, score_submission
from mumu_scoring.common.codabench_worker import LEADERBOARD_COLUMNS, storage_name
from mumu_scoring.common.errors import MumuError, SubmissionError
from tests.organizer.helpers import changed_zip, read_zip, run, settings_from

pytestmark = pytest.mark.slow


class _WritesWhenUnpickled:
    def __init__(self, mark):
        self.mark = str(mark)

    def __reduce__(self):
        return open, (self.mark, "w")


@pytest.mark.parametrize("phase", ["validation", "public_test", "private_test"])
def test_a_good_upload_gets_the_score_that_the_library_gives(bundle, unpacked, uploads, phase, tmp_path):
    trial = try_bundle(bundle, uploads[phase], phase=phase, out=tmp_path)
    assert (trial.exit_status, trial.failure) == (0, None), trial.jobs
    expected = score_submission(
        uploads[phase], load_reference(unpacked / "reference_data" / storage_name(phase))
    ).scores
    assert trial.scores == pytest.approx(expected, abs=1e-4)
    assert [job.name for job in trial.jobs] == ["Scoring"]
    shown = "".join(path.read_text() for path in tmp_path.iterdir())
    assert (tmp_path / "detailed_results.html").is_file()
    assert ("circle" in shown or "square" in shown) == (phase == "validation")


@pytest.mark.parametrize("is_reworked", [False, True])
def test_the_reproduction_phase_reruns_the_upload_whatever_record_it_brings(
    bundle, uploads, is_reworked, tmp_path
):
    brought = {"mumu_rerun/rerun.json": b"{}", "mumu_rerun-0/answers.jsonl": b""}
    upload = changed_zip(uploads["validation"], tmp_path / "upload.zip", brought)
    options = {"no_sandbox": bubblewrap_problem() is not None, "reworked_worker": is_reworked}
    trial = try_bundle(bundle, upload, phase="Reproduction", **options)
    assert [(job.name, job.exit_status) for job in trial.jobs] == [("Ingestion", 0), ("Scoring", 0)], (
        trial.jobs
    )
    # The template is not in PyTorch, so it cannot be measured and goes to review.
    assert (trial.exit_status, trial.scores["reproduced"]) == (0, 0.5), trial.jobs


def test_a_rejected_upload_exits_1_with_the_reason_and_no_scores(bundle, uploads, cli, tmp_path):
    content = json.loads(read_zip(uploads["validation"])["predictions.json"])
    content["predictions"][2]["caption"] = "word " * 34
    upload = changed_zip(
        uploads["validation"], tmp_path / "u.zip", {"predictions.json": json.dumps(content).encode()}
    )
    printed = cli("bundle", "try", bundle, upload, "--out", tmp_path / "shown", status=1)
    assert "34 tokens" in printed
    assert not (tmp_path / "shown" / "scores.json").exists()


def test_scoring_runs_neither_code_nor_pickles_of_an_upload(bundle, uploads, tmp_path):
    marks = tmp_path / "marks"
    marks.mkdir()
    load = "import pickle; pickle.load(open('model/weights.pt', 'rb'))"
    code = f"open({str(marks / 'code')!r}, 'w'); {load}".encode()
    files = dict.fromkeys(("inference.py", "sitecustomize.py", "yaml.py", "mumu_scoring/__init__.py"), code)
    files["model/weights.pt"] = pickle.dumps(_WritesWhenUnpickled(marks / "pickle"))
    upload = changed_zip(uploads["private_test"], tmp_path / "upload.zip", files)
    # The sandbox would stop the marks from being written, and so hide a fault.
    assert try_bundle(bundle, upload, phase="private_test", no_sandbox=True).exit_status == 0
    assert list(marks.iterdir()) == []

    # The same upload does leave both marks when it is run.
    shutil.unpack_archive(upload, tmp_path / "opened")
    run(sys.executable, "inference.py", cwd=tmp_path / "opened")
    assert {mark.name for mark in marks.iterdir()} == {"code", "pickle"}


def test_an_incomplete_program_cannot_lean_on_the_installed_project(bundle, uploads, tmp_path):
    without = {name: None for name in read_zip(bundle) if name.startswith("scoring_program/mumu_scoring/")}
    trial = try_bundle(changed_zip(bundle, tmp_path / "b.zip", without), uploads["validation"])
    assert "No module named 'mumu_scoring'" in trial.jobs[0].log
    assert trial.exit_status == 2


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("pass", "no readable scores.json"),
        ("write('scores.json', '{\"final\": NaN}')", "no number for final"),
        ("write('scores.json', '{\"tagging\": 1}')", "no number for final"),
        ("write('scores.json', '{\"final\": 1}'); write('metadata', '')", "named metadata"),
        ("import time; time.sleep(60)", "limit of 3 s"),
    ],
)
def test_what_would_go_wrong_on_the_platform_is_reported(bundle, uploads, tmp_path, script, message):
    prelude = (
        "import pathlib, sys\nwrite = lambda name, text: pathlib.Path(sys.argv[2], name).write_text(text)\n"
    )
    files = {"scoring_program/score.py": (prelude + script).encode()}
    limit = 3 if "sleep" in script else 600
    changed = changed_zip(
        bundle, tmp_path / "b.zip", files, lambda c: c["phases"][0].update(execution_time_limit=limit)
    )
    assert message in try_bundle(changed, uploads["validation"]).failure


def test_an_uploads_own_command_sees_no_reference_and_cannot_set_its_score(
    bundle, uploads, bubblewrap, tmp_path
):
    forge = b"""open('/app/output/scores.json', 'w').write('{"final": 99}')"""
    script = b"import os; print(sorted(os.listdir('/app'))); " + forge
    files = {"metadata.yaml": b"command: python3 own.py", "own.py": script}
    trial = try_bundle(bundle, changed_zip(uploads["validation"], tmp_path / "u.zip", files))
    assert trial.jobs[0].log == "['output', 'program']\n"
    assert (trial.exit_status, trial.scores) == (1, {})


def test_an_uploads_code_needs_a_sandbox_or_consent(bundle, uploads, monkeypatch):
    monkeypatch.setattr("mumu.bundle.trial.bubblewrap_problem", lambda: "bubblewrap is not installed")
    with pytest.raises(MumuError, match="--no-sandbox"):
        try_bundle(bundle, uploads["private_test"], phase="reproduction")


def test_a_sealed_phase_validates_and_leaves_every_column_waiting(build, uploads, tmp_path):
    settings = settings_from(tmp_path, phases={"private_test": {"sealed": True}})
    sealed = build(tmp_path / "sealed.zip", settings=settings)
    trial = try_bundle(sealed, uploads["private_test"], phase="private-test", reworked_worker=True)
    assert trial.scores == dict.fromkeys(LEADERBOARD_COLUMNS, -1)
    assert tuple(key for key, *_ in ORDER) == LEADERBOARD_COLUMNS


def test_wrong_calls_are_explained(bundle, uploads, tmp_path):
    with pytest.raises(MumuError, match="validation, public_test, private_test, reproduction"):
        try_bundle(bundle, uploads["validation"], phase="final")
    (tmp_path / "predictions.json").write_text("{}")
    with pytest.raises(SubmissionError, match="only ZIP files"):
        try_bundle(bundle, tmp_path / "predictions.json")
    with pytest.raises(MumuError, match="holds predictions"):
        try_bundle(bundle, uploads["validation"], out=tmp_path)


def test_the_scorer_reads_the_mounted_upload_when_res_is_not_filled(unpacked, uploads, tmp_path):
    shutil.copytree(unpacked / "reference_data/public_test", tmp_path / "input/ref")
    shutil.unpack_archive(uploads["public_test"], tmp_path / "ingested_program")
    run(sys.executable, "-B", unpacked / "scoring_program/score.py", tmp_path / "input", tmp_path / "output")
    assert "final" in json.loads((tmp_path / "output/scores.json").read_text())
