import json

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from mumu_data.importers.coco import read_coco
from mumu_data.splitting.labels import keep_categories, merge_records
from mumu_data.splitting.mentions import Mentions
from mumu_data.splitting.near_hashes import RADIUS, near_groups
from mumu_data.splitting.vocabulary import build_vocabulary
from mumu_scoring.split import Category, LabelledObject, Record, load_split
from tests.data.helpers import RULES, verdicts


def categories_of(path, name):
    return read_coco(lambda *problem: None, instances=path, name=name).categories


@pytest.mark.parametrize("seed", range(4))
def test_near_groups_equal_those_of_all_pairs(seed):
    rng = np.random.default_rng(seed)
    hashes = rng.integers(2**64, size=150, dtype=np.uint64).tolist()
    for _ in range(600):
        bits = rng.choice(64, rng.integers(RADIUS + 3), replace=False).tolist()
        hashes.append(hashes[rng.integers(len(hashes))] ^ sum(1 << bit for bit in bits))
    hashes = np.array(hashes, np.uint64)
    _, expected = connected_components(np.bitwise_count(hashes[:, None] ^ hashes) <= RADIUS)
    found = near_groups(hashes)
    assert np.array_equal(found[:, None] == found, expected[:, None] == expected)


@pytest.mark.parametrize("release", ["v0.5", "v1"])
def test_coco_merges_with_lvis_as_the_lvis_authors_say(shared_data, coco_source, release):
    folder = shared_data / "lvis_eval"
    lvis = categories_of(folder / "lvis_val_100.json", "lvis")
    if release == "v1":
        listed = json.loads((folder / "lvis_v1_train_cat_info.json").read_text())
        lvis = [Category(c["name"], tuple(c["synonyms"]), synset=c["synset"]) for c in listed]
    objects365 = categories_of(shared_data / "sources/objects365/zhiyuan_objv2_excerpt.json", "objects365")
    vocabulary = build_vocabulary(
        [(load_split(coco_source).categories, False), (lvis, False), (objects365, False)]
    )
    of_coco, of_lvis, of_objects365 = vocabulary.renames
    by_synset = {category.synset: of_lvis[category.name] for category in lvis}
    published = json.loads((folder / "coco_to_synset.json").read_text())
    expected = {
        name: by_synset[row["synset"]] for name, row in published.items() if row["synset"] in by_synset
    }
    assert len(expected) >= 78 and {name: of_coco[name] for name in expected} == expected
    assert all(len(set(renames.values())) == len(renames) for renames in vocabulary.renames)
    assert of_objects365["Couch"] == of_lvis["sofa"] == "couch" and of_lvis["car_(automobile)"] == "car"
    assert (
        of_objects365["pepper (vegetable)"] != of_lvis["pepper"]
        and of_objects365["Pen/Pencil"] != of_lvis["pen"]
    )


def test_a_synonym_merges_only_where_it_is_clear():
    fixed = [
        Category("bat_(animal)"),
        Category("bat_(sport)"),
        Category("sofa", ("couch", "settee")),
        Category("crane_(bird)", synset="crane.n.05"),
    ]
    free = [Category("bat"), Category("couch"), Category("settee"), Category("crane", synset="crane.n.04")]
    assert build_vocabulary([(fixed, False), (free, True)]).renames[1] == {
        "bat": "bat",
        "couch": "sofa",
        "settee": "sofa",
        "crane": "crane",
    }


def labelled(labels, width=100, **fields):
    return Record(
        "a",
        "a.jpg",
        width,
        width,
        objects=[LabelledObject(label, (0, 0, 10, 10)) for label in labels],
        **fields,
    )


def test_each_category_takes_its_boxes_from_one_source():
    coco = labelled(["dog", "cat"], covers="coco", captions=["A.", "B."], source="coco")
    lvis = labelled(
        ["dog"] * 2 + ["cat"] * 3, width=50, absent=["hat", "cow"], partial=["cat"], source="lvis"
    )
    genome = labelled(
        ["cow", "dog", "dog", "dog"], absent=[], partial=["cow", "dog"], captions=["B.", "C."], source="vg"
    )
    coco.set_tags({("scene", "beach"): True, ("scene", "snow"): True}, RULES)
    lvis.set_tags({("scene", "lake"): False, ("scene", "snow"): False}, RULES)
    merged = merge_records([coco, lvis, genome], {"coco": frozenset({"dog", "cat", "cow"})}, RULES)
    assert [(o.label, o.bbox_xyxy[2]) for o in merged.objects] == [
        ("dog", 20),
        ("dog", 20),
        ("cat", 10),
        ("cow", 10),
    ]
    assert (merged.covers, merged.absent, merged.partial) == ("coco", ["hat"], ["cow"])
    assert (merged.captions, merged.source) == (["A.", "B.", "C."], "coco+lvis+vg")
    assert verdicts(merged) == {"beach": True, "lake": False}


def test_removing_categories_never_widens_what_was_checked():
    sparse = labelled(["dog", "cat"], absent=["cow"], partial=["cat"])
    keep_categories(sparse, {"dog", "hat"}, set())
    assert sparse == labelled(["dog"], absent=[])
    emptied = labelled(["cat"], covers="pets")
    keep_categories(emptied, {"hat"}, set())
    assert emptied == Record("a", "a.jpg", 100, 100)


def test_mentions_are_whole_words_in_either_number():
    mentions = Mentions(
        [Category("knife"), Category("hot dog"), Category("skis"), Category("car_(automobile)", ("auto",))]
    )
    assert mentions.within("Two KNIVES, hot-dogs and a ski on the car's roof") == {
        "knife",
        "hot dog",
        "skis",
        "car_(automobile)",
    }
    assert mentions.within("A hot day: a dog carries an automatic skirt") == set()
