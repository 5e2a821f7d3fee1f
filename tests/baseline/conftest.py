import pytest

from mumu_baseline import pack, train
from mumu_data import make_demo
from tests.baseline.helpers import quick_config, train_tiny_mobile


@pytest.fixture(scope="session")
def cache_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module", autouse=True)
def own_cache(cache_folder):
    """Indexes and features of test data stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MUMU_CACHE", str(cache_folder))
        yield


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    return make_demo(tmp_path_factory.mktemp("demo") / "data", train_images=80, eval_images=10)


@pytest.fixture(scope="session")
def quick_run(demo, cache_folder, tmp_path_factory):
    """Trained just enough to write boxes and words."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MUMU_CACHE", str(cache_folder))
        return train(
            quick_config("train.steps=40"), demo.split("train").folder, tmp_path_factory.mktemp("run")
        )


@pytest.fixture(scope="session")
def packed(quick_run, demo, tmp_path_factory):
    return pack(
        quick_run.folder, demo.split("validation").folder, tmp_path_factory.mktemp("zip") / "submission.zip"
    )


@pytest.fixture(scope="session")
def mobile_run(demo, cache_folder, tmp_path_factory):
    """Trained just enough to end its captions."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MUMU_CACHE", str(cache_folder))
        changes = "train.steps=40", "predict.caption_tokens=32"
        return train_tiny_mobile(demo, tmp_path_factory.mktemp("mobile"), "vit", *changes)
