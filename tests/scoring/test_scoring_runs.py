import io
import json
import os
import re
import resource
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from mumu_scoring import job, prepare_reference, score_submission
from mumu_scoring.common.errors import OrganizerError
from mumu_scoring.common.project_files import project_file
from mumu_scoring.report.files import write_result
from mumu_scoring.rules import rules_with
from tests.scoring.samples import (
    box,
    document,
    good_document,
    make_reference,
    package_files,
    prediction,
    write_folder,
    write_json,
    write_zip,
)

MARKUP = "<img src=x onerror=alert(1)> [bold]a dog"
LABEL_WORDS = ("quokka", "marsupial", "couch", "wedding", "noise", "puppy")


def score_py(folder, reference, files, status=0, **options):
    write_folder(folder / "input" / "res", {**files, "metadata": b"exitCode: 0\n"})
    shutil.copytree(reference.folder, folder / "input" / "ref")
    write_folder(folder / "output", {"scores.json": b'{"final": 99}'})
    command = [sys.executable, project_file("scoring_program/score.py"), folder / "input", folder / "output"]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    assert (folder / "output" / "scores.json").exists() == (status == 0)
    return done.stdout + done.stderr, {path.name: path.read_text() for path in (folder / "output").iterdir()}


@pytest.mark.slow
def test_the_command_and_score_py_give_the_hand_computed_scores(tmp_path, reference, command):
    path = write_zip(tmp_path / "s.zip", package_files())
    for engine in ("fast", "reference"):
        command(
            "score", path, "--reference", reference.folder, "--out", tmp_path / engine, "--engine", engine
        )
    scores = json.loads((tmp_path / "fast" / "scores.json").read_text())
    assert scores == json.loads((tmp_path / "reference" / "scores.json").read_text())
    assert scores == json.loads(score_py(tmp_path, reference, package_files())[1]["scores.json"])
    # One of two scored tags; the dog and no cat; the quokka at IoU 0.72, which passes five thresholds.
    assert [scores[name] for name in ("tagging", "map_base", "map_novel", "detection")] == [50, 50, 50, 50]
    assert scores["efficiency"] == round(1 / 1.1525, 4)
    assert scores["final"] == pytest.approx((15 + 20 + 0.3 * scores["cider"]) / 1.1525, abs=1e-4)
    signature = json.loads((tmp_path / "reference" / "details.json").read_text())["signature"]
    assert reference.digest in signature["reference"]
    assert signature["detection"].startswith("pycocotools")


def test_a_hidden_reference_tells_only_totals(tmp_path, hidden_reference):
    outputs = []
    for label in ("cat", "unicorn"):
        content = good_document()
        content["predictions"][2]["detections"] = [box(label, 0, 0, 9, 9, score=1)]
        outputs.append(score_py(tmp_path / label, hidden_reference, package_files(content)))
    assert outputs[0] == outputs[1], "whether a label is known must not show"
    log, files = outputs[0]
    assert not [word for word in LABEL_WORDS if word in log + "".join(files.values())]
    details = json.loads(files["details.json"])
    assert details["scores"] == json.loads(files["scores.json"])
    assert set(details) == {"format_version", "scores", "signature", "notes", "warnings"}


def test_an_unforeseen_error_tells_no_label(tmp_path, hidden_reference, monkeypatch):
    monkeypatch.setattr(job, "score_validated", lambda *_, **__: {}["quokka"])
    with pytest.raises(OrganizerError, match="KeyError") as raised:
        job.run_scoring(write_json(tmp_path / "p.json", good_document()), hidden_reference.folder, tmp_path)
    assert "quokka" not in str(raised.value) + (tmp_path / "detailed_results.html").read_text()


def test_a_rejection_exits_1_with_a_page(tmp_path, reference, open_page):
    content = good_document()
    content["predictions"][0]["tags"]["scene"] = [MARKUP + "\x1b[2J"]
    log, files = score_py(tmp_path, reference, package_files(content), status=1)
    assert MARKUP in log and "\x1b" not in log and "blame" not in log
    assert list(files) == ["detailed_results.html"]
    page = open_page(tmp_path / "output" / "detailed_results.html", width=360)
    assert MARKUP in page.inner_text("main")
    assert page.locator("img").count() == 0


def test_no_java_is_the_organizers_fault(tmp_path, reference):
    environment = {name: value for name, value in os.environ.items() if "JAVA" not in name} | {"PATH": ""}
    log, _ = score_py(tmp_path, reference, package_files(), status=2, env=environment)
    assert "Java" in log and "not to blame" in log


def test_a_full_disk_is_the_organizers_fault(tmp_path, reference):
    def allow_only_small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    # As in file_size_limit, no .pyc may be written under the limit.
    limited = {"preexec_fn": allow_only_small_files, "env": os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}}
    log, files = score_py(tmp_path, reference, package_files(), status=2, **limited)
    assert "File too large" in log and "not to blame" in log
    assert not [name for name in files if "partial" in name]


def test_score_py_refuses_a_reference_without_a_final_score(tmp_path, java):
    log, _ = score_py(tmp_path, make_reference(tmp_path), package_files(), status=2)
    assert "--skip spice" in log and "not to blame" in log


def test_the_local_report(tmp_path, reference, hidden_reference, command, open_page):
    content = good_document()
    content["predictions"][0]["caption"] = MARKUP
    content["predictions"][0]["detections"].append(box(MARKUP, 0, 0, 50, 50, score=0.1))
    for row in content["predictions"]:
        Image.new("RGB", (640, 480), "grey").save(tmp_path / f"{row['image_id']}.jpg")
    arguments = (
        "score",
        write_json(tmp_path / "p.json", content),
        "--out",
        tmp_path / "out",
        "--images",
        tmp_path,
    )
    assert "hidden" in command(*arguments, "--reference", hidden_reference.folder, status=2).err
    assert "1 of 3 boxes name no category" in command(*arguments, "--reference", reference.folder).out
    open_page(tmp_path / "out" / "detailed_results.html", 1200)
    page = open_page(tmp_path / "out" / "detailed_results.html", 360)
    text = page.inner_text("main")
    assert "2 of 63 tags" in text and "007.jpg" in text and "declares" in text and "measured" not in text
    assert page.inner_text("#model") == f"Model: {tmp_path / 'p.json'}"
    assert "Fixing missed object errors would add 33.3 AP50. " in text
    is_shaded = {}
    for table in page.locator(".scroll").all():
        hidden_width = table.evaluate("table => table.scrollWidth - table.clientWidth")
        with Image.open(io.BytesIO(table.screenshot())) as shot:
            is_shaded[hidden_width] = shot.convert("L").getpixel((shot.width - 2, 2)) < 200
    assert is_shaded[max(is_shaded)] and not is_shaded[0]
    assert page.inner_text("#detection") == "50.0000"
    assert all(word in page.inner_text("main") for word in ("quokka", "wedding", f"Caption: {MARKUP}"))
    assert (
        page.locator("img").count(),
        page.locator("svg image").count(),
        page.locator("polyline").count(),
    ) == (0, 7, 6)


def test_a_report_says_where_its_costs_were_measured(tmp_path, reference):
    result = score_submission(write_json(tmp_path / "p.json", good_document()), reference)
    write_result(result, reference, tmp_path, model="runs/<mine>", measured_on="an H100")
    page = (tmp_path / "detailed_results.html").read_text(encoding="utf-8")
    assert "runs/&lt;mine&gt;" in page and "measured on an H100" in page and "declare" not in page


def test_a_gallery_of_a_cut_split_shows_the_users_file_names(tmp_path, command):
    challenge = shutil.copytree(project_file("tests/compatibility/v1/challenge"), tmp_path / "challenge")
    rules = rules_with({"weights": {"tagging": 0.5, "detection": 0.5, "captioning": 0}})
    reference = prepare_reference(challenge / "validation", tmp_path / "ref", rules=rules)
    path = write_json(tmp_path / "p.json", document([prediction(name) for name in reference.image_ids]))
    command(
        "score",
        path,
        "--reference",
        reference.folder,
        "--images",
        challenge / "validation",
        "--out",
        tmp_path,
    )
    shown = re.findall(r"<figcaption><b>([^ <]+)", (tmp_path / "detailed_results.html").read_text("utf-8"))
    origins = (challenge / "organizer" / "origins.csv").read_text("utf-8")
    assert shown and all(f"/{name}" in origins and name[:-4] not in reference.image_ids for name in shown)
