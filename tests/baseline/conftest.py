import logging

import pytest

from tests.baseline.fixtures import demo, mobile_run, packed, quick_run  # noqa: F401


@pytest.fixture(scope="session")
def cache_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module", autouse=True)
def private_cache(cache_folder):
    """Indexes and features of test data stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MUMU_CACHE", str(cache_folder))
        yield


@pytest.fixture(scope="session")
def train_split(demo):  # noqa: F811
    return demo.split("train").folder


@pytest.fixture
def log(caplog, monkeypatch):
    """`caplog` with the baseline's messages, also after a command has set up its own logging."""
    monkeypatch.setattr(logging.getLogger("mumu_baseline"), "propagate", True)
    caplog.set_level(logging.INFO, "mumu_baseline")
    return caplog


@pytest.fixture
def unmeasured(packed, monkeypatch):  # noqa: F811
    """Packing takes the figures of `packed`: measuring starts a process that imports torch again."""
    monkeypatch.setattr("mumu_baseline.profiling.profile_package", lambda *_, **__: packed.profile)
