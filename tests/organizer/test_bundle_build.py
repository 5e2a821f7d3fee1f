import hashlib
import io
import json
import os
import shutil
import zipfile
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from msgspec.structs import replace

from mumu.bundle import check_bundle, load_settings, write_downloads
from mumu.bundle.record import read_competition_record
from mumu.bundle.settings import platform_date
from mumu.bundle.time_limit import fits_time_limit
from mumu_data import make_demo
from mumu_data.challenge import write_challenge_info
from mumu_scoring import load_reference, validate_submission
from mumu_scoring.common.codabench_worker import storage_name
from mumu_scoring.common.errors import MumuError
from mumu_scoring.rules import rules_with
from mumu_scoring.split import write_split_files
from tests.organizer.helpers import QUICK, QUICK_RULES, read_zip, real_settings, run, settings_from

KEY = "0b9e6f0c-5a54-4c57-9d0b-0f6a1d2c3e4f"
DATED = {
    "validation": {"start": "2027-01-01", "end": "2027-01-31"},
    "public_test": {"start": "2027-02-01", "end": "2027-02-28"},
    "private_test": {"start": "2027-03-01", "end": "2027-03-08 08:00+08:00"},
    "reproduction": {"start": "2027-03-09", "end": "2027-03-20"},
}
DATES = [datetime(2027, month, 1, tzinfo=UTC) for month in (1, 2, 3, 4)]


def competition_of(path):
    return yaml.safe_load(read_zip(path)["competition.yaml"])


def test_the_command_gives_the_same_bytes_from_a_moved_challenge_and_new_references(
    bundle, small_challenge, mumu, tmp_path
):
    moved = shutil.copytree(small_challenge.folder, tmp_path / "défi 1", copy_function=shutil.copyfile)
    for path in moved.rglob("*.json*"):
        os.utime(path, (1e9, 1e9))
    (tmp_path / "rules.json").write_text(json.dumps(QUICK))
    done = mumu("bundle", "--challenge", moved, "--rules", "rules.json", "--out", "again.zip", cwd=tmp_path)
    assert (tmp_path / "again.zip").read_bytes() == bundle.read_bytes()
    for setting in ("contact_email still has", "docker_image still has", "sample dates"):
        assert setting in done.stderr


def test_phases_tasks_and_leaderboard(bundle, unpacked):
    competition = competition_of(bundle)
    phases, tasks = competition["phases"], competition["tasks"]
    assert [phase["name"] for phase in phases] == [
        "Validation",
        "Public test",
        "Private test",
        "Reproduction",
    ]
    assert ["ingestion_program" in task for task in tasks] == [False, False, False, True]
    for phase, task in zip(phases[:3], tasks, strict=False):
        count = load_reference(unpacked / task["reference_data"]).scored_tag_count
        assert phase["description"].endswith(f" A covers {count} of the 63 tags.")
    hidden = [load_reference(unpacked / task["reference_data"]).hidden for task in tasks]
    assert hidden == [False, True, True, False]
    assert ("hide_output" in phases[2], phases[2]["max_submissions"]) == (False, 2)
    assert {phase["execution_time_limit"] for phase in phases} == {600}
    assert not [name for name in read_zip(bundle) if "private" in name]
    assert competition["registration_auto_approve"] is False
    assert list(competition["fact_sheet"]) == ["team_name", "codabench_username", "affiliation"]
    order = [(column["key"], column["sorting"]) for column in competition["leaderboards"][0]["columns"]]
    assert order[:4] == [
        ("final", "desc"),
        ("peak_memory_gb", "asc"),
        ("parameters_m", "asc"),
        ("detection", "desc"),
    ]


@pytest.mark.parametrize("name", ["validation", "public_test", "private_test"])
def test_a_download_has_images_ids_and_checksums_and_labels_only_if_public(unpacked, small_challenge, name):
    folder = unpacked / "public_data" / storage_name(name) / storage_name(name)
    ids = sorted(record.image_id for record in small_challenge.split(name).records())
    assert (folder / "image_ids.txt").read_text().split() == ids
    sums = [line.split("  ") for line in (folder / "SHA256SUMS").read_text().splitlines()]
    assert [hashlib.sha256((folder / image).read_bytes()).hexdigest() for _, image in sums] == [
        s for s, _ in sums
    ]
    assert len(sums) == len(ids)
    labels = {"annotations.jsonl", "categories.json", "split.json"} if name == "validation" else set()
    assert {path.name for path in folder.iterdir()} == {"images", "image_ids.txt", "SHA256SUMS", *labels}


def test_settings_reach_the_manifest_and_the_pages_and_end_the_warnings(build, tmp_path):
    phases = {**DATED, "reproduction": {**DATED["reproduction"], "images": 2, "execution_time_limit": 500}}
    settings = settings_from(
        tmp_path,
        title="<b>Défi</b> $1$",
        contact_email="a@uni.test",
        docker_image="uni/w:2",
        phases=phases,
    )
    out = build(tmp_path / "bundle.zip", settings=settings)
    assert check_bundle(out).warnings == ()
    files, private = read_zip(out), competition_of(out)["phases"][2]
    assert (private["start"], private["end"]) == ("2027-03-01 00:00:00", "2027-03-08 00:00:00")
    overview = files["pages/overview.md"].decode()
    assert overview.startswith("# &#60;b&#62;Défi&#60;/b&#62; &#36;1&#36;\n")
    assert "| Validation | 2027-01-01 00:00:00 | 2027-01-31 23:59:59 | 10 | 200 |" in overview
    assert b"<a@uni.test>" in files["pages/terms.md"]
    assert b"--deadline 450" in files["ingestion_program/metadata.yaml"]
    sample = json.loads(files["reference_data/reproduction/reproduction.json"])["image_ids"]
    assert len(sample) == 2 and set(sample) < set(
        files["starting_kit/image_ids/validation.txt"].decode().split()
    )
    assert files["input_data/reproduction/image_ids.txt"].decode().split() == sample


def test_the_pages_and_the_kit_take_their_numbers_from_the_rules(build, small_challenge, tmp_path):
    changes = {
        "limits": {"parameters_m": 250, "caption_tokens": 17},
        "efficiency": {"preset": "memory"},
        "detection": {"novel_weight": 0.7},
        "prizes": {"currency": "EUR", "amounts": [12000, 500]},
        "tags": {
            "quality": ["quality_good", "blur", "low_contrast", "noise", "overexposure", "underexposure"]
        },
    }
    rules = rules_with(QUICK | changes)
    files = read_zip(build(tmp_path / "bundle.zip", rules=rules, references=tmp_path / "references"))
    pages = "".join(
        files[name].decode() for name in files if name.startswith("pages/") and name.endswith(".md")
    )
    for text in (
        "250 M parameters",
        "17 tokens",
        "1 + 0.03125 × peak",
        "0.3 × mAP_base",
        "| 1 | 12,000 EUR |",
    ):
        assert text in pages
    for text in ("500 M", "30 tokens", "CNY", "{{", "low_light", "SPICE", "CLIPScore"):
        assert text not in pages
    assert yaml.safe_load(files["starting_kit/rules.yaml"])["limits"]["caption_tokens"] == 17
    template_tags = yaml.safe_load(files["starting_kit/template/model/config.yaml"])["quality_tags"]
    assert template_tags == [None, "overexposure", "low_contrast", None]
    (tmp_path / "predictions.json").write_text(pages.split("```json")[1].split("```")[0])
    assert validate_submission(tmp_path / "predictions.json", rules=rules).ok


def test_images_can_be_hosted_elsewhere_or_named_by_uuid(build, small_challenge, bundle, tmp_path):
    link = "https://data.example.org/public_(1).zip"
    phases = {
        "public_test": {"images_url": link},
        "private_test": {"images_uuid": KEY},
        "reproduction": {"images_uuid": KEY},
    }
    settings = settings_from(tmp_path, phases=phases, training_data_url="https://data.example.org/t.zip")
    out = build(tmp_path / "bundle.zip", settings=settings)
    files, competition = read_zip(out), competition_of(out)
    assert competition["phases"][2]["public_data"] == competition["tasks"][3]["input_data"] == KEY
    assert {name.rsplit("/", 2)[0] for name in files if "/images/" in name} == {
        "public_data/validation/validation"
    }
    assert b"](https://data.example.org/public_%281%29.zip)" in files["pages/data.md"]

    written = write_downloads(tmp_path / "downloads", challenge=small_challenge.folder)
    assert [path.stem for path in written] == [
        "train",
        "validation",
        "public_test",
        "final_test",
        "reproduction",
    ]
    hosted, bundled = read_zip(written[2]), read_zip(bundle)
    assert hosted == {name: bundled[f"public_data/public_test/{name}"] for name in hosted}
    assert hosted["public_test/SHA256SUMS"] == files["public_data/public_test/public_test/SHA256SUMS"]


def test_without_the_reproduction_phase_nothing_runs_a_teams_code(build, tmp_path):
    out = build(
        tmp_path / "b.zip", settings=settings_from(tmp_path, phases={"reproduction": {"enabled": False}})
    )
    assert len(competition_of(out)["phases"]) == 3
    assert not [name for name in read_zip(out) if name.startswith(("ingestion_program", "input_data"))]


def test_a_real_challenge_is_sealed_and_recorded(build, real_challenge, tmp_path):
    settings = real_settings(tmp_path, DATES)
    out = build(tmp_path / "b.zip", challenge=real_challenge, settings=settings)
    files = read_zip(out)
    assert check_bundle(out).warnings == () and len(competition_of(out)["phases"]) == 3
    for folder in ("public_test", "final_test"):
        held = {name.rpartition("/")[2] for name in files if name.startswith(f"reference_data/{folder}/")}
        assert held == {"image_ids.txt", "rules.yaml"}
    offered = {name.rpartition("/")[2] for name in files if name.startswith("public_data/final_test/")}
    assert offered == {"README.txt", "image_ids.txt"}
    assert not [name for name, data in files.items() if b"purple triangle" in data or b"blue circle" in data]
    images = {path.read_bytes() for path in real_challenge.glob("private_test/images/*")}
    assert images and images.isdisjoint(files.values())

    record = read_competition_record(real_challenge)
    assert (record.rules, record.settings.phases.private_test.end) == (QUICK_RULES, DATES[-1])
    assert load_reference(record.reference_folder(real_challenge, "private_test")).hidden
    written = write_downloads(tmp_path / "downloads", challenge=real_challenge)
    assert [path.stem for path in written] == ["train", "validation", "public_test", "final_test"]


def test_a_real_challenge_refuses_samples_and_what_codabench_would_expose_or_lose(
    build, real_challenge, tmp_path
):
    with pytest.raises(MumuError, match=r"contact_email, docker_image, phases.validation.start"):
        build(tmp_path / "b.zip", challenge=real_challenge)
    hosted = real_settings(tmp_path, DATES, private_test={"images_uuid": KEY})
    with pytest.raises(MumuError, match="from the first day"):
        build(tmp_path / "b.zip", challenge=real_challenge, settings=hosted)
    with pytest.raises(MumuError, match=r"Call it final.zip"):
        build(tmp_path / "private.zip")


@pytest.mark.parametrize(
    ("captioned", "rules", "fits"), [(6667, {}, False), (1000, {}, True), (20_000, QUICK, True)]
)
def test_whether_20000_validation_images_fit_the_default_queue(captioned, rules, fits):
    records = [SimpleNamespace(captions=["A cat."] * (number < captioned)) for number in range(20_000)]
    split = SimpleNamespace(records=lambda: records)
    assert fits_time_limit(split, rules_with(rules), load_settings().phases.validation) == fits


def test_a_validation_split_that_does_not_fit_is_scored_as_the_tests_are(build, tmp_path):
    settings = settings_from(tmp_path, phases={"validation": {"execution_time_limit": 10}})
    files = read_zip(build(tmp_path / "b.zip", settings=settings))
    assert "reference_data/validation/image_ids.txt" in files
    assert b"only validates an upload: Validation." in files["pages/evaluation.md"]


def test_an_organizers_page_replaces_ours(build, tmp_path):
    (tmp_path / "own").mkdir()
    terms = tmp_path / "own" / "terms.md"
    terms.write_text("Up to {{ rules.limits.parameters_m | number }} M.\r\n", encoding="utf-16", newline="")
    out = build(tmp_path / "bundle.zip", settings=settings_from(tmp_path, pages="own"))
    kept = out.read_bytes()
    assert zipfile.ZipFile(io.BytesIO(kept)).read("pages/terms.md") == b"Up to 500 M.\n"
    for text, message in (("{{ prize }}", "'prize' is undefined"), ("\n", "terms.md is empty")):
        terms.write_text(text)
        with pytest.raises(MumuError, match=message):
            build(out, settings=settings_from(tmp_path, pages="own"))
    assert out.read_bytes() == kept


def test_a_split_that_cannot_give_a_final_score_is_refused(build, small_challenge, tmp_path):
    challenge = shutil.copytree(small_challenge.folder, tmp_path / "challenge")
    path = challenge / "validation" / "annotations.jsonl"
    records = [json.loads(line) | {"captions": None} for line in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    with pytest.raises(MumuError, match="validation cannot give a final score: no image has a caption"):
        build(tmp_path / "bundle.zip", challenge=challenge, references=tmp_path / "references")
    assert not (tmp_path / "bundle.zip").exists()


@pytest.mark.parametrize(
    ("written", "utc"),
    [
        ("2099-05-01", "2099-05-01 23:59:59"),
        ("2099-05-01 12:30:00", "2099-05-01 12:30:00"),
        ("2099-05-01 12:30", "2099-05-01 12:30:00"),
        ("2099-05-01T00:00:00Z", "2099-05-01 00:00:00"),
        ("2099-05-01 12:30 UTC", "2099-05-01 12:30:00"),
        ("2099-05-01 23:59:59-12:00", "2099-05-02 11:59:59"),
        ('"2099-05-01 06:00+08:00"', "2099-04-30 22:00:00"),
    ],
)
def test_dates_become_utc(tmp_path, written, utc):
    (tmp_path / "settings.yaml").write_text(f"phases:\n  validation:\n    end: {written}\n")
    assert platform_date(load_settings(tmp_path / "settings.yaml").phases.validation.end) == utc


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("contact_mail: a@b.test", "did you mean `contact_email`"),
        ("contact_email: nobody", "no e-mail address"),
        ("docker_image: my image", "no image name"),
        ("queue: fast", "UUID"),
        ("phases: {validation: {end: 01/02/2027}}", "phases.validation.end"),
        ("phases: {validation: {end: 2099-06-01 00:00:00}}", "must start after validation"),
        ("phases: {public_test: {end: 2099-01-01}}", "must end after it starts"),
        ("phases: {private_test: {max_submissions: 0}}", "max_submissions"),
        ("phases: {public_test: {images_url: data.zip}}", "no http"),
        ("phases: {reproduction: null}", "phases.reproduction"),
        ("- title", "keys and values"),
    ],
)
def test_bad_settings_are_named(tmp_path, text, message):
    (tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(MumuError, match=message):
        load_settings(tmp_path / "settings.yaml")


def test_each_phases_scorer_stops_itself_before_that_phases_limit(build, tmp_path):
    settings = settings_from(tmp_path, phases={"public_test": {"execution_time_limit": 1000}})
    files = read_zip(build(tmp_path / "b.zip", settings=settings))
    programs = [task["scoring_program"] for task in competition_of(tmp_path / "b.zip")["tasks"]]
    commands = [yaml.safe_load(files[f"{program}metadata.yaml"])["command"] for program in programs]
    assert [int(command.split()[-1]) for command in commands] == [540, 900, 540, 540]


def test_a_bundle_or_a_download_replaces_only_its_like_and_stays_out_of_git(
    build, small_challenge, uploads, tmp_path
):
    run("git", "init", "-q", tmp_path)
    mine = Path(shutil.copy(uploads["validation"], tmp_path / "final_test.zip"))
    with pytest.raises(MumuError, match="did not write as its bundle"):
        build(mine)
    with pytest.raises(MumuError, match="did not write as its download"):
        write_downloads(tmp_path, challenge=small_challenge.folder)
    assert {path.name for path in tmp_path.iterdir()} == {".git", mine.name}
    assert mine.read_bytes() == uploads["validation"].read_bytes()
    mine.unlink()
    (tmp_path / ".bundle.zip.0123abcd.partial").touch()
    for _ in range(2):
        build(tmp_path / "bundle.zip")
        write_downloads(tmp_path, challenge=small_challenge.folder)
    assert run("git", "ls-files", "-o", "--exclude-standard", cwd=tmp_path).stdout.split() == [
        "reproduction.zip",
        "train.zip",
        "validation.zip",
    ]


def test_the_audit_set_is_in_no_bundle_and_its_captions_are_secrets(build, small_challenge, tmp_path):
    challenge = shutil.copytree(small_challenge.folder, tmp_path / "challenge")
    audit = make_demo(tmp_path / "other", seed=1, train_images=1, eval_images=2).split("private_test")
    records = [replace(record, captions=["Nobody has seen these words."]) for record in audit.records()]
    write_split_files(shutil.copytree(audit.folder, challenge / "audit"), audit.categories, records)
    write_challenge_info(
        challenge, generated=True, description="", images=small_challenge.info.images | {"audit": 2}
    )
    files = read_zip(build(tmp_path / "b.zip", challenge=challenge))
    assert not [name for name in files for r in records if r.image_id.encode() in name.encode() + files[name]]
    (challenge / "DATA_CARD.md").write_text("Nobody has seen these words")
    with pytest.raises(MumuError, match="the test caption"):
        build(tmp_path / "b.zip", challenge=challenge)
