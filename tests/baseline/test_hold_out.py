"""Categories that stand for the novel ones, where validation has none."""

import numpy as np

from mumu_baseline.data.index import index_split
from mumu_baseline.training.hold_out import hold_out_categories
from mumu_scoring.rules import load_rules
from mumu_scoring.split import Category, LabelledObject, Record
from tests.baseline.helpers import write_split

NAMES = [f"thing {letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]


def index_of(folder, novel=()):
    objects = [LabelledObject(name, (0, 0, 4, 4)) for name in (*NAMES, *["person"] * 4)]
    records = [Record(str(row), f"{row}.jpg", 8, 8, objects=objects) for row in range(6)]
    categories = [Category(name, novel=name in novel) for name in (*NAMES, "person")]
    return index_split(write_split(folder, categories, records), load_rules())


def test_a_tenth_of_the_categories_become_novel_but_never_the_commonest(tmp_path):
    index = index_of(tmp_path)
    training, validation, names = hold_out_categories(index, index, np.arange(6), 0.1)
    assert len(names) == 2 and "person" not in names
    for changed in (training, validation):
        assert {category.name for category in changed.split.categories if category.novel} == set(names)


def test_real_novel_objects_make_it_needless(tmp_path):
    index = index_of(tmp_path, novel=NAMES[:1])
    assert hold_out_categories(index, index, np.arange(6), 0.1)[2] == []
