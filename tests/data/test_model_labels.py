"""Photos without labels, and model labels on a split's page and in a challenge."""

import msgspec

from mumu_scoring.split import (
    Category,
    Labelling,
    ModelBox,
    ModelBoxes,
    ModelCaption,
    ModelLabels,
    ModelTags,
    SplitInfo,
    load_split,
    write_split_info,
)
from tests.data.helpers import (
    ANIMALS,
    SIZES,
    make_images,
    make_source,
    novel,
    objects,
    problems,
    public_text,
    records,
)


def model_labelled(folder, rows, *, for_scoring=False):
    """Each photo has a model's box of every animal, and a caption that names one."""
    boxes = ModelBoxes("owl-model", [ModelBox(name, (4, 4, 20, 20), 0.5) for name in ANIMALS])
    tags = ModelTags("tag-model", {"scene:farm": 0.8, "scene:beach": 0.1})
    for number, fields in enumerate(rows.values()):
        caption = ModelCaption("chat-model", f"A <b>{ANIMALS[number % 10]}</b>.", 0.4)
        fields["model_labels"] = ModelLabels(boxes, tags, caption)
    make_source(folder, rows, ANIMALS)
    labelling = Labelling(
        ("owl-model", "tag-model", "chat-model"), tuple(map(Category, ANIMALS)), for_scoring
    )
    write_split_info(folder, SplitInfo(labelling=labelling))
    return folder


def test_a_folder_of_photos_becomes_a_split_without_labels(run_import, tmp_path):
    images = make_images(tmp_path / "images", ["a.jpg", "trip/a.jpg", "trip/b.PNG", ".thumbnails/c.jpg"])
    (images / "notes.txt").write_text("mine")
    (images / "broken.jpg").write_text("no photo")
    out = run_import("images")
    assert sorted(records(out)) == ["a", "b", "trip_a.jpg"]
    assert not any(record.is_annotated for record in records(out).values())
    assert problems(out) == {"not an image, left out": 1, "broken image, left out": 1}


def test_the_page_names_the_teachers_and_draws_the_wanted_boxes(data, tmp_path):
    source = model_labelled(tmp_path / "source", {"a": {}})
    data("show", source, "--label", "fox", "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "fox 0.50" in page and "ant 0.50" not in page and "<td>tag-model</td>" in page
    assert "A &lt;b&gt;ant&lt;/b&gt;." in page and "beach" not in page


def test_a_challenge_has_model_labels_in_train_alone_and_they_give_no_novel_category_away(cut, tmp_path):
    rows = {f"zoo{n}": {"objects": objects(*ANIMALS)} for n in range(80)} | {f"new{n}": {} for n in range(40)}
    challenge = cut(model_labelled(tmp_path / "source", rows), *SIZES, "--novel", 0.3)
    for name in ("validation", "public_test", "private_test", "audit"):
        assert all(r.objects and not r.model_labels for r in records(challenge / name).values())
        assert load_split(challenge / name).info.labelling is None
    train = records(challenge / "train").values()
    assert all(r.model_labels for r in train) and sum(not r.is_annotated for r in train) == 40
    hidden = novel(challenge, "public_test") | novel(challenge, "private_test")
    assert hidden and not any(
        f">{n}<" in public_text(challenge) or f'"{n}"' in public_text(challenge) for n in hidden
    )
    found = {box.label for record in train for box in record.model_boxes}
    assert found == set(ANIMALS) - hidden - novel(challenge, "validation")
    assert "are in train alone" in (challenge / "DATA_CARD.md").read_text()


def test_model_labels_are_scored_only_where_their_source_says_so(cut, sources, tmp_path):
    bare = model_labelled(tmp_path / "bare", {f"new{n}": {} for n in range(5)})
    assert "Each source has only model labels" in cut(bare, status=2)
    assert "reserved for scoring, has only model" in cut(*sources, "--validation-from", bare, status=2)
    rows = {f"asked{n}": {"captions": ["A cow."]} for n in range(12)}
    asked = model_labelled(tmp_path / "asked", rows, for_scoring=True)
    challenge = cut(*sources, *SIZES, "--validation-from", asked)
    labelling = load_split(challenge / "validation").info.labelling
    assert msgspec.structs.astuple(labelling)[:3] == (("owl-model", "tag-model", "chat-model"), (), True)
    assert not load_split(challenge / "public_test").info.scored_teachers
    assert "are scored like people" in (challenge / "DATA_CARD.md").read_text()
