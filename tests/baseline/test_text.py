import pytest
from hypothesis import given
from hypothesis import strategies as st

from mumu_baseline.runtime.english import mentions, noun_phrases
from mumu_baseline.runtime.generation import ScoredBox, Text
from mumu_baseline.runtime.postprocessing import choose_caption, legal_caption
from mumu_baseline.runtime.settings import Category, OutputLimits
from mumu_baseline.runtime.vocabulary import Vocabulary
from mumu_scoring.common.plurals import number_forms
from mumu_scoring.rules import load_rules
from mumu_scoring.submission.checks import prediction_faults

LIMITS = OutputLimits(detections=300, label_characters=200, caption_tokens=30, caption_characters=300)
NAMES = (
    "car_(automobile)",
    "bat (animal)",
    "bat (sport)",
    "hot dog",
    "dog",
    "skis",
    "Dining_Table",
    "person",
)
VOCABULARY = Vocabulary(
    [*(Category(name=name) for name in NAMES), Category(name="couch", synonyms=("sofa",))]
)


@pytest.mark.parametrize(
    ("caption", "phrases"),
    [
        ("A man rides a brown horse on the beach.", ["man", "brown horse", "beach"]),
        ("Two dogs playing with a frisbee in front of a tall building", ["dogs", "frisbee", "tall building"]),
        ("A cat sits on a red bed.", ["cat", "red bed"]),
        ("In this image, there is a parked car and a group of people.", ["parked car", "people"]),
        ("The sky is blue above the woman's umbrella.", ["sky", "umbrella"]),
        ("A king holds a ring, a king!", ["king", "ring"]),
        ("...", []),
    ],
)
def test_noun_phrases(caption, phrases):
    assert noun_phrases(caption) == phrases


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("Cars", ["car (automobile)"]),
        ("a hot dog", ["hot dog"]),
        ("two hot dogs", ["hot dog"]),
        ("big hot dog", ["hot dog"]),
        ("brown dog", ["brown dog", "dog"]),
        ("the sofa", ["couch"]),
        ("ski", ["skis"]),
        ("people", ["person"]),
        ("dining table", ["dining table"]),
        ("bat", ["bat"]),
        ("old teddy bears", ["teddy bear", "bear"]),
        (" ,. ", []),
    ],
)
def test_free_text_is_mapped(text, labels):
    assert [label for label, _ in VOCABULARY.labels(text)] == labels


@pytest.mark.parametrize(
    ("name", "plural"),
    [
        ("cookie", "cookies"),
        ("scarf", "scarves"),
        ("brownie", "brownies"),
        ("lens", "lens"),
        ("lens", "lenses"),
        ("hoodie", "hoodies"),
        ("knife", "knives"),
        ("leaf", "leaves"),
        ("bus", "buses"),
        ("puppy", "puppies"),
        ("child", "children"),
    ],
)
def test_a_plural_finds_its_category_and_is_made_singular_without_one(name, plural):
    assert Vocabulary([Category(name=name)]).labels(plural) == Vocabulary([]).labels(plural) == [(name, 1.0)]
    assert plural in number_forms(name) and name in number_forms(plural)


def test_a_qualifier_is_written_only_where_it_is_needed():
    assert [VOCABULARY.display_name(name) for name in NAMES[:2]] == ["car", "bat (animal)"]


@pytest.mark.parametrize(
    ("text", "label", "expected"),
    [
        ("A blurry, noisy photo", "blur", True),
        ("A blurry, noisy photo", "noise", True),
        ("Taken indoors in a living-room.", "living room", True),
        ("A parked car", "park", False),
        ("A parking lot", "park", False),
        ("Part of a wall", "party", False),
        ("A stag in a wood", "stage", False),
    ],
)
def test_mentions(text, label, expected):
    assert mentions(text, label) == expected


def test_a_caption_that_was_cut_off_ends_at_a_sentence_or_clause():
    assert legal_caption("A dog runs on grass. It has a big", LIMITS, ended=False) == "A dog runs on grass."
    cut = "A man stands in a small kitchen, and he holds a"
    assert legal_caption(cut, LIMITS, ended=False) == "A man stands in a small kitchen."
    assert legal_caption("A dog on grass", LIMITS) == "A dog on grass"


@given(st.text(st.characters(), max_size=400) | st.text("ab .,\n狗", max_size=400), st.booleans())
def test_any_text_becomes_a_legal_caption(text, ended):
    caption = choose_caption([Text(text, 0.0, ended)], [], 0.0, LIMITS)
    tags = {"quality": [], "scene": [], "event": []}
    assert (
        prediction_faults({"image_id": "a", "tags": tags, "detections": [], "caption": caption}, load_rules())
        == []
    )


def test_detections_can_choose_the_beam():
    beams = [Text("A cat on a sofa.", -0.5, True), Text("Two dogs on a sofa.", -0.7, True)]
    boxes = [ScoredBox("dog", 0.9, (0, 0, 1, 1)), ScoredBox("cat", 0.1, (0, 0, 1, 1))]
    assert choose_caption(beams, boxes, 0.0, LIMITS) == "A cat on a sofa."
    assert choose_caption(beams, boxes, 0.5, LIMITS) == "Two dogs on a sofa."
