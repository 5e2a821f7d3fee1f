"""The bundle's reproduction phase: the ingestion program, then the scoring program."""

import json
import math
import shutil
import subprocess
import sys

import pytest

from mumu_ingestion import files, program
from mumu_ingestion.journal import Journal
from mumu_scoring import SubmissionError, load_reference
from mumu_scoring.common import files as common_files
from mumu_scoring.common import images as common_images
from mumu_scoring.common.errors import OrganizerError
from mumu_scoring.common.journal import read_journal
from mumu_scoring.common.project_files import project_file
from mumu_scoring.reproduction import read_verdict
from mumu_scoring.reproduction.phase import score_reproduction_phase
from tests.reproduction.stand_ins import PARAMETERS, forge, levels, write_package

SAMPLE = [f"img{number}" for number in range(6)]


@pytest.fixture
def job(tmp_path, reference):
    shutil.copytree(reference.folder, tmp_path / "ref")
    (tmp_path / "ref/reproduction.json").write_text(json.dumps({"format_version": 1, "image_ids": SAMPLE}))
    return tmp_path


@pytest.fixture
def ingested(job, honest):
    shutil.copytree(honest / "package", job / "res")
    shutil.copytree(honest / "out/rerun", job / "res/mumu_rerun")
    return job


def score(job):
    score_reproduction_phase(job / "res", load_reference(job / "ref"), job / "output")
    return json.loads((job / "output/scores.json").read_text())


def change_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_the_two_programs_catch_a_forger_who_brings_a_record(job, images, honest):
    upload = write_package(job / "upload", images, edit=forge)
    shutil.copytree(honest / "out/rerun", upload / "mumu_rerun")
    shutil.copytree(upload, job / "res")
    shutil.copytree(images / "images", job / "input_data/images", ignore=shutil.ignore_patterns("img[6-9]*"))
    ingest = project_file("ingestion_program/ingest.py"), job / "input_data", upload, job / "res"
    for command in (ingest, (project_file("scoring_program/score.py"), job, job / "output")):
        done = subprocess.run([sys.executable, *command], check=True, capture_output=True, text=True)
    assert "Advisory verdict: fail" in done.stderr
    scores = json.loads((job / "output/scores.json").read_text())
    assert (scores["reproduced"], scores["tagging"], scores["detection"]) == (0, 0, 0)
    assert levels(read_verdict(job / "output")) == {"scores_differ": "fail", "not_measured": "review"}


def test_an_honest_rerun_gets_whole_scores_and_nothing_of_the_labels(ingested):
    change_json(ingested / "res/predictions.json", lambda file: file["model_info"].update(parameters_m=9))
    scores = score(ingested)
    assert (scores["reproduced"], scores["parameters_m"]) == (1, round(PARAMETERS / 1e6, 4))
    assert {"final", "tagging", "detection", "captioning", "efficiency", "peak_memory_gb"} < scores.keys()
    assert all(math.isfinite(value) and value == round(value, 4) for value in scores.values())
    assert read_verdict(ingested / "output").advisory
    written = " ".join(path.read_text() for path in (ingested / "output").iterdir())
    assert not [word for word in ("zebra", "okapi", "park", "Secret", *SAMPLE) if word in written]


def test_the_upload_cannot_choose_the_images_that_are_scored(ingested):
    answer = {"image_id": "img0", "tags": {"quality": [], "event": []}}
    forge(answer)
    lines = [{"image_id": image_id, "answer": answer} for image_id in ("img0", "img0", "img9", "unknown")]
    (ingested / "res/mumu_rerun/answers.jsonl").write_text("\n".join(map(json.dumps, lines)))
    change_json(ingested / "res/mumu_rerun/rerun.json", lambda record: record.update(image_ids=["img0"]))
    # One of the six positives: F1 is 2 / (1 + 6). On img0 alone it would be 100.
    assert score(ingested)["tagging"] == 28.5714
    assert levels(read_verdict(ingested / "output"))["incomplete"] == "review"


def link_to_reference(path):
    path.unlink()
    path.symlink_to(path.parents[2] / "ref/categories.json")


@pytest.mark.parametrize("name", ["rerun.json", "answers.jsonl"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_text(""),
        lambda path: path.write_text("[]"),
        lambda path: path.write_text("[" * 100_000),
        lambda path: path.write_bytes(b"\xff\xfe\x00"),
        link_to_reference,
    ],
)
def test_a_damaged_record_fails_the_upload_without_scores(ingested, name, damage):
    damage(ingested / "res/mumu_rerun" / name)
    with pytest.raises(SubmissionError, match=r"no predictions to score|is a link") as raised:
        score(ingested)
    assert not (ingested / "output/scores.json").exists()
    assert "zebra" not in str(raised.value) + (ingested / "output/detailed_results.html").read_text()


@pytest.mark.parametrize("figure", [math.nan, math.inf, -1, "1"])
def test_a_forged_figure_never_reaches_the_leaderboard(ingested, figure):
    change_json(
        ingested / "res/mumu_rerun/rerun.json", lambda one: one["measurements"].update(peak_memory_gb=figure)
    )
    with pytest.raises(SubmissionError):
        score(ingested)


def test_a_sample_outside_the_reference_is_the_organizers_fault(ingested):
    change_json(ingested / "ref/reproduction.json", lambda settings: settings.update(image_ids=["other"]))
    with pytest.raises(OrganizerError, match="Build the bundle again"):
        score(ingested)


def test_a_second_record_that_cannot_be_told_from_the_ingestions_is_refused(ingested):
    shutil.copytree(ingested / "res/mumu_rerun", ingested / "res/mumu_rerun-1")
    with pytest.raises(SubmissionError, match="named mumu_rerun"):
        score(ingested)


def test_the_ingestion_program_finds_the_images_that_the_rest_of_mumu_finds(tmp_path):
    assert (files.IMAGE_SUFFIXES, files.LITTER) == (common_images.IMAGE_SUFFIXES, common_files._LITTER)
    for name in (
        "a.JPG",
        "in/b.heic",
        "Thumbs.db",
        "SHA256SUMS",
        "__MACOSX/c.jpg",
        "._a.jpg",
        ".x/d.png",
        "@eaDir/e.jpg",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert program._find_images(tmp_path) == common_images.find_images(tmp_path)
    assert sorted(program._find_images(tmp_path)) == ["a", "b"]


def test_the_ingestions_journal_resumes_as_the_shared_one_does(honest, tmp_path):
    folder = shutil.copytree(honest / "out/rerun", tmp_path / "rerun")
    (folder / "answers.jsonl").write_bytes((folder / "answers.jsonl").read_bytes()[:-20])
    whole = [row["image_id"] for row in read_journal(folder / "answers.jsonl", dict)]
    assert list(Journal(folder, {}, None, 0).outcomes) == whole and len(whole) == 9
