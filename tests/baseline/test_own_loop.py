"""The public parts for a team's own training loop."""

import re

import pytest
import torch
from PIL import Image
from torch.nn import functional

from mumu_baseline import SplitDataset, TaskSampler, masked_tag_loss
from mumu_scoring import MumuError
from mumu_scoring.split import Category, LabelledObject, Record, write_split_files
from tests.conftest import REPOSITORY


def test_the_manuals_loop_learns_tags(demo, tmp_path, monkeypatch):
    page = (REPOSITORY / "docs/participate/training.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page[page.index("## Your own training loop") :], re.DOTALL)
    monkeypatch.chdir(demo.folder)
    torch.manual_seed(0)
    names = {}
    exec(code.replace("data/", "").replace("steps=1000", "steps=40"), names)
    items = list(SplitDataset("train"))
    pixels, tags = names["as_batch"](items)
    chance = masked_tag_loss(torch.zeros(tags.shape), tags)
    assert masked_tag_loss(names["model"](pixels), tags) < chance / 2
    assert list(names["thresholds"]) == names["train"].tag_names


def test_boxes_are_upright_and_only_checked_base_categories_are_negatives(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 20)).save(tmp_path / "a.jpg", exif=exif)
    objects = [LabelledObject("dog", (0, 0, 10, 5)), LabelledObject("yak", (1, 1, 9, 9))]
    records = [Record("a", "a.jpg", 40, 20, objects=objects, absent=["cat"]), Record("b", "b.jpg", 9, 9)]
    write_split_files(tmp_path, [Category("yak", novel=True), *map(Category, ("cat", "dog", "cow"))], records)
    dataset = SplitDataset(tmp_path)
    item = dataset[0]
    assert (item.image.size, item.boxes.tolist(), item.labels.tolist()) == ((20, 40), [[15, 0, 20, 10]], [1])
    assert item.exhaustive.tolist() == [True, True, False] and set(item.tags.tolist()) == {-1}
    with pytest.raises(MumuError, match=r"b\.jpg"):
        dataset[1]


def test_draws_resume_and_a_degraded_image_has_that_tag(demo):
    dataset = SplitDataset(demo.split("train").folder, degrade_share=1)
    options = {"steps": 4, "batch_size": 6, "tasks": {"detect": 0, "caption": 0}}
    whole = list(TaskSampler(dataset, **options))
    assert list(TaskSampler(dataset, first_step=3, **options)) == whole[3:]
    pairs = [(dataset[key], dataset[key.row]) for batch in whole for key in batch]
    good = dataset.tag_names.index("quality:quality_good")
    good_pairs = [(drawn, plain) for drawn, plain in pairs if plain.tags[good] == 1]
    assert good_pairs and all(
        drawn.tags[good] == 0 and drawn.image != plain.image for drawn, plain in good_pairs
    )
    with pytest.raises(MumuError, match="detection"):
        TaskSampler(dataset, steps=1, batch_size=1, tasks={"detection": 1})


def test_an_unchecked_tag_has_no_loss():
    logits = torch.tensor([[2.0, -1.0, 9.0]], requires_grad=True)
    (loss := masked_tag_loss(logits, torch.tensor([[1, 0, -1]]))).backward()
    assert loss == functional.binary_cross_entropy_with_logits(logits[:, :2], torch.tensor([[1.0, 0.0]]))
    assert logits.grad[0, 2] == 0
