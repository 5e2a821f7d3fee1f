"""Label files as other tools write them."""

import json
import shutil
import tarfile

import pytest

from mumu_data.importers.image_folder import ImageFolder
from mumu_scoring.split import load_split
from tests.data.helpers import blank_images, make_images, problems, records, written


@pytest.fixture
def ordinary(data, shared_data, tmp_path):
    def run(case, format_name, option, *more):
        folder, out = shared_data / "ordinary_files" / case, tmp_path / "out"
        places = "--images", folder / "images", "--out", out
        printed = data("import", format_name, option, folder / "labels.json", *places, *more)
        return " ".join(printed.split()), list(records(out).values())

    return run


@pytest.mark.parametrize(
    ("case", "box"), [("cvat-rotation", (95, 10, 105, 90)), ("coco-polygons-only", (60, 45, 140, 55))]
)
def test_rotated_boxes_and_polygons(ordinary, case, box):
    _, found = ordinary(case, "coco", "--instances")
    assert [o.bbox_xyxy for record in found for o in record.objects] == [box, (10, 10, 40, 40)]


@pytest.mark.parametrize("flags", [(), ("--crowds-as-objects",)])
def test_cvats_masks(ordinary, flags):
    printed, found = ordinary("cvat-all-crowd", "coco", "--instances", *flags)
    assert [o.crowd for record in found for o in record.objects] == [not flags] * 2
    assert ("Every box is marked as a crowd" in printed) == ("--crowds-as-objects" in printed) == (not flags)


@pytest.mark.parametrize("format_name", ["coco-captions", "flickr30k"])
def test_karpathys_coco(ordinary, tmp_path, format_name):
    _, found = ordinary("karpathy-coco", format_name, "--captions")
    assert [record.captions for record in found] == [["A pen on a desk."]] * 2
    assert "COCO Consortium" in load_split(tmp_path / "out").info.licences[format_name]


@pytest.mark.parametrize(
    "fields",
    [
        {"bbox": [], "segmentation": [[10, 10, 11, 10, 10, 20], [10, 30, 11, 40, 11, 30]]},
        {"bbox": [0, 0, 0, 0], "segmentation": [10, 10, 11, 10, 10, 40]},
        {"segmentation": [[[10, 10], [11, 10], [10, 40]]]},
        {"segmentation": {"size": [100, 200], "counts": [1010, 30, 18960]}},
        {"segmentation": {"size": [100, 200], "counts": "bo0n0``b0"}},
        {"bbox": [10, 10, 11, 40], "bbox_mode": 0},
        {"bbox": [-4.5, 24.5, 30, 1], "rotation": 90},
        {"bbox": [-4.5, 24.5, 30, 1], "attributes": {"rotation": "270"}},
        {"bbox": [10, 10, 1, 30], "attributes": {"rotation": 45}, "segmentation": {"counts": "turned"}},
    ],
)
def test_outlines_and_a_width_that_is_nearly_whole(run_import, tmp_path, fields):
    blank_images(tmp_path / "images", {"a.jpg": (200, 100)})
    labels = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 199.99999, "height": "100.0"}],
        "categories": [{"id": 1, "name": "pen"}],
        "annotations": [{"image_id": 1, "category_id": 1, **fields}],
    }
    out = run_import("coco", "--instances", written(tmp_path / "l.json", labels))
    assert records(out)["a"].objects[0].bbox_xyxy == (10, 10, 11, 40) and not problems(out)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("/data/local-files/?d=my%20set%5Cp.jpg", "my set/p.jpg"),
        ("http://localhost:8080/data/local-files/?d=my+set/p.jpg", "my set/p.jpg"),
        ("/data/upload/3/8a2b3c4d-caf%C3%A9.jpg", "café.jpg"),
        ("images\\8a2b3c4d__café.jpg", "café.jpg"),
        ("s3://bucket/my%20set/p.jpg?Expires=1", "my set/p.jpg"),
        ("100%25.jpg", "100%25.jpg"),
        ("images/v1/patch8/x.jpg", "train/patch8/x.jpg"),
        ("val/patch8/x.jpg", None),
        ("other/x.jpg", None),
    ],
)
def test_names_that_tools_give_to_files(tmp_path, name, file):
    files = "my set/p.jpg", "café.jpg", "100%25.jpg", "100%.jpg", "train/patch8/x.jpg"
    assert ImageFolder(blank_images(tmp_path, dict.fromkeys(files, (1, 1)))).find([name]) == [file] * bool(
        file
    )


@pytest.mark.parametrize(
    "line",
    [
        "{url}\t{caption}",
        "{url},{caption}",
        "7\t{caption}\t{url}\t0.93",
        "{caption}\t{url}\tdog,pet\t/m/01,/m/02",
        '7,{url},"{caption}",ok',
        "{url};{caption};;",
    ],
)
def test_conceptual_captions_in_shards_with_other_columns(run_import, tmp_path, line):
    rows = [{"url": f"http://x/{n}?w=1", "caption": f"{n} dogs, asleep on a sofa"} for n in range(2)]
    loose = make_images(tmp_path / "loose", ["0.jpg", "1.jpg"])
    (tmp_path / "images").mkdir()
    for n, row in enumerate(rows):
        with tarfile.open(tmp_path / f"images/0000{n}.tar", "w") as shard:
            shard.add(loose / f"{n}.jpg", f"00{n}.jpg")
            shard.add(written(loose / "j", json.dumps(row)), f"00{n}.json")
    shutil.rmtree(loose)
    labels = written(tmp_path / "c.tsv", "\n".join(line.format(**row) for row in rows))
    for _ in range(2):
        out = run_import("conceptual-captions", "--captions", labels)
    assert [record.captions for record in records(out).values()] == [[row["caption"]] for row in rows]
    assert (out / records(out)["001"].image).is_file() and not problems(out)


def test_a_quoted_caption_of_two_lines_stays_whole(run_import, tmp_path):
    make_images(tmp_path / "images", ["a.jpg"])
    text = 'image,caption\na.jpg,"A dog,\nasleep ."\na.jpg,A 12" record .\nThe end\n'
    out = run_import("flickr30k", "--captions", written(tmp_path / "c.csv", text))
    assert records(out)["a"].captions == ["A dog, asleep .", 'A 12" record .']
    assert problems(out) == {"unreadable row, left out": 2}


def test_a_list_that_says_which_categories_are_novel(run_import, tmp_path):
    make_images(tmp_path / "images", ["a.jpg"])
    written(tmp_path / "images/a.txt", "0 0.5 0.5 0.2 0.2")
    names = written(tmp_path / "c.json", [{"name": "pen"}, {"name": "cup", "novel": True}])
    out = run_import("yolo", "--categories", names, "--novel", names)
    assert [category.name for category in load_split(out).categories if category.novel] == ["cup"]
