import random

import pytest

from mumu_scoring import MumuError
from tests.ranking.helpers import IMAGES, codes, decide, safetensors
from tests.scoring.samples import box, make_reference, prediction, record


def answers(seed, shift=0.0, caption_seed=None, scores=(0.9, 0.8, 0.7)):
    draw, words = random.Random(seed), random.Random(caption_seed or seed)
    rows = []
    for image_id in IMAGES:
        corners = [(draw.uniform(0, 300) + shift, draw.uniform(0, 300)) for _ in scores]
        boxes = [box("dog", x, y, x + 40, y + 40, score=s) for (x, y), s in zip(corners, scores, strict=True)]
        rows.append(prediction(image_id, boxes, f"A dog with {words.randrange(1000)} spots."))
    return rows


def test_the_same_weights_name_the_earlier_upload(tmp_path, upload, rank, jury):
    base, adapter = safetensors("public", 50_000), safetensors("tuned")
    for day, (name, own) in enumerate(
        {"author": adapter, "honest": safetensors("own"), "copier": adapter}.items()
    ):
        files = {
            "model/base.safetensors": base,
            "model/weights.safetensors": own,
            "model/training_args.bin": b"1",
        }
        upload(name, range(20 + day), name, day=day + 1, files=files, parameters_m=0.051)
    assert ["same_weights" in codes(rank(), name) for name in ("honest", "copier")] == [False, True]
    (tmp_path / "base.safetensors").write_bytes(base)
    ranking = rank(baselines=[tmp_path / "base.safetensors"])
    assert {row.team: row.flags for row in ranking.ranking} == {
        "copier": ['Its weights have the values of those of upload author of "author", which came earlier.'],
        "honest": [],
        "author": [
            'Its weights have the values of those of upload copier of "copier", which came later. '
            "Disqualifying every later one clears this."
        ],
    }
    decide(jury, ranking, "copier", "disqualify")
    assert [row.flags for row in rank(baselines=[tmp_path / "base.safetensors"]).ranking] == [[], []]
    with pytest.raises(MumuError, match="holds no weights"):
        rank(baselines=[jury])


def edited(rows, caption=lambda text: text, padding=()):
    return [
        {**row, "caption": caption(row["caption"]), "detections": [*padding, *row["detections"]]}
        for row in rows
    ]


def pads(label):
    return [box(label, n, n, n + 9, n + 9, score=1) for n in range(20)]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (answers(1, shift=0.1), "100% of its captions and 100% of its boxes"),
        (answers(1, shift=0.9, caption_seed=5, scores=(0.1, 0.2, 0.3)), "100% of its boxes are"),
        (answers(2, caption_seed=1), "100% of its captions are"),
        (answers(1, shift=5, caption_seed=5), None),
        (edited(answers(1, caption_seed=5), padding=pads("background")), "100% of its boxes are"),
        (edited(answers(1, caption_seed=5), padding=pads("quokka")), "100% of its boxes are"),
        (edited(answers(1, caption_seed=5), padding=pads("dog")), "100% of its boxes are"),
        (edited(answers(2, caption_seed=5), padding=pads("background")), None),
        *(
            (edited(answers(2, caption_seed=1), disguise), "100% of its captions are")
            for disguise in (
                lambda text: text.replace("dog", "d\xadog"),
                lambda text: text.upper().replace(" ", "\u200b", 1),
                lambda text: text.replace("spots", "sp-öts ✓"),
                lambda text: text.replace("A dog", "In this photo, the dog"),
            )
        ),
    ],
)
def test_nearly_the_same_predictions(upload, rank, rows, words):
    upload("1", (), "author", rows=answers(1))
    upload("2", (), "author", rows=answers(1), day=2)
    upload("3", (), "other", rows=rows, day=3, gflops_224=1, peak_memory_gb=1)
    [flags] = (row.flags for row in rank().ranking if row.team == "other")
    assert [words in flag and '1 of "author", which came earlier' in flag for flag in flags] == [True] * bool(
        words
    )


def test_the_same_wrong_tags_are_a_copy_and_the_same_right_answers_are_none(
    tmp_path, upload, rank, reference
):
    scenes, draw = reference.rules.tags["scene"][:12], random.Random(0)
    right = [
        prediction(image_id, [box("dog", n, 0, n + 50, 50, score=1)], scene=draw.sample(scenes, 2))
        for n, image_id in enumerate(IMAGES)
    ]
    records = [
        record(row["image_id"], tags=row["tags"], objects=[box("dog", *row["detections"][0]["bbox_xyxy"])])
        for row in right
    ]
    for day, (name, seed) in enumerate({"author": 1, "honest": 2, "copier": 1}.items(), start=1):
        draw, rows = random.Random(seed), []
        for row, guess in zip(right, answers(day), strict=True):
            tags = row["tags"] | {"scene": draw.sample(scenes, 2)} if draw.random() < 0.5 else row["tags"]
            rows.append(guess | {"tags": tags, "detections": row["detections"] + guess["detections"]})
        upload(name, (), name, rows=rows, day=day, peak_memory_gb=day)
    ranking = rank(against=make_reference(tmp_path, [{"name": "dog"}], records, rules=reference.rules))
    flags = {row.team: row.flags for row in ranking.ranking}
    assert flags["honest"] == [] and "images, 100% of its wrong tags are" in flags["copier"][0]


def test_answers_that_two_teams_leave_to_the_baseline_are_no_copy(tmp_path, upload, rank):
    baseline = upload("baseline", (), rows=answers(1)).rename(tmp_path / "baseline.zip")
    for day, (name, boxes) in enumerate({"author": 2, "honest": 3, "copier": 2}.items(), start=1):
        upload(name, (), name, rows=answers(boxes, caption_seed=1), day=day, peak_memory_gb=day)
    assert "same_predictions" in codes(rank(), "honest")
    flags = {row.team: row.flags for row in rank(baselines=[baseline]).ranking}
    assert flags["honest"] == [] and "images, 100% of its boxes are those" in flags["copier"][0]


def test_one_file_from_two_teams_takes_two_decisions(upload, rank, jury):
    original = upload("1", range(30), "author")
    upload("2", (), "copier", day=2).write_bytes(original.read_bytes())
    ranking = rank()
    assert "same_file" in codes(ranking, "2")
    decide(jury, ranking, "2", "disqualify")
    assert [(row.team, row.flags) for row in rank().ranking] == [("author", [])]
