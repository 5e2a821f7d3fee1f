"""`mumu predict` and `mumu evaluate`, on runs, packages and bare predictions."""

import errno
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from msgspec.structs import replace
from PIL import Image

import mumu_scoring
from mumu import cli
from mumu.commands.baseline import predict_changes
from mumu_baseline import evaluate, predict
from mumu_baseline.checkpoint import open_checkpoint
from mumu_baseline.config import changed
from mumu_baseline.evaluation.constant import blind_answers
from mumu_baseline.evaluation.predicting import Model
from mumu_baseline.evaluation.variants import VariantRunner
from mumu_baseline.loading import load_checkpoint
from mumu_baseline.runtime.images import ImageGeometry
from mumu_baseline.runtime.models import UnifiedModel
from mumu_baseline.runtime.postprocessing import Postprocessor, RawOutput
from mumu_baseline.runtime.predictor import ImageInput
from mumu_baseline.runtime.settings import Category, PredictOptions
from mumu_scoring import Detection, ModelInfo, MumuError, Prediction, SubmissionError, Tags
from mumu_scoring.common.images import find_images
from mumu_scoring.common.project_files import cache_folder, project_file
from mumu_scoring.predictions import write_predictions
from mumu_scoring.split import LabelledObject, Record, load_split, write_split_files
from tests.baseline.helpers import write_split

SKIP = ("spice", "clipscore")


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    from mumu_data import make_demo

    demo = make_demo(tmp_path_factory.mktemp("evaluating") / "data", train_images=8, eval_images=30)
    return demo.split("validation").folder


def answers(path, split, *, boxes=True, caption=None):
    """The split's own labels as a predictions.json."""
    found = [
        Prediction(
            record.image_id,
            Tags(*((record.tags or {}).get(name) or [] for name in ("quality", "scene", "event"))),
            [Detection(each.label, 0.9, each.bbox_xyxy) for each in record.objects or ()] * boxes,
            caption or (record.captions or ["Image."])[0],
        )
        for record in load_split(split).records()
    ]
    write_predictions(path, ModelInfo(10, 2, 1), found)
    return path


@pytest.mark.slow
def test_models_are_compared_with_paired_intervals(split, tmp_path, java, open_page):
    good = answers(tmp_path / "good.json", split)
    poor = answers(tmp_path / "poor <b>.json", split, boxes=False, caption="A picture.")
    file_names = {image_id: f"IMG_{image_id}.jpeg" for image_id in find_images(split)}
    found = evaluate([good, poor], split, tmp_path / "out", skip=SKIP, file_names=file_names)
    first, second = found.models
    reference = mumu_scoring.prepare_reference(split, tmp_path / "reference", skip=SKIP)
    assert second.scores == pytest.approx(mumu_scoring.score_submission(poor, reference, skip=SKIP).scores)
    assert first.scores["detection"] == pytest.approx(100) and "final" not in first.scores
    assert second.differences["tagging"].within_noise and not second.differences["cider"].within_noise
    low, high = first.intervals["cider"]
    assert low < first.scores["cider"] < high
    assert 0 < found.constant["tagging"] < 100 and found.constant["cider"] < first.scores["cider"]
    assert not first.warnings and "same caption" in second.warnings[0] and "have a box" in second.warnings[1]
    assert any("Without SPICE and CLIPScore, C and the final score" in note for note in found.notes)
    assert not any("Skipped" in note or "no final score" in note for note in found.notes)
    assert json.loads((tmp_path / "out" / "evaluation.json").read_text())["models"][1]["name"] == poor.name
    for width in (390, 1280):
        page = open_page(tmp_path / "out" / found.page, width)
        assert "within noise" in page.inner_text("#scores") and poor.name in page.inner_text("#scores")
        assert page.locator("h3").all_inner_texts() == ["Detection", "Captioning"]
        assert f" of {len(reference.rules.tag_labels)} tags" in page.inner_text("#scores")
        assert set() < set(page.locator("h4").all_inner_texts()) <= set(file_names.values())
        page.click(f"#scores >> text={poor.name}")
        assert poor.name in page.inner_text("#model") and "IMG_" in page.inner_text(".gallery")
        assert "constant answer" in page.inner_text("body").lower()


@pytest.mark.parametrize(
    ("images", "reading"), [(1, "too few images"), (19, "too few images"), (20, "clear")]
)
def test_a_difference_on_too_few_images_is_not_clear(images, reading, tmp_path):
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")
    dog = [LabelledObject("dog", (1, 1, 5, 5))]
    records = [Record(str(number), "../a.png", 9, 9, objects=dog) for number in range(images)]
    split = write_split(tmp_path / "split", [mumu_scoring.split.Category("dog")], records)
    models = answers(tmp_path / "good.json", split), answers(tmp_path / "poor.json", split, boxes=False)
    found = evaluate(models, split, tmp_path / "out", skip=SKIP)
    gap = found.models[1].differences["detection"]
    assert gap.describe() == f"-100.0 (-100.0 to -100.0) {reading}" and gap.within_noise == (images < 20)
    assert reading in (tmp_path / "out" / found.page).read_text()
    assert any("Fewer than 20 images have boxes" in note for note in found.notes) == (images < 20)


def test_a_is_shown_by_namespace_with_the_tags_that_it_covers(tmp_path, capsys):
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")

    def tagged(name, *tags):
        return write_split(
            tmp_path / name, [], [Record(str(n), "../a.png", 9, 9, tags=each) for n, each in enumerate(tags)]
        )

    truth = tagged("truth", {"scene": ["beach"], "quality": ["blur"]}, {"scene": ["forest"], "quality": []})
    said = tagged("said", {"scene": ["beach"], "quality": ["blur"]}, {"scene": ["beach"]})
    model, out = answers(tmp_path / "model.json", said), tmp_path / "out"
    cli.run(["evaluate", str(model), f"--data={truth}", f"--out={out}", "--skip=spice,clipscore"])
    shown, tags = " ".join(capsys.readouterr().out.split()), mumu_scoring.load_rules().tags
    assert "3 of 63 tags) 55.6" in shown and "A, event" not in shown
    assert f"A, scene (2 of {len(tags['scene'])} tags) 33.3" in shown
    assert f"A, quality (1 of {len(tags['quality'])} tags) 100.0" in shown


@pytest.mark.slow
@pytest.mark.parametrize("run", ["quick_run", "mobile_run"])
def test_variants_share_the_encoder_and_answer_as_they_do_alone(run, demo, request, monkeypatch):
    checkpoint = open_checkpoint(request.getfixturevalue(run).folder)
    images = [ImageInput(path) for path in list(find_images(demo.split("validation").folder).values())[:2]]
    size = checkpoint.settings.architecture.image_size + 32
    variants = [{}, {"beams": 2}, {"head_nms_iou": 0.1}, {"image_size": size}, {"caption_tokens": 2}]
    variants.append({"categories": [{"name": "blue blob"}]})
    alone = [list(load_checkpoint(checkpoint, changes).predictor.run(images)) for changes in variants]
    encoded, real = [], UnifiedModel.encode
    monkeypatch.setattr(UnifiedModel, "encode", lambda *given: encoded.extend(given[1]) or real(*given))
    runner = VariantRunner(checkpoint)
    together = runner.run(predictors := list(map(runner.predictor, variants)), images)
    for predictor, ours, theirs in zip(predictors, zip(*together, strict=True), alone, strict=True):
        assert list(map(predictor.postprocess, ours)) == list(map(predictor.postprocess, theirs))
    assert len(encoded) == 2 * len(images)


@pytest.mark.slow
def test_only_what_changed_is_predicted_again(split, tmp_path, monkeypatch, java):
    split = shutil.copytree(split, tmp_path / "split")
    model, images = answers(tmp_path / "model.json", split), find_images(split)
    asked, real = [], Model.predict

    def counted(self, *arguments):
        for answer in real(self, *arguments):
            if len(asked) == 12 and not asked.append(None):
                raise KeyboardInterrupt
            asked.append(answer.image_id)
            yield answer

    def again():
        before = len(asked)
        return evaluate(model, split, tmp_path / "out", skip=SKIP).models[0].scores, asked[before:]

    monkeypatch.setattr(Model, "predict", counted)
    with pytest.raises(KeyboardInterrupt):
        again()
    assert not (tmp_path / "out").exists()
    scores, rest = again()
    assert len(rest) == len(images) - 12 and again() == (scores, [])
    name, path = next(iter(images.items()))
    os.utime(path, (1, 1))
    assert again() == (scores, [])
    path.write_bytes(path.read_bytes() + b"\0")
    assert again() == (scores, [name])
    labels = split / "annotations.jsonl"
    labels.write_text(labels.read_text().replace('"captions":[', '"captions":["Another one.",'))
    relabelled, rest = again()
    assert relabelled["cider"] < scores["cider"] and not rest
    answers(model, split, boxes=False)
    assert again()[0]["detection"] == 0


def test_a_constant_answer_does_not_hold_an_objects_own_box(tmp_path):
    names = ("dog", "cat", "cow", "cow")
    records = [
        Record(str(n), "a.png", 9, 9, objects=[LabelledObject(name, (1, 1, 5, 5))])
        for n, name in enumerate(names)
    ]
    write_split_files(tmp_path, [mumu_scoring.split.Category(name) for name in names[:3]], records)
    reference = mumu_scoring.prepare_reference(tmp_path, tmp_path / "reference", skip=SKIP)
    found = [{box.label for box in each.detections} for each in blind_answers(records, reference)]
    assert found == [{"cat", "cow"}, {"dog", "cow"}] * 2


def test_a_list_of_categories_takes_the_place_of_the_configs(tmp_path):
    (tmp_path / "names.txt").write_text("kite\n")
    changes = predict_changes(None, tmp_path / "names.txt")
    options = changed(PredictOptions(categories=(Category("moon"),)), changes)
    assert options.categories == (Category("kite"),)


def test_a_teams_package_is_announced_and_no_image_is_dropped(mumu, shared_data, tmp_path, bubblewrap):
    package = shutil.copytree(project_file("starting_kit/template"), tmp_path / "package")
    photos = shutil.copytree(shared_data / "ordinary_files" / "phone-formats" / "images", tmp_path / "photos")
    names = sorted(path.name for path in photos.iterdir())
    (photos / "notes.txt").write_text("mine")
    (photos / "empty.jpg").touch()
    done = mumu("predict", package, photos, "--json", "--draw", tmp_path / "drawn", status=2)
    assert sorted(Path(row["image"]).name for row in json.loads(done.stdout)) == names
    assert "own code" in done.stderr and "notes.txt" in done.stderr and "1 of 6 images" in done.stderr
    assert len(list((tmp_path / "drawn").glob("*.jpg"))) == 5
    with pytest.raises(MumuError, match="is neither"):
        predict(package, photos / names[0], changes={"flip": True})
    with pytest.raises(MumuError, match="is no model"):
        predict(photos, photos)
    (package / "inference.py").write_text("class UnifiedPredictor:\n def __init__(*_, **__): 1 / 0")
    with pytest.raises(SubmissionError, match=r"(?s)could not be loaded.*ZeroDivisionError"):
        predict(package, photos / names[0])


@pytest.mark.slow
def test_of_contradictory_tags_the_one_furthest_above_its_threshold_stays(quick_run):
    stored = open_checkpoint(quick_run.folder).settings
    thresholds = {"quality:quality_good": 0.9, "quality:blur": 0.2, "quality:noise": 0.5, "scene:beach": 0.5}
    thresholds |= {"quality:overexposure": 0.5, "quality:underexposure": 0.5}

    def given(consistent=True, **probabilities):
        settings = replace(stored, thresholds=thresholds, predict=PredictOptions(consistent_tags=consistent))
        named = {name: probabilities.get(name.split(":")[1], 0.0) for name in settings.tag_names}
        tags = Postprocessor(settings)(RawOutput(ImageGeometry(1, 1), named))["tags"]
        return {label for labels in tags.values() for label in labels}

    assert given(quality_good=0.91, blur=0.6, noise=0.51, beach=0.6) == {"blur", "noise", "beach"}
    assert given(quality_good=1.0, blur=0.6, beach=0.6) == {"quality_good", "beach"}
    assert given(overexposure=0.6, underexposure=0.7, blur=0.3) == {"underexposure", "blur"}
    assert given(False, quality_good=1.0, blur=0.6) == {"quality_good", "blur"}


@pytest.mark.slow
def test_a_run_and_its_zip_predict_what_was_packed(quick_run, packed, demo, tmp_path):
    submission = mumu_scoring.read_submission(packed.path)
    wanted, image = (
        submission.prediction(0),
        find_images(demo.split("validation").folder)[submission.image_ids[0]],
    )
    for model in (quick_run.folder, packed.path):
        found = predict(model, image, draw=tmp_path / "drawn")[image]
        assert (found.caption, found.tags) == (wanted.caption, wanted.tags)
        width, height = Image.open(image).size
        drawn = Image.open(tmp_path / "drawn" / f"{image.stem}.jpg")
        assert drawn.width == round(960 * width / max(width, height))
        changes = {"boxes": "head", "categories": [{"name": "blue blob"}]}
        assert "blue blob" in {
            each.label for each in predict(model, image, changes=changes)[image].detections
        }


@pytest.mark.slow
def test_a_run_is_measured_and_compared_under_other_options(quick_run, packed, demo, tmp_path, monkeypatch):
    profiled = []

    def profile_package(package, images, sandbox):
        profiled.append(((package / "inference.py").is_file(), sandbox))
        return packed.profile

    monkeypatch.setattr("mumu_baseline.profiling.profile_package", profile_package)
    models, split = [quick_run.folder, packed.path], demo.split("validation").folder
    evaluation = evaluate(models, split, tmp_path / "out", skip=SKIP, versus=[{"caption_tokens": 2}])
    run, package, variant = evaluation.models
    assert "of the 63 tags had labels in training" in run.notes[-2]
    assert profiled == [(True, False)] * 2 and variant.name == "caption_tokens=2"
    assert evaluation.config_differences == {"predict.caption_tokens": [12, 12, 2]}
    assert variant.differences["cider"].value != 0 and variant.differences["tagging"].value == 0
    assert run.scores["gflops_224"] == package.scores["gflops_224"] > 0
    assert "measured on" in run.notes[-1] and "declares" in package.notes[-1]
    page = (tmp_path / "out" / run.page).read_text()
    assert "were measured on" in page and "declares" not in page and str(quick_run.folder) in page
    copy = shutil.copytree(demo.split("train").folder, tmp_path / "copy")
    (leaked,) = evaluate(packed.path, copy, tmp_path / "out", skip=SKIP).models
    assert "trained on this split" in leaked.warnings[-1]


@pytest.mark.slow
def test_weights_of_the_same_size_and_date_are_noticed(quick_run, demo, tmp_path):
    run = shutil.copytree(quick_run.folder, tmp_path / "run")

    def tagging():
        split = demo.split("validation").folder
        return evaluate(run, split, tmp_path / "out", skip=SKIP, with_costs=False).models[0].scores["tagging"]

    before, status = tagging(), (weights := run / "model" / "tag_head.safetensors").stat()
    content = weights.read_bytes()
    header_end = 8 + int.from_bytes(content[:8], "little")
    weights.write_bytes(content[:header_end].ljust(len(content), b"\0"))
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert tagging() != before


@pytest.mark.slow
def test_a_second_evaluation_waits_for_the_first(split, tmp_path, monkeypatch):
    model, real, calls = answers(tmp_path / "model.json", split), Model.predict, []
    predicting, waiting = threading.Event(), threading.Event()

    def slow(self, *arguments):
        calls.append(predicting.set())
        assert waiting.wait(120)
        yield from real(self, *arguments)

    monkeypatch.setattr(Model, "predict", slow)
    monkeypatch.setattr("mumu_scoring.common.cache.logger.info", lambda *_: waiting.set())
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(evaluate, model, split, tmp_path / "first", skip=SKIP)
        assert predicting.wait(120)
        second = evaluate(model, split, tmp_path / "second", skip=SKIP)
    assert first.result() == second and len(calls) == 1


@pytest.mark.slow
def test_what_a_kill_leaves_in_the_cache_is_removed(split, tmp_path):
    model = answers(tmp_path / "model.json", split)
    script = (
        "import os, sys; from mumu_baseline.evaluation import evaluating, scoring;"
        "scoring.swap_folder = lambda *_: os.kill(os.getpid(), 9);"
        f"evaluating.evaluate(*sys.argv[1:], skip={SKIP})"
    )
    assert subprocess.run([sys.executable, "-c", script, model, split, tmp_path / "out"]).returncode == -9
    assert list(cache_folder().rglob("*.partial"))
    evaluate(model, split, tmp_path / "out", skip=SKIP)
    assert not [*cache_folder().rglob("*.partial"), *tmp_path.rglob("*.partial")]


@pytest.mark.slow
def test_a_full_cache_is_blamed_on_the_cache(split, tmp_path, monkeypatch):
    def save(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("mumu_scoring.metrics.per_image.PerImageStats.save", save)
    with pytest.raises(MumuError, match=r"No space left.*set MUMU_CACHE") as raised:
        evaluate(answers(tmp_path / "model.json", split), split, tmp_path / "out", skip=SKIP)
    assert str(tmp_path / "out") not in str(raised.value)


@pytest.mark.slow
def test_a_secret_split_shows_only_totals(demo, tmp_path, capsys):
    secret, out = demo.split("private_test"), tmp_path / "out"
    good = answers(tmp_path / "good.json", secret.folder)
    poor = answers(tmp_path / "poor.json", secret.folder, boxes=False, caption="A picture.")
    cli.run(
        list(
            map(
                str, ["evaluate", good, poor, "--data", secret.folder, "--out", out, "--skip=spice,clipscore"]
            )
        )
    )
    shown = "".join([*capsys.readouterr(), *(path.read_text() for path in out.rglob("*") if path.is_file())])
    labels = [category.name for category in secret.categories]
    labels += [text for record in secret.records() for text in (record.image_id, *(record.captions or ()))]
    assert not [label for label in labels if label in shown]
    assert "data:image" not in shown and "constant answer" not in shown.lower()
    evaluation = json.loads((out / "evaluation.json").read_text())
    first, second = evaluation["models"]
    assert not evaluation["constant"] and not second["errors"] and second["differences"]["cider"]["high"] < 0
    assert first["scores"]["cider"] == round(first["scores"]["cider"], 4) > 0


def test_a_teams_code_cannot_read_the_users_files(tmp_path, bubblewrap):
    package = shutil.copytree(project_file("starting_kit/template"), tmp_path / "package")
    (tmp_path / "mine.txt").write_text("mine")
    with (package / "inference.py").open("a") as code:
        code.write(f"\nopen({str(tmp_path / 'mine.txt')!r}).close()\n")
    Image.new("RGB", (9, 9)).save(photo := tmp_path / "a.png")
    with pytest.raises(SubmissionError, match=r"(?s)FileNotFoundError.*sandbox"):
        predict(package, photo)
    cli.run(["predict", str(package), str(photo), "--no-sandbox"])


@pytest.mark.slow
def test_only_changed_code_needs_a_sandbox(packed, tmp_path, monkeypatch):
    monkeypatch.setattr("mumu_ingestion.sandbox.bubblewrap_problem", lambda: "There is no bubblewrap")
    Image.new("RGB", (9, 9)).save(photo := tmp_path / "a.png")
    shutil.unpack_archive(packed.path, package := tmp_path / "package")
    assert predict(package, photo)[photo].caption
    with (package / "inference.py").open("a") as code:
        code.write("# mine")
    with pytest.raises(MumuError, match="--no-sandbox") as raised:
        predict(package, photo)
    assert raised.value.exit_status == 2
