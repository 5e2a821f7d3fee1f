"""The exported page in Chromium, at a phone's width, against the Python results."""

import itertools
import json
import random
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pillow_heif
import pytest
import regex
import transformers
from PIL import ExifTags, Image
from playwright.sync_api import expect

from mumu.cli import run as run_command
from mumu_baseline import export_onnx, load, train
from mumu_baseline.checkpoint import open_checkpoint
from mumu_baseline.export.web import cue_pattern, web_runtime_archive, write_page
from mumu_baseline.loading import as_prediction, load_torch_model
from mumu_baseline.runtime.english import mentions
from mumu_scoring.common.errors import MumuError
from mumu_scoring.html.box_labels import Rectangle, place_labels
from mumu_scoring.report.gallery import best_per_location, top_detections
from mumu_scoring.reproduction.similarity import compare_predictions
from mumu_scoring.rules import load_rules
from tests.baseline.helpers import UNVALIDATED
from tests.baseline.test_export import shared_export
from tests.baseline.test_owl import owl_config, save_tiny_detector

WIDTH = 360
TIMEOUT_MS = 120_000
# Lets a test decide when each request reaches the worker, and records what the status line said.
INSTRUMENTS = """
window.held = null;
const post = Worker.prototype.postMessage;
Worker.prototype.postMessage = function (...message) {
  const send = () => post.apply(this, message);
  held ? held.push(send) : send();
};
window.said = [];
addEventListener("DOMContentLoaded", () => new MutationObserver((changes) => {
  said.push(...changes.flatMap(({ addedNodes }) => [...addedNodes].map((node) => node.textContent)));
}).observe(document.getElementById("status"), { childList: true }));
"""


@pytest.fixture(scope="module", autouse=True)
def private_cache():
    """onnxruntime-web stays in the user's cache."""


@pytest.fixture(scope="module")
def photos(demo):
    split = demo.split("validation")
    return [split.image_path(record) for record in list(split.records())[:4]]


@pytest.fixture(scope="module")
def served(tmp_path_factory, need):
    """A folder, and its address."""
    need(shutil.which("npm"), "npm is not installed")
    folder = tmp_path_factory.mktemp("site")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": WIDTH, "height": 740}) as context:
        context.set_default_timeout(TIMEOUT_MS)
        context.add_init_script(INSTRUMENTS)
        yield context.new_page()


def wait_for(page, status):
    expect(page.locator("#status")).to_contain_text(status, timeout=TIMEOUT_MS)


def wait_for_held(page, count):
    # wait_for_function needs eval, which the page forbids.
    while page.evaluate("held.length") < count:
        page.wait_for_timeout(20)


def shown_result(page):
    wait_for(page, "Done")
    return json.loads(page.locator("#json").text_content())


def result_for(page, photo):
    page.set_input_files("#file", photo)
    return shown_result(page)


def similarities(page, folder, photos):
    predictor = load(folder).predictor
    for photo in photos:
        results = result_for(page, photo), predictor.predict(photo)
        yield compare_predictions(*(as_prediction("", result) for result in results), 0.9)


def check_drawing(page):
    shown = shown_result(page)
    assert page.locator("#caption").inner_text() == shown["caption"]
    assert page.locator("#tags li").count() == sum(map(len, shown["tags"].values()))
    detections = as_prediction("", shown).detections
    assert page.locator("#boxes div").count() == len(top_detections(detections))
    slider, best = page.get_by_role("slider", name="Boxes shown"), list(best_per_location(detections))
    assert len(best) < len(detections)
    slider.fill("3")
    labels = page.locator("#boxes span")
    assert [text.rpartition(" ")[0] for text in labels.all_inner_texts()] == [box.label for box in best[:3]]
    slider.fill("30")
    assert page.locator("#boxes div").count() == min(30, len(best))
    assert not page.locator("#boxes span ~ div").count()
    measure = (
        "nodes => nodes.map(n => n.getBoundingClientRect()).map(r => [r.left, r.top, r.right, r.bottom])"
    )
    (photo,) = page.locator("#photo").evaluate_all(measure)
    # Browsers round to a 64th of a pixel.
    places = [Rectangle(a + 0.1, b + 0.1, c - 0.1, d - 0.1) for a, b, c, d in labels.evaluate_all(measure)]
    assert len(places) > 3 and not any(a.overlaps(b) for a, b in itertools.combinations(places, 2))
    for left, top, right, bottom in places:
        assert photo[0] <= left < right <= photo[2] and photo[1] <= top < bottom - 11 < bottom <= photo[3]
    assert page.evaluate("document.documentElement.scrollWidth") <= WIDTH


def check_overlapping_requests(page, first, second):
    expected = result_for(page, second)
    assert result_for(page, first) != expected
    page.evaluate("held = []; said = []")
    for count, photo in enumerate((first, second), start=1):
        page.set_input_files("#file", photo)
        wait_for_held(page, count)
        expect(page.locator("#result")).to_have_css("opacity", "0.3")
    page.evaluate("held.forEach((send) => send()); held = null")
    assert shown_result(page) == expected
    assert sum(text.startswith("Done") for text in page.evaluate("said")) == 1
    expect(page.locator("#result")).to_have_css("opacity", "1")


def check_odd_files(page, photo, folder):
    exif, upright = Image.Exif(), Image.open(photo).resize((200, 120))
    exif[ExifTags.Base.Orientation] = 6
    upright.save(folder / "upright.png")
    upright.transpose(Image.Transpose.ROTATE_90).save(folder / "turned.png", exif=exif)
    assert result_for(page, folder / "turned.png") == result_for(page, folder / "upright.png")
    (folder / "notes.jpg").write_text("no image")
    pillow_heif.from_pillow(upright).save(folder / "phone.heic")
    for name, advice in (("notes.jpg", "Choose a JPEG"), ("phone.heic", "HEIC. Save the photo as JPEG")):
        page.set_input_files("#file", folder / name)
        wait_for(page, f"Cannot read {name}")
        wait_for(page, advice)
        expect(page.locator("#result")).to_be_hidden()


def check_camera(page, photo):
    page.click("#camera")
    wait_for(page, "Cannot use the camera")
    page.context.grant_permissions(["camera"])
    page.click("#camera")
    wait_for(page, "Done")
    page.evaluate("held = []")
    wait_for_held(page, 1)
    page.evaluate("window.stream = document.getElementById('video').srcObject")
    page.get_by_text("Stop the camera").click()
    wait_for(page, "The camera is off")
    assert not page.evaluate("stream.active")
    expect(page.locator("#choose")).to_be_enabled()
    # The worker answers in order, so the frame's answer comes before the photo's.
    page.evaluate("said = []; held.forEach((send) => send()); held = null")
    result_for(page, photo)
    assert [text[:4] for text in page.evaluate("said")] == ["Look", "Done"]


def check_label_rule(page):
    generator, picture, font_size = random.Random(0), (328, 246), 12
    for _ in range(20):
        corners = [[generator.randrange(side) for side in picture * 2] for _ in range(30)]
        boxes = [[min(a, c), min(b, d), max(a, c), max(b, d)] for a, b, c, d in corners]
        widths = [generator.randrange(30, generator.choice([100, 400])) for _ in boxes]
        script = "async (values) => (await import('./web/boxes.js')).placeLabels(...values)"
        places = page.evaluate(script, [boxes, widths, 1.25 * font_size, list(picture)])
        assert places == [place and list(place) for place in place_labels(boxes, widths, font_size, picture)]


def test_the_page_answers_as_python_does_and_sends_nothing(served, page, mobile_run, photos, tmp_path):
    folder, address = served[0] / "float32", f"{served[1]}float32/"
    run_command(
        ["export", str(mobile_run.folder), "--web", "--out", str(folder), "--images", str(photos[0].parent)]
    )
    requests = []
    page.context.on("request", lambda request: requests.append(request.url))
    page.goto(address)
    wait_for(page, "Ready")
    assert (
        sum(bool(regex.match(r"Loading the model: \d+ of \d+ MB", text)) for text in page.evaluate("said"))
        > 2
    )
    assert all(url.startswith(address) for url in requests)
    requests.clear()

    for match in similarities(page, folder, photos):
        assert match.tags and match.captions and match.similarity > 0.97
    check_drawing(page)
    check_overlapping_requests(page, *photos[:2])
    check_odd_files(page, photos[0], tmp_path)
    check_camera(page, photos[0])
    check_label_rule(page)
    assert requests == []


def test_on_real_photos_a_detector_with_beams_and_padding_answers_as_in_python(
    served, page, demo, shared_data, tmp_path
):
    """A tiny OWLv2 with random weights. Its tags and captions are trained on the demo's drawings."""
    images = transformers.Owlv2ImageProcessor(size={"height": 128, "width": 128})
    base = save_tiny_detector(tmp_path / "owlv2", transformers.Owlv2Config, images)
    sizes = "model.decoder={vocabulary: 400, width: 64, layers: 1}", "predict.caption_tokens=32"
    config = owl_config(base, *sizes, "train.steps=100", "train.head_learning_rate=0.005", UNVALIDATED)
    run, split = train(config, demo.split("train").folder, tmp_path / "run"), demo.split("validation")
    only = {"categories": [{"name": "Red_Circle"}, {"name": "kite"}], "only_listed": True, "beams": 3}
    export_onnx(run.folder, served[0] / "owl", web=True, images=split.folder, changes=only)
    page.goto(f"{served[1]}owl/")
    wait_for(page, "Ready")

    photos = sorted((shared_data / "coco_open_vocabulary" / "images").iterdir())[:20]
    expected = load(run.folder, changes=only).predictor.predict_batch(photos)
    assert len({result["caption"] for result in expected}) > 2 < len({str(r["tags"]) for r in expected})
    assert {box["label"] for result in expected for box in result["detections"]} == {"red circle", "kite"}
    for photo, python in zip(photos, expected, strict=True):
        shown = result_for(page, photo)
        assert (shown["tags"], shown["caption"]) == (python["tags"], python["caption"])
        match = compare_predictions(as_prediction("", shown), as_prediction("", python), 0.95)
        assert match.boxes and match.confidence_shift < 0.01, photo.name


def test_the_page_runs_int8_and_explains_a_failed_download(
    served, page, mobile_run, photos, tmp_path_factory
):
    folder = shutil.copytree(shared_export(tmp_path_factory, mobile_run, int8=True).path, served[0] / "int8")
    write_page(load_torch_model(open_checkpoint(mobile_run.folder)), web_runtime_archive(), folder)
    page.goto(f"{served[1]}int8/")
    wait_for(page, "Ready")
    assert all(match.similarity > 0.8 for match in similarities(page, folder, photos))

    weights = folder / "model" / "weights.safetensors"
    for damage, cause in (
        (partial(weights.write_text, "cut"), "has 3 bytes"),
        (weights.unlink, "did not download"),
    ):
        damage()
        page.reload()
        wait_for(page, f"Cannot load the model. weights.safetensors {cause}")
        wait_for(page, "reload the page")
        expect(page.locator("#choose")).to_be_disabled()


def test_without_npm_the_message_says_where_to_put_the_runtime(tmp_path, monkeypatch):
    monkeypatch.setenv("MUMU_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MumuError, match=r"(?s)`npm` is not installed.*put the file at .*\.tgz"):
        web_runtime_archive()


def test_the_pages_patterns_find_the_tags_that_python_finds():
    labels = [label.replace("_", " ") for labels in load_rules().tags.values() for label in labels]
    forms = "A {}.", "Two {}s", "{}y day", "un{}", "the {}'s edge", "A snow-covered {}", "{}ed"
    captions = [form.format(label) for label in labels for form in forms] + ["People on snowy Beaches"]
    for label in labels:
        pattern = regex.compile(cue_pattern(label), regex.IGNORECASE)
        similar = [caption for caption in captions if label[:3] in caption.lower()]
        assert list(filter(pattern.search, similar)) == [text for text in similar if mentions(text, label)]
