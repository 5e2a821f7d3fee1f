import gzip
import json
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from mumu_scoring.captions import ptb, spice
from mumu_scoring.captions.java import class_path
from mumu_scoring.captions.watch import Watch
from mumu_scoring.text_rules import shorten_caption
from tests.captions.support import KilledError, contents, kill_at, prepare, score

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spice_engine")]

NO_CLIP = ("clipscore",)
NINETY_WORDS = " and ".join(["a brown dog runs on the green grass"] * 10) + " today"
ODD = [
    "a dog ||| a cat",
    "A dog 😀 on grass!!! ?!",
    'a (red) [dog] {runs} <b>fast</b> & "barks" \\ at 50% of $5',
    "João's grey dog isn't 1 1/2 ft. tall",
    "two dogs which are chasing it",
    "a lot of dogs and some of the cats",
    "of of the to",
    "dog .$. cat",
    "...",
]
ODD_REFERENCES = ["A gray dog and two cats\u2028on red grass.", "😀"]


def test_published_value_on_1000_coco_captions(coco_1000, tmp_path):
    scores = score(prepare(tmp_path, coco_1000.references, NO_CLIP), coco_1000.candidates, NO_CLIP)
    assert round(scores.per_image["spice"].mean(), 3) == 0.133
    assert scores.warnings == []


def test_flickr8k_candidates_get_the_originals_published_scores(shared_data, tmp_path):
    """Li et al. 2023 published the original's SPICE for the raw captions of Hodosh et al. 2013."""
    data, outputs = (
        json.loads(gzip.decompress((shared_data / "coco_caption_eval/flickr8k_expert" / name).read_bytes()))
        for name in ("flickr8k.json.gz", "flickr8k_SPICE_test_out.json.gz")
    )
    images = list(data.values())[:6]
    graphs = spice.reference_tuples(
        [image["ground_truth"] for image in images], tmp_path / "journal", Watch()
    )
    pairs = [
        (judgement["caption"], graph)
        for image, graph in zip(images, graphs, strict=True)
        for judgement in image["human_judgement"]
    ]
    published = [output["scores"]["All"]["f"] for output in outputs[: len(pairs)]]
    assert len(set(published)) > 6
    scores, _ = spice.spice_scores(*zip(*pairs, strict=True), Watch())
    np.testing.assert_allclose(scores, published, atol=1e-12)


@pytest.fixture(scope="module")
def mixed(example, tmp_path_factory):
    """CLIPScore's example with its good and its bad captions, and then the odd captions."""
    references = example.references * 2 + [ODD_REFERENCES] * len(ODD)
    folder = prepare(tmp_path_factory.mktemp("spice"), references, NO_CLIP)
    candidates = example.good + example.bad + ODD
    return folder, references, candidates, score(folder, candidates, NO_CLIP).per_image["spice"]


def test_published_values_of_the_clipscore_example(mixed):
    *_, scores = mixed
    assert (scores[:2].mean(), scores[2:4].mean()) == pytest.approx((0.4, 0.15), abs=5e-5)


def test_odd_captions_score_as_in_the_stock_pipeline(mixed):
    folder, _, candidates, scores = mixed
    audited = score(folder, candidates, NO_CLIP, engine="reference")
    assert audited.per_image["spice"].tolist() == scores.tolist()
    assert np.count_nonzero(scores[4:]) >= 5
    assert "stock" in audited.engines["spice"]


def test_the_newest_java_agrees_in_any_order_and_compiles_the_driver(mixed, tmp_path, monkeypatch):
    default = Path(shutil.which("java")).resolve()
    others = {path.resolve() for path in Path("/usr/lib/jvm").glob("*2[0-9]*/bin/java")} - {default}
    if not others:
        pytest.skip("no second Java of version 20 or newer is installed")
    folder, _, candidates, scores = mixed
    (tmp_path / "jars").symlink_to(spice.spice_jars()[0].parent)
    monkeypatch.setenv("MUMU_CACHE", str(tmp_path))
    monkeypatch.setenv("MUMU_JAVA", str(max(others)))
    rows = range(1, len(candidates), 2)
    again = score(folder, {row: candidates[row] for row in rows}, NO_CLIP)
    assert again.per_image["spice"].tolist() == scores[rows].tolist()


def test_a_killed_prepare_resumes_and_gives_the_same_bytes(mixed, tmp_path):
    folder, references, *_ = mixed
    with pytest.raises(KilledError):
        prepare(tmp_path, references, NO_CLIP, progress=kill_at(3))
    with next(tmp_path.glob("*/tuples")).open("ab") as journal:
        journal.write(b'["a dog",[["torn')
    counts = []
    prepare(tmp_path, references, NO_CLIP, progress=lambda stage, done, total: counts.append(done))
    assert counts == [3, 4, 5, 6, 7, 8]
    assert contents(tmp_path) == contents(folder)


def test_the_longest_texts_neither_crash_nor_stall(tmp_path):
    flood = "A dog " + "(" * 294
    scores = score(prepare(tmp_path, [[NINETY_WORDS], ["A dog."]], NO_CLIP), ["A brown dog.", flood], NO_CLIP)
    assert scores.per_image["spice"][0] == pytest.approx(4 / 11)
    [warning] = scores.warnings
    assert warning.startswith("SPICE read only the beginning of 1 of the captions")


def test_a_small_heap_changes_no_tuple(tmp_path, monkeypatch):
    text = " ".join(NINETY_WORDS.split()[:44])
    roomy = spice.reference_tuples([[text]], tmp_path / "roomy", Watch())
    monkeypatch.setenv("JDK_JAVA_OPTIONS", "-Xmx420m")
    assert spice.reference_tuples([[text]], tmp_path / "small", Watch()) == roomy
    assert ["dog", "brown"] in roomy[0]


def test_no_caption_of_florence_is_cut(shared_data):
    with gzip.open(shared_data / "florence2_outputs/florence2_base_official.jsonl.gz") as lines:
        rows = [row for row in map(json.loads, lines) if "CAPTION" in row["prompt"]]
    captions = [shorten_caption(row["prediction"], 30, 300) for row in rows]
    tokens = ptb.tokenize(captions, Watch())
    assert spice.within_limit(tokens, captions) == (tokens, [])


def test_the_parser_never_gets_more_than_35_tokens():
    """SPICE's own tokenizer splits what the first one left whole, such as A&B once it is in lower case."""
    generator = random.Random(0)
    parts = [*"[]()%$&+/<>@#*=_-.,:'’ ", "A", "B", "dog", "CANNOT", "'s", "n't", "3", "é", "中", "½", "www."]
    captions = ["".join(generator.choices(parts, k=200))[:300] for _ in range(3000)]
    captions = [shorten_caption(caption, 30, 300) for caption in [*captions, "A&B&C " * 10, "A_B_C_D " * 30]]
    texts, _ = spice.within_limit(ptb.tokenize(captions, Watch()), captions)
    command = ["java", "-cp", class_path(spice.spice_jars()), "edu.stanford.nlp.process.PTBTokenizer"]
    done = subprocess.run(
        [*command, "-preserveLines"],
        input="\n".join(texts),
        capture_output=True,
        encoding="utf-8",
        check=True,
    )
    longest = max(done.stdout.splitlines(), key=lambda line: line.count(" "))
    assert len(longest.split(" ")) == 35


def test_a_caption_that_the_parser_fails_on_scores_zero_with_a_warning(fake_java):
    fake_java("""read line; echo '= {"tuples": null, "scores": [0.0, 0.0]}'""")
    scores, warnings = spice.spice_scores(["odd", "odd"], [[["dog"]], [["cat"]]], Watch())
    assert scores.tolist() == [0, 0]
    assert warnings == ["SPICE's parser fails on 2 of the captions, so their SPICE is 0."]
