from types import SimpleNamespace

import pytest

from mumu.cli import main
from mumu_tracks.models import endpoint
from tests.tracks.helpers import ChatServer


@pytest.fixture(autouse=True)
def own_folder_and_no_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MUMU_CACHE", str(tmp_path / "cache"))
    for name in (endpoint.KEY_VARIABLE, endpoint.OPENAI_KEY_VARIABLE, "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def serve():
    servers = []

    def start(respond):
        servers.append(ChatServer(respond))
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def waits(monkeypatch):
    """The waits between tries, which are noted and not sat out."""
    noted = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=noted.append))
    return noted


@pytest.fixture
def qa(capsys, monkeypatch):
    """qa("score", ..., status=0) runs `mumu qa` in this process, and returns what it printed."""
    # It would take over the project's loggers for the tests that follow.
    monkeypatch.setattr("mumu.cli.show_notices", lambda: None)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["qa", *map(str, arguments)])
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.out + printed.err
        return printed

    return run
