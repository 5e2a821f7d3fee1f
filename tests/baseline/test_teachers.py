"""Each kind of teacher, and `mumu train --teacher`. Weights are tiny, except where a test says otherwise."""

import base64
import io
import os
import shutil
import socket
import subprocess
import sys
from functools import partial

import pytest
from PIL import Image

from mumu import cli
from mumu_baseline import label, load, train
from mumu_baseline.checkpoint import open_checkpoint
from mumu_baseline.labelling import models
from mumu_scoring import MumuError
from mumu_scoring.common.project_files import cache_folder
from mumu_scoring.split import Category, load_split
from tests.baseline.helpers import (
    OWL_VIT,
    UNVALIDATED,
    logged_losses,
    quick_config,
    save_tiny_chat,
    save_tiny_encoder,
    save_tiny_teachers,
)
from tests.data.helpers import make_source, records
from tests.tracks.helpers import ChatServer, completion

pytestmark = pytest.mark.slow

PACKAGE = """
class UnifiedPredictor:
    def __init__(self, weight_path, config_path=None): ...
    def predict(self, image_path):
        box = {"label": "dogs", "score": 0.7, "bbox_xyxy": [1, 2, 30, 40]}
        tags = {"quality": [], "scene": ["beach"], "event": []}
        return {"tags": tags, "detections": [box], "caption": "A dog."}
"""


@pytest.fixture
def photos(tmp_path):
    return make_source(tmp_path / "photos", {f"{tmp_path.name}{n}": {} for n in range(5)})


def run(*arguments):
    cli.run(list(map(str, arguments)))


def test_with_real_weights_a_turned_photo_gets_its_boxes_tags_and_caption(shared_data, tmp_path):
    (tmp_path / "photos").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    room = Image.open(shared_data / "coco_sample/images/000000000139.jpg")
    room.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "photos/room.jpg", exif=exif, quality=95)
    (tmp_path / "names.txt").write_text("tv\nelephant\n")
    run("data", "import", "images", "--images", tmp_path / "photos", "--out", tmp_path / "bare")
    run("label", tmp_path / "bare", "--only", tmp_path / "names.txt", "--out", tmp_path / "out")
    labels = records(tmp_path / "out")["room"].model_labels
    assert labels.boxes.teacher == OWL_VIT and {box.label for box in labels.boxes.objects} == {"tv"}
    # COCO has it at 7, 168, 156, 263 of the upright photo, which is 640 wide.
    assert labels.boxes.objects[0].bbox_xyxy == pytest.approx((168, 484, 263, 633), abs=10)
    assert "scene:indoor" in labels.tags.given and labels.tags.confidences["scene:beach"] < 0.01
    assert {"room", "table"} & set(labels.caption.text.strip(".").split()) and labels.caption.confidence < 1


def test_teachers_give_nearly_the_same_in_a_gpus_precision(photos, tmp_path, monkeypatch):
    teachers, confidences = save_tiny_teachers(tmp_path), []
    for precision in ("float32", "bfloat16"):
        monkeypatch.setattr(models, "fastest_precision", partial(str, precision))
        options = {"categories": [Category("dog")], "only": True, "captions": teachers["caption"]}
        out = label(photos, tmp_path / precision, boxes=teachers["boxes"], **options).folder
        confidences.append([record.model_boxes[0].confidence for record in records(out).values()])
    assert confidences[0] != confidences[1] == pytest.approx(confidences[0], abs=0.02)


def test_a_run_gives_its_own_predictions(mobile_run, photos, tmp_path):
    teacher, features = mobile_run.folder, set(cache_folder().glob("features/*/*/*"))
    out = label(photos, tmp_path / "out", boxes=teacher, tags=teacher, captions=teacher, min_score=0).folder
    record = next(load_split(out).records())
    own = load(teacher, changes={"consistent_tags": False}).predict(photos / record.image)
    assert record.model_labels.caption.text == own.caption
    assert record.model_boxes[0].bbox_xyxy == pytest.approx(own.detections[0].bbox_xyxy, abs=0.1)
    given = {tag.partition(":")[2] for tag in record.model_labels.tags.given}
    assert given == {*own.tags.quality, *own.tags.scene, *own.tags.event}
    assert str(tmp_path.parent) not in (out / "split.json").read_text()
    assert set(cache_folder().glob("features/*/*/*")) == features


def test_another_teams_package_runs_in_the_sandbox(bubblewrap, photos, tmp_path):
    (package := tmp_path / "team/model").mkdir(parents=True)
    (package := package.parent).joinpath("inference.py").write_text(PACKAGE)
    teachers = dict.fromkeys(("boxes", "tags", "captions"), package)
    out = label(photos, tmp_path / "out", **teachers, categories=[Category("dog")]).folder
    labels = next(load_split(out).records()).model_labels
    assert (labels.boxes.objects[0].label, labels.caption.text, labels.caption.teacher) == (
        "dog",
        "A dog.",
        "team",
    )
    assert labels.tags.given == {"scene:beach": 1} and labels.tags.confidences["scene:farm"] is None


def test_florence_gives_boxes_and_captions_in_one_pass(quick_run, photos, tmp_path):
    base, stages = tmp_path / "florence", []
    shutil.copytree(quick_run.folder / "model", base, ignore=shutil.ignore_patterns("training.json"))
    options = {"boxes": base, "captions": base, "min_score": 0, "progress": lambda s, *_: stages.append(s)}
    counts = label(photos, tmp_path / "out", **options).counts
    assert counts["captions"] == stages.count("Labelling with florence") == 5 and counts["boxes"]


def test_an_endpoint_gets_small_upright_photos_and_is_asked_again_only_where_it_failed(
    photos, tmp_path, capsys
):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "A maker"
    for number, path in enumerate((photos / "images").iterdir()):
        Image.new("RGB", (2000, 1000), (40 * number, 0, 0)).save(path, exif=exif)
    replies = {1: (400, {"error": "filtered"}, {}), 2: completion("I'm sorry, I can't help with that.")}
    server = ChatServer(lambda text, tries: replies.get(tries, completion('<think>Hm.</think>"A red wall."')))
    arguments = "label", photos, "--captions", "served", "--api-url", server.url, "--out", tmp_path / "out"
    try:
        run(*arguments)
        assert "failed on 2 photo(s)" in capsys.readouterr().err
        run(*arguments)
    finally:
        server.shutdown()
        server.server_close()
    captions = [record.model_labels.caption for record in records(tmp_path / "out").values()]
    assert [(c.teacher, c.text) for c in captions] == [("served", "A red wall.")] * 5
    assert len(server.requests) == 7
    uri = server.requests[0]["body"]["messages"][0]["content"][0]["image_url"]["url"]
    sent = Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2])))
    assert sent.size == (384, 768) and not sent.getexif()


def test_two_processes_share_the_photos_and_write_what_one_does(photos, tmp_path, monkeypatch):
    chat = save_tiny_chat(tmp_path / "chat", "idefics3")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--multi_gpu", "--num_processes", "2", "--main_process_ip", "127.0.0.1"]
    launch += ["--main_process_port", port, "-m", "mumu"]
    arguments = [*launch, "label", photos, "--captions", chat, "--out", tmp_path / "two"]
    done = subprocess.run(
        [sys.executable, "-m", "accelerate.commands.launch", *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=900,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "MUMU_CACHE": str(tmp_path / "cache")},
    )
    assert done.returncode == 0 and done.stdout.count("5 captions") == 1, done.stdout + done.stderr
    two, one = (
        [record.model_labels.caption.text for record in records(folder).values()]
        for folder in (tmp_path / "two", label(photos, tmp_path / "one", captions=chat).folder)
    )
    assert two == one and len(set(one)) > 1


def test_a_teacher_that_cannot_do_the_task_is_refused(photos, tmp_path):
    encoder = save_tiny_encoder(tmp_path / "encoder", "vit")
    (tmp_path / "predictions.json").write_text("{}")
    refusals = {
        "cannot be the teacher of --boxes": ["--boxes", encoder],
        "cannot be the teacher of --captions": ["--boxes", "--captions", OWL_VIT],
        "cannot be the teacher of --tags": ["--tags", encoder],
        "there is no such folder": ["--tags", tmp_path / "missing"],
        "holds predictions and no model": ["--tags", tmp_path / "predictions.json"],
        "needs the served model's name": ["--captions", "--api-url", "http://127.0.0.1:9/v1"],
    }
    for message, options in refusals.items():
        with pytest.raises(MumuError, match=message):
            run("label", photos, *options, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_with_a_zip_as_teacher_photos_without_labels_teach_all_three_tasks(packed, photos, tmp_path, log):
    config = quick_config("train.steps=2", "train.pseudo_box_score=0.001", UNVALIDATED)
    result = train(config, photos, tmp_path / "run", teacher=packed.path)
    checkpoint = open_checkpoint(result.folder)
    assert (
        checkpoint.settings.trained_categories and "submission.zip" in checkpoint.provenance.stages[0].teacher
    )
    assert {"proposals", "caption", "tags"} <= logged_losses(result.folder)[0].keys()
    assert (result.info.teacher, result.splits) == (str(packed.path), [photos])
    assert "To look at them: mumu data show" in log.text
    assert train(config, photos, result.folder, teacher=packed.path).info.finished
    with pytest.raises(MumuError, match=r"differs in: .*teacher"):
        train(config, log.text.partition("mumu data show ")[2].split()[0], result.folder)
