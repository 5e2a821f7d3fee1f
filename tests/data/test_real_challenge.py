"""The COCO sample from import to a scored submission, with copies planted in a second source."""

import json
import re
from collections import defaultdict

import pytest
from PIL import Image

from mumu_data import load_challenge
from mumu_scoring.split import Record, load_split, write_split_files
from mumu_scoring.text_rules import normalize_label, shorten_caption
from tests.data.helpers import picture, records, table, written
from tests.organizer.helpers import QUICK
from tests.scoring.samples import document, package_files, prediction, write_zip

pytestmark = pytest.mark.slow

TESTS = ("public_test", "private_test")


@pytest.fixture(scope="module")
def challenge(data, coco_source, tmp_path_factory):
    folder, coco = tmp_path_factory.mktemp("real"), load_split(coco_source)
    (folder / "copies").mkdir()
    planted = []
    for number, record in enumerate(list(coco.records())[::3]):
        scale, quality = ((1, 20), (0.5, 60), (0.3, 80), (1.25, 75))[number % 4]
        size = round(record.width * scale), round(record.height * scale)
        Image.open(coco.image_path(record)).resize(size).save(
            folder / f"copies/{number}.jpg", quality=quality
        )
        planted.append(Record(record.image_id, f"{number}.jpg", *size, tags={"scene": ["outdoor"]}))
    write_split_files(folder / "copies", [], planted)
    recipe = written(folder / "recipe.yaml", "scale: 0.001\ndegraded: 0.05")
    key = written(folder / "key", "k" * 32)
    data(
        "split",
        coco_source,
        folder / "copies",
        "--recipe",
        recipe,
        "--key",
        key,
        "--out",
        folder / "challenge",
    )
    return load_challenge(folder / "challenge")


def test_every_planted_copy_is_merged_and_nothing_else(challenge, coco_source):
    places = defaultdict(set)
    for row in table(challenge.folder / "organizer/origins.csv"):
        if not row["degradation"]:
            places[row["source_id"]].add((row["split"], row["image_id"]))
    assert {len(found) for found in places.values()} == {1} and len(set().union(*places.values())) == 258
    splits = {name: records(challenge.folder / name) for name in challenge.info.images}
    kept = {name: set(challenge.split(name).category_positions) for name in splits}
    for number, original in enumerate(records(coco_source).values()):
        ((split, image_id),) = places[original.image_id]
        record = splits[split][image_id]
        assert ("scene" in (record.tags or {})) == (number % 3 == 0)
        expected = [
            (o.label, pytest.approx(o.bbox_xyxy[2] / original.width, abs=1e-4))
            for o in original.objects
            if o.label in kept[split]
        ]
        found = [(o.label, o.bbox_xyxy[2] / record.width) for o in record.objects]
        assert sorted(found, key=lambda pair: pair[0]) == sorted(expected, key=lambda pair: pair[0])


def test_test_images_have_their_pixels_and_tell_nothing_else(challenge):
    files = {}
    for row in table(challenge.folder / "organizer/origins.csv"):
        if row["split"] in TESTS and not row["degradation"]:
            files.setdefault(challenge.folder / row["split"] / f"images/{row['image_id']}.jpg", row["file"])
    assert len(files) == 50
    for path, original in files.items():
        assert Image.open(path).tobytes() == Image.open(original).tobytes()
    paths = list(challenge.folder.glob("*_test/images/*"))
    assert all(re.fullmatch(r"[0-9a-f]{16}\.jpg", path.name) and not path.is_symlink() for path in paths)
    assert {
        (path.stat().st_mtime, path.stat().st_nlink, len(Image.open(path).applist)) for path in paths
    } == {(1_767_225_600, 1, 1)}


def test_the_labels_in_other_words_score_100_through_the_bundle(challenge, mumu, java, tmp_path):
    bundle, references = tmp_path / "bundle.zip", tmp_path / "references"
    rules = written(tmp_path / "rules.json", QUICK)
    phases = {
        name: {"start": f"2080-0{month}-01 00:00:00", "end": f"2080-0{month}-20 00:00:00"}
        for month, name in enumerate(("validation", *TESTS), start=1)
    }
    phases["private_test"]["sealed"] = False
    settings = {"contact_email": "a@uni.test", "docker_image": "uni/worker:1", "phases": phases}
    other_words = {c.name: (*c.synonyms, c.name)[0] for c in challenge.split("private_test").categories}
    mumu(
        "bundle",
        "--challenge",
        challenge.folder,
        "--rules",
        rules,
        "--settings",
        written(tmp_path / "settings.json", settings),
        "--references",
        references,
        "--out",
        bundle,
    )
    answers = [
        prediction(
            record.image_id,
            [
                {"label": other_words[o.label], "score": 1, "bbox_xyxy": o.bbox_xyxy}
                for o in record.objects or ()
                if not o.crowd
            ],
            shorten_caption((record.captions or ["A photo."])[0], 30, 300),
            **(record.tags or {}),
        )
        for record in challenge.split("private_test").records()
    ]
    write_zip(tmp_path / "upload.zip", package_files(document(answers)))
    mumu(
        "bundle",
        "try",
        bundle,
        tmp_path / "upload.zip",
        "--phase",
        "private_test",
        "--out",
        tmp_path / "shown",
    )
    scores = json.loads((tmp_path / "shown/scores.json").read_text())
    assert [scores[key] for key in ("tagging", "map_base", "map_novel")] == [100, 100, 100]
    assert scores["cider"] > 150 and scores["final"] > 0


def test_coco_and_lvis_labels_of_the_same_photos_are_merged(data, shared_data, tmp_path):
    """Real LVIS labels on stand-in pictures, beside a COCO-format source that boxes a car in each."""
    lvis = json.loads((shared_data / "lvis_eval/lvis_val_100.json").read_text())
    (tmp_path / "images").mkdir()
    for image in lvis["images"]:
        small = image["width"] // 2, image["height"] // 2
        picture(image["id"], small).save(tmp_path / "images" / image["file_name"])
    coco = {
        "images": [{"id": image["id"], "file_name": image["file_name"]} for image in lvis["images"]],
        "annotations": [
            {"image_id": i["id"], "category_id": 1, "bbox": [2, 2, 9, 9]} for i in lvis["images"]
        ],
        "categories": [{"id": 1, "name": "car"}],
    }
    for name, labels in (("lvis", lvis), ("coco", coco)):
        instances = written(tmp_path / f"{name}.json", labels)
        data(
            "import",
            name,
            "--images",
            tmp_path / "images",
            "--instances",
            instances,
            "--out",
            tmp_path / name,
        )
    data(
        "split",
        tmp_path / "lvis",
        tmp_path / "coco",
        "--key",
        written(tmp_path / "key", "k" * 32),
        "--out",
        tmp_path / "challenge",
    )
    challenge = load_challenge(tmp_path / "challenge")
    assert sum(challenge.info.images.values()) == 100
    train = challenge.split("train")
    assert "car" in train.category_positions and "car (automobile)" not in train.category_positions
    names = {category["id"]: normalize_label(category["name"]) for category in lvis["categories"]}
    negatives = {i["file_name"][:-4]: {names[n] for n in i["neg_category_ids"]} for i in lvis["images"]}
    origins = {row["image_id"]: row["source_id"] for row in table(challenge.folder / "organizer/origins.csv")}
    for record in train.records():
        assert "car" in {found.label for found in record.objects}
        assert (
            set(record.absent or ()) == negatives[origins[record.image_id]] & train.category_positions.keys()
        )
    public = " ".join(
        path.read_text()
        for name in ("train", "validation")
        for path in (challenge.folder / name).glob("*.json*")
    )
    hidden = [c for name in TESTS for c in challenge.split(name).categories if c.novel]
    assert len(hidden) > 20
    assert [
        name for c in hidden for name in (c.name, *c.synonyms) if re.search(rf"\b{re.escape(name)}\b", public)
    ] == []
