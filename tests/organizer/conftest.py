import sys
import zipfile

import pytest

from mumu.bundle import build_bundle
from mumu_data import make_demo
from tests.organizer.helpers import QUICK_RULES, run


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
    zips = {name: folder / f"{name}.zip" for name in ("validation", "public_test", "private_test")}
    for name, out in zips.items():
        images = unpacked / "public_data" / name / name
        run(sys.executable, kit / "make_submission.py", kit / "template", "--images", images, "--out", out)
    return zips
