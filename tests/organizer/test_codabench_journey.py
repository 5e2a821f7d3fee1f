"""The organizer's guide, on the fake server and on a real one.

For a real one, set MUMU_TEST_CODABENCH to its address and MUMU_TEST_CODABENCH_PASSWORD to the password of its
accounts `organizer`, `alice` and `bob`. Use a server of your own: the test publishes a competition there.
"""

import io
import os
import time
import zipfile
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from mumu.bundle.record import read_competition_record
from mumu.bundle.settings import SCORED_PHASES
from mumu.codabench.client import Platform
from mumu.codabench.resources import Upload
from mumu_scoring import load_reference, score_submission
from mumu_scoring.common.codabench_worker import LEADERBOARD_COLUMNS
from tests.organizer.helpers import real_settings, upload_for
from tests.organizer.platform_server import PASSWORD

pytestmark = pytest.mark.slow


@pytest.fixture(params=["fake", "live"])
def server(request, monkeypatch):
    if request.param == "fake":
        url, password = request.getfixturevalue("api").url, PASSWORD
    elif url := os.environ.get("MUMU_TEST_CODABENCH"):
        password = os.environ["MUMU_TEST_CODABENCH_PASSWORD"]
    else:
        pytest.skip("MUMU_TEST_CODABENCH names no server")
    for name, value in {"URL": url, "TOKEN": "", "USERNAME": "organizer", "PASSWORD": password}.items():
        monkeypatch.setenv(f"CODABENCH_{name}", value)
    return url, password


def test_a_challenge_from_the_bundle_to_the_released_scores(server, cli, build, real_challenge, tmp_path):
    url, password = server
    accounts = {name: Platform(url) for name in ("organizer", "alice", "bob")}
    for name, account in accounts.items():
        account.log_in(name, password)
    organizer, start = accounts["organizer"], datetime.now(UTC) - timedelta(days=1)

    def bundle(public_end, private_end):
        dates = start - timedelta(days=1), start, public_end, private_end
        caps = {"max_submissions_per_day": 9}
        settings = real_settings(
            tmp_path,
            dates,
            public_test=caps | {"max_submissions": 2},
            private_test=caps | {"max_submissions": 9},
        )
        return build(tmp_path / "outputs/bundle.zip", challenge=real_challenge, settings=settings)

    def submit(account, phase, path, **fields):
        number = accounts[account].submit(competition, phases[phase], path, **fields)
        while row(number).is_running:
            time.sleep(1)
        return number

    def row(number):
        return organizer.ask("GET", f"/api/submissions/{number}/", Upload)

    def shown(number):
        return {score.column_key: float(score.score) for score in row(number).scores}

    def expected(path, split):
        scores = score_submission(path, load_reference(references / split)).rounded
        return {key: scores[key] for key in LEADERBOARD_COLUMNS}

    def board(phase):
        rows = httpx.get(f"{url}/api/phases/{phases[phase]}/get_leaderboard/", trust_env=False).json()
        return {entry["owner"]: entry["id"] for entry in rows["submissions"]}

    def soon():
        time.sleep(1)
        return datetime.now(UTC)

    created = cli("codabench", "upload", bundle(start + timedelta(days=2), start + timedelta(days=3)))
    competition = int(created.split()[2].rstrip(":"))
    references = real_challenge / read_competition_record(real_challenge).references
    phases = dict(zip(SCORED_PHASES, (phase.id for phase in organizer.phases(competition)), strict=True))
    assert "No finding" in cli("codabench", "verify", competition, "--publish")
    assert [upload for phase in phases.values() for upload in organizer.uploads(phase)] == []

    # Everything that the competition names can be downloaded without a login, and holds no secret.
    contents = []
    for phase in Platform(url).phases(competition):
        for data in phase.data_sets.values():
            reply = httpx.get(f"{url}/datasets/download/{data.key}/", follow_redirects=True, trust_env=False)
            with zipfile.ZipFile(io.BytesIO(reply.content)) as archive:
                contents += map(archive.read, archive.namelist())
    assert (real_challenge / "validation/annotations.jsonl").read_bytes() in contents
    assert not [content for content in contents if b"purple triangle" in content or b"blue circle" in content]
    assert not {path.read_bytes() for path in real_challenge.glob("private_test/images/*")} & set(contents)

    for team in ("alice", "bob"):
        accounts[team].ask("POST", f"/api/competitions/{competition}/register/", dict)
    teams = tmp_path / "teams.csv"
    teams.write_text("team name,codabench username,affiliation\nA,Alice,Lab\nC,carol,Lab\n")
    report = cli("codabench", "approve", competition)
    assert "Approved: alice." in report and "not in the list: bob." in report and "yet: carol." in report
    teams.write_text(teams.read_text() + "B,bob,Lab\n")
    assert "Approved: bob." in cli("codabench", "approve", competition)

    def zipped(name, split, correct):
        return upload_for(real_challenge / split, tmp_path / name, correct)

    weak, strong = zipped("weak.zip", "public_test", 2), zipped("strong.zip", "public_test", 5)
    first = submit("alice", "public_test", weak)
    assert set(shown(first).values()) == {-1}
    cli("codabench", "score", competition)
    assert (shown(first), board("public_test")) == (expected(weak, "public_test"), {"alice": first})

    # Deleting an upload frees its place on Codabench, but not here.
    second = submit("alice", "public_test", strong)
    cli("codabench", "score", competition)
    accounts["alice"].ask("DELETE", f"/api/submissions/{first}/", dict)
    third = submit("alice", "public_test", zipped("third.zip", "public_test", 6))
    early = submit("bob", "private_test", zipped("early.zip", "private_test", 6))
    rejected = submit("bob", "private_test", weak)
    cli("codabench", "score", competition)
    assert (shown(second), board("public_test")) == (expected(strong, "public_test"), {"alice": second})
    assert (shown(third)["final"], shown(early)["final"], row(rejected).status) == (-3, -2, "Failed")
    logs = {log.name: log.data_file for log in accounts["bob"].details(rejected).logs}
    assert "The submission was rejected" in httpx.get(logs["scoring_stderr"], trust_env=False).text

    public_end = soon()
    assert "Files replaced: 0" in cli(
        "codabench", "upload", bundle(public_end, public_end + timedelta(days=1)), competition
    )
    soon()
    lost = submit("bob", "private_test", zipped("bob-private_test.zip", "private_test", 1))
    time.sleep(2)
    last = zipped("alice-private_test.zip", "private_test", 4)
    held = submit("alice", "private_test", last)
    assert "closes: 1." in cli("codabench", "score", competition)
    assert (shown(lost)["final"], shown(held)["final"], board("private_test")) == (-4, -1, {})
    pulled = tmp_path / f"outputs/competition-{competition}/private_test"
    assert (pulled / f"{held}.zip").read_bytes() == last.read_bytes() and not (
        pulled / f"{lost}.zip"
    ).exists()

    private_end = soon()
    cli("codabench", "upload", bundle(public_end, private_end), competition)
    soon()
    stated = (private_end - timedelta(seconds=1)).isoformat()
    late = submit("bob", "private_test", zipped("late.zip", "private_test", 5), created_when=stated)
    assert row(late).created_when < private_end
    cli("codabench", "score", competition)
    assert (shown(held), shown(late)["final"]) == (expected(last, "private_test"), -2)
    assert board("private_test") == {"alice": held}
    assert "Updated 0 upload(s)" in cli("codabench", "score", competition)
