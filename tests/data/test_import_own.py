"""A participant's own data: folders, tables and Pascal VOC."""

import shutil

import pytest

from mumu_data.importers import own_labels
from mumu_scoring.common.fingerprints import fingerprint
from mumu_scoring.split import load_split
from tests.data.helpers import blank_images, make_images, problems, records, verdicts, written


def boxes(record):
    return [(found.label, *found.bbox_xyxy, found.crowd) for found in record.objects]


def test_real_scene_folders(data, shared_data, tmp_path):
    data("import", "folders", "--images", shared_data / "scene_folders", "--out", tmp_path / "out")
    found = records(tmp_path / "out").values()
    assert len(found) == 480 and not problems(tmp_path / "out")
    for record in found:
        folder = record.image.split("/")[1].replace("sea", "ocean")
        assert verdicts(record) == {tag: tag == folder for tag in ("forest", "mountain", "ocean", "street")}


def test_folders_as_people_name_them(run_import, tmp_path):
    names = "train/Living Room/a.jpg", "02_beaches/b.JPG", "outdoor/c.jpg", "Blurry/d.jpg", "cats/e.jpg"
    images = make_images(tmp_path / "images", [*names, "02_beaches/a.jpg"])
    shutil.copy(images / "02_beaches/b.JPG", images / "Blurry")
    out = run_import("folders")
    assert {record.image[7:]: verdicts(record) for record in records(out).values()} == {
        names[0]: {"living_room": True, "beach": False},
        "02_beaches/a.jpg": {"living_room": False, "beach": True},
        names[1]: {"living_room": False, "beach": True, "blur": True},
        names[2]: {"outdoor": True},
        names[3]: {"blur": True},
    }
    assert problems(out) == {"folder is no tag, left out": 1}
    mapping = written(tmp_path / "m.csv", "name,tags\ncats,indoor")
    cat = verdicts(records(run_import("folders", "--mapping", mapping, "--all-tags-checked"))["e"])
    assert len(cat) == 35 and [tag for tag in cat if cat[tag]] == ["indoor"]


@pytest.mark.parametrize(
    "text",
    [
        'image,tags\na.jpg,"Forest, motion blur"\nb.jpg,sea\nc.jpg,none',
        "Label;File name\nforest;a.jpg\nmotion_blur;a.jpg\nocean;b\nNone;c.JPG",
        "id\ttags\na\tforest motion_blur\nb\t['ocean']\nc\t[]",
        'image\tchoice\na.jpg\t{"choices": ["forest", "motion blur"]}\nb.jpg\tocean\nc.jpg\tnone',
        "image,scene,quality\na.jpg,forest,motion-blur\nb.jpg,ocean,none\nc.jpg,none,none",
        "image,forest,Ocean,quality:motion_blur\na.jpg,1,0,TRUE\nb.jpg,0,1,no\nc.jpg,0,0,0",
        "image,forest,ocean,motion blur\na.jpg,x,,x\nb.jpg,,x,\nc.jpg",
    ],
)
def test_tables_of_tags(run_import, tmp_path, text):
    make_images(tmp_path / "images", ["a.jpg", "b.jpg", "c.jpg"])
    out = run_import("csv", "--labels", written(tmp_path / "t.csv", text))
    assert {name: verdicts(record) for name, record in records(out).items()} == {
        name: {"forest": name == "a", "motion_blur": name == "a", "ocean": name == "b"} for name in "abc"
    }
    assert not problems(out)


def test_a_tag_that_no_photo_lacks_is_named_until_a_folder_gives_it_negatives(data, tmp_path):
    images = make_images(tmp_path / "images", ["wedding/a.jpg", "forest/b.jpg", "sea/c.jpg"])
    arguments = "import", "folders", "--images", images, "--out", tmp_path / "out"
    assert "lack these tags: wedding. Such a tag is neither learned nor scored" in data(*arguments)
    make_images(images, ["Not_wedding/d.jpg"])
    assert "lack these tags" not in data(*arguments)
    assert verdicts(records(tmp_path / "out")["d"]) == {"wedding": False}


def test_files_of_one_name_and_size_are_each_read_once(run_import, tmp_path, monkeypatch):
    images = make_images(tmp_path / "images", [f"forest/clip{n}/frame.bmp" for n in range(20)])
    shutil.copytree(images / "forest/clip7", images / "mountain")
    compared = []
    monkeypatch.setattr(own_labels, "fingerprint", lambda path: compared.append(path) or fingerprint(path))
    tags = [record.tags["scene"] for record in records(run_import("folders")).values()]
    assert sorted(map(len, tags)) == [1] * 19 + [2] and len(compared) == 21


def test_rows_that_say_whether_their_tag_applies(run_import, shared_data, tmp_path):
    shutil.copytree(shared_data / "ordinary_files/csv-negative-rows/images", tmp_path / "images")
    text = (shared_data / "ordinary_files/csv-negative-rows/l.csv").read_text()
    out = run_import("csv", "--labels", written(tmp_path / "l.csv", text))
    assert {name: verdicts(record) for name, record in records(out).items()} == {
        "a": {"beach": True, "forest": False},
        "b": {"forest": True},
    }
    for unclear, message in (
        (text.replace("Confidence", "OK"), '"OK"'),
        (text.replace(",0", ",0.2"), '"0.2"'),
    ):
        assert message in run_import("csv", "--labels", written(tmp_path / "l.csv", unclear), status=2)


def test_a_table_of_captions_names_what_it_leaves(data, tmp_path):
    images = make_images(tmp_path / "images", ["a.jpg", "b.jpg", "c.jpg"])
    text = 'image,caption_1,Caption 2,tags,author\na.jpg,"A dog, asleep.",A pup.,forrest,x\nb.jpg,,,beach\n'
    labels = written(tmp_path / "t.csv", text + "a.jpg,A pet.\nc.jpg")
    assert "not used: author" in data(
        "import", "csv", "--labels", labels, "--images", images, "--out", tmp_path / "o"
    )
    found = records(tmp_path / "o")
    assert (found["a"].captions, found["a"].tags) == (["A dog, asleep.", "A pup.", "A pet."], None)
    assert problems(tmp_path / "o") == {"unknown tag, left out": 1, "image without labels, left out": 1}


@pytest.mark.parametrize(
    "text",
    [
        "photo,caption,caption,text\na.jpg,A dog's toy.,A pup.,nan",
        """file_name\tcaptions\na.jpg\t["A dog's toy.", 'A pup.']""",
        """img;sentences\na.jpg;["A dog's toy." 'A pup.']""",
    ],
)
def test_several_captions_in_a_row(run_import, tmp_path, text):
    make_images(tmp_path / "images", ["a.jpg"])
    out = run_import("csv", "--labels", written(tmp_path / "t.csv", text))
    assert records(out)["a"].captions == ["A dog's toy.", "A pup."]


def voc_object(name, box, extra=""):
    edges = "".join(f"<{e}>{v}</{e}>" for e, v in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=False))
    return f"<object><name>{name}</name>{extra}<bndbox>{edges}</bndbox></object>"


def test_pascal_voc(run_import, tmp_path):
    blank_images(tmp_path / "images", dict.fromkeys(("a.jpg", "b.png", "old.jpg"), (200, 100)))
    (tmp_path / "Annotations").mkdir()
    part = voc_object("head", (1, 1, 2, 2)).replace("object", "part")
    turned = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    files = {
        "a": "<source><database>The VOC2007 Database</database></source>"
        "<size><width>200</width><height>100</height></size>"
        + voc_object("person", (1, 1, 200, 100), part)
        + voc_object("dog", (11, 11, 20, 20), "<difficult>1</difficult>"),
        "b": "<filename>old.jpg</filename><size><width>0</width><height>0</height></size>"
        + voc_object("Dog", ("60,0", 45.0, 140, 55), turned)
        + voc_object("cat", (1, 2)),
        "c": "<object>",
    }
    for name, text in files.items():
        written(tmp_path / f"Annotations/{name}.xml", f"<annotation>{text}</annotation>")
    out = run_import("voc")
    found = records(out)
    assert boxes(found["a"]) == [("person", 0, 0, 200, 100, False), ("Dog", 10, 10, 20, 20, True)]
    assert (boxes(found["b"]), found["b"].partial) == ([("Dog", 95, 10, 105, 90, False)], ["cat"])
    assert problems(out) == {
        "bad box, left out": 1,
        "unreadable file, left out": 1,
        "no label file, left out": 1,
    }
    assert list(records(run_import("voc", "--image-list", written(tmp_path / "val.txt", "b  1\n")))) == ["b"]


def test_voc_with_shares_two_boxes_in_an_object_and_a_deleted_one(run_import, tmp_path):
    blank_images(tmp_path / "images", {"a.jpg": (200, 100)})
    second = voc_object("", (0, 0, 1, 1)).partition("</name>")[2].removesuffix("</object>")
    text = voc_object("pen", (0.3, 0.45, 0.7, 0.55), second) + voc_object(
        "cup", (0, 0, 1, 1), "<deleted>1</deleted>"
    )
    written(tmp_path / "images/a.xml", f"<annotation>{text}</annotation>")
    assert boxes(records(run_import("voc"))["a"]) == [
        ("pen", 0, 0, 200, 100, False),
        ("pen", 60, 45, 140, 55, False),
    ]


def test_voc_that_declares_utf8_without_a_hyphen(data, shared_data, tmp_path):
    data(
        "import",
        "voc",
        "--images",
        shared_data / "ordinary_files/voc-utf8-alias/images",
        "--out",
        tmp_path / "out",
    )
    assert boxes(records(tmp_path / "out")["a"]) == [("猫", 60, 40, 140, 80, False)]


def test_a_voc_object_without_a_name_leaves_its_photo_unchecked(run_import, tmp_path):
    blank_images(tmp_path / "images", dict.fromkeys(("a.jpg", "b.jpg"), (200, 100)))
    for image, name in (("a", "pen"), ("b", "")):
        written(
            tmp_path / f"images/{image}.xml", f"<annotation>{voc_object(name, (5, 5, 9, 9))}</annotation>"
        )
    assert [record.objects is None for record in records(run_import("voc")).values()] == [False, True]


def test_a_second_import_replaces_only_an_unedited_one_of_the_same_data(run_import, tmp_path):
    make_images(tmp_path / "images", ["a.jpg", "b.jpg"])
    first, other = (
        written(tmp_path / "1.csv", "image,caption\na,One."),
        written(tmp_path / "2.csv", "image,caption\na,Two."),
    )
    out = run_import("csv", "--labels", first)
    assert f"made from {first}" in run_import("csv", "--labels", other, status=2)
    for text, message in (
        ("image,caption\nb,One.", "this one lacks 1"),
        ("image,tags\na,sea", "with captions"),
    ):
        assert message in run_import("csv", "--labels", written(first, text), status=2)
    run_import("csv", "--labels", written(first, "image,caption\na,Fixed."))
    labels = out / "annotations.jsonl"
    written(labels, labels.read_text().replace("Fixed.", "Edited."))
    assert "annotations.jsonl was edited" in run_import("csv", "--labels", first, status=2)
    assert records(out)["a"].captions == ["Edited."]
    written(out / "import.json", {"format_version": 1, "source": "csv", "counts": {}, "problems": {}})
    assert "did not record its inputs" in run_import("csv", "--labels", first, status=2)
    assert records(run_import("csv", "--labels", other, "--overwrite"))["a"].captions == ["Two."]


def test_outputs_never_replace_the_users_files(data, run_import, tmp_path):
    make_images(tmp_path / "images", ["forest/a.jpg"])
    out = run_import("folders")
    page = tmp_path / "page.html"
    for _ in range(2):
        data("show", out, "--out", page)
        data("mappings", "--out", tmp_path / "maps")
    (out / ".mumu-output.json").unlink()  # As the first release left it.
    run_import("folders")
    notes, edited = written(out / "notes.txt", "mine"), written(tmp_path / "maps/spaq.csv", "mine")
    assert "notes.txt" in run_import("folders", status=2)
    assert "spaq.csv" in data("mappings", "--out", tmp_path / "maps", status=2)
    data("show", out, "--out", out / "categories.json", status=2)
    assert notes.read_text() == edited.read_text() == "mine" and load_split(out).categories == ()
