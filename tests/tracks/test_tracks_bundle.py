import json
import shutil
import zipfile
from pathlib import Path

import pytest

from mumu.bundle import check_bundle, load_settings, try_bundle
from mumu.bundle.tracks import build_tracks_bundle
from mumu_scoring.common.errors import MumuError, OrganizerError, SubmissionError
from mumu_tracks import SAMPLES, Variant, run_track
from mumu_tracks.codabench.key import KEY_FILE, build_key, parse_key
from mumu_tracks.codabench.program import score_upload
from tests.tracks.helpers import ScriptedModel, sample_rows, write_lines

MMLU = "m_mmlu-pro_tool.jsonl"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return build_tracks_bundle(
        tmp_path_factory.mktemp("bundle") / "b.zip", answers=None, settings=load_settings()
    )


@pytest.fixture
def grade(tmp_path):
    """Runs the scoring program in this process, and returns the scores and all that it wrote."""
    (tmp_path / "in/ref").mkdir(parents=True)
    (tmp_path / "in/ref" / KEY_FILE).write_bytes(build_key(SAMPLES))

    def run(files):
        for name, rows in files.items():
            write_lines(tmp_path / "in/res" / name, rows)
        scores = score_upload(tmp_path / "in", tmp_path / "out")
        return scores, {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}

    return run


def test_the_bundle_is_valid_repeatable_and_keeps_answers_in_the_reference(bundle):
    assert check_bundle(bundle).ok
    again = build_tracks_bundle(Path("again.zip"), answers=None, settings=load_settings())
    assert again.read_bytes() == bundle.read_bytes()
    with zipfile.ZipFile(bundle) as archive:
        holders = [name for name in archive.namelist() if b"mumu-sample_" in archive.read(name)]
    assert holders == [f"reference_data/{KEY_FILE}"]


def test_runs_go_through_the_platforms_two_jobs(bundle):
    run_track("mmmu-pro", ScriptedModel("Answer: G"), data=SAMPLES, out="answers/a")
    run_track(
        "cmmu", ScriptedModel("答案：AC"), data=SAMPLES, variant=Variant(shift_check=True), out="answers/b"
    )
    run_track("mmlu-pro", ScriptedModel("C"), data=SAMPLES, limit=1, out="answers/c")
    trial = try_bundle(bundle, shutil.make_archive("upload", "zip", ".", "answers"))
    assert trial.failure is None, [job.log for job in trial.jobs]
    assert len(trial.scores) == 10
    assert {key: score for key, score in trial.scores.items() if score != 0} == pytest.approx(
        {"mmmu_pro_standard_10_direct": 25, "cmmu_shiftcheck": 100 / 7, "mmlu_pro_tool": 100 / 6}
    )


def test_a_bad_upload_fails_without_scores(bundle):
    write_lines(Path("upload") / MMLU, [{"question_id": 1, "response": "A"}])
    trial = try_bundle(bundle, "upload", out=Path("shown"))
    assert (trial.exit_status, trial.scores) == (1, {})
    assert "unknown id" in trial.jobs[-1].log
    assert "unknown id" in Path("shown/detailed_results.html").read_text()


def test_the_uploads_own_answers_and_counts_are_ignored(grade):
    rows = [row | {"answer": "A", "pred": "A", "response": "A"} for row in sample_rows("mmlu-pro/test")]
    assert grade({MMLU: rows})[0]["mmlu_pro_tool"] == pytest.approx(100 / 6)


def test_what_is_shown_depends_on_the_right_answers_only_through_the_score(grade):
    upload = {
        MMLU: [{"question_id": row["question_id"], "response": "A"} for row in sample_rows("mmlu-pro/test")]
    }
    shown = grade(upload)
    key = json.loads(Path("in/ref", KEY_FILE).read_bytes())
    for row, answer in zip(key["parts"][-1]["rows"], "ABBBBB", strict=True):
        row["answer"] = answer
    Path("in/ref", KEY_FILE).write_text(json.dumps(key))
    assert grade(upload) == shown


ONE = [{"question_id": 900001, "response": "C"}]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": []}, "holds no answers"),
        ({MMLU: ONE * 2}, f"^{MMLU}, line 2 repeats the id"),
        ({MMLU: ONE, f"old/{MMLU}": ONE}, "both answer MMLU-Pro tool"),
        ({"m_cmmu.jsonl": sample_rows("cmmu/val")}, "has no `response`"),
        ({"a.jsonl": [{"id": "test_Art_1", "response": "A"}]}, "does not tell the setting"),
        (
            {
                "m_vision_cot.jsonl": [
                    row | {"response": "A"} for row in sample_rows("mmmu-pro/standard4")[:3]
                ]
            },
            "another setting",
        ),
    ],
)
def test_bad_uploads(grade, files, message):
    with pytest.raises(SubmissionError, match=message):
        grade(files)
    assert not Path("out/scores.json").exists()


def test_a_link_in_the_upload_is_not_followed(grade):
    Path("in/res").mkdir()
    Path("in/res/a.json").symlink_to(Path("in/ref", KEY_FILE).absolute())
    with pytest.raises(SubmissionError, match="is a link"):
        grade({})


def test_a_damaged_key_is_the_organizers_fault(grade):
    Path("in/ref", KEY_FILE).write_text("{}")
    with pytest.raises(OrganizerError):
        grade({MMLU: ONE})


def test_an_organizer_can_offer_some_of_the_tracks():
    write_lines(Path("copy/MMLU_Pro/data/test-0.jsonl"), sample_rows("mmlu-pro/test"))
    write_lines(Path("copy/MMLU_Pro/data/validation-0.jsonl"), sample_rows("mmlu-pro/validation"))
    write_lines(Path("copy/mmmu-pro.jsonl"), sample_rows("mmmu-pro/standard4"))
    assert {
        column.key: len(column.questions) for column in parse_key(json.loads(build_key(Path("copy"))))
    } == {
        "mmmu_pro_standard_4_direct": 4,
        "mmmu_pro_standard_4_cot": 4,
        "mmlu_pro_tool": 6,
        "mmlu_pro_cot": 6,
    }
    with pytest.raises(MumuError, match="no file or folder named after a track"):
        build_key(Path("copy/MMLU_Pro"))
