"""What training draws, and what it makes of an image's labels."""

from collections import Counter

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image

from mumu_baseline.data.batches import TrainingDataset
from mumu_baseline.data.index import index_split
from mumu_baseline.data.sampler import BatchSampler, SampleKey
from mumu_baseline.losses import tag_loss, token_loss
from mumu_baseline.runtime.generation import parse_boxes
from mumu_baseline.training.optimizer import lr_schedule
from mumu_baseline.training.splits import open_data
from mumu_baseline.training.validation import tune_thresholds
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.progress import no_progress
from mumu_scoring.rules import load_rules
from mumu_scoring.split import Category, LabelledObject, Record, write_split_files
from tests.baseline.helpers import quick_config, tiny_florence, write_split

RULES = load_rules()
CATEGORIES = [*map(Category, ("dog", "cat", "horse", "man", "car")), Category("zebra", novel=True)]


@pytest.fixture(scope="module")
def model():
    return tiny_florence("model.location_bins=100")


@pytest.fixture
def mixed(tmp_path):
    labels = [("a", {"tags": {"scene": ["beach"]}})] * 40 + [("b", {"objects": []})] * 20
    labels += [("c", {"objects": []})] * 60 + [(None, {"captions": ["A dog."]})] * 30
    records = [
        Record(str(row), "a.png", 9, 9, source=source, **fields)
        for row, (source, fields) in enumerate(labels)
    ]
    write_split_files(tmp_path, CATEGORIES, records)
    return tmp_path


def opened(folder, *changes):
    config = quick_config("train.degrade_share=0", *changes)
    return open_data(config.train, [folder], None, RULES, no_progress), config.train


def test_tasks_and_sources_are_drawn_by_their_weights_and_held_out_rows_never(mixed):
    shares = "train.tasks={tags: 1, detect: 2, caption: 1}"
    data, train = opened(mixed, shares, "train.sources={b: 3}", "train.batch_size=20")
    draws = [draw for batch in BatchSampler(data.pools, train, range(100)) for draw in batch]
    counts = Counter(data.index.record(draw.row).source for draw in draws)
    assert [counts[name] / 2000 for name in ("a", "b", "c", None)] == pytest.approx([0.25] * 4, abs=0.03)
    assert len(data.validation_rows) == 4 + 4 + 3
    assert set(range(150)) - {draw.row for draw in draws} == set(data.validation_rows)
    assert len({draw.seed for draw in draws}) == len(draws)
    tagged = [draw.row for draw in draws if draw.task == "tags"]
    assert len(set(tagged[:36])) == len(set(tagged[36:72])) == 36


def test_the_draws_are_the_same_after_a_restart_and_in_any_number_of_processes(mixed):
    data, train = opened(mixed, "train.batch_size=8")
    whole = list(BatchSampler(data.pools, train, range(50)))
    assert list(BatchSampler(data.pools, train, range(31, 50))) == whole[31:]
    _, halved = opened(mixed, "train.batch_size=4")
    halves = (BatchSampler(data.pools, halved, range(50), process, 2) for process in (0, 1))
    assert [sorted(a + b) for a, b in zip(*halves, strict=True)] == list(map(sorted, whole))


def test_an_unknown_source_is_named(mixed):
    with pytest.raises(MumuError, match='names "coco", but the split has only: a, b, c, unnamed'):
        opened(mixed, "train.sources={coco: 2}")


def test_the_index_follows_the_file_in_any_encoding(mixed):
    first = index_split(mixed, RULES)
    assert first.tag_counts[:2, RULES.tag_labels.index(("scene", "beach"))].tolist() == [40, 40]
    assert first.tag_counts[:2, RULES.tag_labels.index(("scene", "farm"))].tolist() == [0, 40]
    path = mixed / "annotations.jsonl"
    path.write_text(path.read_text().replace("A dog.", "A café."), encoding="utf-16", newline="\r\n")
    assert index_split(mixed, RULES).record(149).captions == ["A café."]


def samples_of(folder, model, record, *changes, others=()):
    write_split_files(folder, CATEGORIES, [record, *others])
    data, _ = opened(folder, *changes)
    model.settings = msgspec.structs.replace(model.settings, trained_categories=data.categories)
    samples = TrainingDataset(data.reader, model)
    return lambda task, count=60: [samples[SampleKey(0, task, (0, step, 0))] for step in range(count)]


@pytest.mark.parametrize("crop", [1, 0.9])
def test_boxes_follow_the_pixels_through_rotation_crop_and_flip(tmp_path, model, crop):
    image, exif = Image.new("RGB", (128, 64)), Image.Exif()
    image.paste("white", (16, 8, 48, 24))
    exif[0x0112] = 6
    image.save(tmp_path / "a.png", exif=exif)
    record = Record("a", "a.png", 128, 64, objects=[LabelledObject("dog", (16, 8, 48, 24))])
    seen = set()
    for sample in samples_of(tmp_path, model, record, f"train.smallest_crop={crop}")("detect", 12):
        answer = sample.texts[0].answer
        (parsed,) = parse_boxes(answer, [1] * len(answer), model.tokens)
        bright = Image.fromarray((sample.image[0] > 127).numpy()).getbbox()
        assert np.multiply(parsed.box, 64) == pytest.approx(bright, abs=1)
        seen.add(bright)
    assert len(seen) == 2 if crop == 1 else len(seen) > 2


def test_grounding_asks_for_absent_categories_but_never_for_novel_or_unchecked_ones(tmp_path, model):
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")
    box = (1, 1, 5, 5)
    objects = [
        LabelledObject("dog", box),
        LabelledObject("zebra", box),
        LabelledObject("man", box, crowd=True),
    ]
    record = Record("a", "a.png", 9, 9, objects=objects, absent=["cat", "car"])
    asked, answered, empty_answers = set(), set(), 0
    for sample in samples_of(tmp_path, model, record)("detect"):
        for task, prompt, answer, _ in sample.texts:
            labels = {item.label for item in parse_boxes(answer, [1] * len(answer), model.tokens)}
            answered |= labels
            if task == "ground":
                phrases = set(model.tokens.decode(prompt).split(": ")[1].split(", "))
                assert labels == phrases & {"dog"}
                asked, empty_answers = asked | phrases, empty_answers + (not labels)
    assert (asked, answered) == ({"dog", "cat", "car"}, {"dog"})
    assert empty_answers


@pytest.mark.parametrize(("quality", "kinds"), [(["quality_good"], 10), (None, 10), (["blur"], 1)])
def test_degradations_label_themselves_and_spare_faulty_images(tmp_path, model, quality, kinds):
    Image.effect_noise((64, 64), 40).save(tmp_path / "a.png")
    record = Record("a", "a.png", 64, 64, tags={"quality": quality, "scene": ["beach"]})
    negative = Record("b", "a.png", 64, 64, tags={"quality": quality and [], "scene": []})
    changes = "train.degrade_share=0.8", "train.flip=false"
    samples = samples_of(tmp_path, model, record, *changes, others=[negative])("tags", 80)
    by_tag = {RULES.tags["quality"][int(sample.tags[:10].argmax())]: sample for sample in samples}
    assert len(by_tag) == len({sample.image.numpy().tobytes() for sample in by_tag.values()}) == kinds
    assert all(sample.tags[:45].sum() == 2 and (sample.tags[45:] == -1).all() for sample in samples)


def test_the_tag_loss_ignores_what_nobody_checked():
    logits = torch.tensor([[0.0, 2.0, -1.0, 5.0]], requires_grad=True)
    loss = tag_loss(logits, torch.tensor([[1, 0, -1, -1]]), torch.tensor([4.0, 1, 1, 1]), [3, 1])
    loss.backward()
    assert loss.item() == pytest.approx((4 * np.log(2) + np.log(1 + np.e**2)) / 2)
    assert logits.grad[0, 2:].tolist() == [0, 0]


def test_rare_tags_weigh_more(tmp_path):
    scenes = [["beach", "farm"]] * 3 + [["beach"]] * 90 + [[]] * 9
    write_split_files(
        tmp_path, [], [Record(str(n), "a.png", 9, 9, {"scene": s}) for n, s in enumerate(scenes)]
    )
    weights = opened(tmp_path)[0].reader.positive_weights
    tags = ("quality", "blur"), ("scene", "farm"), ("scene", "beach")
    assert [weights[RULES.tag_labels.index(tag)] for tag in tags] == pytest.approx([1, 5, 1])


def test_with_spread_a_near_miss_costs_less_than_a_far_one(model):
    tokens, first = model.tokens, model.tokens.locations.start
    logits = torch.zeros(3, len(tokens.is_text))
    logits[0, first + 51] = logits[1, first + 90] = logits[2, 7] = 5
    targets = torch.tensor([first + 50, first + 50, 7])
    exact, spread = (token_loss(logits, targets, tokens.locations, width) for width in (0, 0.02))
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
    shares = list(map(lr_schedule(100, 0.1), range(100)))
    assert (shares[0], shares[9]) == (0.1, 1)
    assert shares[10:] == sorted(shares[10:], reverse=True)
    assert 0 < shares[-1] < 0.03


def test_joined_splits_keep_what_each_image_was_checked_for(tmp_path):
    pets = [Category("dog"), Category("couch", synonyms=("sofa",))]
    first = write_split(
        tmp_path / "pets", pets, [Record("1", "1.png", 9, 9, objects=[LabelledObject("dog", (1, 1, 5, 5))])]
    )
    rooms = [Category("Sofa", sets=("seats",)), Category("lamp"), Category("chair", sets=("seats",))]
    records = [
        Record("1", "1.png", 9, 9, objects=[LabelledObject("Sofa", (1, 1, 5, 5))]),
        Record("2", "2.png", 9, 9, objects=[], covers="seats", partial=["Sofa"]),
        Record("3", "3.png", 9, 9, objects=[], absent=["lamp"]),
        Record("4", "4.png", 9, 9, captions=["A room."]),
    ]
    second = write_split(tmp_path / "rooms", rooms, records)
    index = open_data(quick_config().train, [first, second], None, RULES, no_progress).index
    rows = list(map(index.record, range(5)))
    assert [sorted(index.split.checked_categories(row)) for row in rows] == [
        ["couch", "dog"],
        ["chair", "couch", "lamp"],
        ["chair", "couch"],
        ["lamp"],
        [],
    ]
    assert (rows[1].objects[0].label, rows[2].partial, index.sources) == (
        "couch",
        ["couch"],
        ["pets", "rooms"],
    )
    assert [index.split.image_path(row) for row in rows[:2]] == [first / "1.png", second / "1.png"]
    with pytest.raises(MumuError, match="given twice"):
        open_data(quick_config().train, [first, first], None, RULES, no_progress)
    with pytest.raises(MumuError, match="validation split is the training split"):
        open_data(quick_config().train, [first, second], second, RULES, no_progress)


def test_a_held_out_photo_is_not_trained_on_through_another_split(tmp_path):
    folders = [
        write_split(tmp_path / name, [], [Record(str(n), "a.png", 9, 9, **labels) for n in range(40)])
        for name, labels in (("tags", {"tags": {"scene": []}}), ("captions", {"captions": ["A dog."]}))
    ]
    data = open_data(quick_config().train, folders, None, RULES, no_progress)
    trained = {row % 40 for pool in data.pools for row in pool.rows.tolist()}
    assert len(data.validation_rows) == 8
    assert trained == set(range(40)) - {row % 40 for row in data.validation_rows.tolist()}
