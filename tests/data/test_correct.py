import csv
import re
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from mumu_scoring.split import load_split, write_split_files
from tests.data.helpers import (
    ANIMALS,
    SIZES,
    contents,
    make_source,
    novel,
    objects,
    origins,
    picture,
    public_labels,
    public_text,
    records,
    table,
)


def edit_source(folder, image_id, **labels):
    changed = [replace(r, **labels) if r.image_id == image_id else r for r in records(folder).values()]
    write_split_files(folder, load_split(folder).categories, changed)


def origin_of(challenge, split, source):
    found = (row for row in origins(challenge) if (row["split"], row["source"]) == (split, source))
    return next(row for row in found if not row["degradation"])


def test_a_corrected_label_changes_that_label_and_nothing_else(cut, data, sources, tmp_path):
    rows = {f"={n}": {"objects": objects(*ANIMALS[n % 3 :: 3])} for n in range(60)}
    farm = make_source(tmp_path / "farm", rows, ANIMALS)
    options = farm, *sources[1:], *SIZES, "--novel", 0.3, "--degraded", 0.2, "--audit", 6
    challenge = cut(*options)
    before = contents(challenge)
    assert "Nothing was changed" in data("correct", challenge)

    [hidden] = novel(challenge, "private_test")
    base = min(c.name for c in load_split(challenge / "train").categories)
    tested = records(challenge / "private_test")
    boxed = {key for key, record in tested.items() if hidden in (o.label for o in record.objects or ())}
    for source_id in (row["source_id"][1:] for row in origins(challenge) if row["image_id"] in boxed):
        labels = [base if o.label == hidden else o.label for o in rows[source_id]["objects"]]
        edit_source(farm, source_id, objects=objects(*labels))
    refusal = cut(*options, "--overwrite", status=2)
    assert f"novel categories change from {hidden} to" in refusal and "mumu data correct" in refusal
    assert hidden in data("correct", challenge, "--dry-run") and contents(challenge) == before

    data("correct", challenge)
    after = contents(challenge)
    changed = {name for name in after if after[name] != before[name]}
    assert changed == {"private_test/annotations.jsonl", "organizer/corrections.csv"}
    assert {key for key, new in records(challenge / "private_test").items() if new != tested[key]} == boxed
    box = " [4.0, 4.0, 20.0, 20.0]"
    logged = {
        (r["image_id"], r["removed"], r["added"]) for r in table(challenge / "organizer/corrections.csv")
    }
    assert logged == {(key, hidden + box, base + box) for key in boxed}


def test_corrections_keep_hidden_names_out_of_train_and_every_image_in(cut, data, sources, tmp_path):
    zoo = shutil.copytree(sources[0], tmp_path / "zoo")
    challenge = cut(zoo, *SIZES, "--novel", 0.3)
    [hidden] = novel(challenge, "private_test")
    trained, tested = origin_of(challenge, "train", "zoo"), origin_of(challenge, "public_test", "zoo")
    edit_source(zoo, trained["source_id"], objects=objects(hidden))
    edit_source(zoo, tested["source_id"], objects=None)
    data("correct", challenge)
    assert records(challenge / "train")[trained["image_id"]].objects == []
    assert records(challenge / "public_test")[tested["image_id"]].objects is None
    assert not re.search(rf"\b{hidden}\b", public_text(challenge))
    edit_source(zoo, trained["source_id"], captions=[f"Two {hidden}s."])
    data("correct", challenge)
    assert not re.search(rf"\b{hidden}", public_labels(challenge))
    (zoo / f"images/{trained['source_id']}.jpg").unlink()
    assert "Its images are frozen" in data("correct", challenge, status=2)


@pytest.fixture
def frames(tmp_path):
    """Each photo has a box and a caption of its own."""
    rows = {n: {"objects": objects(ANIMALS[n % 2]), "captions": [f"Frame {n}."]} for n in range(30)}
    return make_source(tmp_path / "frames", rows, ANIMALS[:2])


def renumber(source, *, in_place):
    """Give each photo, and its labels, the next one's name."""
    rows = list(records(source).values())
    photos = [(source / record.image).read_bytes() for record in rows]
    for record, photo in zip(rows, photos[-1:] + photos[:-1], strict=True):
        if not in_place:
            (source / record.image).unlink()
        (source / record.image).write_bytes(photo)
    moved = [
        replace(record, objects=earlier.objects, captions=earlier.captions)
        for record, earlier in zip(rows, rows[-1:] + rows[:-1], strict=True)
    ]
    write_split_files(source, load_split(source).categories, moved)


@pytest.mark.parametrize("in_place", [False, True])
def test_labels_follow_their_photos_when_a_source_is_renumbered(cut, data, frames, in_place):
    challenge = cut(frames, "--novel", 0)
    before = contents(challenge)
    renumber(frames, in_place=in_place)
    data("correct", challenge)
    after = contents(challenge)
    # Writing in place changes the linked photos of train and validation too, and they are linked anew.
    assert [name for name in after if after[name] != before[name]] == ["organizer/corrections.csv"] * in_place
    tested = origin_of(challenge, "private_test", "frames")
    edit_source(frames, str((int(tested["source_id"]) + 1) % 30), captions=["Fixed."])
    data("correct", challenge)
    assert records(challenge / "private_test")[tested["image_id"]].captions == ["Fixed."]


def test_a_challenge_of_version_1_is_corrected_only_while_its_photos_keep_their_names(
    cut, data, frames, tmp_path
):
    copies = {f"copy{n}": {"picture": n, "size": (48, 36), "tags": {"event": []}} for n in range(30)}
    challenge = cut(frames, make_source(tmp_path / "copies", copies), "--novel", 0)
    rows = [list(row.values())[:-1] for row in origins(challenge)]
    with (challenge / "organizer/origins.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["split", "image_id", "source", "source_id", "file", "degradation"], *rows]
        )
    tested = next(row for row in rows if row[0] == "private_test")
    edit_source(frames, tested[3], captions=["Fixed."])
    data("correct", challenge)
    assert [row["added"] for row in table(challenge / "organizer/corrections.csv")] == ["Fixed."]
    renumber(frames, in_place=False)
    assert "it shows another picture" in data("correct", challenge, status=2)


def test_a_photo_that_was_replaced_takes_no_labels_of_the_new_one(cut, data, frames):
    challenge = cut(frames)
    picture("other").save(frames / f"images/{origin_of(challenge, 'train', 'frames')['source_id']}.jpg")
    assert "it shows another picture" in data("correct", challenge, status=2)


@pytest.mark.parametrize(
    ("labels", "categories", "loss"),
    [
        ({"objects": None}, [], "photos of private_test would lose all their boxes"),
        ({"objects": []}, ANIMALS[:2], "30 of the 30 photos of the source frames would lose all their boxes"),
        ({"captions": None}, ANIMALS[:2], "would lose all their captions"),
        ({"objects": objects("ant")}, ["ant"], "No source has these categories any more: bee"),
    ],
)
def test_a_task_or_a_category_is_wiped_only_on_request(cut, data, frames, labels, categories, loss):
    challenge = cut(frames, "--novel", 0)
    before = contents(challenge)
    kept = [category for category in load_split(frames).categories if category.name in categories]
    write_split_files(frames, kept, [replace(record, **labels) for record in records(frames).values()])
    assert loss in data("correct", challenge, status=2) and loss in data("correct", challenge, "--dry-run")
    assert contents(challenge) == before
    assert "Changed the labels" in data("correct", challenge, "--allow-removal")


def test_a_correction_that_was_killed_is_logged_once(cut, data, frames, monkeypatch):
    challenge = cut(frames)
    tested = origin_of(challenge, "private_test", "frames")
    rename = Path.replace

    def stop_after_the_log(path, target):
        if target.name == "annotations.jsonl":
            raise KeyboardInterrupt
        return rename(path, target)

    captions = ["=It's fixed.", "Other.", "=It's fixed."]
    for caption in captions:
        edit_source(frames, tested["source_id"], captions=[caption])
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", stop_after_the_log)
            data("correct", challenge, status=130)
        data("correct", challenge)
    assert [row["added"].lstrip("'") for row in table(challenge / "organizer/corrections.csv")] == captions
    assert records(challenge / "private_test")[tested["image_id"]].captions == captions[-1:]
