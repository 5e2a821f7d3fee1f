import shutil
import unicodedata

import pytest

from mumu_scoring.split import load_split
from tests.data.helpers import blank_images, problems, records, written

BOX = 60, 40, 140, 80
ROW = "0 0.5 0.6 0.4 0.4"
RECTANGLE = "0 0.3 0.4 0.7 0.4 0.7 0.8 0.3 0.8"


@pytest.fixture
def yolo(run_import, tmp_path):
    """Writes the files, a blank photo for each None, and imports them."""

    def run(files, *options, status=0):
        for name, text in ({"images/a.jpg": None, "classes.txt": "fish\ncup"} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            blank_images(tmp_path, {name: (200, 100)}) if text is None else written(tmp_path / name, text)
        return run_import("yolo", *options, status=status)

    return run


def boxes(out):
    return {name: [(o.label, o.bbox_xyxy) for o in record.objects] for name, record in records(out).items()}


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("box-conf-track-id", [("fish", BOX)] * 2),
        ("polygon-track-id", [("fish", BOX)] * 2),
        ("pose-beside-classes", [("fish", BOX)]),
        ("hash-class", [("b", BOX)]),
        ("two-name-lists", 'Class 0 is "cat" in'),
        ("one-stem-two-images", "a.jpg and a.png share a.txt"),
        ("pixel-rows", "look like pixels"),
    ],
)
def test_ordinary_files(run_import, shared_data, tmp_path, case, expected):
    shutil.copytree(
        shared_data / f"ordinary_files/yolo-{case}",
        tmp_path,
        dirs_exist_ok=True,
        copy_function=shutil.copyfile,
    )
    tmp_path.chmod(0o700)
    if isinstance(expected, str):
        assert expected in run_import("yolo", status=2)
    else:
        assert boxes(run_import("yolo")) == {"a": expected}


@pytest.mark.parametrize(
    "rows",
    [
        [ROW],
        ["0.0\t0,5\t0,6\t0,4\t0,4\t0,93"],
        ["0,0.5,0.6,0.4,0.4"],
        [f"{ROW} 1", f"{ROW} 17"],
        [RECTANGLE],
        [ROW, RECTANGLE, "0 0.3 0.4 0.7 0.6 0.4 0.8"],
        ["0 0.3 0.4 0.7 0.6 0.4 0.8 0.99"],
        [f"{RECTANGLE} 0.9 1", f"{RECTANGLE} 0.9 2"],
        [f"{ROW} 0.1 0.1 2 0.9 0.9 2"],
        [f"{ROW} 0.4 0.5 2 0 0 0 0.6 0.7 1 0.9 4"],
    ],
)
def test_each_kind_of_row_gives_its_box(yolo, rows):
    out = yolo({"labels/a.txt": "\r\n\r\n".join(rows)})
    assert boxes(out) == {"a": [("fish", BOX)] * len(rows)} and not problems(out)


@pytest.mark.parametrize(
    ("rows", "kind"),
    [
        ([f"{ROW} 0.87 1"], "box"),
        ([f"{ROW} 0.4 0.5 0.6 0.7"], "box"),
        ([f"{ROW} 0.4 0.5 0.9 0.6 0.7 0.8"], "box"),
        ([f"{ROW} 0.87", f"{ROW} 0.87 2"], "box"),
        (["0 0.3 0.4 0.7 0.6 0.4 0.8"], "polygon"),
        ([f"{RECTANGLE} 0.9 1"], "tracked-polygon"),
    ],
)
def test_ambiguous_rows_are_refused_until_their_kind_is_named(yolo, rows, kind):
    files = {"labels/a.txt": "\n".join(rows)}
    assert "a.txt, line 1" in yolo(files, status=2)
    assert boxes(yolo(files, "--rows", kind)) == {"a": [("fish", BOX)] * len(rows)}


def test_a_photo_with_unreadable_rows_proves_nothing_absent(yolo):
    labels = {
        "a": f"{ROW}\n7 0.5 0.5 0.1 0.1",
        "b": f"{ROW}\nx y",
        "c": "fish 0.5 0.6 0.4 0.4",
        "d": "",
        "lost": "",
    }
    photos = {f"images/{name}.jpg": None for name in "bcde"}
    out = yolo(photos | {f"labels/{name}.txt": text for name, text in labels.items()})
    checked = {name: load_split(out).checked_categories(record) for name, record in records(out).items()}
    assert checked == dict.fromkeys("ade", frozenset({"fish", "cup"})) | {"b": {"fish"}, "c": set()}
    assert records(out)["b"].partial == ["fish"] and sorted(problems(out).values()) == [1, 1, 1, 2]
    assert "No image got a label" in yolo({"labels/a.txt": "x y", "labels/b.txt": "x y"}, status=2)


@pytest.mark.parametrize("names", [["grade 1", "level 0"], ["2. cup", "1. pen"], ["name", "cup, small"]])
def test_a_line_of_classes_txt_is_a_class_whatever_it_holds(yolo, names):
    out = yolo(
        {"labels/a.txt": f"{ROW}\n1{ROW[1:]}", "classes.txt": "\ufeff" + "\r\n".join(names) + "\r\n\r\n"}
    )
    assert boxes(out) == {"a": [(name, BOX) for name in names]}


@pytest.mark.parametrize(
    ("file", "names", "row", "message"),
    [
        ("classes.txt", "cup\n\npen", ROW, "line 2 is blank"),
        ("names.txt", "grade 1\nlevel 0", ROW, "may be a name, or a name and its class number"),
        ("names.txt", "1. cup\n2. pen", f"{ROW}\n1{ROW[1:]}", "starts at 1"),
        ("classes.txt", "cup\npen", f"1{ROW[1:]}\n2{ROW[1:]}", "count from 1"),
    ],
)
def test_class_numbers_that_may_be_off_are_refused(yolo, tmp_path, file, names, row, message):
    assert message in yolo({"labels/a.txt": row, file: names}, "--categories", tmp_path / file, status=2)


def test_each_photo_finds_its_own_label_file(yolo, tmp_path):
    pairs = {"Cat1": "Cat1", "cat1": "cat1", unicodedata.normalize("NFD", "café"): "café", "a": "1a2b3c4d-a"}
    pairs |= {"my photo": "my%20photo", "val/b.c": "val/B.C", "dog": "dog"}
    files = {f"images/{photo}.jpg": None for photo in (*pairs, "Dog")}
    files |= {f"labels/{name}.txt": f"{n}{ROW[1:]}" for n, name in enumerate(pairs.values())}
    found = boxes(yolo(files | {"classes.txt": "\n".join(f"{n}th" for n in range(len(pairs)))}))
    assert found == {photo.rpartition("/")[2]: [(f"{n}th", BOX)] for n, photo in enumerate(pairs)} | {
        "Dog": []
    }


@pytest.mark.parametrize("line", ["./images/a.jpg", "data/images/a.jpg", "C:\\set\\images\\a.jpg", "a"])
def test_train_txt_chooses_the_photos(yolo, tmp_path, line):
    files = {"images/b.jpg": None, "images/c.jpg": None, "labels/a.txt": ROW, "labels/b.txt": ROW}
    files |= {"train.txt": line, "val.txt": "images/b.jpg"}
    out = yolo(files)
    assert list(records(out)) == ["a"] and problems(out) == {"not in train.txt, left out": 2}
    lists = "--image-list", tmp_path / "train.txt", "--image-list", tmp_path / "val.txt"
    assert list(records(yolo(files, *lists))) == ["a", "b"]


def test_photos_that_mostly_have_no_label_file_are_backgrounds_only_if_listed(yolo, tmp_path):
    photos = {f"images/{n}.jpg": None for n in range(11)}
    files = photos | {"labels/a.txt": ROW, "done.txt": "\n".join(["images/a.jpg", *photos])}
    assert "11 of the 12 photos have no label file" in yolo(files, status=2)
    assert boxes(yolo(files, "--image-list", tmp_path / "done.txt"))["10"] == []


def test_train_txt_of_another_folder_or_of_a_train_chooses_nothing(yolo):
    files = {
        "images/train.jpg": None,
        "labels/train.txt": ROW,
        "other/a.jpg": None,
        "train.txt": "other/a.jpg",
    }
    assert boxes(yolo(files)) == {"a": [], "train": [("fish", BOX)]}


def test_labels_beside_the_images_and_novel_categories(data, run_import, tmp_path):
    images = blank_images(tmp_path / "images", {"a.jpg": (200, 100)})
    written(images / "a.txt", "0 0.5 0.5 1 1")
    assert "--categories" in run_import("yolo", status=2)
    written(images / "data.yaml", "names:\n  1: fountain_pen\n  0: cup")
    novel = written(tmp_path / "novel.txt", "Fountain pens, cupp")
    printed = data("import", "yolo", "--images", images, "--novel", novel, "--out", tmp_path / "out")
    assert 'cupp. Did you mean "cup"' in " ".join(printed.split()) and not problems(tmp_path / "out")
    assert {c.name: c.novel for c in load_split(tmp_path / "out").categories} == {
        "cup": False,
        "fountain_pen": True,
    }
