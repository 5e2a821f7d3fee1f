import hashlib
import http.server
import threading
import zipfile
from functools import partial

import pytest

from mumu_scoring.captions import jars
from mumu_scoring.common.errors import OrganizerError

CONTENT = {"code.jar": b"code", "models.jar": b"models"}
RELEASE = "stanford-corenlp-full-2015-12-09"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Tiny jars in CoreNLP's place, an empty cache, no Maven, and a folder served on loopback."""
    tiny = [
        jars.Jar(name, hashlib.sha256(data).hexdigest(), f"test:{name}:1") for name, data in CONTENT.items()
    ]
    monkeypatch.setattr(jars, "CORENLP", tiny)
    monkeypatch.setenv("MUMU_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    served = tmp_path / "site"
    served.mkdir()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(jars, "_STANFORD_SITE", f"http://127.0.0.1:{server.server_port}")
        yield served
        server.shutdown()


def cached(tmp_path):
    return {path.name: path.read_bytes() for path in (tmp_path / "cache").rglob("*.jar")}


def publish(site, content):
    with zipfile.ZipFile(site / f"{RELEASE}.zip", "w") as archive:
        for name, data in content.items():
            archive.writestr(f"{RELEASE}/{name}", data)


def test_without_maven_the_release_archive_is_used(site, tmp_path):
    publish(site, CONTENT)
    jars.install_corenlp()
    assert cached(tmp_path) == CONTENT


def test_a_download_with_another_hash_is_refused_and_every_route_is_named(site, tmp_path):
    publish(site, dict.fromkeys(CONTENT, b"tampered"))
    with pytest.raises(OrganizerError, match=r"(?s)`mvn` is not installed.*SHA-256.*--corenlp FOLDER"):
        jars.install_corenlp()
    assert cached(tmp_path) == {}


def test_a_named_folder_is_checked_and_mends_a_damaged_cache(site, tmp_path):
    folder = tmp_path / "named" / "inner"
    folder.mkdir(parents=True)
    with pytest.raises(OrganizerError, match=r"holds no code\.jar"):
        jars.install_corenlp(folder.parent)
    for name, data in CONTENT.items():
        (folder / name).write_bytes(data)
    jars.install_corenlp(folder.parent)
    jars.CORENLP[1].cached.write_bytes(b"cut")
    with pytest.raises(OrganizerError, match=r"models\.jar is damaged\. Run `mumu setup`"):
        jars.spice_jars()
    jars.install_corenlp(folder.parent)
    assert cached(tmp_path) == CONTENT


@pytest.mark.slow
def test_the_command_reports_each_engine(mumu, spice_engine, tmp_path):
    assert "CIDEr: ready" in mumu("setup", "--skip", "spice,clipscore").stdout
    failed = mumu("setup", "--skip", "clipscore", "--corenlp", tmp_path, status=2)
    assert "SPICE: not ready" in failed.stdout
    assert "holds no stanford-corenlp-3.6.0.jar" in failed.stderr
    assert 'Did you mean "clipscore"?' in mumu("setup", "--skip", "clipscor", status=2).stderr
