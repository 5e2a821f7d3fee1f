"""What training draws, and what it makes of an image's labels."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.prediction import wrap
from mumu_baseline.runtime.boxes import parse_boxes
from mumu_baseline.runtime.settings import OutputLimits, Settings
from mumu_baseline.tasks.language import LanguageTask, token_losses
from mumu_baseline.tasks.tags import positive_weights, tag_losses
from mumu_baseline.tasks.thresholds import tune_thresholds
from mumu_baseline.training.index import index_split
from mumu_baseline.training.mixing import SampleKey, Schedule
from mumu_baseline.training.optimizing import lr_multiplier
from mumu_baseline.training.samples import Samples
from mumu_baseline.training.starting import open_data
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import no_progress
from mumu_scoring.rules import load_rules
from mumu_scoring.split import Category, LabelledObject, Record, write_split_files
from tests.baseline.helpers import quick_config, tiny_florence, unsaved_run

RULES = load_rules()
CATEGORIES = [*map(Category, ("dog", "cat", "horse", "man", "car")), Category("zebra", novel=True)]


@pytest.fixture(scope="module")
def backbone():
    return wrap(tiny_florence("model.location_bins=100")).backbone


@pytest.fixture
def mixed(tmp_path):
    labels = [("a", {"tags": {"scene": ["beach"]}})] * 40 + [("b", {"objects": []})] * 20
    labels += [("c", {"objects": []})] * 60 + [(None, {"captions": ["A dog."]})] * 30
    records = [
        Record(str(row), "a.png", 9, 9, source=source, **own) for row, (source, own) in enumerate(labels)
    ]
    write_split_files(tmp_path, CATEGORIES, records)
    return tmp_path


def opened(folder, *changes):
    config = quick_config("train.degrade_share=0", *changes)
    return open_data(config, folder, None, RULES, no_progress), config.train


def test_tasks_and_sources_are_drawn_by_their_weights_and_held_out_rows_never(mixed):
    shares = "train.tasks={tags: 1, detect: 2, caption: 1}"
    data, train = opened(mixed, shares, "train.sources={b: 3}", "train.batch_size=20")
    draws = [draw for batch in Schedule(data.pools, train, range(100)) for draw in batch]
    counts = Counter(data.index.record(draw.row).source for draw in draws)
    assert [counts[name] / 2000 for name in ("a", "b", "c", None)] == pytest.approx([0.25] * 4, abs=0.03)
    assert len(data.validation_rows) == 4 + 4 + 3
    assert set(range(150)) - {draw.row for draw in draws} == set(data.validation_rows)
    tagged = [draw.row for draw in draws if draw.task == "tags"]
    assert len(set(tagged[:36])) == len(set(tagged[36:72])) == 36


def test_the_draws_are_the_same_after_a_restart_and_in_any_number_of_processes(mixed):
    data, train = opened(mixed, "train.batch_size=8")
    whole = list(Schedule(data.pools, train, range(50)))
    assert list(Schedule(data.pools, train, range(31, 50))) == whole[31:]
    _, halved = opened(mixed, "train.batch_size=4")
    halves = (Schedule(data.pools, halved, range(50), process, 2) for process in (0, 1))
    assert [sorted(a + b) for a, b in zip(*halves, strict=True)] == list(map(sorted, whole))


def test_an_unknown_source_is_named(mixed):
    with pytest.raises(MumuError, match='names "coco", but the split has only: a, b, c, unnamed'):
        opened(mixed, "train.sources={coco: 2}")


def test_the_index_follows_the_file_in_any_encoding(mixed):
    first = index_split(mixed, RULES)
    assert first.tag_counts[:, RULES.tag_labels.index(("scene", "beach"))].tolist() == [40, 40]
    assert first.tag_counts[:, RULES.tag_labels.index(("scene", "farm"))].tolist() == [0, 40]
    path = mixed / "annotations.jsonl"
    path.write_text(path.read_text().replace("A dog.", "A café."), encoding="utf-16", newline="\r\n")
    assert index_split(mixed, RULES).record(149).captions == ["A café."]


def samples_of(folder, backbone, record, *changes):
    write_split_files(folder, CATEGORIES, [record])
    data, train = opened(folder, *changes)
    limits = OutputLimits(detections=9, label_characters=9, caption_tokens=30, caption_characters=300)
    settings = Settings(
        base_model="",
        architecture=backbone.architecture,
        limits=limits,
        tags=RULES.tags,
        trained_categories=data.categories,
    )
    task = LanguageTask(unsaved_run(quick_config(*changes)), SimpleNamespace(backbone=backbone), settings)
    samples = Samples(data.index, RULES, train, settings, {"language": task})
    return lambda task, count=60: [samples[SampleKey(0, task, (0, step, 0))] for step in range(count)]


@pytest.mark.parametrize("crop", [1, 0.9])
def test_boxes_follow_the_pixels_through_rotation_crop_and_flip(tmp_path, backbone, crop):
    image, exif = Image.new("RGB", (128, 64)), Image.Exif()
    image.paste("white", (16, 8, 48, 24))
    exif[0x0112] = 6
    image.save(tmp_path / "a.png", exif=exif)
    record = Record("a", "a.png", 128, 64, objects=[LabelledObject("dog", (16, 8, 48, 24))])
    seen = set()
    for sample in samples_of(tmp_path, backbone, record, f"train.smallest_crop={crop}")("detect", 12):
        answer = sample.targets["language"][0].answer
        (found,) = parse_boxes(answer, [1] * len(answer), backbone.tokens)
        bright = Image.fromarray((sample.pixels[0] > 127).numpy()).getbbox()
        assert np.multiply(found.box, 64) == pytest.approx(bright, abs=1)
        seen.add(bright)
    assert len(seen) == 2 if crop == 1 else len(seen) > 2


def test_grounding_asks_for_absent_categories_but_never_for_novel_or_unchecked_ones(tmp_path, backbone):
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")
    box = (1, 1, 5, 5)
    objects = [
        LabelledObject("dog", box),
        LabelledObject("zebra", box),
        LabelledObject("man", box, crowd=True),
    ]
    record = Record("a", "a.png", 9, 9, objects=objects, absent=["cat", "car"])
    asked, answered, empty_answers = set(), set(), 0
    for sample in samples_of(tmp_path, backbone, record)("detect"):
        for task, prompt, answer in sample.targets["language"]:
            labels = {item.label for item in parse_boxes(answer, [1] * len(answer), backbone.tokens)}
            answered |= labels
            if task == "ground":
                phrases = set(backbone.tokens.decode(prompt).split(": ")[1].split(", "))
                assert labels == phrases & {"dog"}
                asked, empty_answers = asked | phrases, empty_answers + (not labels)
    assert (asked, answered) == ({"dog", "cat", "car"}, {"dog"})
    assert empty_answers


@pytest.mark.parametrize(("quality", "kinds"), [(["quality_good"], 10), (None, 10), (["blur"], 1)])
def test_degradations_label_themselves_and_spare_faulty_images(tmp_path, backbone, quality, kinds):
    Image.effect_noise((64, 64), 40).save(tmp_path / "a.png")
    record = Record("a", "a.png", 64, 64, tags={"quality": quality, "scene": ["beach"]})
    samples = samples_of(tmp_path, backbone, record, "train.degrade_share=0.8", "train.flip=false")(
        "tags", 80
    )
    by_tag = {RULES.tags["quality"][int(sample.tags[:10].argmax())]: sample for sample in samples}
    assert len(by_tag) == len({sample.pixels.numpy().tobytes() for sample in by_tag.values()}) == kinds
    assert all(sample.tags[:45].sum() == 2 and (sample.tags[45:] == -1).all() for sample in samples)


def test_the_tag_loss_ignores_what_nobody_checked():
    logits = torch.tensor([[0.0, 2.0, -1.0, 5.0]], requires_grad=True)
    loss = tag_losses(logits, torch.tensor([[1, 0, -1, -1]]), torch.tensor([4.0, 1, 1, 1]), [3, 1])
    loss.backward()
    assert loss.item() == pytest.approx((4 * np.log(2) + np.log(1 + np.e**2)) / 2)
    assert logits.grad[0, 2:].tolist() == [0, 0]


def test_rare_tags_weigh_more():
    assert positive_weights(np.array([[0, 3, 90], [0, 102, 100]]), 0.5).tolist() == pytest.approx([1, 5, 1])


def test_with_spread_a_near_miss_costs_less_than_a_far_one(backbone):
    tokens, first = backbone.tokens, backbone.tokens.locations.start
    logits = torch.zeros(3, len(tokens.is_text))
    logits[0, first + 51] = logits[1, first + 90] = logits[2, 7] = 5
    targets = torch.tensor([first + 50, first + 50, 7])
    exact, spread = (token_losses(logits, targets, tokens, width) for width in (0, 0.02))
    assert exact[0] == pytest.approx(exact[1])
    assert spread[0] < spread[1] - 0.5
    assert spread[2] == exact[2]


def test_thresholds_are_tuned_for_each_common_tag_and_shared_by_rare_ones():
    targets = np.zeros((40, 4), np.int8)
    targets[:15, :2] = targets[:2, 2] = 1
    targets[30:, 0] = -1
    probabilities = np.where(targets == 0, [0.1, 0.7, 0.1, 0.1], [0.3, 0.9, 0.3, 0.3])
    thresholds = tune_thresholds(probabilities, targets)
    assert thresholds == pytest.approx([0.2, 0.8, 0.2, 0.2], abs=0.03)


def test_the_rate_warms_up_and_decays():
    shares = list(map(lr_multiplier(100, 0.1), range(100)))
    assert (shares[0], shares[9]) == (0.1, 1)
    assert shares[10:] == sorted(shares[10:], reverse=True)
    assert 0 < shares[-1] < 0.03
