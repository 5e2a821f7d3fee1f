import datetime
import json
import shutil

import pytest

from mumu.bundle import check_bundle
from mumu_scoring.common.archives import write_zip
from tests.organizer.helpers import changed_zip, read_zip, zip_bytes

REMOVED = object()


@pytest.fixture(scope="module")
def slim(bundle, tmp_path_factory):
    """The bundle with its images and source emptied, which the platform's rules do not look into."""
    kept = ("competition.yaml", "metadata.yaml", "reference.json", ".md", "logo.png")
    path = tmp_path_factory.mktemp("slim") / "bundle.zip"
    write_zip(path, {name: data if name.endswith(kept) else b"" for name, data in read_zip(bundle).items()})
    assert check_bundle(path).ok
    return path


def setting(path, value):
    def change(competition):
        *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
        for key in parents:
            competition = competition[key]
        if value is REMOVED:
            del competition[last]
        else:
            competition[last] = value

    return change


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        *((key, REMOVED, key) for key in ("version", "title", "image", "terms", "pages", "tasks", "phases")),
        ("version", 1.5, "version"),
        ("leaderboards", [], "leaderboards"),
        ("docker_image", REMOVED, "Python 3.7"),
        ("contact_email", "me", "no e-mail address"),
        ("queue", "mine", "vhost"),
        ("pages.0.file", "pages/none.md", "not in the ZIP"),
        ("tasks.1.index", 0, "Two tasks have the index 0"),
        ("tasks.0.scoring_program", REMOVED, "needs a name and a scoring_program"),
        ("tasks.0.reference_data", "reference/", "neither in the ZIP nor a UUID"),
        ("tasks.2.reference_data", "reference_data/private_test/", "Call it final_test"),
        ("phases.0.tasks", [9], "task 9"),
        ("phases.0.end", REMOVED, "needs an end"),
        ("phases.0.end", "2099-06-01 00:00:00", "at least a second after"),
        ("phases.0.end", "1999-01-01 00:00:00", "ends before it starts"),
        ("phases.0.end", datetime.datetime(2099, 5, 1, 12), "midnight"),
        ("phases.0.end", "2099-05-01 12:00:00+08:00", "offset"),
        ("phases.0.start", "soon", "not a date"),
        ("phases.0.auto_migrate_to_this_phase", True, "first phase"),
        ("phases.1.public_data", "reference_data", "holds reference data"),
        ("tasks.1.reference_data", "reference_data/validation", "not prepared with --hidden"),
        ("tasks.3.ingestion_only_during_scoring", True, "read the labels"),
        ("fact_sheet.team_name.is_required", True, "is_required"),
        ("fact_sheet.team_name.selection", REMOVED, "selection"),
        ("fact_sheet.team_name.help", "", "help"),
        ("fact_sheet.team_name.key", "team", "must be equal"),
        ("leaderboards.0.columns.1.key", "final", "two columns have the key final"),
        ("leaderboards.0.columns.1.title", "x" * 37, "36"),
        ("leaderboards.0.columns.1.sorting", "up", "sorting"),
        ("leaderboards.0.primary_index", 20, "no column 20"),
    ],
)
def test_a_fault_in_the_manifest_is_found(slim, tmp_path, path, value, message):
    faults = check_bundle(changed_zip(slim, tmp_path / "b.zip", manifest=setting(path, value))).faults
    assert any(message in fault for fault in faults), faults


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("competition.yaml", b"title: [", "not valid YAML"),
        ("pages/terms.md", b"", "is empty"),
        ("pages/rules.md", "é".encode("latin-1"), "not UTF-8"),
        ("pages/logo.png", b"<svg/>", "not a PNG"),
        ("scoring_program/metadata.yaml", None, "needs a metadata.yaml"),
        ("scoring_program/metadata.yaml", b"command: cd x && python3 score.py", "no shell runs it"),
        ("ingestion_program/ingest.py", None, "does not hold"),
    ],
)
def test_a_fault_in_a_file_is_found(slim, tmp_path, name, content, message):
    (fault,) = check_bundle(changed_zip(slim, tmp_path / "b.zip", {name: content})).faults
    assert message in fault


def test_a_program_may_be_a_zip(slim, tmp_path):
    program = zip_bytes({"metadata": b"command: python3 $program/s.py $input $output", "s.py": b""})
    change = setting("tasks.0.scoring_program", "program.zip")
    assert check_bundle(changed_zip(slim, tmp_path / "b.zip", {"program.zip": program}, change)).ok


def test_the_commands_exit_status(bundle, slim, cli, tmp_path):
    assert json.loads(cli("bundle", "check", bundle, "--json"))["ok"] is True
    write_zip(tmp_path / "outer.zip", {f"bundle/{name}": data for name, data in read_zip(slim).items()})
    assert "It is at bundle/competition.yaml" in cli("bundle", "check", tmp_path / "outer.zip", status=1)
    assert "Call it final.zip" in cli(
        "bundle", "check", shutil.copy(slim, tmp_path / "private.zip"), status=1
    )
    (tmp_path / "cut.zip").write_bytes(slim.read_bytes()[:5000])
    assert "not a readable ZIP" in cli("bundle", "check", tmp_path / "cut.zip", status=2)
