import random

import pytest

from mumu_scoring import MumuError
from tests.ranking.helpers import IMAGES, codes, decide, safetensors
from tests.scoring.samples import box, prediction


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
    assert "same_weights" in codes(rank(), "honest")
    (tmp_path / "base.safetensors").write_bytes(base)
    ranking = rank(baselines=[tmp_path / "base.safetensors"])
    assert {row.team: row.flags for row in ranking.ranking} == {
        "copier": [
            'It has a weights file that is identical to one of upload author of "author", which came earlier.'
        ],
        "honest": [],
        "author": [
            'It has a weights file that is identical to one of upload copier of "copier", which came later.'
        ],
    }
    decide(jury, ranking, "copier", "disqualify")
    assert [row.flags for row in rank(baselines=[tmp_path / "base.safetensors"]).ranking] == [[], []]
    with pytest.raises(MumuError, match="holds no weights"):
        rank(baselines=[jury])


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (answers(1, shift=0.1), "100% of its captions and 100% of its boxes"),
        (answers(1, shift=0.9, caption_seed=5, scores=(0.1, 0.2, 0.3)), "100% of its boxes are"),
        (answers(2, caption_seed=1), "100% of its captions are"),
        (answers(1, shift=5, caption_seed=5), None),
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
