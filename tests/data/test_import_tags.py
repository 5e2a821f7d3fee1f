import csv

import numpy as np
import openpyxl
import pytest
from scipy.io import savemat

from mumu_data.importers.mappings import MAPPINGS_FOLDER, read_mapping
from tests.data.helpers import make_images, problems, records, table, verdicts, written


def test_both_koniq_files_give_the_same_split(run_import, tmp_path, shared_data):
    path = shared_data / "sources/koniq10k/koniq10k_distributions_sets.csv"
    rows = table(path)
    make_images(tmp_path / "images", [row["image_name"] for row in rows], (8, 8))
    found = records(run_import("koniq10k", "--scores", path))
    assert len(found) == 200
    scores = {True: [], False: [], None: []}
    for row in rows:
        known = verdicts(found[row["image_name"][:-4]])
        assert set(known) <= {"quality_good"}
        scores[known.get("quality_good")].append(float(row["MOS"]))
    assert max(scores[False]) < np.median(scores[None]) < min(scores[True])
    votes = [
        [row["image_name"], *(round(float(row[f"c{n}"]) * int(row["c_total"])) for n in range(1, 6))]
        for row in rows
    ]
    download = "KonIQ\n\nImage_Name;C1;C2;C3;C4;C5\r\n" + "\r\n".join(
        ";".join(map(str, row)) for row in votes
    )
    assert (
        records(run_import("koniq10k", "--scores", written(tmp_path / "k.csv", download), "--overwrite"))
        == found
    )


def test_spaq_workbooks(run_import, tmp_path, shared_data):
    scores, scenes = sorted((shared_data / "sources/spaq").glob("*.xlsx"))
    rows = list(openpyxl.load_workbook(scores).active.values)[1:]
    make_images(tmp_path / "images", [row[0] for row in rows], (8, 8))
    found = records(run_import("spaq", "--scores", scores, "--scenes", scenes))
    assert len(found) == 200
    for name, *_, noisiness, sharpness in rows:
        known = verdicts(found[name[:-4]])
        assert known.get("blur") == (True if sharpness <= 25 else False if sharpness >= 60 else None)
        assert known.get("noise") == (True if noisiness <= 30 else False if noisiness >= 60 else None)
        assert not {"overexposure", "beach", "wedding"} & known.keys()
    assert found["00003"].tags == {"quality": ["quality_good"], "scene": ["outdoor"]}


def test_live_export_and_matrices_give_the_same_split(run_import, tmp_path, shared_data):
    path = shared_data / "sources/live_challenge/live_mos.csv"
    rows = list(csv.reader(path.read_text().splitlines()))
    make_images(tmp_path / "images", [row[0] for row in rows], (8, 8))
    out = run_import("live-challenge", "--scores", path)
    found = records(out)
    assert (len(found), problems(out)) == (193, {"practice image, left out": 7})
    assert sum(verdicts(r) == {"quality_good": True} for r in found.values()) == sum(
        float(r[2]) >= 70 for r in rows[7:]
    )
    (tmp_path / "Data").mkdir()
    savemat(
        tmp_path / "Data/AllImages_release.mat",
        {"AllImages_release": np.array([row[:1] for row in rows], object)},
    )
    savemat(tmp_path / "Data/AllMOS_release.mat", {"AllMOS_release": [[float(row[2]) for row in rows]]})
    swapped = "\n".join(
        f"{name};{mos.replace('.', ',')};{deviation.replace('.', ',')}" for name, deviation, mos in rows
    )
    for scores in (tmp_path, written(tmp_path / "swapped.csv", swapped)):
        assert records(run_import("live-challenge", "--scores", scores, "--overwrite")) == found
    deviations = written(tmp_path / "d.csv", "\n".join(",".join(row[:2]) for row in rows))
    assert "its deviations" in run_import("live-challenge", "--scores", deviations, "--overwrite", status=2)


def test_places_mapping_has_every_class_and_never_contradicts_the_publisher(shared_data):
    mapping = {row["class"]: row["yes"].split() for row in read_mapping("places365", None, ("class", "yes"))}
    lines = (shared_data / "sources/places365/IO_places365.txt").read_text().splitlines()
    published = {name[3:]: {"1": "indoor", "2": "outdoor"}[side] for name, side in map(str.split, lines)}
    assert mapping.keys() == published.keys()
    assert [
        name for name, tags in mapping.items() if {"indoor", "outdoor"}.intersection(tags) - {published[name]}
    ] == []


def test_places_from_a_list_and_from_folders(run_import, tmp_path, shared_data):
    labels = shared_data / "sources/places365/places365_val_excerpt.txt"
    make_images(tmp_path / "images", [f"val_256/{name}" for name in labels.read_text().split()[::2]])
    found = records(run_import("places365", "--labels", labels))
    assert len(found) == 11 and found["Places365_val_00000001"].tags == {"scene": ["indoor"]}
    assert "garden" not in verdicts(found["Places365_val_00000001"])  # a greenhouse
    make_images(tmp_path / "images", ["b/beach/1.jpg", "train/stadium-soccer/1.jpg"])
    out = run_import("places365", "--overwrite")
    assert [r.tags["scene"] for r in records(out).values()] == [
        ["beach", "coast", "outdoor"],
        ["outdoor", "stadium"],
    ]
    assert problems(out) == {"folder is no class, left out": 11}
    shifted = "--labels", written(tmp_path / "l.txt", "/b/beach/1.jpg 49")
    categories = "--categories", labels.with_name("categories_places365.txt")
    assert "another list of classes" in run_import("places365", *shifted, *categories, status=2)


@pytest.mark.parametrize(("list_name", "suffix"), [("Imagelist.txt", ""), ("TestImagelist.txt", "_Test")])
def test_nus_wide_checks_only_what_it_knows(run_import, tmp_path, shared_data, list_name, suffix):
    make_images(tmp_path / "images", ["x/1.jpg", "x/3.jpg"])
    present = {"wedding": "100", "beach": "110", "soccer": "001"}
    (tmp_path / "labels").mkdir()
    for concept in (shared_data / "sources/nus_wide/Concepts81.txt").read_text().split():
        written(tmp_path / f"labels/Labels_{concept}{suffix}.txt", "\r\n".join(present.get(concept, "000")))
    image_list = written(tmp_path / list_name, "x\\1.jpg\r\nx\\2.jpg\r\nx\\3.jpg\r\n")
    options = "--image-list", image_list, "--labels", tmp_path / "labels"
    found = records(run_import("nus-wide", *options))
    assert [r.tags for r in found.values()] == [
        {"scene": ["beach"], "event": ["wedding"]},
        {"scene": [], "event": ["sports_event"]},
    ]
    assert len(found["1"].unchecked_tags["event"]) == 15
    written(tmp_path / f"labels/Labels_lake{suffix}.txt", "-1130179\n0\n0")
    out = run_import("nus-wide", *options)
    assert [verdicts(record).get("lake") for record in records(out).values()] == [None, False]
    assert problems(out)["unreadable cell, tag left unchecked"] == 1
    written(image_list, "x\\1.jpg\nx\\3.jpg")
    assert "matched by position" in run_import("nus-wide", *options, status=2)


def test_a_mapping_can_be_exported_edited_and_used(run_import, data, tmp_path):
    assert all(path.read_text().startswith("# Model-labelled.") for path in MAPPINGS_FOLDER.iterdir())
    data("mappings", "--out", tmp_path / "maps")
    mapping = tmp_path / "maps/live-challenge.csv"
    make_images(tmp_path / "images", ["1.bmp"])
    options = "--scores", written(tmp_path / "s.csv", "name,MOS\n1.bmp,35"), "--mapping", mapping
    written(mapping, mapping.read_text() + "mos,,40,blur,\n")
    assert verdicts(records(run_import("live-challenge", *options))["1"]) == {
        "blur": True,
        "quality_good": False,
    }
    written(mapping, mapping.read_text() + "mos,,40,noisy,\n")
    assert 'Did you mean "noise"' in run_import("live-challenge", *options, status=2)
