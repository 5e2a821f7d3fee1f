"""The exported page in Chromium, at a phone's width, against the Python results."""

import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from mumu_baseline import export_onnx
from mumu_baseline.evaluation.labelled import as_prediction
from mumu_baseline.export.web_runtime import web_runtime_archive
from mumu_baseline.runtime.predictor import Predictor
from mumu_scoring.common.errors import MumuError
from mumu_scoring.report.gallery import surest_at_each_place
from mumu_scoring.reproduction.similarity import compare_predictions

pytestmark = pytest.mark.slow

WIDTH = 360
PATIENCE_MS = 120_000


@pytest.fixture(scope="module", autouse=True)
def own_cache():
    """onnxruntime-web stays in the user's cache."""


@pytest.fixture(scope="module")
def photos(demo):
    split = demo.split("validation")
    return [split.image_path(record) for record in list(split.records())[:4]]


@pytest.fixture(scope="module", params=[False, True], ids=["float32", "int8"])
def site(request, mobile_run, tmp_path_factory, need):
    """The folder, its address, and whether it is in 8 bits."""
    need(shutil.which("npm"), "npm is not installed")
    folder = tmp_path_factory.mktemp("site") / "export"
    export_onnx(mobile_run.folder, folder, web=True, int8=request.param)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}/", request.param
        server.shutdown()


def wait_for(page, status):
    expect(page.locator("#status")).to_contain_text(status, timeout=PATIENCE_MS)


def result_for(page, photo):
    page.evaluate("document.getElementById('status').textContent = ''")
    page.set_input_files("#file", photo)
    wait_for(page, "Done")
    return json.loads(page.locator("#json").text_content())


def test_the_page_answers_as_python_does_and_sends_nothing(site, browser, photos, tmp_path):
    folder, address, is_int8 = site
    context, requests = browser.new_context(viewport={"width": WIDTH, "height": 740}), []
    context.on("request", lambda request: requests.append(request.url))
    page, predictor = context.new_page(), Predictor(folder / "model")
    page.goto(address)
    wait_for(page, "Ready")
    assert all(url.startswith(address) for url in requests)
    requests.clear()

    for photo in photos:
        shown = result_for(page, photo)
        found = compare_predictions(
            *(as_prediction("", each) for each in (shown, predictor.predict(photo))), 0.9
        )
        assert (
            found.similarity > 0.8 if is_int8 else found.tags and found.captions and found.similarity > 0.97
        )
    assert page.locator("#caption").inner_text() == shown["caption"]
    assert page.locator("#tags li").count() == sum(map(len, shown["tags"].values()))
    page.locator("#count").fill("5")
    places = list(surest_at_each_place(as_prediction("", shown).detections))
    assert len(places) < len(shown["detections"])
    labels = [each.label for each in places[4::-1]]
    assert [text.rpartition(" ")[0] for text in page.locator("#boxes span").all_inner_texts()] == labels
    assert page.evaluate("document.documentElement.scrollWidth") <= WIDTH

    exif, upright = Image.Exif(), Image.open(photos[0]).resize((200, 120))
    exif[ExifTags.Base.Orientation] = 6
    upright.save(tmp_path / "upright.png")
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    assert result_for(page, tmp_path / "turned.png") == result_for(page, tmp_path / "upright.png")

    (tmp_path / "notes.jpg").write_text("no image")
    page.set_input_files("#file", tmp_path / "notes.jpg")
    wait_for(page, "Cannot read notes.jpg")

    page.click("#camera")
    wait_for(page, "Cannot use the camera")
    context.grant_permissions(["camera"])
    page.click("#camera")
    wait_for(page, "Done")
    page.get_by_text("Stop the camera").click()
    expect(page.locator("#choose")).to_be_enabled(timeout=PATIENCE_MS)
    assert requests == []


def test_without_npm_the_message_says_where_to_put_the_runtime(tmp_path, monkeypatch):
    monkeypatch.setenv("MUMU_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MumuError, match=r"(?s)`npm` is not installed.*put the file at .*\.tgz"):
        web_runtime_archive()
