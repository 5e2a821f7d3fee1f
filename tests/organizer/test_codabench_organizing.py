"""Upload, verify and score on the fake server, with what goes wrong."""

import shutil
import time
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from mumu.codabench.client import Platform
from mumu.ranking import score_cache
from mumu_scoring.common.errors import MumuError
from mumu_scoring.split import load_split, write_split_files
from tests.organizer.helpers import real_settings, upload_for, zip_bytes
from tests.organizer.platform_server import DROP, LOSE_ANSWER, TOKEN

DATES = [datetime.now(UTC) + timedelta(days=days) for days in (-2, -1, 1, 2)]


@pytest.fixture
def upload(api, cli, build, real_challenge, tmp_path, monkeypatch):
    """upload(*competition, **phases) builds a bundle, and creates or updates the competition."""
    monkeypatch.setenv("CODABENCH_URL", api.url)
    monkeypatch.setenv("CODABENCH_TOKEN", TOKEN)

    def run(*competition, dates=DATES, **phases):
        settings = real_settings(tmp_path, dates, **phases)
        bundle = build(tmp_path / "outputs/bundle.zip", challenge=real_challenge, settings=settings)
        return cli("codabench", "upload", bundle, *competition)

    return run


@pytest.fixture
def submit(api, real_challenge, tmp_path):
    def run(team, correct, split="public_test"):
        phase = api.competition["phases"][split == "public_test"]["id"]
        with Platform(api.url, f"token{team}") as platform:
            path = upload_for(real_challenge / split, tmp_path / "submission.zip", correct)
            return api.rows[platform.submit(5, phase, path)]

    return run


def final(row):
    return float(row["scores"][0]["score"])


def test_verify_finds_labels_and_an_update_takes_them_off_the_server(api, cli, upload):
    upload(public_test={"sealed": False}, private_test={"sealed": False})
    report = cli("codabench", "verify", 5, "--publish", status=1)
    for secret in ("the labels of public_test", "the labels of private_test", "images of private_test"):
        assert f"gives anyone {secret}" in report
    assert not api.competition["published"]
    api.competition["pages"].append({"id": 1, "title": "News", "content": "Welcome."})

    assert "Files replaced: 3" in upload(5)
    assert "No finding" in cli("codabench", "verify", 5)
    references = [api.content(key) for key, data in api.data.items() if data["type"] == "reference_data"]
    assert [b"labels/" in content for content in references] == [True, False, False]
    assert api.competition["pages"][-1]["content"] == "Welcome."
    assert api.competition["leaderboards"][0]["submission_rule"] == "Add_And_Delete"


def test_verify_finds_a_broken_phase_a_changed_file_and_a_queues_password(api, cli, upload):
    upload()
    validation, public, private = api.competition["phases"]
    api.tasks[private["id"]]["reference_data"] = api.add_data(
        "reference_data", "private_test.zip", b"cut off"
    )
    public["public_data"] = api.add_data("public_data", "data.zip", zip_bytes({"hint.txt": b"blue circle"}))
    validation["max_submissions_per_day"] = 99
    api.competition["pages"][0]["content"] += " Look for a purple triangle."
    api.competition["queue"] = {"broker_url": "pyamqp://user:hunter2@127.0.0.1/vhost"}
    report = cli("codabench", "verify", 5, status=1)
    for finding in (
        "Private test: reference_data cannot be downloaded",
        "Private test is broken",
        "Public test: public_data differs",
        'hint.txt: the novel name "blue circle"',
        "max_submissions_per_day is 99",
        "The page Overview differs",
        'Overview: the novel name "purple triangle"',
        "the password of your queue",
    ):
        assert finding in report
    assert "hunter2" not in report and api.rows == {}


def test_a_mismatch_of_competition_bundle_and_challenge_is_refused(api, cli, upload, real_challenge, bundle):
    upload()
    assert "left to Codabench's editor" in cli("codabench", "upload", bundle, 5, status=2)
    api.competition["phases"][1]["end"] = "2100-01-01 00:00:00Z"
    assert "Codabench shows something else" in cli("codabench", "score", 5, status=2)
    other = shutil.copytree(real_challenge, real_challenge.with_name("other"))
    (other / "competition.json").unlink()
    assert "No bundle was built" in cli("codabench", "score", 5, "--challenge", other, status=2)
    labels = other / "public_test/annotations.jsonl"
    labels.write_text(labels.read_text().partition("\n")[2])
    assert "was not built from" in cli("codabench", "verify", 5, "--challenge", other, status=2)


def test_scoring_resumes_after_faults_and_does_nothing_twice(api, cli, upload, submit, monkeypatch):
    upload()
    scored, score = [], score_cache.score_validated
    monkeypatch.setattr(score_cache, "score_validated", lambda *a, **k: scored.append(1) or score(*a, **k))
    strong, weak = submit("alice", 5), submit("alice", 2)
    paths = [f"/api/submission_scores/{score['id']}/" for score in strong["scores"]]
    api.faults = {paths[3]: [LOSE_ANSWER], paths[5]: [(500, b"", {})]}
    for _ in range(2):
        assert "Run the command again" in cli("codabench", "score", 5, "--retries", 0, status=2)
        assert (final(strong), strong["on_leaderboard"]) == (-1, False)
    cli("codabench", "score", 5)
    assert final(strong) > final(weak) > 0 and len(scored) == 2
    assert (strong["on_leaderboard"], weak["on_leaderboard"]) == (True, False)
    patched = [path for method, path, _ in api.requests if method == "PATCH"]
    assert sorted(patched) == sorted([*set(patched), paths[5]]) and len(patched) == 17


def test_the_board_is_put_right_whatever_was_done_to_it(api, cli, upload, submit):
    upload()
    weak, strong = submit("alice", 2), submit("alice", 5)
    cli("codabench", "score", 5)
    right = final(weak)
    weak["scores"][0]["score"], weak["on_leaderboard"], strong["on_leaderboard"] = "99", True, False
    weak["scores"].append({"id": 9999, "column_key": "final", "score": "50"})
    cli("codabench", "score", 5)
    assert (final(weak), float(weak["scores"][-1]["score"])) == (right, 0)
    assert (strong["on_leaderboard"], weak["on_leaderboard"]) == (True, False)


@pytest.mark.parametrize("sealed", [False, True])
def test_the_best_validation_upload_gets_onto_the_board_whoever_scores_it(cli, upload, submit, sealed):
    upload(dates=[date + timedelta(days=1.5) for date in DATES], validation={"sealed": sealed})
    rows = [submit("bob", correct, "validation") for correct in (2, 5, 3)]
    assert (final(rows[0]) == -1) == sealed
    cli("codabench", "score", 5)
    assert [row["on_leaderboard"] for row in rows] == [False, True, False] and min(map(final, rows)) > 0


def test_a_rerun_stands_for_an_upload_that_failed_and_corrected_labels_count(
    api, cli, upload, submit, real_challenge
):
    upload()
    failed = submit("alice", 5)
    rerun = api.add_row(999, "alice", failed["phase"], failed["data"], time.time(), scores=failed["scores"])
    failed |= {"status": "Failed", "scores": []}
    cli("codabench", "score", 5)
    assert (failed["on_leaderboard"], rerun["on_leaderboard"]) == (False, True)
    before = final(rerun)
    split = load_split(real_challenge / "public_test")
    first, *others = split.records()
    write_split_files(
        split.folder, split.categories, [replace(first, tags=others[-1].tags), *others], split.info
    )
    cli("codabench", "score", 5)
    assert 0 < final(rerun) < before


def test_watching_outlasts_a_lost_server_and_an_upload_that_cannot_be_scored(
    api, cli, upload, submit, monkeypatch
):
    upload()
    rows, score = [], score_cache.score_validated

    def lose_the_server():
        rows.extend([submit("alice", 3), submit("bob", 4)])
        api.faults["/api/competitions/5/"] = [DROP]

    def fail_once(*_, **__):
        monkeypatch.setattr(score_cache, "score_validated", score)
        raise MumuError("Java was killed.")

    def check_only_one_waits():
        assert [final(row) > 0 for row in rows] == [False, True]

    def stop():
        raise KeyboardInterrupt

    pauses = [lose_the_server, lambda: monkeypatch.setattr(score_cache, "score_validated", fail_once)]
    pauses += [check_only_one_waits, stop]
    monkeypatch.setattr("mumu.commands.codabench.sleep", lambda _: pauses.pop(0)())
    report = cli("codabench", "score", 5, "--watch", "--retries", 0, status=130)
    assert "Java was killed" in report and "/api/competitions/5/ failed" in report
    assert all(row["on_leaderboard"] and final(row) > 0 for row in rows)
