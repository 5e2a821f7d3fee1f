import pytest

from mumu_scoring.split import LabelledObject
from tests.data.helpers import make_source, origins

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    labels = {"objects": [LabelledObject(MARKUP, (1, 1, 30, 30))], "captions": [MARKUP + "w" * 200]}
    rows = {
        "a": labels | {"tags": {"quality": ["compression_artifacts"]}},
        "b": {"tags": {"quality": []}},
        "c": {},
    }
    folder = make_source(tmp_path_factory.mktemp("show") / "private_test", rows, [MARKUP])
    (folder / "images/c.jpg").unlink()
    return folder


@pytest.mark.slow
def test_the_page_shows_counts_and_labels_as_text(data, split, tmp_path, open_page):
    data("show", split, "--out", tmp_path / "page.html", "--reveal")
    for width in (1200, 360):
        page = open_page(tmp_path / "page.html", width)
        assert [page.locator(part).count() for part in ("figure", "svg image", "svg rect", "img")] == [
            3,
            2,
            1,
            0,
        ]
        assert page.locator("tr", has_text="compression artifacts").inner_text().split()[-3:] == [
            "1",
            "1",
            "0",
        ]
        assert all(text in page.inner_text("main") for text in (MARKUP, "secret labels", "could not be read"))


def test_samples_can_be_picked_by_label(data, split, tmp_path):
    data("show", split, "--out", tmp_path / "page.html", "--label", "Compression_Artifacts", "--reveal")
    assert (tmp_path / "page.html").read_text().count("<figure>") == 1
    assert 'Did you mean "blur"' in data(
        "show", split, "--out", tmp_path / "page.html", "--label", "blurr", "--reveal", status=2
    )


def test_a_secret_split_shows_totals_alone(data, split, tmp_path):
    data("show", split, "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "--reveal" in page and not any(text in page for text in ("onerror", "artifacts", "<figure>"))
    assert "--reveal" in data("show", split, "--out", tmp_path / "page.html", "--label", "blur", status=2)


def test_a_cut_split_shows_the_users_file_names_to_the_organizer_alone(data, cut, sources, tmp_path):
    challenge = cut(sources[2])
    names = [f"{row['source_id']}.jpg" for row in origins(challenge) if row["split"] == "train"]
    for is_organizer in (True, False):
        data("show", challenge / "train", "--out", tmp_path / "page.html")
        assert {name in (tmp_path / "page.html").read_text() for name in names} == {is_organizer}
        (challenge / "organizer/origins.csv").unlink(missing_ok=True)
