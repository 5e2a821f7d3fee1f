import json
from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageOps

from mumu_scoring.split import load_split
from mumu_scoring.text_rules import normalize_label
from tests.data.helpers import blank_images, make_images, picture, problems, records, table, written


def coco_file(tmp_path, images, boxes, names=("dog", "cat")):
    """`images` maps names to declared sizes, and `boxes` holds (image, category id, bbox)."""
    document = {
        "annotations": [
            {"image_id": image, "category_id": label, "bbox": box} for image, label, box in boxes
        ],
        "images": [
            {"id": name, "file_name": name, "width": w, "height": h} for name, (w, h) in images.items()
        ],
        "categories": [{"id": str(number), "name": name} for number, name in enumerate(names)],
    }
    return written(tmp_path / "instances.json", document)


def boxes_of(record):
    return [(found.label, *found.bbox_xyxy) for found in record.objects]


def test_coco_sample_keeps_every_box_and_caption(coco_source, shared_data):
    source = json.loads((shared_data / "coco_sample/instances.json").read_text())
    names = {category["id"]: category["name"] for category in source["categories"]}
    expected = Counter(
        (a["image_id"], names[a["category_id"]], bool(a["iscrowd"]), x, y, round(x + w, 2), round(y + h, 2))
        for a in source["annotations"]
        for x, y, w, h in [a["bbox"]]
    )
    found = records(coco_source)
    assert (
        Counter((int(i), o.label, o.crowd, *o.bbox_xyxy) for i, r in found.items() for o in r.objects)
        == expected
    )
    assert len(found) == 258 and {len(record.captions) for record in found.values()} == {5}
    assert {len(load_split(coco_source).checked_categories(record)) for record in found.values()} == {80}
    assert problems(coco_source) == {} and (coco_source / "images").is_symlink()


@pytest.mark.parametrize(("command", "release"), [("lvis", "v0.5"), ("lvis", "v1"), ("coco", "v1")])
def test_lvis_keeps_its_lists_and_synonyms(run_import, tmp_path, shared_data, command, release):
    source = json.loads((shared_data / "lvis_eval/lvis_val_100.json").read_text())
    blank_images(
        tmp_path / "images",
        {f"val2017/{i['id']:012}.jpg": (i["width"], i["height"]) for i in source["images"]},
    )
    for image in source["images"] if release == "v1" else ():
        del image["file_name"]
    out = run_import(command, "--instances", written(tmp_path / "lvis.json", source))
    split, found = load_split(out), records(out)
    names = {category["id"]: category["name"] for category in source["categories"]}
    assert (len(found), sum(len(r.objects) for r in found.values()), len(split.categories)) == (
        100,
        977,
        1230,
    )
    for image in source["images"]:
        record = found[f"{image['id']:012}"]
        present = {a["category_id"] for a in source["annotations"] if a["image_id"] == image["id"]}
        assert split.checked_categories(record) == {names[i] for i in (*present, *image["neg_category_ids"])}
        assert set(record.partial or ()) == {names[i] for i in image["not_exhaustive_category_ids"]}
    assert (split.categories[1].synonyms, split.categories[1].synset) == (
        ("spray_can", "aerosol cans", "spray cans"),
        "aerosol.n.02",
    )


def test_objects365_finds_its_patches_and_corrects_names(run_import, tmp_path, shared_data):
    blank_images(tmp_path / "images", {"patch8/objects365_v1_00420917.jpg": (769, 512)})
    make_images(tmp_path / "images", ["patch9/objects365_v1_00420917.jpg"])
    out = run_import(
        "objects365", "--instances", shared_data / "sources/objects365/zhiyuan_objv2_excerpt.json"
    )
    assert boxes_of(records(out)["objects365_v1_00420917"]) == [
        ("Air Conditioner", 491.4, 88.19, 527.05, 132.63)
    ]
    names = {normalize_label(category.name) for category in load_split(out).categories}
    assert len(names) == 365 and {"basket", "soccer ball"} <= names and not {"bakset", "soccer"} & names


def test_visual_genome_is_sparse_and_keeps_the_typed_names(run_import, tmp_path, shared_data):
    folder = shared_data / "sources/visual_genome"
    listed = json.loads((folder / "image_data.json").read_text())
    blank_images(
        tmp_path / "images", {"/".join(i["url"].split("/")[-2:]): (i["width"], i["height"]) for i in listed}
    )
    options = "--objects", folder / "objects.json", "--image-data", folder / "image_data.json"
    out = run_import("visual-genome", *options)
    split, found = load_split(out), records(out)
    assert (len(found), sum(len(record.objects or ()) for record in found.values())) == (50, 1525)
    for record in (record for record in found.values() if record.objects is not None):
        assert split.checked_categories(record) == set(record.partial) == {o.label for o in record.objects}
    synsets = {category.name: category.synset for category in split.categories}
    assert (synsets["tree"], synsets["lid"], "trees" in synsets) == ("tree.n.01", None, False)
    run_import("visual-genome", *options, "--min-count", 10)
    counts = Counter(o.label for record in records(out).values() for o in record.objects or ())
    assert min(counts.values()) >= 10
    assert counts.total() + problems(out)["box of a category below --min-count, left out"] == 1525


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("relative", [True, False])
def test_boxes_drawn_upright_land_on_the_stored_pixels(run_import, tmp_path, orientation, relative):
    """Relative boxes on a turned photo are the layout of dstoolkit-finetuning-florence-2."""
    stored, exif = Image.new("L", (80, 40)), Image.Exif()
    stored.paste(255, (10, 5, 30, 15))
    exif[274] = orientation
    (tmp_path / "images").mkdir()
    stored.save(tmp_path / "images/a.png", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(tmp_path / "images/a.png"))
    x1, y1, x2, y2 = upright.getbbox()
    box = np.divide([x1, y1, x2 - x1, y2 - y1], upright.size * 2 if relative else 1).tolist()
    instances = coco_file(tmp_path, {"a.png": upright.size}, [("a.png", 0, box)])
    ambiguous = not relative and orientation in (2, 3, 4)
    if ambiguous:
        assert "--boxes-on upright" in run_import("coco", "--instances", instances, status=2)
    record = records(run_import("coco", "--instances", instances, *["--boxes-on", "upright"] * ambiguous))[
        "a"
    ]
    assert (record.width, record.height, boxes_of(record)) == (80, 40, [("dog", 10, 5, 30, 15)])
    instances = coco_file(tmp_path, {"a.png": stored.size}, [("a.png", 0, box)])
    assert records(run_import("coco", "--instances", instances, "--boxes-on", "upright"))["a"] == record


def test_every_fault_is_counted_and_listed(run_import, tmp_path):
    images = make_images(
        tmp_path / "images", ["ok.jpg", "half.jpg", "other.jpg", "a/twice.jpg", "b/twice.jpg"]
    )
    picture(0, (300, 300)).save(images / "cut.jpg")
    (images / "cut.jpg").write_bytes((images / "cut.jpg").read_bytes()[:4000])
    (images / "page.jpg").write_text("<html>")
    sizes = dict.fromkeys(["ok.jpg", "cut.jpg", "page.jpg", "=gone.jpg", "twice.jpg"], (64, 48))
    bad = [
        [5, 5, 0, 5],
        [5, 5, -3, 5],
        [70, 5, 9, 9],
        [1, float("nan"), 2, 2],
        [1, 1, float("inf"), 2],
        [1, 2, 3],
        None,
    ]
    boxes = [("ok.jpg", 1, box) for box in bad] + [
        ("ok.jpg", 0, ["50", 40, 30, 30]),
        ("ok.jpg", 7, [1, 1, 9, 9]),
        ("half.jpg", 0, [20, 20, 40, 40]),
        ("other.jpg", 0, [1, 1, 9, 9]),
        ("unlisted.jpg", 0, [1, 1, 9, 9]),
    ]
    out = run_import(
        "coco",
        "--instances",
        coco_file(tmp_path, sizes | {"half.jpg": (128, 96), "other.jpg": (48, 64)}, boxes),
    )
    assert (
        problems(out)
        == Counter(row["problem"] for row in table(out / "problems.csv"))
        == {
            "annotations of an unlisted image, left out": 1,
            "bad box, left out": 7,
            "box of an unlisted category, left out": 1,
            "box past the edge, clipped": 1,
            "broken image, left out": 2,
            "missing image, left out": 1,
            "several files fit, left out": 1,
            "wrong size, boxes left out": 1,
            "wrong size, boxes scaled": 1,
        }
    )
    found = records(out)
    assert (boxes_of(found["ok"]), found["ok"].partial) == ([("dog", 50, 40, 64, 48)], ["cat"])
    assert boxes_of(found["half"]) == [("dog", 10, 10, 30, 30)]
    assert found["other"].objects is None


def test_corners_in_place_of_a_width_and_height_are_refused(run_import, tmp_path):
    make_images(tmp_path / "images", ["a.jpg"])
    instances = coco_file(
        tmp_path, {"a.jpg": (64, 48)}, [("a.jpg", 0, [n, n, n + 30, n + 20]) for n in range(25)]
    )
    assert "look like x1, y1, x2, y2" in run_import("coco", "--instances", instances, status=2)


def test_an_unreadable_annotation_leaves_its_photo_unchecked(run_import, tmp_path):
    make_images(tmp_path / "images", ["a.jpg", "b.jpg", "c.jpg"])
    boxes = [("a.jpg", 0, [1, 1, 9, 9]), ("a.jpg", None, [1, 1, 9, 9]), ("b.jpg", [1], [1, 1, 9, 9])]
    out = run_import("coco", "--instances", coco_file(tmp_path, {f"{n}.jpg": (64, 48) for n in "abc"}, boxes))
    checked = [load_split(out).checked_categories(record) for record in records(out).values()]
    assert checked == [{"dog"}, set(), {"dog", "cat"}] and records(out)["a"].partial == ["dog"]


def test_ids_and_flags_that_were_written_as_decimals(run_import, tmp_path):
    make_images(tmp_path / "images", ["a.jpg"])
    document = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 64.0, "height": 48.0}],
        "annotations": [{"image_id": 1.0, "category_id": 2.0, "iscrowd": 1.0, "bbox": [1, 1, 9, 9]}],
        "categories": [{"id": 2, "name": "dog"}],
    }
    (found,) = records(run_import("coco", "--instances", written(tmp_path / "i.json", document)))["a"].objects
    assert (found.label, found.crowd) == ("dog", True)


def test_captions_join_boxes_by_file_name_and_not_by_id(run_import, tmp_path):
    make_images(tmp_path / "images", ["a.jpg", "b.jpg"])
    captions = {
        "images": [{"id": "a.jpg", "file_name": "b.jpg"}, {"id": 2, "file_name": "a.jpg"}],
        "annotations": [{"image_id": "a.jpg", "caption": "Of\nb. "}, {"image_id": 2, "caption": "Of a."}],
    }
    instances = coco_file(tmp_path, {"a.jpg": (64, 48)}, [("a.jpg", 0, [1, 1, 9, 9])])
    found = records(
        run_import("coco", "--instances", instances, "--captions", written(tmp_path / "c.json", captions))
    )
    assert [(r.captions, r.objects is None) for r in found.values()] == [
        (["Of a."], False),
        (["Of b."], True),
    ]


def test_wrong_calls_name_the_way_out_and_keep_the_earlier_import(run_import, data, tmp_path):
    make_images(tmp_path / "images", ["a.jpg"])
    instances = coco_file(tmp_path, {"a.jpg": (64, 48)}, [("a.jpg", 0, [1, 1, 9, 9])])
    before = records(run_import("coco", "--instances", instances))
    assert "--instances FILE" in run_import("coco", "--overwrite", status=2)
    assert "give it as --instances" in run_import(
        "coco-captions", "--captions", instances, "--overwrite", status=2
    )
    assert "not in COCO format" in run_import(
        "coco", "--instances", written(tmp_path / "r.json", [{}]), "--overwrite", status=2
    )
    for names, message in ((["b.jpg"], "1 x missing image"), (["x/a.jpg", "y/a.jpg"], "wrong labels")):
        wrong = coco_file(tmp_path, dict.fromkeys(names, (64, 48)), [(names[0], 0, [1, 1, 9, 9])])
        assert message in run_import("coco", "--instances", wrong, status=2)
    for out in (tmp_path / "images", tmp_path):
        options = "--images", tmp_path / "images", "--instances", instances, "--out", out
        assert "Name another" in data("import", "coco", *options, status=2)
    assert records(tmp_path / "out") == before and not list(tmp_path.glob(".*"))
