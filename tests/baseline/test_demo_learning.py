import pytest

from mumu_baseline import compare_with_trivial, load_config, train
from mumu_data import make_demo


@pytest.mark.slow
def test_the_tiny_model_beats_the_untrained_one_and_the_best_constant_answer(tmp_path):
    demo = make_demo(tmp_path / "demo")
    # Half of the config's steps are enough.
    config = load_config("florence2-tiny", changes={"train": {"steps": 450}})
    run = train(config, demo.split("train").folder, tmp_path / "run")
    scores = compare_with_trivial(run.folder, demo.split("validation").folder)
    for task in ("tagging", "detection", "cider"):
        assert scores["trained"][task] > 1.5 * scores["constant"][task] > scores["untrained"][task], scores
