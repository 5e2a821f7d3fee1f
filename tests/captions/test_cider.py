import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from mumu_scoring.captions import audit, ptb, read_reference_captions
from mumu_scoring.captions.cider import cider_scores
from mumu_scoring.captions.watch import Watch
from mumu_scoring.common.errors import OrganizerError
from tests.captions.support import contents, prepare, read, score
from tests.conftest import REPOSITORY

REFERENCES = [["A dog runs on grass.", "A brown dog."], ["Two cats sleep."], ["A man rides a horse.", "..."]]
CANDIDATES = ["A dog runs.", "Two cats.", "A man rides a bike."]

texts = st.lists(st.sampled_from(["a", "b", "c", "dog", "1\xa01/2"]), max_size=9).map(" ".join)


@given(
    st.lists(st.tuples(st.none() | texts, st.lists(texts, min_size=1, max_size=4)), min_size=1, max_size=6)
)
def test_cider_equals_pycocoevalcap_on_any_subset(images):
    rows = [row for row, (candidate, _) in enumerate(images) if candidate is not None]
    arguments = [images[row][0] for row in rows], rows, [references for _, references in images]
    np.testing.assert_allclose(cider_scores(*arguments), audit.stock_cider(*arguments), atol=1e-12)


def test_published_value_on_tokens_as_they_are(coco_1000):
    scores = cider_scores(coco_1000.candidates, range(1000), coco_1000.references)
    assert scores.mean() == pytest.approx(0.5997905185, abs=1e-10)


def test_published_value_when_tokenized_again(java, coco_1000, tmp_path):
    scores = score(prepare(tmp_path, coco_1000.references), coco_1000.candidates)
    assert scores.per_image["cider"].mean() == pytest.approx(0.5998952027, abs=1e-10)


def test_raw_coco_captions_score_as_in_pycocoevalcap(java, shared_data, tmp_path):
    by_image = defaultdict(list)
    for annotation in read(shared_data / "coco_sample/captions.json")["annotations"]:
        by_image[annotation["image_id"]].append(annotation["caption"])
    groups = list(by_image.values())
    stock = PTBTokenizer().tokenize(
        {row: [{"caption": text} for text in group] for row, group in enumerate(groups)}
    )
    _, expected = Cider().compute_score(
        {row: group[1:] for row, group in stock.items()}, {row: group[:1] for row, group in stock.items()}
    )
    folder = prepare(tmp_path, [group[1:] for group in groups])
    for engine in ("fast", "reference"):
        scores = score(folder, [group[0] for group in groups], engine=engine)
        np.testing.assert_allclose(scores.per_image["cider"], expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("tokenize", [ptb.tokenize, ptb.tokenize_without_driver])
def test_no_caption_changes_another(java, tokenize):
    expected = {
        "He said no.": "he said no",
        "5 dogs": "5 dogs",
        "one\u2028two\u2029three\rfour\nfive\x85six\vseven\feight": "one two three four five six seven eight",
        "An open <b": "an open < b",
        "c> tag": "c > tag",
        "...": "",
        "": "",
        "😀": "",
        "A dog 😀 runs": "a dog runs",
        "a ||| b": "a | | | b",
        "= A DOG'S (red) T-shirt!": "= a dog 's -lrb- red -rrb- t-shirt",
        "João IS here\x00": "joão is here",
    }
    assert tokenize(list(expected), Watch()) == list(expected.values())


@pytest.fixture(scope="module")
def folder(java, tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("captions"), REFERENCES)


def test_a_subset_keeps_the_whole_splits_frequencies(folder):
    whole = score(folder, CANDIDATES).per_image["cider"]
    assert whole.all()
    assert score(folder, {2: CANDIDATES[2], 0: CANDIDATES[0]}).per_image["cider"].tolist() == [
        whole[0],
        whole[2],
    ]
    assert score(folder, {}).per_image["cider"].shape == (0,)


def test_preparing_again_gives_the_same_bytes_and_keeps_the_raw_references(folder, tmp_path):
    assert contents(prepare(tmp_path, REFERENCES)) == contents(folder)
    assert sorted(contents(folder)) == ["captions.json", "index.json", "tokens.json"]
    assert read_reference_captions(folder) == REFERENCES


def test_one_image_warns_that_cider_is_zero(java, tmp_path):
    scores = score(prepare(tmp_path, [["A dog."]]), ["A dog."])
    assert scores.per_image["cider"].tolist() == [0]
    assert "CIDEr is 0" in scores.warnings[0]


@pytest.mark.parametrize(("skip", "missing"), [(("spice",), "clipscore"), (("clipscore",), "spice")])
def test_a_metric_that_was_not_prepared_is_never_skipped_in_silence(folder, skip, missing):
    with pytest.raises(OrganizerError, match=f"prepared without {missing}"):
        score(folder, CANDIDATES, skip=skip)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokens.json", '[["secret"], ["cut', "tokens.json is missing or damaged"),
        ("tokens.json", '[["secret"]]', "tokens.json is missing or damaged"),
        ("index.json", '{"format_version": 2, "other": 1}', "Upgrade MUMU"),
        ("index.json", "", "index.json is missing or damaged"),
    ],
)
def test_a_damaged_or_newer_folder_is_the_organizers_fault(folder, tmp_path, name, content, message):
    for file, original in contents(folder).items():
        (tmp_path / file).write_bytes(content.encode() if file == name else original)
    with pytest.raises(OrganizerError, match=message) as raised:
        score(tmp_path, CANDIDATES)
    assert "secret" not in str(raised.value)


def test_cider_needs_no_torch(folder):
    program = (
        "import sys, pathlib; from tests.captions.support import score;"
        "score(pathlib.Path(sys.argv[1]), ['A dog.']); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, folder], check=True, cwd=REPOSITORY)
