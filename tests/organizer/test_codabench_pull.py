import json
from types import SimpleNamespace

import pytest

from mumu.codabench import Platform, pull_phase
from mumu.codabench.client import platform_address
from mumu_scoring.common.errors import MumuError
from tests.organizer.platform_server import CUT, DROP, TOKEN, Api, Storage, content_of, row, serving

LIST = "/api/submissions/"


@pytest.fixture
def api():
    with serving(Storage()) as storage, serving(Api(storage)) as server:
        yield server
    assert [token for _, token in storage.requests if token] == []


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
def command(api, mumu, tmp_path):
    def run(*arguments, status=0, **account):
        values = {"URL": api.url, "TOKEN": "", "USERNAME": "", "PASSWORD": ""} | account
        env = {f"CODABENCH_{name}": value for name, value in values.items()}
        done = mumu("codabench", *arguments, "--retries", 0, status=status, env=env, cwd=tmp_path)
        assert TOKEN not in done.stdout + done.stderr
        assert "Signature" not in done.stdout + done.stderr
        return done

    return run


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_command_writes_each_zip_and_its_record(command, tmp_path):
    assert "3 submission(s) from 3 account(s)" in command("pull", "--phase", 7, TOKEN=TOKEN).stdout
    folder = tmp_path / "outputs" / "phase-7"
    assert names(folder) == [".gitignore", "1.json", "1.zip", "2.json", "2.zip", "3.json", "3.zip"]
    assert (folder / "2.zip").read_bytes() == content_of(2)
    assert json.loads((folder / "2.json").read_bytes()) == {
        "format_version": 1,
        "id": 2,
        "owner": "user2",
        "created_when": "2027-03-01T12:00:00.250000+00:00",
        "status": "Finished",
        "phase": 7,
        "fact_sheet": {"team_name": "Équipe 2", "codabench_username": "user2", "affiliation": "Lab"},
    }


def test_the_account_comes_from_the_environment(command):
    assert "Private test" in command("phases", 5, USERNAME="organizer", PASSWORD="pass word").stdout
    assert "password" in command("phases", 5, USERNAME="organizer", PASSWORD="other", status=2).stderr
    assert "Set CODABENCH_TOKEN" in command("pull", "--phase", 7, status=2).stderr


def test_a_failed_download_keeps_the_others_and_a_second_run_fetches_only_it(api, command, pull, tmp_path):
    api.storage.faults["/2.zip"] = [CUT]
    assert "Do not rank yet" in command("pull", "--phase", 7, "--out", ".", TOKEN=TOKEN, status=2).stderr
    assert names(tmp_path) == ["1.json", "1.zip", "3.json", "3.zip"]
    api.rows[0]["status"] = "Failed"
    assert pull().downloaded == [2]
    assert json.loads((tmp_path / "3.json").read_bytes())["status"] == "Failed"


def test_pages_are_asked_of_the_platform_whatever_their_links_say(api, pull):
    api.rows, api.page_size = [row(number) for number in (5, 4, 4, 3, 2, 1)], 2
    assert pull().downloaded == [1, 2, 3, 4, 5]
    assert [path for path, _ in api.storage.requests if "/api/" in path] == []


def test_pages_that_run_in_a_circle_stop(api, pull):
    api.faults[LIST] = [(200, {"results": [], "next": "?phase=7"}, {})]
    with pytest.raises(MumuError, match="circle"):
        pull()


def test_passing_failures_are_retried_with_growing_waits(api, pull, waits, tmp_path):
    api.faults[LIST] = [(429, {}, {"Retry-After": "7"}), (502, b"<html>", {}), DROP]
    api.storage.faults["/1.zip"] = [CUT, (503, b"", {"Retry-After": "Mon, 01 Jan 2001 00:00:00 GMT"})]
    assert pull().failed == {}
    assert waits[0] == 7
    assert [0.5 <= wait / most <= 1 for wait, most in zip(waits[1:], (1, 2, 0.5, 1), strict=True)] == [
        True
    ] * 4
    assert (tmp_path / "1.zip").read_bytes() == content_of(1)


def test_only_a_failed_upload_may_be_no_zip(api, pull, tmp_path):
    api.rows = [row(2, status="Failed"), row(1)]
    api.storage.faults = {f"/{number}.zip": [(200, b"<html>", {})] for number in (1, 2)}
    pull()
    assert [(tmp_path / f"{number}.zip").read_bytes() for number in (1, 2)] == [content_of(1), b"<html>"]


def test_a_proxy_does_not_get_an_unencrypted_token(api, pull, monkeypatch):
    monkeypatch.setenv("http_proxy", api.storage.url)
    monkeypatch.setenv("no_proxy", "")
    assert pull().downloaded == [1, 2, 3]


def test_storage_redirects_are_followed_and_the_apis_are_not(api, pull, tmp_path):
    elsewhere = {"Location": f"{api.storage.url}/9.zip?Signature=secret"}
    api.storage.faults["/1.zip"] = [(302, b"", elsewhere)]
    pull()
    assert (tmp_path / "1.zip").read_bytes() == content_of(9)
    api.faults[LIST] = [(302, b"", elsewhere)]
    with pytest.raises(MumuError, match="redirect"):
        pull()


def test_children_are_left_out_and_odd_fact_sheets_are_kept_readable(api, pull, tmp_path):
    answers = {1: None, 2: ["x"], 3: {"team_name": 42, "other": "x"}}
    api.rows = [
        *(row(number, fact_sheet_answers=value) for number, value in answers.items()),
        row(4, parent=1),
    ]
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


def test_an_upload_that_was_rerun_counts_once_at_its_own_time(api, pull, tmp_path):
    later = {"owner": "user1", "created_when": "2027-04-01T12:00:00Z"}
    api.rows, api.reruns = [row(3, **later), row(2, **later), row(1, status="Failed")], {3: 1}
    pulled = pull()
    assert (pulled.downloaded, pulled.reruns) == ([1, 2], {3: 1})
    record = json.loads((tmp_path / "1.json").read_bytes())
    assert (record["status"], record["created_when"][:10]) == ("Finished", "2027-03-01")


@pytest.mark.parametrize("name", ["1.json", "1.zip"])
def test_a_users_file_is_neither_replaced_nor_taken_for_an_upload(pull, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(MumuError, match=name):
        pull()
    assert names(tmp_path) == [name]


def test_a_damaged_record_is_written_anew(api, pull, tmp_path):
    api.rows = [row(1), row(2)]
    pull()
    whole = (tmp_path / "1.json").read_bytes()
    (tmp_path / "1.json").write_bytes(whole[:20])
    assert pull().downloaded == []
    assert (tmp_path / "1.json").read_bytes() == whole
