import gzip
import io
import json
import shutil
import textwrap

import pytest
from PIL import Image, PngImagePlugin

from mumu.bundle import write_downloads
from mumu.bundle.leaks import STOCK_WORDS_FILE
from mumu.bundle.settings import SCORED_PHASES
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.project_files import project_file
from tests.organizer.helpers import read_zip, settings_from, shipped_words, zip_bytes

SECRET_CAPTION = "A zebra grazes beside the café’s fence."


@pytest.fixture
def challenge(small_challenge, tmp_path):
    """A copy whose private test has one caption that no other split can share."""
    folder = shutil.copytree(small_challenge.folder, tmp_path / "challenge")
    path = folder / "private_test" / "annotations.jsonl"
    first, *rest = path.read_text().splitlines()
    path.write_text("\n".join([json.dumps(json.loads(first) | {"captions": [SECRET_CAPTION]}), *rest]))
    return folder


@pytest.fixture
def kit(tmp_path, monkeypatch):
    copy = shutil.copytree(project_file("starting_kit"), tmp_path / "kit")
    monkeypatch.setattr("mumu.bundle.kit.project_file", lambda _: copy)
    return copy


@pytest.fixture
def refused(build, tmp_path):
    def attempt(**options):
        with pytest.raises(MumuError, match="could read test labels") as raised:
            build(tmp_path / "bundle.zip", **options)
        assert not (tmp_path / "bundle.zip").exists()
        return str(raised.value)

    return attempt


def add_categories(split, *categories):
    path = split / "categories.json"
    path.write_text(json.dumps([*json.loads(path.read_text()), *categories]))


def test_no_novel_name_of_a_test_is_outside_the_reference_data(bundle, small_challenge):
    tests = (small_challenge.split(name) for name in ("public_test", "private_test"))
    names = [category.name.encode() for split in tests for category in split.categories if category.novel]
    holders = {name for name, data in read_zip(bundle).items() if any(novel in data for novel in names)}
    phases = ("public_test", "final_test")
    assert {f"reference_data/{phase}/categories.json" for phase in phases} <= holders
    assert all(name.startswith(tuple(f"reference_data/{phase}/" for phase in phases)) for name in holders)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("hints.md", b"Look for Blue_Circles!", 'the novel name "blue circles"'),
        ("hints.txt", "purple\r\ntriangle".encode("utf-16"), 'the novel name "purple triangle"'),
        ("template/labels.py", b'NAMES = ["red triangle"]', 'the novel name "red triangle"'),
        ("old.ipynb", json.dumps({"text": f"x\n{SECRET_CAPTION}"}).encode(), 'the test caption "a zebra'),
        ("notes.zip", zip_bytes({"a.gz": gzip.compress(b"blue circle")}), 'a.gz/a: the novel name "blue'),
        ("blue_circle.txt", b"", 'the novel name "blue circle"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_leak_in_the_kit_is_refused(refused, challenge, kit, name, content, message):
    (kit / name).write_bytes(content)
    error = refused(challenge=challenge)
    assert f"starting_kit/{name}" in error
    assert message in error


def test_a_test_images_labels_in_the_kit_are_refused(refused, small_challenge, kit):
    record = next(small_challenge.split("public_test").records())
    (kit / "tags.csv").write_text(f"{record.image_id},blur\n")
    assert f'the test image id "{record.image_id}"' in refused()


def test_a_copy_of_a_hidden_references_array_is_refused(refused, unpacked, kit):
    shutil.copy(unpacked / "reference_data/final_test/labels/object_boxes.npy", kit / "anchors.npy")
    assert "anchors.npy: a copy of a file of a hidden reference" in refused()


def test_a_leak_in_a_page_is_refused_unless_the_name_is_declared_public(refused, build, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "data.md").write_text("Novel categories include the *blue circle*.")
    assert 'pages/data.md: the novel name "blue circle"' in refused(
        settings=settings_from(tmp_path, pages="own")
    )
    declared = settings_from(tmp_path, pages="own", public_names=["Blue circle"])
    assert b"blue circle" in read_zip(build(tmp_path / "bundle.zip", settings=declared))["pages/data.md"]


@pytest.mark.parametrize("split", ["train", "validation"])
def test_a_novel_name_among_the_public_categories_is_refused(refused, challenge, split):
    add_categories(challenge / split, {"name": "Blue_circle", "novel": True})
    assert f'{split}/categories.json: the novel name "blue circle" of private_test' in refused(
        challenge=challenge
    )


def test_a_test_image_that_has_public_labels_is_refused(refused, challenge):
    shutil.copy(
        min((challenge / "private_test/images").iterdir()), min((challenge / "train/images").iterdir())
    )
    assert "which is also an image of private_test" in refused(challenge=challenge)


@pytest.mark.parametrize("kind", ["exif", "comment", "png text"])
def test_labels_in_an_images_metadata_are_refused(refused, challenge, tmp_path, kind):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x010E] = "a blue circle"
    text.add_text("Title", "a blue circle", zip=True)
    options = {
        "exif": {"format": "JPEG", "exif": exif},
        "comment": {"format": "JPEG", "comment": "a blue circle"},
        "png text": {"format": "PNG", "pnginfo": text},
    }
    encoded = io.BytesIO()
    Image.new("RGB", (8, 8)).save(encoded, **options[kind])
    image = min((challenge / "private_test/images").iterdir())
    image.write_bytes(encoded.getvalue())
    assert f'{image.name}: the novel name "blue circle"' in refused(challenge=challenge)
    with pytest.raises(MumuError, match="could read test labels"):
        write_downloads(tmp_path / "downloads", challenge=challenge, only=["private_test"])


def test_real_category_names_raise_no_false_alarm(build, challenge, shared_data, tmp_path):
    """LVIS has `box`, `notebook`, `map` and `train`, and `dog` may be novel beside a base `hot dog`."""
    lvis = json.loads((shared_data / "lvis_eval" / "lvis_val_100.json").read_text())["categories"]
    novel = [{"name": c["name"], "synonyms": c["synonyms"], "novel": True} for c in lvis]
    add_categories(challenge / "private_test", *novel)
    add_categories(challenge / "train", {"name": "very hot dog"})
    sealed = settings_from(tmp_path, phases={name: {"sealed": True} for name in SCORED_PHASES})
    options = {"challenge": challenge, "references": tmp_path / "references", "settings": sealed}
    files = read_zip(build(tmp_path / "bundle.zip", **options))
    assert b"very hot dog" in files["starting_kit/base_categories.json"]


def test_the_stock_words_cover_the_pages_and_the_kit():
    missing = shipped_words() - set(STOCK_WORDS_FILE.read_text().split())
    assert not missing, "Run `python -m tests.organizer.test_bundle_leaks` to write the list anew."


if __name__ == "__main__":
    STOCK_WORDS_FILE.write_text(textwrap.fill(" ".join(sorted(shipped_words())), 110) + "\n")
