import shutil
from pathlib import Path

import pytest

from mumu_data import load_challenge
from mumu_data.splitting.correcting import correct_labels
from mumu_data.splitting.cut import cut_challenge
from mumu_data.splitting.recipe import load_recipe
from mumu_scoring.common.errors import MumuError
from mumu_scoring.rules import load_rules


@pytest.fixture
def challenge(tmp_path):
    for name in ("challenge", "demo"):
        shutil.copytree(Path(__file__).with_name("v1") / name, tmp_path / name)
    recipe = tmp_path / "challenge/organizer/recipe.json"
    recipe.write_text(recipe.read_text().replace("/tmp/sample", tmp_path.as_posix()))
    return load_challenge(tmp_path / "challenge")


def test_a_stored_challenge_opens_and_takes_corrections(challenge, tmp_path):
    splits = {name: challenge.split(name) for name in challenge.split_names}
    assert {name: len(list(split.records())) for name, split in splits.items()} == challenge.info.images
    assert [name for name in splits if splits[name].secret] == ["public_test", "private_test", "audit"]
    assert correct_labels(challenge, load_rules()) == []
    labels = tmp_path / "demo/train/annotations.jsonl"
    labels.write_text(labels.read_text().replace("There is", "Here is"))
    assert {change.split for change in correct_labels(challenge, load_rules())} == set(splits)
    assert all(record.captions[1].startswith("Here is") for record in splits["private_test"].records())


def test_new_defaults_do_not_cut_a_stored_challenge_anew(challenge, tmp_path):
    key = shutil.copyfile(Path(__file__).with_name("v1") / "challenge.key", tmp_path / "key")
    sizes = {"validation": 3, "public_test": 3, "private_test": 3}
    recipe = load_recipe(None, {"sources": [str(tmp_path / "demo/train")], "sizes": sizes})
    with pytest.raises(MumuError, match="would give another cut"):
        cut_challenge(recipe, challenge.folder, key, load_rules(), overwrite=True)
