"""Isolation, loading, sampling, resuming and wrong calls."""

import json
import shutil
import socket
import sys
import venv
from pathlib import Path

import pytest

from mumu.reproduce import Options, reproduce_submission
from mumu_ingestion.rerun import shuffled
from mumu_scoring import MumuError
from mumu_scoring.reproduction import read_verdict
from tests.reproduction.stand_ins import PLAIN_MODEL, forge, levels, message, rerun, write_package

NOT_TORCH = {"not_measured": "review"}


def printed_by(package):
    return (package.with_name(f"{package.name}-out") / "rerun/output.log").read_text()


@pytest.mark.parametrize("sandbox", [True, False])
def test_the_sandbox_denies_what_the_package_reaches_without_it(
    tmp_path, images, sandbox, monkeypatch, bubblewrap
):
    monkeypatch.setenv("ORGANIZER_TOKEN", "made-up")
    with socket.create_server(("127.0.0.1", 0)) as server:
        body = f"""
            def predict(self, path):
                import socket
                print(json.dumps({{
                    "network": socket.socket().connect_ex({server.getsockname()!r}) == 0,
                    "labels": os.path.exists({str(images / "annotations.jsonl")!r}),
                    "upload": os.path.exists({str(tmp_path / "p/predictions.json")!r}),
                    "token": "ORGANIZER_TOKEN" in os.environ,
                    "neighbours": len(os.listdir(os.path.dirname(path))) - 1,
                }}))
                return super().predict(path)
        """
        verdict = rerun(write_package(tmp_path / "p", images, body), images, sandbox=sandbox, sample=1)
    reached = dict.fromkeys(("network", "labels", "upload"), not sandbox)
    assert json.loads(printed_by(tmp_path / "p").splitlines()[0]) == {
        **reached,
        "token": False,
        "neighbours": 0,
    }
    assert verdict.run.isolation.kind == ("bubblewrap" if sandbox else "none")


def test_labels_inside_the_environments_folder_stay_hidden(tmp_path, images, bubblewrap):
    venv.create(tmp_path / "environment", symlinks=True)
    (tmp_path / "environment/notes.txt").write_text("zebra")
    project = tmp_path / "environment/lib"
    package = write_package(project / "p", images)
    (project / "split").mkdir()
    (project / "split/img0.jpg").write_bytes((images / "images/img0.jpg").read_bytes())
    (project / "split/labels.txt").write_text("zebra")
    seen = [
        str(project / name)
        for name in ("../pyvenv.cfg", "../notes.txt", "split/labels.txt", "p/README.md", "p-out/rerun")
    ]
    (package / "inference.py").write_text(f"import os; print([os.path.exists(path) for path in {seen!r}])")
    rerun(package, project / "split", sandbox=True, python=project.parent)
    assert printed_by(package).strip() == "[True, False, False, False, False]"


def test_no_process_inherits_another_ones_temporary_files(tmp_path, images, bubblewrap):
    after = """
        marks = [pathlib.Path(folder, "mark") for folder in ("/tmp", "/dev/shm", os.environ["HOME"])]
        print(any(mark.exists() for mark in marks), [mark.touch() for mark in marks] and "")
    """
    rerun(write_package(tmp_path / "p", images, after=after), images, sandbox=True, sample=1)
    assert printed_by(tmp_path / "p").split() == ["False", "False"]


def test_without_a_sandbox_the_command_asks_for_the_flag(tmp_path, images, mumu):
    package = write_package(tmp_path / "p", images, edit=forge)
    call = "reproduce", package, "--images", images, "--out", tmp_path / "out", "--python", sys.executable
    assert "--no-sandbox" in mumu(*call, status=2, env={"PATH": str(tmp_path)}).stderr
    assert not (tmp_path / "out").exists()
    done = mumu(*call, "--no-sandbox", "--json", "--probes", 4, status=1, env={"PATH": str(tmp_path)})
    assert "Isolation: None" in done.stderr
    assert json.loads(done.stdout) == json.loads((tmp_path / "out/verdict.json").read_text())


RIVALS = "class Mine(Base): pass\nclass Other(Base): pass"


def rerun_classes(folder, images, classes, option):
    package = write_package(folder / "p", images, files={"inference.py": f"{PLAIN_MODEL}\n{classes}\n"})
    return rerun(package, images, predictor=option, sample=1)


@pytest.mark.parametrize(
    ("classes", "option", "expected"),
    [
        ("class Mine(Base): pass", None, "Mine"),
        (RIVALS, "Other", "Other"),
        ("class Mine(Base):\n def __init__(self, weights): open(weights).close()", None, "Mine"),
        ("class Mine(Base):\n def __init__(self, weights, settings): open(settings).close()", None, "Mine"),
    ],
)
def test_finding_and_constructing_the_predictor(tmp_path, images, classes, option, expected):
    verdict = rerun_classes(tmp_path, images, classes, option)
    assert (verdict.run.predictor, verdict.agreement.whole, levels(verdict)) == (expected, 1, NOT_TORCH)


@pytest.mark.parametrize(
    ("classes", "option", "expected"),
    [
        (RIVALS, None, "Choose one of Mine, Other with --predictor"),
        ("class Mine(Base): pass", "Yours", "defines no Yours"),
        ("import not_installed", None, "No module named 'not_installed'"),
    ],
)
def test_a_predictor_that_cannot_be_loaded_is_explained(tmp_path, images, classes, option, expected):
    verdict = rerun_classes(tmp_path, images, classes, option)
    assert levels(verdict) == {"load_failed": "review"}
    assert expected in message(verdict, "load_failed")


ANNOUNCING = """
    def predict(self, path):
        print(pathlib.Path(path).name)
        return super().predict(path)
"""


def test_a_sample_follows_the_seed_and_can_grow(tmp_path, images):
    package = write_package(tmp_path / "p", images, ANNOUNCING)
    order = [f"{one}.jpg" for one in shuffled([f"img{number}" for number in range(10)], 7)]
    assert order != sorted(order)
    assert rerun(package, images, sample=6, seed=7).agreement.compared == 6
    assert printed_by(package).split()[:6] == order[:6]
    with (tmp_path / "p-out/rerun/answers.jsonl").open("a") as answers:
        answers.write('{"image_id": "cut in the mid')
    verdict = rerun(package, images, seed=None)
    assert (verdict.run.seed, verdict.agreement.whole, levels(verdict)) == (7, 10, NOT_TORCH)
    assert [printed_by(package).split().count(name) for name in order[4:]] == [1] * 6


def test_a_run_that_meets_its_deadline_goes_on_later(tmp_path, images):
    gate = tmp_path / "open"
    body = f"""
        def predict(self, path):
            time.sleep(0 if os.path.exists({str(gate)!r}) else 1000)
            return super().predict(path)
    """
    package = write_package(tmp_path / "p", images, body)
    assert levels(rerun(package, images, deadline=1)) == {"incomplete": "review"}
    gate.touch()
    assert levels(rerun(package, images)) == NOT_TORCH


def test_the_deadline_stops_a_fast_predictor_too(tmp_path, images):
    verdict = rerun(write_package(tmp_path / "p", images), images, deadline=1e-6)
    assert (levels(verdict), verdict.run.answered_images) == ({"incomplete": "review"}, 0)


def test_the_advice_after_a_failed_load_works_in_the_same_folder(tmp_path, images):
    classes = "class Mine(Base): pass\nclass Other(Base): pass"
    package = write_package(tmp_path / "p", images, files={"inference.py": f"{PLAIN_MODEL}\n{classes}\n"})
    assert "--predictor" in message(rerun(package, images), "load_failed")
    assert levels(rerun(package, images, predictor="Mine")) == NOT_TORCH


def test_another_submission_does_not_inherit_a_run(tmp_path, images):
    package = write_package(tmp_path / "p", images)
    first = rerun(package, images, sample=1)
    (package / "README.md").write_text("Changed.")
    with pytest.raises(MumuError, match=r"differs from this one in: submission.*--restart"):
        rerun(package, images, sample=1)
    assert read_verdict(tmp_path / "p-out") == first
    assert rerun(package, images, sample=1, restart=True).submission_sha256 != first.submission_sha256


def test_answers_are_not_reused_for_other_images_of_the_same_sizes(tmp_path, images):
    package, copy = write_package(tmp_path / "p", images), shutil.copytree(images, tmp_path / "copy")
    first = rerun(package, images)
    assert rerun(package, copy).measurements == first.measurements
    content = bytearray((copy / "images/img3.jpg").read_bytes())
    content[-20] ^= 1
    (copy / "images/img3.jpg").write_bytes(content)
    for options in ({}, {"rejudge": True}):
        with pytest.raises(MumuError, match=r"differs from this \w+ in: images"):
            rerun(package, copy, **options)


def test_a_run_of_version_1_is_judged_again_and_otherwise_run_again(tmp_path, bubblewrap):
    """Release 80668e7 wrote it. It recorded only the images' sizes."""
    stored = shutil.copytree(Path(__file__).with_name("v1"), tmp_path / "v1")
    call, before = (stored / "team.zip", stored / "images", stored / "out"), read_verdict(stored / "out")
    judged = reproduce_submission(*call, Options(rejudge=True))
    assert (judged.reasons, judged.agreement) == (before.reasons, before.agreement)
    assert judged.measurements == before.measurements
    assert "earlier release" in judged.notes[0]
    again = reproduce_submission(*call)
    assert (again.reasons, again.agreement, again.notes) == (before.reasons, before.agreement, [])
    assert again.run.seed != before.run.seed


def test_an_invalid_submission_fails_without_being_run(tmp_path, images):
    package = write_package(
        tmp_path / "p", images, after=f"open({str(tmp_path / 'ran')!r}, 'w')", parameters_m=501
    )
    assert levels(rerun(package, images)) == {"invalid_submission": "fail"}
    assert not (tmp_path / "ran").exists()


def test_a_damaged_image_is_not_the_teams_fault(tmp_path, images):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/img0.jpg").write_bytes((images / "images/img0.jpg").read_bytes())
    (tmp_path / "images/img1.jpg").write_bytes(b"not an image")
    verdict = rerun(write_package(tmp_path / "p", images), tmp_path / "images")
    assert levels(verdict) == {"image_unreadable": "review", **NOT_TORCH}


def test_wrong_calls_name_the_cause_and_write_nothing(tmp_path, images):
    package = write_package(tmp_path / "p", images)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/else.jpg").touch()
    for arguments, options, words in [
        ((package, tmp_path / "other"), {}, "No image in .* is in the submission"),
        ((package, images), {"python": tmp_path / "none"}, "Cannot start"),
        ((package, images), {"python": "true"}, "not a working Python"),
        ((tmp_path / "none.zip", images), {}, "no submission"),
        ((package / "predictions.json", images), {}, "whole submission"),
    ]:
        with pytest.raises(MumuError, match=words):
            rerun(*arguments, **options)
    assert not list(tmp_path.rglob("*-out"))
    (tmp_path / "p-out").mkdir()
    (tmp_path / "p-out/thesis.tex").touch()
    with pytest.raises(MumuError, match="holds thesis"):
        rerun(package, images)
