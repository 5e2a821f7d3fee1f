import pytest

from mumu.cli import main
from mumu_scoring.rules import rules_with
from tests.scoring.samples import CIDER_ONLY, make_reference


@pytest.fixture(scope="session")
def reference(tmp_path_factory, java):
    """Gives a final score quickly, since CIDEr is all of its C."""
    return make_reference(tmp_path_factory.mktemp("open"), rules=rules_with(CIDER_ONLY))


@pytest.fixture(scope="session")
def hidden_reference(tmp_path_factory, java):
    return make_reference(tmp_path_factory.mktemp("hidden"), rules=rules_with(CIDER_ONLY), hidden=True)


@pytest.fixture
def command(capsys, monkeypatch):
    """command("score", ..., status=0) runs `mumu` in this process, and returns what it printed."""
    # It would take over the project's loggers for the tests that follow.
    monkeypatch.setattr("mumu.cli.show_notices", lambda: None)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.out + printed.err
        return printed

    return run
