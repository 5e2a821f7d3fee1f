import pytest

from mumu_data.synonyms import with_synonyms
from mumu_scoring.split import Category, load_split
from mumu_scoring.text_rules import label_lookup
from tests.data.helpers import make_images, make_source, objects, public_labels, written


def matches(categories, *labels):
    lookup = label_lookup((category.name, category.synonyms) for category in categories)
    return [categories[lookup[label]].name if label in lookup else None for label in labels]


def test_everyday_words_score_for_cocos_categories(coco_source):
    expected = {"dogs": "dog", "fridge": "refrigerator", "motorbike": "motorcycle", "aeroplane": "airplane"}
    expected |= {"people": "person", "knives": "knife", "ski": "skis", "sofas": "couch", "bike": None}
    assert matches(load_split(coco_source).categories, *expected) == list(expected.values())


@pytest.mark.parametrize(
    ("names", "label", "expected"),
    [
        (["bicycle"], "bike", "bicycle"),
        (["bike"], "motorcycle", None),
        (["child"], "woman", None),
        (["glass"], "glasses", None),
        (["mouse"], "computer mouse", None),
        (["sofa", "couch"], "couches", "couch"),
        (["bat (animal)", "bat (baseball)"], "bats", None),
        (["Bottle_of_water"], "bottles of water", "Bottle_of_water"),
        (["diningtable"], "dining table", "diningtable"),
    ],
)
def test_a_word_counts_only_where_it_is_clear(names, label, expected):
    assert matches(with_synonyms(list(map(Category, names))), label) == [expected]


def test_a_cut_gives_synonyms_and_hides_them_with_their_category(cut, tmp_path):
    names = ["bicycle", "motorcycle", "refrigerator"]
    rows = {n: {"objects": objects(*names), "captions": ["Two bikes.", "A view."]} for n in range(20)}
    make_source(tmp_path / "street", rows, names)
    challenge = cut(
        "--recipe",
        written(tmp_path / "r.yaml", "sources: [street]\nnovel: {share: 0, private_test: [bicycle]}"),
    )
    assert matches(load_split(challenge / "private_test").categories, "fridges", "bicycles") == names[::-2]
    assert "bike" not in public_labels(challenge) and "a view" in public_labels(challenge)


def test_added_words_merge_no_categories(cut, data, tmp_path):
    for name in ("short", "shorts"):
        images = make_images(tmp_path / f"{name} set", [f"{name}.jpg"])
        written(images / f"{name}.txt", "0 0.5 0.5 0.2 0.2")
        written(images / "classes.txt", name)
        data("import", "yolo", "--images", images, "--out", tmp_path / name)
    train = load_split(cut(tmp_path / "short", tmp_path / "shorts") / "train")
    assert matches(train.categories, "short", "shorts") == ["short", "shorts"]
