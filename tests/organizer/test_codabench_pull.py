import json
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from mumu.codabench.client import Platform, platform_address
from mumu.codabench.pulling import pull_phase
from mumu_scoring.common.errors import MumuError
from tests.organizer.helpers import zip_bytes
from tests.organizer.platform_server import CUT, DROP, PASSWORD, TOKEN

LIST = "/api/submissions/"
NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


def content_of(number):
    return zip_bytes({"predictions.json": str(number).encode()})


def add(api, number, name="submission.zip", *, minute=0, owner=None, **changes):
    """An upload at that many minutes past noon. Returns the path of its ZIP in the storage."""
    when = NOON.timestamp() + 60 * minute
    key = api.add_data("submission", name, when=when)
    path = api.storage.path_of(api.data[key]["file"])
    api.storage.objects[path] = content_of(number), when
    answers = {"team_name": f"Équipe {number}", "codabench_username": f"user{number}", "affiliation": "Lab"}
    api.add_row(number, owner or f"user{number}", 7, key, when, **{"fact_sheet_answers": answers} | changes)
    return path


@pytest.fixture(autouse=True)
def stored(api):
    """The paths of the three uploads that each test starts with."""
    api.competition["phases"] = [{"id": 7, "name": "Private test"}, {"id": 8, "name": "Reproduction"}]
    return {number: add(api, number) for number in (1, 2, 3)}


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=seconds.append))
    return seconds


@pytest.fixture
def pull(api, waits, tmp_path):
    def run(phase=7, token=TOKEN):
        with Platform(api.url, token, retries=3) as platform:
            return pull_phase(platform, phase, tmp_path)

    return run


@pytest.fixture
def command(api, cli, monkeypatch):
    def run(*arguments, status=0, **account):
        for name, value in ({"URL": api.url, "TOKEN": "", "USERNAME": "", "PASSWORD": ""} | account).items():
            monkeypatch.setenv(f"CODABENCH_{name}", value)
        return cli("codabench", *arguments, "--retries", 0, status=status)

    return run


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_command_writes_each_zip_and_its_record(command, stored, tmp_path):
    assert "3 submission(s) from 3 account(s)" in command("pull", "--phase", 7, TOKEN=TOKEN)
    folder = tmp_path / "outputs" / "phase-7"
    assert names(folder) == [".gitignore", ".pulled", "1.json", "1.zip", "2.json", "2.zip", "3.json", "3.zip"]
    assert (folder / "2.zip").read_bytes() == content_of(2)
    assert json.loads((folder / "2.json").read_bytes()) == {
        "format_version": 2,
        "id": 2,
        "owner": "user2",
        "created_when": "2026-03-01T12:00:00Z",
        "status": "Finished",
        "phase": 7,
        "fact_sheet": {"team_name": "Équipe 2", "codabench_username": "user2", "affiliation": "Lab"},
        "stored_when": "2026-03-01T12:00:00Z",
        "seen_when": "2026-03-01T12:00:00Z",
        "storage_key": stored[2],
        "storage_fault": None,
        "reruns": [],
    }


def test_the_account_comes_from_the_environment(command):
    assert "Private test" in command("phases", 5, USERNAME="organizer", PASSWORD=PASSWORD)
    assert "password" in command("phases", 5, USERNAME="organizer", PASSWORD="other", status=2)
    assert "Set CODABENCH_TOKEN" in command("pull", "--phase", 7, status=2)


def test_a_failed_download_keeps_the_others_and_a_second_run_fetches_only_it(
    api, stored, command, pull, tmp_path
):
    api.storage.faults[stored[2]], api.rows[1]["status"] = [CUT], "Running"
    assert "Do not rank yet" in command("pull", "--phase", 7, "--out", ".", TOKEN=TOKEN, status=2)
    assert names(tmp_path) == ["1.json", "1.zip", "3.json", "3.zip"]
    api.rows[1]["status"] = api.rows[3]["status"] = "Failed"
    pulled = pull()
    assert pulled.downloaded == [2]
    # Once an upload has finished, it cannot give its place under the cap back.
    assert [pulled.records[number].status for number in (1, 3)] == ["Failed", "Finished"]


def test_pages_are_asked_of_the_platform_whatever_their_links_say(api, pull):
    add(api, 4)
    api.rows["again"], api.page_size = api.rows[4], 2
    add(api, 5)
    assert pull().downloaded == [1, 2, 3, 4, 5]
    assert [path for _, path, _ in api.storage.requests if "/api/" in path] == []


def test_pages_that_run_in_a_circle_stop(api, pull):
    api.faults[LIST] = [(200, {"results": [], "next": "?phase=7"}, {})]
    with pytest.raises(MumuError, match="circle"):
        pull()


def test_passing_failures_are_retried_with_growing_waits(api, stored, pull, waits, tmp_path):
    api.faults[LIST] = [(429, {}, {"Retry-After": "7"}), (502, b"<html>", {}), DROP]
    api.storage.faults[stored[1]] = [CUT, (503, b"", {"Retry-After": "Mon, 01 Jan 2001 00:00:00 GMT"})]
    assert pull().failed == {}
    assert waits[0] == 7
    assert [0.5 <= wait / most <= 1 for wait, most in zip(waits[1:], (1, 2, 0.5, 1), strict=True)] == [
        True
    ] * 4
    assert (tmp_path / "1.zip").read_bytes() == content_of(1)


def test_only_a_failed_upload_may_be_no_zip(api, stored, pull, tmp_path):
    api.rows[2]["status"] = "Failed"
    api.storage.faults = {stored[number]: [(200, b"<html>", {})] for number in (1, 2)}
    pull()
    assert [(tmp_path / f"{number}.zip").read_bytes() for number in (1, 2)] == [content_of(1), b"<html>"]


def test_a_proxy_does_not_get_an_unencrypted_token(api, pull, monkeypatch):
    monkeypatch.setenv("http_proxy", api.storage.url)
    monkeypatch.setenv("no_proxy", "")
    assert pull().downloaded == [1, 2, 3]


def test_storage_redirects_are_followed_and_the_apis_are_not(api, stored, pull, tmp_path):
    elsewhere = {"Location": f"{api.storage.url}{stored[3]}?Signature=secret"}
    api.storage.faults[stored[1]] = [(302, b"", elsewhere)]
    pull()
    assert (tmp_path / "1.zip").read_bytes() == content_of(3)
    api.faults[LIST] = [(302, b"", elsewhere)]
    with pytest.raises(MumuError, match="redirect"):
        pull()


def test_children_are_left_out_and_odd_fact_sheets_are_kept_readable(api, pull, tmp_path):
    answers = {1: None, 2: ["x"], 3: {"team_name": 42, "other": "x"}}
    for number, value in answers.items():
        api.rows[number]["fact_sheet_answers"] = value
    add(api, 4, parent=1)
    assert pull().downloaded == [1, 2, 3]
    sheets = [json.loads((tmp_path / f"{number}.json").read_bytes())["fact_sheet"] for number in answers]
    assert sheets == [None, None, {"team_name": "42", "codabench_username": "", "affiliation": ""}]


def test_one_folder_holds_one_phase(pull):
    pull()
    with pytest.raises(MumuError, match="submissions of phase 7"):
        pull(phase=8)


@pytest.mark.parametrize(
    ("options", "faults", "message"),
    [
        ({"token": "wrong"}, [], "Check the token"),
        ({"token": "two\nlines"}, [], "letters and digits"),
        ({"phase": 99}, [], "Check the id"),
        ({}, [(200, b"<html>", {})], "sent no JSON"),
        ({}, [(200, [{"id": "../x"}], {})], "list of submissions"),
        ({}, [(500, b"", {})] * 4, "status 500"),
        ({}, [(429, b"", {"Retry-After": "7200"})], "a wait of 120 minutes"),
    ],
)
def test_lasting_failures_are_explained(api, pull, tmp_path, options, faults, message):
    api.faults[LIST] = faults
    with pytest.raises(MumuError, match=message):
        pull(**options)
    assert names(tmp_path) == []


def test_the_address_must_protect_the_token():
    """This only parses addresses, and asks none of them."""
    assert platform_address("https://bench.invalid/competitions/5/?key=1#/x") == "https://bench.invalid/"
    for url in ("http://bench.invalid", "bench.invalid", "https://me:secret@bench.invalid"):
        with pytest.raises(MumuError, match="https://"):
            platform_address(url)


def test_an_upload_that_was_rerun_counts_once_at_its_own_time(api, pull):
    api.rows[1]["status"] = "Failed"
    api.add_row(4, "user1", 7, api.rows[1]["data"], NOON.timestamp() + 86400)
    for downloaded in ([1, 2, 3], []):
        pulled = pull()
        assert (pulled.downloaded, pulled.reruns) == (downloaded, {4: 1})
        assert (pulled.records[1].status, pulled.records[1].uploaded) == ("Finished", NOON)


@pytest.mark.parametrize(
    ("stated", "stored_minute", "queued_minute", "minute", "doubted"),
    [
        pytest.param("12:00", 0, 10, 0, False, id="a slow queue"),
        pytest.param("12:00", 9, 9, 9, True, id="backdated a little"),
        pytest.param("12:00", 0, 50, 50, True, id="stored in time, submitted later and backdated"),
        pytest.param("12:00", 40, 0, 40, True, id="the ZIP was written again"),
        pytest.param("18:00", 0, 0, 0, True, id="dated ahead"),
    ],
)
def test_the_servers_clocks_decide_the_time(api, pull, stated, stored_minute, queued_minute, minute, doubted):
    path = add(api, 4, minute=queued_minute, created_when=f"2026-03-01T{stated}:00Z")
    api.storage.objects[path] = content_of(4), NOON.timestamp() + 60 * stored_minute
    record = pull().records[4]
    assert (record.uploaded, bool(record.time_doubt)) == (NOON.replace(minute=minute), doubted)


@pytest.mark.parametrize(
    ("owner", "minute", "pull_between", "kept"),
    [("carol", 5, False, [5]), ("carol", 5, True, [4, 5]), ("bob", 5, False, [5]), ("carol", 0, False, [])],
)
def test_uploads_that_share_a_storage_key_never_get_each_others_bytes(
    api, pull, tmp_path, owner, minute, pull_between, kept
):
    shared = add(api, 4, "bob-private_test.zip", owner="bob")
    if pull_between:
        pull()
    assert add(api, 5, "carol-private_test.zip", owner=owner, minute=minute) == shared
    for _ in range(2):
        records = pull().records
        assert [number for number in (4, 5) if not records[number].storage_fault] == kept
        saved = {int(path.stem): path.read_bytes() for path in tmp_path.glob("[45].zip")}
        assert saved == {number: content_of(number) for number in kept}


def test_an_upload_that_names_anothers_file_does_not_get_it(api, pull, tmp_path):
    api.add_row(4, "carol", 7, api.rows[1]["data"], NOON.timestamp() + 60)
    assert "submission 1 by user1" in pull().records[4].storage_fault
    assert (tmp_path / "1.zip").exists() and not (tmp_path / "4.zip").exists()


def test_a_folder_of_the_first_release_gains_the_evidence_and_loses_a_wrong_zip(api, pull, tmp_path):
    add(api, 4, "bob-private_test.zip")
    add(api, 5, "carol-private_test.zip", minute=5)
    for number, content in {1: b"kept", 4: content_of(5), 9: b"deleted since"}.items():
        old = {"format_version": 1, "id": number, "owner": f"user{number}", "phase": 7, "status": "Finished"}
        old |= {"created_when": NOON.isoformat(), "fact_sheet": None}
        (tmp_path / f"{number}.json").write_text(json.dumps(old))
        (tmp_path / f"{number}.zip").write_bytes(content)
    records = pull().records
    assert ((tmp_path / "1.zip").read_bytes(), records[1].time_doubt) == (b"kept", None)
    assert records[4].storage_fault and not (tmp_path / "4.zip").exists()
    assert records[9].uploaded == NOON and "uploader can set" in records[9].time_doubt


@pytest.mark.parametrize("name", ["1.json", "1.zip"])
def test_a_users_file_is_neither_replaced_nor_taken_for_an_upload(pull, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(MumuError, match=name):
        pull()
    assert names(tmp_path) == [name]


def test_a_damaged_record_is_written_anew(pull, tmp_path):
    pull()
    whole = (tmp_path / "1.json").read_bytes()
    (tmp_path / "1.json").write_bytes(whole[:20])
    assert pull().downloaded == []
    assert (tmp_path / "1.json").read_bytes() == whole
