import pytest

from mumu_scoring.rules import rules_with
from tests.scoring.samples import CIDER_ONLY, make_reference


@pytest.fixture(scope="session")
def reference(tmp_path_factory, java):
    """Gives a final score quickly, since CIDEr is all of its C."""
    return make_reference(tmp_path_factory.mktemp("open"), rules=rules_with(CIDER_ONLY))


@pytest.fixture(scope="session")
def hidden_reference(tmp_path_factory, java):
    return make_reference(tmp_path_factory.mktemp("hidden"), rules=rules_with(CIDER_ONLY), hidden=True)
