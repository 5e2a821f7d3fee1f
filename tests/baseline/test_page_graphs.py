"""The graphs that do the predictor's work in the page, against the predictor."""

import itertools

import msgspec
import numpy as np
import onnxruntime
import pytest
from PIL import Image

from mumu_baseline.export.page_graphs import resize_graph, search_graph, tags_graph
from mumu_baseline.runtime.beams import beam_search
from mumu_baseline.runtime.constraints import TextConstraint
from mumu_baseline.runtime.decoding import greedy_search
from mumu_baseline.runtime.images import to_pixels
from mumu_baseline.runtime.postprocessing import Postprocessor, choose_tags
from mumu_baseline.runtime.settings import PredictOptions
from mumu_scoring.common.errors import MumuError
from tests.baseline.helpers import tiny_florence
from tests.baseline.test_decoding import Script


@pytest.fixture(scope="module")
def model():
    return tiny_florence()


def runner(graph):
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    names = [output.name for output in session.get_outputs()]
    return lambda **inputs: dict(zip(names, session.run(None, inputs), strict=True))


@pytest.mark.parametrize("width", [1, 3, 6])
def test_the_search_writes_what_python_writes_for_a_model_that_loops(model, width):
    tokens, limit, generator = model.tokens, 24, np.random.default_rng(0)
    options = PredictOptions(beams=width, no_repeat_ngram=2 if width == 6 else 5, consensus=width == 6)
    search, endings = runner(search_graph(tokens, options, limit)), set()
    for _ in range(20):
        table = generator.random((limit, len(tokens.is_text))) * 1e-4
        peaks = [1, 0.4, 0.2, generator.random() / 2]
        table[:, [*tokens.encode("a dog and"), tokens.end]] = generator.random((limit, 4)) * peaks
        ids, scores = np.zeros((1, width, limit), np.int64), np.zeros((1, width), np.float32)
        state = {
            "token_ids": ids,
            "log_probabilities": scores,
            "finished_ids": ids,
            "finished_scores": scores,
        }
        for step, row in enumerate(np.log(table, dtype=np.float32)):
            outputs = search(logits=np.tile(row, (width, 1)), step=np.array(step), **state)
            state = {name: outputs[f"next_{name}"] for name in state}
            if outputs["done"]:
                break
        script = Script([table], np.asarray)
        (expected, *_) = (
            beam_search(script, tokens, width, limit, options.no_repeat_ngram, options.consensus)[0]
            if width > 1
            else greedy_search(script, [TextConstraint(tokens, limit)])
        )
        assert outputs["done"]
        assert outputs["best"].tolist() == [*expected.token_ids, *[tokens.end] * limit][:limit]
        endings.add(expected.ended)
    assert endings == {True, options.consensus}


def test_a_rule_that_a_graph_cannot_follow_stops_the_export(model, monkeypatch):
    monkeypatch.setattr(
        TextConstraint, "allowed", lambda _, chances, _ids, step: chances if step else 1 - chances
    )
    with pytest.raises(MumuError, match="reads an array's value in Python"):
        search_graph(model.tokens, PredictOptions(beams=2), 5)


def test_a_tag_that_lost_a_conflict_removes_no_other():
    chain, thresholds = list(itertools.pairwise(range(5))), np.full(5, 0.5)
    assert choose_tags(np.array([0.95, 0.9, 0.8, 0.7, 0.6]), thresholds, chain).tolist() == [1, 0, 1, 0, 1]
    assert choose_tags(np.array([0.4, 0.9, 0.9, 0.1, 0.5]), thresholds, chain).tolist() == [0, 1, 0, 0, 1]


def test_the_graph_gives_pythons_tags(model):
    names, generator = model.settings.tag_names, np.random.default_rng(0)
    thresholds = {name: generator.random() for name in names if name != "scene:beach"}
    settings = msgspec.structs.replace(model.settings, thresholds=thresholds)
    choose, postprocessor = runner(tags_graph(settings)), Postprocessor(settings)
    assert postprocessor.conflicts
    for values, text in itertools.product(generator.random((20, len(names)), np.float32), ("", "beach")):
        given = choose(probabilities=values[None], named=np.array(names) == f"scene:{text}")["given"]
        tags = postprocessor.tags(dict(zip(names, values.tolist(), strict=True)), text)
        assert list(itertools.compress(names, given)) == [f"{key}:{tag}" for key in tags for tag in tags[key]]


@pytest.mark.parametrize("pads", [False, True])
@pytest.mark.parametrize("resample", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
def test_resizing_gives_pillows_pixels(model, pads, resample):
    changes = {"pads": pads, "resample": resample, "image_size": 96}
    architecture = msgspec.structs.replace(model.settings.architecture, **changes)
    resize = runner(resize_graph(architecture))
    for height, width in ((60, 80), (213, 160)):
        photo = np.random.default_rng(0).integers(256, size=(1, height, width, 4), dtype=np.uint8)
        outputs, expected = resize(photo=photo), to_pixels(Image.fromarray(photo[0, ..., :3]), architecture)
        errors = np.abs(outputs["pixels"][0].astype(int) - expected)
        assert errors.max() <= 2 and errors.mean() < 0.1  # Exact halves round either way.
        assert outputs["covered"] == pytest.approx(
            np.array([height, width]) / max(height, width) if pads else 1
        )
