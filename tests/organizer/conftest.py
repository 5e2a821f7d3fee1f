import shutil
import sys
import zipfile

import pytest

from mumu.bundle import build_bundle
from mumu.cli import main
from mumu_data import make_demo
from mumu_data.challenge import write_challenge_info
from mumu_scoring.common.codabench_worker import storage_name
from tests.organizer.helpers import QUICK_RULES, run
from tests.organizer.platform_server import Api, Storage, serving


@pytest.fixture(scope="session")
def small_challenge(tmp_path_factory):
    return make_demo(tmp_path_factory.mktemp("organizer") / "challenge", train_images=8, eval_images=6)


@pytest.fixture(scope="session")
def build(small_challenge, java):
    """build(out, **options) bundles the small challenge, whose references are prepared once."""

    def build_small(out, **options):
        references = small_challenge.folder.with_name("references")
        defaults = {"challenge": small_challenge.folder, "rules": QUICK_RULES, "references": references}
        return build_bundle(out, **defaults | options)

    return build_small


@pytest.fixture(scope="session")
def bundle(build, small_challenge):
    return build(small_challenge.folder.with_name("bundle.zip"))


@pytest.fixture(scope="session")
def unpacked(bundle):
    with zipfile.ZipFile(bundle) as archive:
        archive.extractall(bundle.with_suffix(""))
    return bundle.with_suffix("")


@pytest.fixture(scope="session")
def uploads(unpacked, tmp_path_factory):
    """The kit's template, packed by the kit for each phase's download."""
    kit, folder = unpacked / "starting_kit", tmp_path_factory.mktemp("uploads")
    zips = {
        name: folder / f"{storage_name(name)}.zip" for name in ("validation", "public_test", "private_test")
    }
    for out in zips.values():
        images = unpacked / "public_data" / out.stem / out.stem
        run(sys.executable, kit / "make_submission.py", kit / "template", "--images", images, "--out", out)
    return zips


@pytest.fixture
def real_challenge(small_challenge, tmp_path):
    """The small challenge, as if it were cut from photos."""
    folder = shutil.copytree(small_challenge.folder, tmp_path / "challenge")
    write_challenge_info(folder, generated=False, description="", images=small_challenge.info.images)
    return folder


@pytest.fixture
def api():
    with serving(Storage()) as storage, serving(Api(storage)) as server:
        yield server
    assert [token for *_, token in storage.requests if token] == []


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """cli(*arguments, status=0) runs `mumu` in this process and in tmp_path, and returns its output."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        printed = "".join(capsys.readouterr())
        assert stop.value.code == status, printed
        assert "Signature" not in printed and "tokenorganizer" not in printed
        return printed

    return call
