import pytest

from mumu_baseline.config import changed, config_names, load_config, parse_changes, warn_about_ignored_keys
from mumu_scoring.common.errors import MumuError


def test_a_config_file_extends_another(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "extends: florence2-base\ntrain: {learning_rate: 3e-5, lora: {rank: 4}}"
    )
    config = load_config(tmp_path / "mine.yaml", changes=parse_changes(["train.head_learning_rate=2e-3"]))
    assert (config.name, config.train.learning_rate, config.train.head_learning_rate) == ("mine", 3e-5, 2e-3)
    assert (config.train.lora.rank, config.train.lora.alpha) == (4, 32)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("florence2", "train.seed=1", "neither a file nor one of"),
        ("florence2-base", "train.lora.rnak=4", "did you mean `rank`"),
        ("florence2-base", "train.batch_size=0", "train.batch_size"),
        ("florence2-base", "train.learning_rate=.nan", "train.learning_rate"),
        ("florence2-base", "heads.box.widht=8", "did you mean `width`"),
        ("florence2-base", "heads.boxes={}", "unknown key `boxes` at `heads`"),
        ("florence2-base", "train.steps", "not KEY=VALUE"),
    ],
)
def test_a_bad_config_names_its_fault(name, change, message):
    with pytest.raises(MumuError, match=message):
        load_config(name, changes=parse_changes([change]))


def test_the_later_of_steps_and_epochs_wins(tmp_path, log):
    def length(name, *changes):
        train = load_config(name, changes=parse_changes(changes)).train
        return train.steps or f"{train.epochs:g} epochs"

    (tmp_path / "mine.yaml").write_text("extends: florence2-tiny\ntrain: {epochs: 3}")
    assert length("florence2-tiny", "train.epochs=50") == "50 epochs"
    assert length("florence2-tiny", "train.steps=5", "train.epochs=50", "train.steps=7") == 7
    assert length(tmp_path / "mine.yaml") == "3 epochs"
    assert changed(load_config("florence2-tiny"), {"train": {"epochs": 2}}).train.steps is None
    assert not log.messages
    assert length("florence2-tiny", "train={epochs: 2, steps: 4}") == 4
    assert log.messages == ["train.epochs is ignored, because train.steps comes after it."]
    with pytest.raises(MumuError, match="two models"):
        load_config(model="one", changes={"model": {"name": "other"}})


def test_a_key_that_another_leaves_without_effect_is_named(log):
    for name in config_names():
        warn_about_ignored_keys(load_config(name))
    assert not log.messages
    warn_about_ignored_keys(load_config("mobile", changes=parse_changes(["train.smallest_crop=0.5"])))
    assert log.messages == ["train.smallest_crop will have no effect, because train.cache_features is true."]


def test_the_untrained_config_does_not_pay_for_tag_statistics():
    assert load_config("florence2-base").model.tag_statistics
    assert not load_config("zero-shot").model.tag_statistics
